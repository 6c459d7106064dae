"""Runs a step's examples through the model, on one rank or on many."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from polyrail.train.batches import MicroBatch, pack_micro_batches
from polyrail.train.data.examples import Example, row_by_row
from polyrail.train.model import Scorer
from polyrail.train.objectives import Objective
from polyrail.train.parallel_context import ParallelContext
from polyrail.train.settings import Settings


class ForwardBackward:
    def __init__(self, scorer: Scorer, ranks: ParallelContext, settings: Settings) -> None:
        self._scorer, self._ranks, self._settings = scorer, ranks, settings

    @torch.no_grad()
    def score(self, examples: list[Example]) -> Tensor:
        """The log-probability of each row's scored tokens. Every rank gets all of them."""
        self._scorer.loss = lambda scores, _: scores.sum()
        scores = self._run(row_by_row(examples))
        if isinstance(self._scorer, FSDPModule):
            self._scorer.reshard()  # It would keep its gathered weights for a backward pass.
        return scores

    def learn(self, examples: list[Example], objective: Objective) -> Tensor:
        """Like `score`, but also accumulates the gradient of the examples' mean loss."""
        # Tensor-parallel peers each have the whole loss, and their gradients are added up.
        share = 1 / self._ranks.tp / max(1, objective.count(examples))

        def loss(scores: Tensor, micro: MicroBatch) -> Tensor:
            if not micro.examples:
                return scores.sum() * 0
            return objective.sums(scores, micro.examples)["loss"] * share

        self._scorer.loss = loss
        return self._run(examples if objective.keeps_rows_together else row_by_row(examples))

    def _run(self, examples: list[Example]) -> Tensor:
        scorer, ranks, settings = self._scorer, self._ranks, self._settings
        min_per_rank = max(settings.gradient_accumulation_steps, ranks.stages)
        sizes = [example.tokens for example in examples]
        bins = pack_micro_batches(
            sizes, ranks.data_ranks, min_per_rank, settings.micro_batch_tokens
        )
        mine = bins[ranks.data_rank :: ranks.data_ranks]
        packed = ([examples[at] for at in members] for members in mine)
        scorer.micro_batches = [
            MicroBatch.of(one, scorer.model, ranks.torch_device) for one in packed
        ]
        scorer.scores = {}
        if ranks.stages > 1:
            self._run_pipelined(len(mine))
        else:
            self._run_sequentially(len(mine))

        firsts = [0, *accumulate(map(scorer.scoring.count, examples))]
        scores = torch.zeros(firsts[-1])
        for number, found in scorer.scores.items() if ranks.tp_rank == 0 else ():
            if rows := [row for at in mine[number] for row in range(firsts[at], firsts[at + 1])]:
                scores[rows] = found.cpu()
        return ranks.all_reduce(scores.to(ranks.torch_device)).cpu()

    def _run_sequentially(self, count: int) -> None:
        for number in range(count):
            if isinstance(self._scorer, FSDPModule):
                self._scorer.set_requires_all_reduce(number == count - 1)
            loss = self._scorer(number=torch.tensor(number))
            if torch.is_grad_enabled():
                loss.backward()

    def _run_pipelined(self, count: int) -> None:
        """A schedule is fixed to one count and size of micro-batches, so each step builds one."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        scorer, ranks, learns = self._scorer, self._ranks, torch.is_grad_enabled()
        shape = (scorer.most_tokens, scorer.stream_width)
        stream = torch.empty(shape, dtype=scorer.dtype, device="meta", requires_grad=learns)
        loss = torch.empty(1, device="meta", requires_grad=learns)
        stage = PipelineStage(
            *(scorer, ranks.stage, ranks.stages, ranks.torch_device),
            input_args=(stream,) if ranks.stage else (),
            output_args=(loss if ranks.is_last_stage else stream,),
            group=ranks.mesh.get_group("pp"),
        )
        numbers = torch.arange(count)
        if learns:
            schedule = Schedule1F1B(stage, count, lambda loss, _: loss.sum(), scale_grads=False)
            schedule.step(target=numbers, number=numbers)
        else:
            ScheduleGPipe(stage, count).step(number=numbers)

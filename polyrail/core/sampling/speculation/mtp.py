"""The model's own multi-token prediction (MTP) head as the drafter.

The head reads a position's final hidden state together with the token that follows it, and predicts
the token after that. It has KV tensors of its own, but uses the model's block tables. So it follows
the model through prefix hits, forks and preemption, and needs no scheduler.
"""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.graphs import Forwarded, Padding
from polyrail.core.execution.model_runner import CacheSize, ModelRunner
from polyrail.core.execution.records import ModelInput
from polyrail.core.sampling.inputs import SamplingInputBuilder
from polyrail.core.sampling.sampler import Sampler
from polyrail.core.sampling.speculation.drafter import Draft, Drafter
from polyrail.core.scheduling.sequence import Chunk, ScheduledStep, Sequence
from polyrail.errors import OptionError
from polyrail.models.batch import Batch
from polyrail.models.loading.loader import ModelSource
from polyrail.ops import dtype_name


def open_mtp_head(source: ModelSource) -> ModelSource:
    """Refuses a model that has no head, before any weights are downloaded."""
    with torch.device("meta"):
        head = source.model.make_mtp_head()
    if head is None:
        raise OptionError(
            f"{source.name} has no MTP head that Polyrail can run. "
            "Set speculate to ngram, or give a draft_model."
        )
    return source.with_model(head)


class MtpRunner(ModelRunner):
    """Runs a head, whose batches also hold the hidden states that it is `handed`."""

    def __init__(self, head: ModelSource, target: ModelRunner) -> None:
        options = replace(target.options, dtype=dtype_name(target.dtype), pp=1)
        super().__init__(head, target.device, options)

    def allocate_cache(self, wanted: CacheSize, steps_as_for: CacheSize | None = None) -> None:
        super().allocate_cache(wanted, steps_as_for)
        shape, on = (self._max_rows, self.model.head.op.in_features), self.device.torch_device
        self._handed = torch.zeros(shape, dtype=self.registry.activation_dtype, device=on)

    def forward_from(self, hidden: Tensor, step: ModelInput) -> Tensor:
        self._handed[: len(hidden)] = hidden
        return self.forward(step).hidden

    def _build_batch(self, step: ModelInput, padding: Padding) -> Batch:
        batch = super()._build_batch(step, padding)
        batch.handed = self._handed[: len(batch.ids)]
        return batch


class MtpDrafter(Drafter):
    def __init__(self, runner: MtpRunner) -> None:
        self._runner, self._sampling = runner, SamplingInputBuilder()
        self._sampler = Sampler(runner.registry, runner.graphs)
        self._latest: WeakKeyDictionary[Sequence, tuple[int, Tensor]] = WeakKeyDictionary()
        """The head's output that predicts a sequence's next token, with the sequence's length."""

    def observe(self, step: ScheduledStep, model_input: ModelInput, hidden: Tensor) -> None:
        """Runs the head over the same rows. Those of rejected drafts are overwritten later."""
        next_ids, last_rows = model_input.token_ids.copy(), {}
        for (_, sequence, start, _), first, end in zip(
            step.chunks, model_input.query_starts, model_input.query_starts[1:], strict=False
        ):
            following = sequence.tokens[start + 1 : start + 1 + end - first]
            next_ids[first : first + len(following)] = following
            if following and start + 1 + len(following) == len(sequence.tokens):
                last_rows[sequence] = first + len(following) - 1
        shifted = replace(model_input, token_ids=next_ids, sampling=None, beams=None)
        outputs = self._runner.forward_from(hidden, shifted)
        for sequence, row in last_rows.items():
            self._latest[sequence] = len(sequence.tokens), outputs[row].clone()

    def offer(self, draft: Draft, wanted: int) -> int:
        sequence = draft.state.sequence
        length, _ = self._latest.get(sequence, (0, None))
        # The step that is being planned may yet compute the KV that a draft would attend to.
        is_ready = length == len(sequence.tokens) == sequence.num_computed + 1
        return wanted if is_ready else 0

    def propose(self, drafts: list[Draft]) -> None:
        if not drafts:
            return
        hidden = torch.stack([self._latest[draft.state.sequence][1] for draft in drafts])
        while rows := self._extend(drafts, hidden):
            drafts = [drafts[row] for row in rows]
            step = ScheduledStep([_latest_token(draft) for draft in drafts])
            hidden = self._runner.forward_from(
                hidden[rows], flatten_step(step, self._runner.cache_config)
            )

    def _extend(self, drafts: list[Draft], hidden: Tensor) -> list[int]:
        """Adds a token to each draft, and returns the rows of those that want more."""
        step = ModelInput([], [], [], [], [], logit_rows=list(range(len(drafts))))
        # With the request's own settings and random numbers, so that head and model agree more.
        step.sampling = self._sampling.build([(one.state, tuple(one.tokens)) for one in drafts])
        head = partial(self._runner.logits, Forwarded(hidden))
        tokens = self._sampler(step, head, None).result().token_ids
        return [row for row, draft in enumerate(drafts) if draft.add(tokens[row])]


def _latest_token(draft: Draft) -> Chunk:
    """The head reads each token one position before the model does."""
    own = draft.state.sequence
    shifted = Sequence(own.tokens[1:] + draft.tokens, block_tables=own.block_tables)
    return Chunk(draft.group, shifted, len(shifted.tokens) - 1, len(shifted.tokens))

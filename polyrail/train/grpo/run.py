"""A GRPO run: each step samples, rewards and learns, and then sends the new weights back."""

import logging
import time
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from polyrail import Output, ops
from polyrail.train import output
from polyrail.train.batches import MicroBatch
from polyrail.train.data import max_length
from polyrail.train.data.examples import Example
from polyrail.train.data.prompts import Prompt
from polyrail.train.grpo.objective import Grpo, Rollout, rollouts_of
from polyrail.train.grpo.rewards import RewardError, Rewards
from polyrail.train.grpo.sampler import Sampler
from polyrail.train.metrics import Figures, StepLog
from polyrail.train.model import compute_dtype, load_for_serving
from polyrail.train.optimizer import learning_rate
from polyrail.train.param_shards import whole_parameters
from polyrail.train.run import Run
from polyrail.train.scoring import TokenScores
from polyrail.train.serving_kernels import ServingKernels

logger = logging.getLogger(__name__)


class Group(NamedTuple):
    """The answers to one prompt."""

    answers: list[Output]
    rewards: list[float]
    by_reward: dict[str, list[float | None]]


class GrpoRun(Run):
    headline = "reward"
    sampler: Sampler | None = None
    _rewards: Rewards | None = None

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()
        if self._rewards:
            self._rewards.close()

    def step(self, step: int) -> Figures:
        began, settings = time.perf_counter(), self._settings
        prompts = cast(list[Prompt], self.order.examples(step))
        groups = self._sample(prompts, step, settings.num_generations, settings.temperature)
        self._log_samples(step, prompts[0], groups[0])
        self.rollouts = self._rollouts(prompts, groups)
        examples = cast(list[Example], self.rollouts)
        rate = learning_rate(step, self.steps, self._peak, settings)
        updates: list[Figures] = []
        for iteration in range(settings.num_iterations):
            scores = self.passes.learn(examples, self._objective)
            updates.append(self._figures(scores, examples, f"of step {step}"))
            if iteration == 0:
                mismatch = self._keep_first_scores(scores)
            number = (step - 1) * settings.num_iterations + iteration + 1
            self.optimizer.update(number, rate, updates[-1]["grad_norm"])
            self._weights_changed()
        figures = {
            **_reward_figures(groups),
            "kl": cast(float, None),  # Without a KL term, no reference model scores the samples.
            **{name: float(np.mean([one[name] for one in updates])) for name in updates[0]},
            "logprob_mismatch": mismatch,
            "learning_rate": rate,
        }
        return self._step_record(step, examples, figures, began)

    def _serving_kernels(self) -> ServingKernels | None:
        settings, ranks = self._settings, self._ranks
        self._rewards = Rewards(settings.reward, settings.reward_weights)
        self._dtype = compute_dtype(settings.engine.dtype, ranks)
        length = max_length(settings, self._plan.source.model)
        self.sampler = Sampler(settings, ranks, self._dtype, length)
        is_whole = settings.tp * settings.pp == 1
        fits = is_whole and self.sampler.kernels.fits(self._plan.source.model)
        return self.sampler.kernels if fits else None

    def _prepare_objective(self) -> None:
        assert self.sampler is not None
        settings, kernels = self._settings, self.sampler.kernels
        self._objective = Grpo(settings.clip_epsilon, settings.kl_beta)
        self._scoring = TokenScores(kernels.registry.bind(ops.LogProbs()), settings.temperature)
        self._scorer.scoring = self._scoring
        # Outside a step that names the adapter, the sampler's model is the untrained one.
        self._reference = kernels.served
        if settings.kl_beta and not settings.lora_rank:
            self._reference = load_for_serving(settings, self._ranks, self._dtype).served
        self._has_warned = False
        self._samples: StepLog | None = None

    def _weights_changed(self) -> None:
        assert self.sampler is not None
        self.sampler.receive(whole_parameters(self.shards, self._ranks))

    def _sample(
        self, prompts: list[Prompt], step: int, count: int, temperature: float
    ) -> list[Group]:
        """The ranks divide the prompts. A prompt's seed does not depend on who takes it."""
        assert self.sampler is not None
        assert self._rewards is not None
        ranks, share = self._ranks, slice(self._ranks.rank, None, self._ranks.world_size)
        seeds = np.random.SeedSequence([self._settings.seed, step]).generate_state(len(prompts))
        ids = [prompt.rows[0].ids for prompt in prompts[share]]
        sampled = self.sampler.sample(ids, seeds[share].tolist(), count, temperature)
        mine: list[Group] | RewardError
        try:
            mine = [
                Group(answers, *self._rewards(prompt, answers, step, self.steps))
                for prompt, answers in zip(prompts[share], sampled, strict=True)
            ]
        except RewardError as error:
            mine = error
        groups: list[Any] = [None] * len(prompts)
        for rank, theirs in enumerate(ranks.all_gather(mine)):
            if isinstance(theirs, RewardError):
                raise RewardError(
                    f"{theirs} The run has stopped. {self._what_is_kept()}"
                ) from theirs
            groups[rank :: ranks.world_size] = theirs
        return groups

    def _rollouts(self, prompts: list[Prompt], groups: list[Group]) -> list[Rollout]:
        most, ranks = self._settings.micro_batch_tokens, self._ranks
        rollouts = [
            rollout
            for prompt, group in zip(prompts, groups, strict=True)
            for rollout in rollouts_of(prompt.rows[0].ids, group.answers, group.rewards, most)
        ]
        if self._settings.kl_beta:
            mine = list(map(self._score_reference, rollouts[ranks.rank :: ranks.world_size]))
            for rank, theirs in enumerate(ranks.all_gather(mine)):
                for rollout, scores in zip(rollouts[rank :: ranks.world_size], theirs, strict=True):
                    rollout.reference = scores
        return rollouts

    @torch.no_grad()
    def _score_reference(self, rollout: Rollout) -> torch.Tensor:
        model = self._reference
        micro = MicroBatch.of([rollout], model, self._ranks.torch_device)
        logits = model.logits(model(micro.batch)[micro.scored])
        return TokenScores.apart(self._scoring(logits, micro))[1].cpu()

    def _keep_first_scores(self, scores: torch.Tensor) -> float:
        """Returns the largest difference between the trainer's and the sampler's."""
        sizes = list(map(self._scoring.count, self.rollouts))
        for rollout, its_scores in zip(self.rollouts, scores.split(sizes), strict=True):
            rollout.before = its_scores
        sampled = torch.cat([rollout.sampled for rollout in self.rollouts])
        mismatch = float((TokenScores.apart(scores)[0] - sampled).abs().max())
        if mismatch and not self._has_warned:
            logger.warning(
                "With this device, layout and model, the trainer's log-probabilities differ from "
                "the sampler's, by up to %.2g so far. Importance weights correct for that.",
                mismatch,
            )
            self._has_warned = True
        return mismatch

    def _check_weights(self, step: int) -> None:
        self._learn(cast(list[Example], self.rollouts), f"after step {step}")
        self.optimizer.zero_grad()

    def _evaluate(self, step: int) -> None:
        """Rewards the greedy answer to each held-out prompt."""
        if self._held_out:
            prompts = [cast(Prompt, self._held_out[at]) for at in range(len(self._held_out))]
            figures = _reward_figures(self._sample(prompts, step, count=1, temperature=0))
            self._record({"step": step} | {f"eval_{name}": x for name, x in figures.items()})

    def _log_samples(self, step: int, prompt: Prompt, group: Group) -> None:
        if self._metrics is None:
            return
        self._samples = self._samples or StepLog(self._output.folder / output.SAMPLES, step - 1)
        texts = [answer.text for answer in group.answers]
        self._samples.add(
            {"step": step, "prompt": prompt.written, "completions": texts, "rewards": group.rewards}
        )


def _reward_figures(groups: list[Group]) -> Figures:
    rewards = np.array([group.rewards for group in groups])
    answers = [answer for group in groups for answer in group.answers]
    figures = {"reward": float(rewards.mean())}
    if rewards.shape[1] > 1:
        figures["reward_std"] = float(rewards.std(axis=1, ddof=1).mean())
    for name in groups[0].by_reward if len(groups[0].by_reward) > 1 else ():
        if given := [x for group in groups for x in group.by_reward[name] if x is not None]:
            figures[f"reward/{name}"] = float(np.mean(given))
    figures["completion_length"] = float(np.mean([len(one.token_ids) for one in answers]))
    figures["truncated"] = float(np.mean([one.finish_reason == "length" for one in answers]))
    return figures

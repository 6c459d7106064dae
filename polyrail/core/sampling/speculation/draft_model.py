"""A smaller model as the drafter, with a scheduler and a KV cache of its own.

It reads a sequence only when a draft is wanted, so it costs nothing while drafts are paused.
"""

from dataclasses import dataclass, field, replace
from math import ceil

from polyrail.core.execution.executor import Executor
from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.sampling.inputs import SamplingInputBuilder
from polyrail.core.sampling.sampler import Sampler
from polyrail.core.sampling.speculation.drafter import Draft, Drafter
from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import (
    Chunk,
    ScheduledStep,
    Sequence,
    SequenceGroup,
    count_matching,
)
from polyrail.errors import OptionError
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.loading.loader import ModelSource
from polyrail.text.tokenizer import Tokenizer

COMPARED_TOKENS = 1000


def check_draft(
    draft: ModelSource, its_tokenizer: Tokenizer | None, target: ModelSource, ours: Tokenizer | None
) -> None:
    """Refuses a draft model that does not suit the target, before any weights are downloaded."""
    models, size = (draft.model, target.model), target.model.vocab_size
    ids = range(0, size, ceil(size / COMPARED_TOKENS))
    if draft.model.vocab_size != size:
        reason = f"its vocabulary has {draft.model.vocab_size} tokens, not {size}"
    elif ours and its_tokenizer and ours.decode(ids) != its_tokenizer.decode(ids):
        reason = "its vocabulary gives the same ids to other tokens"
    elif len({isinstance(model, EncoderDecoder) for model in models}) > 1:
        reason = "only one of them is an encoder-decoder"
    elif any(block[0].op.prefixed for model in models for block in model.cached_layers()):
        reason = "a prefix LM neither drafts nor takes a draft model"
    else:
        return
    raise OptionError(
        f"{draft.name} cannot be the draft_model of {target.name}: {reason}. "
        "Use a smaller model of the same kind with the same tokenizer, or set speculate to ngram."
    )


def load_draft_model(draft: ModelSource, target: ModelRunner) -> ModelRunner:
    context, options = target.context_length, target.options
    if not draft.model.extrapolates:
        context = min(context, draft.model.context_length)
    quantization = None if draft.quantization else options.quantization
    options = replace(options, max_model_len=context, quantization=quantization)
    return ModelRunner(draft, target.device, options)


@dataclass(eq=False)
class DraftSequence:
    """The draft model's copy of one of the target's sequences."""

    group: SequenceGroup
    sequence: Sequence
    lookahead: list[int] = field(default_factory=list)
    """Draft tokens whose KV follows that of the sequence, uncommitted."""


Drafts = dict[DraftSequence, Draft]


class DraftModel(Drafter):
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, options = runner, runner.options
        self._executor = Executor(runner, Sampler(runner.registry, runner.graphs))
        self._sampling = SamplingInputBuilder()
        cache = CacheManager(runner.cache_config, options.prefix_caching)
        self._scheduler = Scheduler(cache, options.max_batch_size, runner.max_batch_tokens)
        self._mirrors: dict[Sequence, DraftSequence] = {}

    def offer(self, draft: Draft, wanted: int) -> int:
        context, config = self._runner.context_length, self._runner.cache_config
        length, source = len(draft.state.sequence.tokens), len(draft.group.prompt.source)
        if source > context or config.blocks_needed(length, source=source) > config.num_blocks:
            return 0
        return min(wanted, context - length - 1)

    def propose(self, drafts: list[Draft]) -> None:
        if not drafts:
            return
        scheduler = self._scheduler
        for ended in [target for target in self._mirrors if not target.block_tables]:
            scheduler.remove(self._mirrors.pop(ended).group)
        mirrors = {self._mirror(draft): draft for draft in drafts}

        # One step reads the new tokens. A mirror that is far behind gets no draft until later.
        if (step := scheduler.schedule()).chunks:
            caught_up = {one for _, one, _, end in step.chunks if end == len(one.tokens)}
            ready = {one: draft for one, draft in mirrors.items() if one.sequence in caught_up}
            ready = self._run(step, ready)
            scheduler.commit(step)
            while ready := {one: its for one, its in ready.items() if self._has_slot(one, its)}:
                ready = self._run(self._lookahead_step(ready), ready)
        for mirror in self._mirrors.values():
            if not mirror.group.is_running:  # it was preempted
                mirror.lookahead = []

    def _mirror(self, draft: Draft) -> DraftSequence:
        target = draft.state.sequence
        if (mirror := self._mirrors.get(target)) is None:
            prompt = self._runner.model.layout(draft.prompt.ids, draft.prompt.annotations)
            group = SequenceGroup([sequence := Sequence([])], prompt)
            mirror = self._mirrors[target] = DraftSequence(group, sequence)
            self._scheduler.add(group)
        new_tokens = target.tokens[len(mirror.sequence.tokens) :]
        mirror.sequence.tokens += new_tokens
        if mirror.group.is_running:  # the last token must run again, to give logits
            accepted = count_matching(mirror.lookahead, new_tokens[:-1])
            self._scheduler.commit_accepted(mirror.group, mirror.sequence, accepted)
        mirror.lookahead = []
        return mirror

    def _has_slot(self, mirror: DraftSequence, draft: Draft) -> bool:
        wanted = len(draft.tokens)
        return self._scheduler.cache.allocate_lookahead(mirror.sequence, wanted) == wanted

    def _lookahead_step(self, ready: Drafts) -> ScheduledStep:
        """Reads each draft's latest token, which does not join the mirror's own tokens."""
        step = ScheduledStep(num_tokens=len(ready))
        for mirror, draft in ready.items():
            mirror.lookahead = draft.tokens.copy()
            own = mirror.sequence
            longer = Sequence(
                own.tokens + draft.tokens, block_tables=own.block_tables, states=own.states
            )
            end = len(longer.tokens)
            step.chunks.append(Chunk(mirror.group, longer, end - 1, end))
        return step

    def _run(self, step: ScheduledStep, ready: Drafts) -> Drafts:
        """Samples a token for each of `ready`, and returns those whose drafts want more."""
        model_input = flatten_step(step, self._runner.cache_config)
        model_input.has_drafts = step.num_tokens <= self._runner.device.cheap_rows
        if ready:
            ends = zip(step.chunks, model_input.query_starts[1:], strict=True)
            last_rows = {chunk.group: end - 1 for chunk, end in ends}
            model_input.logit_rows = [last_rows[mirror.group] for mirror in ready]
            # With the request's own settings and random numbers, so that the two models agree more.
            rows = [(draft.state, tuple(draft.tokens)) for draft in ready.values()]
            model_input.sampling = self._sampling.build(rows)
        tokens = self._executor.submit(model_input).result().token_ids
        sampled = zip(ready.items(), tokens, strict=True)
        return {mirror: draft for (mirror, draft), token in sampled if draft.add(token)}

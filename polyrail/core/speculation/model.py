"""A smaller model as the drafter.

Its KV cache has the same block ids as the target's, so the scheduler's tables serve both. It reads
a sequence only when a draft is wanted, and so costs nothing while the sequence has backed off.
"""

from dataclasses import dataclass, field, replace
from math import ceil
from weakref import WeakKeyDictionary

from polyrail.core.options import EngineOptions
from polyrail.core.runner import Runner
from polyrail.core.sampler import Sampler
from polyrail.core.sequence import Chunk, Group, Sequence, Step
from polyrail.core.speculation.drafter import Draft, Drafter
from polyrail.errors import OptionError
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.loading.loader import ModelSource
from polyrail.text.tokenizer import Tokenizer

COMPARED_TOKENS = 1000


def check_draft(
    draft: ModelSource, its_tokenizer: Tokenizer | None, target: ModelSource, ours: Tokenizer | None
) -> None:
    """Needs no weights."""
    models, size = (draft.model, target.model), target.model.vocab_size
    ids = range(0, size, ceil(size / COMPARED_TOKENS))
    if draft.model.vocab_size != size:
        reason = f"its vocabulary has {draft.model.vocab_size} tokens, not {size}"
    elif ours and its_tokenizer and ours.decode(ids) != its_tokenizer.decode(ids):
        reason = "its vocabulary gives the same ids to other tokens"
    elif len({isinstance(model, EncoderDecoder) for model in models}) > 1:
        reason = "only one of them is an encoder-decoder"
    elif any(model.cached_layers()[0][0].op.prefixed for model in models):
        reason = "a prefix LM neither drafts nor takes a draft model"
    else:
        return
    raise OptionError(
        f"{draft.name} cannot be the draft_model of {target.name}: {reason}. "
        "Use a smaller model of the same kind with the same tokenizer, or set speculate to ngram."
    )


def draft_runner(draft: ModelSource, target: Runner, options: EngineOptions) -> Runner:
    context = target.context_length
    if not draft.model.extrapolates:
        context = min(context, draft.model.context_length)
    rounding = None if draft.format else options.quantization
    options = replace(options, max_model_len=context, quantization=rounding)
    return Runner(draft, target.device, options, target.block_size)


@dataclass
class Reading:
    """What the draft model has read of a group since it was admitted."""

    group: Group
    """With the draft model's own layout, and no sequences."""
    computed: dict[Sequence, int] = field(default_factory=dict)


class DraftModel(Drafter):
    def __init__(self, runner: Runner, max_tokens: int) -> None:
        self._runner, self._max_tokens = runner, max_tokens
        self._sampler = Sampler(runner.registry, runner.device)
        self._readings: WeakKeyDictionary[Group, Reading] = WeakKeyDictionary()
        self._key_of: dict[int, bytes] = {}
        """What its full blocks hold. A prefix hit for the target need not be one here."""

    def admitted(self, group: Group) -> None:
        self._readings.pop(group, None)

    def verified(self, draft: Draft) -> None:
        sequence = draft.choice.sequence
        if (reading := self._readings.get(draft.group)) and sequence in reading.computed:
            reading.computed[sequence] = min(reading.computed[sequence], len(sequence.tokens))

    def offer(self, draft: Draft, wanted: int) -> int:
        context = self._runner.context_length
        if len(draft.group.layout.source) > context:
            return 0
        return min(wanted, context - len(draft.choice.sequence.tokens) - 1)

    def fill(self, drafts: list[Draft]) -> None:
        while drafts:
            step, ready = Step(), {}
            for draft in drafts:
                if step.load < self._max_tokens and self._catch_up(draft, step):
                    ready[step.tokens - 1] = draft
            step.recurs = step.tokens <= self._runner.device.cheap_rows
            hidden = self._runner.forward(step)
            if not ready:
                return
            # With the request's own settings and random numbers, so that the two models agree more.
            choices = [draft.last.supposing() for draft in ready.values()]
            tokens = self._sampler.choose(self._runner.logits(hidden, list(ready)), choices)
            drafts = [
                one for one, token in zip(ready.values(), tokens, strict=True) if one.add(token)
            ]

    def _catch_up(self, draft: Draft, step: Step) -> bool:
        """Puts in the step what fits of the unread tokens, and says whether that is all of them."""
        size, budget = self._runner.block_size, self._max_tokens - step.load
        reading = self._readings.get(draft.group) or self._begin(draft, step)
        known, guessed = draft.choice.sequence, draft.last.sequence
        start, length = reading.computed.get(known, 0), len(guessed.tokens)

        def key(index: int) -> bytes:
            return draft.group.key(known, index, size)

        settled = (len(known.tokens) - 1) // size  # blocks with no guess, and not the last token
        while (at := start // size) < settled and self._key_of.get(known.blocks[at]) == key(at):
            start = (at + 1) * size
        end = reading.computed[known] = min(length, start + budget)
        for index in range(start // size, ceil(end / size)):
            self._key_of.pop(known.blocks[index], None)
        # A block that a guess or the last token filled gets its name once that is settled.
        for index in range(max(start // size - 1, 0), min(end // size, settled)):
            self._key_of[known.blocks[index]] = key(index)
        step.chunks.append(Chunk(reading.group, guessed, start, end))
        step.tokens += end - start
        return end == length

    def _begin(self, draft: Draft, step: Step) -> Reading:
        layout = self._runner.model.layout(draft.request.prompt, draft.request.annotations)
        group = Group([], layout, cross_blocks=draft.group.cross_blocks)
        if layout.source:
            step.to_encode.append(group)
            for block in group.cross_blocks:
                self._key_of.pop(block, None)
        self._readings[draft.group] = Reading(group)
        return self._readings[draft.group]

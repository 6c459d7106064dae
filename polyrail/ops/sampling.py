"""From logits to tokens. Logits are [rows, vocabulary], and every row has settings of its own."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from polyrail.ops.base import Op

NO_TOKEN = -1


@dataclass(frozen=True, kw_only=True)
class EditLogits(Op):
    """Applies logit biases, penalties and bans, as a sparse list of distinct (row, token) edits."""

    name = "edit_logits"

    def __call__(self, logits: Tensor, places: Tensor, edits: Tensor) -> Tensor:
        """`places` is [edits, 2]. `edits` is float32 [edits, 3]: (bias, repetition, penalty).

        The bias is added; the result is divided by the repetition factor, or multiplied if it is
        negative; the penalty is subtracted. An infinite penalty is a ban.
        """
        rows, tokens = places.long().unbind(-1)
        bias, repetition, penalty = edits.unbind(-1)
        biased = logits[rows, tokens].float() + bias
        edited = torch.where(biased < 0, biased * repetition, biased / repetition) - penalty
        return logits.index_put((rows, tokens), edited.to(logits.dtype))


@dataclass(frozen=True, kw_only=True)
class ApplyPenalties(Op):
    """Repetition, presence and frequency penalties, from token counts that stay on the device.

    `counts` is float32 [slots, vocabulary], with a slot for each sequence that has a penalty. An
    entry is twice the number of times that the token is in the output, plus 1 if it is in the
    prompt.
    """

    name = "apply_penalties"
    wants_kernel = False  # plugins that are older than this op should not start to warn
    settings_dtype: ClassVar[torch.dtype] = torch.float32
    """A kernel may ask for float64, to round a penalty only once."""

    def copy_counts(self, counts: Tensor, copies: Tensor) -> None:
        """`copies` is [copies, 2]: (source slot, target slot). A source of -1 clears the target.

        No slot is both a source and a target.
        """
        sources, targets = copies.long().unbind(-1)
        copied = counts.index_select(0, sources.clamp(min=0)).masked_fill(sources[:, None] < 0, 0)
        counts.index_copy_(0, targets, copied)

    def add_counts(self, counts: Tensor, additions: Tensor) -> None:
        """`additions` is [additions, 3]: (slot, token, amount). An entry may be named twice."""
        slots, tokens, amounts = additions.long().unbind(-1)
        counts.view(-1).index_add_(0, slots * counts.shape[1] + tokens, amounts.float())

    def __call__(self, logits: Tensor, counts: Tensor, settings: Tensor) -> Tensor:
        """`settings` is [rows, 4]: (slot, repetition, presence, frequency).

        A token that was seen is divided by the repetition penalty, or multiplied if its logit is
        negative. A token of the output then loses `presence + frequency * count`.
        """
        slots, repetition, presence, frequency = settings[:, :, None].unbind(1)
        entries, scores = counts.index_select(0, slots[:, 0].long()), logits.float()
        repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
        penalty = (presence + frequency * (entries / 2).floor()) * (entries >= 2)
        return (torch.where(entries > 0, repeated, scores) - penalty).to(logits.dtype)


@dataclass(frozen=True, kw_only=True)
class Sample(Op):
    """Draws a token from each row. The caller supplies the randomness, so the op has no state."""

    name = "sample"

    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        """`settings` is float32 [rows, 5]: (temperature, top_k, top_p, min_p, uniform).

        Temperature 0 takes the first best token. Otherwise top-k (0 is off), top-p and min-p apply
        in that order, each keeping all tokens that tie with its last one. The token is the first,
        in order of id, whose cumulative probability exceeds `uniform`. A row whose maximum is not
        finite, or that holds a NaN, gives `NO_TOKEN`.
        """
        logits = logits.float()
        temperature, top_k, top_p, min_p, uniform = settings[:, :, None].unbind(1)
        best, greedy = logits.max(-1, keepdim=True)
        divisor = torch.where(temperature > 0, temperature, 1)
        last = logits.shape[1] - 1

        ranked = logits.sort(-1, descending=True).values
        kth = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        mass = (((ranked - best) / divisor).exp() * (ranked >= kth)).cumsum(-1)
        nucleus = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        floor = torch.where(top_p < 1, ranked.gather(1, nucleus), kth)

        weights = ((logits - best) / divisor).exp()
        cumulative = (weights * ((logits >= floor) & (weights >= min_p))).cumsum(-1)
        drawn = (cumulative <= uniform * cumulative[:, -1:]).sum(-1, keepdim=True)
        tokens = torch.where(temperature > 0, drawn, greedy)
        return torch.where(best.isfinite(), tokens, NO_TOKEN).squeeze(1).int()


@dataclass(frozen=True, kw_only=True)
class Argmax(Op):
    """What `Sample` gives at temperature 0. It serves the steps in which every row is greedy."""

    name = "argmax"
    wants_kernel = False  # the reference is a single pass over the logits

    def __call__(self, logits: Tensor) -> Tensor:
        best, tokens = logits.max(-1)
        return torch.where(best.isfinite(), tokens, NO_TOKEN).int()


@dataclass(frozen=True, kw_only=True)
class LogProbs(Op):
    """Log-softmax, reported only for one given token and the `k` best tokens of each row."""

    name = "log_probs"

    def __call__(self, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Float32 [rows] for `tokens`; then ids and float32 values, [rows, k], best first."""
        log_probs = logits.float().log_softmax(-1)
        top = log_probs.topk(k)
        return log_probs.gather(1, tokens[:, None].long()).squeeze(1), top.indices.int(), top.values


@dataclass(frozen=True, kw_only=True)
class LogSoftmax(Op):
    """Log-softmax over whole rows, for beam search, which edits and ranks log-probabilities."""

    name = "log_softmax"

    def __call__(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """`temperatures` is float32 [rows], all above 0. The result is float32."""
        return (logits.float() / temperatures[:, None]).log_softmax(-1)


@dataclass(frozen=True, kw_only=True)
class TopK(Op):
    """The `k` best of each row. A NaN counts as the best, and ties come in any order."""

    name = "top_k"

    def __call__(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Float32 [rows, vocabulary] -> ids and float32 values, [rows, k], best first."""
        top = scores.topk(k)
        return top.indices.int(), top.values

"""Puts our paged attention behind transformers' attention interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.general.refusal import UnsupportedError
from polyrail.models.layers.basic import Attention, SharedKVAttention

RUNNING, TRACING = "polyrail", "polyrail_trace"
"""Only the second has a mask function, so that transformers spends no time on masks in a step."""
KNOWN_TENSOR_ARGUMENTS = {"cache_position", "position_ids", "s_aux"}

Attend = Callable[..., Tensor]
"""Takes q, k and v as [1, heads, tokens, size], and returns [1, tokens, heads, size]."""

# Not every module passes its keyword arguments on, so a step cannot travel as one.
_current: ContextVar[Attend] = ContextVar("attend")


def use_implementation(module: nn.Module, name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _dispatch)
    AttentionMaskInterface.register(TRACING, _describe_mask)
    for part in module.modules():
        if hasattr(config := getattr(part, "config", None), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def paged(layers: Sequence[Attention], batch: Batch) -> Attend:
    """Serves one forward pass. Calls are told apart by their order, since a module may loop."""
    remaining = iter(layers)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, **_: Any) -> Tensor:
        layer = next(remaining)
        op = layer.op
        if isinstance(layer, SharedKVAttention):
            out = layer.forward(_rows(q, op), None, batch)
        else:
            out = layer.forward(_rows(q, op), _rows(k, op), _rows(v, op), None, batch)
        return out.view(1, -1, op.heads, op.head_dim)[..., : v.shape[-1]].to(q.dtype)

    return attend


@dataclass
class AttentionTracer:
    """Stands in for attention in a trial pass, and makes one of our layers for each call."""

    num_tokens: int
    context_length: int
    layers: list[Attention] = field(default_factory=list)
    _sources: list[tuple[Tensor, Tensor, Attention]] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Tensor:
        if any((x.shape[0], x.shape[2]) != (1, self.num_tokens) for x in (q, k, v)):
            raise UnsupportedError("its attention does not have one query and one key a token")
        for name, value in given.items():
            if isinstance(value, Tensor) and name not in KNOWN_TENSOR_ARGUMENTS:
                raise UnsupportedError(f"its attention takes a {name}")
        if not isinstance(mask, _Mask):
            raise UnsupportedError("its attention mask is not one of transformers' causal masks")
        scale, sinks = given.get("scaling"), given.get("s_aux")
        op = ops.Attention(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=max(k.shape[-1], v.shape[-1]),
            scale=q.shape[-1] ** -0.5 if scale is None else float(scale),
            window=mask.window(self.context_length),
            soft_cap=given.get("softcap"),
            has_sinks=sinks is not None,
        )
        self.layers.append(self._layer(op, k, v, sinks))
        return v.new_zeros(1, self.num_tokens, op.heads, v.shape[-1])

    def _layer(self, op: ops.Attention, k: Tensor, v: Tensor, sinks: Tensor | None) -> Attention:
        for its_k, its_v, source in self._sources:
            if its_k is k and its_v is v and source.op == op and sinks is None:
                return SharedKVAttention(source)
        layer = Attention(op)
        if sinks is not None:
            layer.sinks = nn.Parameter(sinks.float().reshape(op.heads), requires_grad=False)
        self._sources.append((k, v, layer))
        return layer


@dataclass
class _Mask:
    """Stands in for a mask. Its function tells whether a query sees a key, at any position."""

    function: Callable[..., Tensor]

    def window(self, context_length: int) -> int | None:
        """Probes the whole context, since a short pass reaches neither a window nor a chunk."""
        keys, zero, last = torch.arange(context_length), torch.tensor(0), context_length - 1

        def seen_by(query: int) -> Tensor:
            with _LastEntryRepeats():
                seen = self.function(zero, zero, torch.tensor(query), keys)
            return seen.expand_as(keys)

        window = int(seen_by(last).sum())
        for query in {0, 1, last // 2, last - 1, last}:
            if not torch.equal(seen_by(query), (keys <= query) & (keys > query - window)):
                raise UnsupportedError("its attention is neither causal nor a sliding window")
        return window if window < context_length else None


class _LastEntryRepeats(TorchFunctionMode):
    """A mask may look up which image a token is in. Later tokens are text, as the last one is."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "__getitem__" and args[0].ndim == 2 and isinstance(args[1], tuple):
            table, (sequence, tokens) = args
            return table[sequence, tokens.clamp(max=table.shape[1] - 1)]
        return func(*args, **(kwargs or {}))


def _describe_mask(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> _Mask:
    return _Mask(mask_function)


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **given: Any,
) -> tuple[Tensor, None]:
    return _current.get()(query, key, value, attention_mask, **given), None


def _rows(x: Tensor, op: ops.Attention) -> Tensor:
    """Our keys and values have one size, and zeros added to the narrower ones change nothing."""
    if short := op.head_dim - x.shape[-1]:
        x = functional.pad(x, (0, short))
    return x.transpose(1, 2).reshape(x.shape[2], -1).contiguous().to(op.activation_dtype)

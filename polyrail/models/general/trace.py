"""A trial pass of a few tokens, which finds out what a module does with text."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from polyrail.models.general.attention import (
    RUNNING,
    TRACING,
    AttentionTracer,
    attending_with,
    use_implementation,
)
from polyrail.models.general.modules import head_of
from polyrail.models.general.refusal import UnsupportedError
from polyrail.models.layers.basic import Attention, Scale

NUM_TOKENS = 2
SMALL_LOGIT, HUGE_LOGIT = 2.0**-12, 2.0**60


@dataclass
class Trace:
    attention: list[Attention]
    """A layer for each call of the attention interface, in order."""
    arguments: dict[nn.Module, list[Any]]
    """The modules that were called, each with its arguments."""
    logit_scale: Scale
    """What the module does to the output of its head."""


def trace(module: Any, context_length: int) -> Trace:
    """Leaves the module on our attention function."""
    arguments: dict[nn.Module, list[Any]] = {}

    def record(called: nn.Module, args: Any, kwargs: Any) -> None:
        arguments[called] = [*args, *kwargs.values()]

    def probe(head: nn.Module, args: Any, logits: Tensor) -> Tensor:
        return torch.tensor([SMALL_LOGIT, HUGE_LOGIT])[:, None].expand_as(logits).clone()

    tracer, ids = AttentionTracer(NUM_TOKENS, context_length), torch.arange(NUM_TOKENS)[None]
    use_implementation(module, TRACING)
    with ExitStack() as hooks, attending_with(tracer):
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(record, with_kwargs=True))
        hooks.enter_context(head_of(module).register_forward_hook(probe))
        output = module(input_ids=ids, position_ids=ids.clone(), use_cache=False, return_dict=True)
    use_implementation(module, RUNNING)
    if not tracer.layers:
        raise UnsupportedError("it does not use transformers' attention interface")
    # A factor and a soft cap are assumed here. The check refuses a module that does anything else.
    small, huge = output.logits[0, :, 0].tolist()
    soft_cap = huge if huge < HUGE_LOGIT**0.5 else None
    return Trace(tracer.layers, arguments, Scale(small / SMALL_LOGIT, soft_cap))

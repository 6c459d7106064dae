"""transformers' module as one of our decoders."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.general import check, modules, rules, tensors
from polyrail.models.general.attention import attending_with, paged
from polyrail.models.general.experts import is_experts, swap_experts
from polyrail.models.general.float32 import InFloat32
from polyrail.models.general.linear import (
    as_rows,
    is_linear,
    linear_layer,
    swap_embedding,
    swap_linear,
)
from polyrail.models.general.refusal import refusing
from polyrail.models.general.trace import Trace, trace
from polyrail.models.layers.basic import Layer

logger = logging.getLogger(__name__)


class GeneralDecoder(Decoder):
    """Runs a step's flat batch as one sequence with explicit positions, and no cache of its own.

    It is built from a config, and has no layers until `adopt` has seen the module with its weights.
    Its own modules are only our layers, so it is quantised and loaded as any other model is.
    """

    def __init__(self, config: Config) -> None:
        with refusing(config, "building its module"):
            their_config = modules.read_config(config)
            rules.check_config(their_config)
            module = modules.empty_module(their_config)
            rules.check_module(module)
            self._context = rules.context_of(their_config.get_text_config(decoder=True))
            vocab_size, width = modules.head_of(module).weight.shape
        with torch.device("meta"):
            super().__init__(Config({"vocab_size": vocab_size, "tie_word_embeddings": True}), width)
        self.config, self.context_length = config, self._context.length
        self.blocks, self.swapped = nn.ModuleList(), nn.ModuleList()
        self._modules_apart = [module]  # In a list, it does not become a submodule.

    @property
    def module(self) -> Any:
        return self._modules_apart[0]

    def adopt(self, module: Any, dtype: torch.dtype) -> None:
        """Puts our layers into a module that has its weights, and checks the result on the host.

        The check is in float32 on the references, so it is as strict for every device and dtype.
        """
        self._modules_apart = [module]
        with refusing(self.config, "its trial pass"):
            with InFloat32():
                self._expected = check.expected_logits(module, self.vocab_size)
                traced = trace(module, self.context_length)
            self._swap_layers(traced, dtype)
            with InFloat32():
                ours = check.paged_logits(self, torch.device("cpu"))
            is_mixture = any("expert" in path for path, _ in module.named_modules())
            how = "in a batch of chunks"
            check.compare(ours, self._expected, check.FLOAT32_TOLERANCE, is_mixture, how)

    def finish_loading(self, on: torch.device, is_quantized: bool) -> None:
        """Once our layers are loaded, moves the rest of the module to them, and checks it again."""
        op = self.head.op
        with refusing(self.config, "its first step on the device"):
            tensors.move(self.module, on, op.dtype, op.activation_dtype)
            tolerance = math.inf if is_quantized else check.DEVICE_TOLERANCE
            how = f"on the device in {ops.dtype_name(op.dtype)}"
            check.compare(check.paged_logits(self, on), self._expected, tolerance, True, how)
        del self._expected
        length, cause = self._context
        logger.warning(
            "%s runs on the general backend, as transformers' %s with Polyrail's attention and "
            "linear ops. Its bits may change with the load, and it has no graphs, tp, pp, LoRA or "
            "training.%s",
            self.config.values["model_type"],
            type(self.module).__name__,
            f" Its context is cut to {length} tokens, because {cause}." if cause else "",
        )

    def forward(self, batch: Batch) -> Tensor:
        ids, positions = batch.ids[None].long(), batch.positions[None].long()
        try:
            with attending_with(paged(self._attention, batch)), _sparing_cores(self.head.op, ids):
                self.module(input_ids=ids, position_ids=positions, use_cache=False)
        except _ReachedHead as reached:
            return as_rows(reached.args[0], self.head)
        raise AssertionError("The module never called its head.")

    def logits(self, hidden: Tensor) -> Tensor:
        return self.logit_scale.forward(self.head.forward(hidden))

    def _swap_layers(self, traced: Trace, dtype: torch.dtype) -> None:
        module, self._attention, self.logit_scale = (
            self.module,
            traced.attention,
            traced.logit_scale,
        )
        for layer in traced.attention:
            layer.op = replace(layer.op, block_size=check.BLOCK_SIZE)
        self.blocks.extend(traced.attention)
        head: Any = modules.head_of(module)
        head_weight, self.head = head.weight, linear_layer(head.weight, head.bias)
        for path, part in module.named_modules():
            # A layer that was not called may be one whose weight its parent reads.
            if part is head or part not in traced.arguments:
                continue
            layers: list[Layer[Any] | None] = []
            if is_experts(part):
                layers += swap_experts(part, traced.arguments[part])
            elif isinstance(part, nn.Embedding):
                layers = [swap_embedding(part, self.head if part.weight is head_weight else None)]
            elif is_linear(part) and part.weight.dtype == dtype:  # A wider one needs its precision.
                layers = [swap_linear(part, path)]
            self.swapped.extend(layer for layer in layers if layer is not None)
        tensors.release(head)
        head.forward = _stop_at_head
        tensors.release_towers(module, traced.arguments)
        rules.ignore_places_in_batch(module)


class _ReachedHead(Exception):  # noqa: N818
    """Carries the head's input out of the module. The runner wants logits for only some rows."""


def _stop_at_head(hidden: Tensor) -> NoReturn:
    raise _ReachedHead(hidden)


@contextmanager
def _sparing_cores(linear: ops.Op, ids: Tensor) -> Iterator[None]:
    """Keeps torch to one thread while kernels with threads of their own do the matmuls on the host.

    torch's idle threads spin after each of its small calls, on the cores that those kernels need.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not ids.is_cpu or linear.provider in ("reference", "torch"):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)

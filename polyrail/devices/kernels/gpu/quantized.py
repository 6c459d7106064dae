"""Ops on quantised weights: the memory-bound matmul for a few tokens, and row lookup."""

from collections.abc import Callable
from functools import cached_property
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.gpu.library import Argument
from polyrail.devices.kernels.gpu.toolchain import ELEMENTS
from polyrail.devices.kernels.gpu.wrappers import Kernel

MOST_TOKENS = {"triton": 8, "reference": 64}
"""The most tokens that this kernel takes, by the provider that takes larger batches.

The kernel does not use tensor cores, so it is slow on large batches.
"""
VECTOR_BYTES = 16


class QuantizedLinear(Kernel, ops.QuantizedLinear):
    def pack_weight(self, weight: ops.QuantizedWeight) -> ops.Packed:
        return packed_layout.pack(weight, self.quantization, self.dtype)

    def __call__(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        other, multiply = self._for_many
        if len(x) > MOST_TOKENS[other]:
            if other == "reference":
                weight = packed_layout.as_compact(weight, self.quantization, self.in_features)
            return multiply(x, weight, bias)
        parts = packed_layout.PackedWeight.of(weight, self.quantization)
        self.matrix(x, len(x), self.in_features)  # padding would hide a wrong width
        x, out = _in_whole_vectors(parts.ordered(x)), self.output(len(x), self.output_width)
        self.launch(
            "quantized_product",
            *self._described(parts),
            self.matrix(x, *x.shape),
            self.matrix(bias, self.out_features),
            self.matrix(out, *out.shape),
            get_args(ops.ActivationKind).index(self.activation.kind) if self.activation else -1,
        )
        return out

    def lookup(self, ids: Tensor, weight: ops.Packed) -> Tensor:
        parts = packed_layout.PackedWeight.of(weight, self.quantization)
        out = self.output(len(ids), self.in_features)
        self.launch(
            "quantized_lookup",
            *self._described(parts),
            self.matrix(ids, len(ids), dtype=torch.int32),
            self.matrix(parts.order, self.in_features, dtype=torch.int32),
            self.matrix(out, *out.shape),
        )
        return out

    def _described(self, parts: packed_layout.PackedWeight) -> tuple[Argument, ...]:
        of, rows, inputs = self.quantization, self.out_features, self.in_features
        return (
            self.matrix(
                parts.codes, rows, packed_layout.words_in_row(of, inputs), dtype=torch.int32
            ),
            self.matrix(parts.scales, rows, of.groups(inputs), dtype=parts.scales.dtype),
            self.matrix(parts.zeros, rows, of.groups(inputs), dtype=torch.uint8),
            list(ELEMENTS).index(parts.scales.dtype),
            of.bits,
            packed_layout.in_whole_runs(of.group_size),
        )

    @property
    def provider(self) -> str:
        """The provider for a few tokens, followed by the provider for many."""
        if self.unsupported():
            return self.target.toolchain
        return f"{self.target.toolchain}+{self._for_many[0]}"

    @cached_property
    def _for_many(self) -> tuple[str, Callable[..., Tensor]]:
        return self.fallback_for(ops.QuantizedLinear, "a quantised product of many tokens")


def _in_whole_vectors(x: Tensor) -> Tensor:
    """Pads and aligns the rows for vector loads. The shapes of real models need no copy."""
    short = -x.shape[1] % packed_layout.RUN
    if short or x.data_ptr() % VECTOR_BYTES or x.stride(0) * x.itemsize % VECTOR_BYTES:
        return functional.pad(x, (0, short)) if short else x.new_empty(x.shape).copy_(x)
    return x

"""Ops on quantised weights: the memory-bound matmul for a few tokens, and row lookup."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.gpu.compiler import ELEMENTS
from polyrail.devices.kernels.gpu.entry_points import BLOCK_THREADS, PRODUCT_THREADS, VECTOR_BYTES
from polyrail.devices.kernels.gpu.kernel import Kernel, ceil_div, next_power_of_two
from polyrail.devices.kernels.gpu.rowwise import FUNCTIONS

Multiply = Callable[[Tensor, ops.Packed, Tensor | None], Tensor]

TOKENS_IN_BLOCK = 4
"""The kernel reads the weights once for up to this many tokens. It uses no tensor cores."""
MOST_TUNED_TOKENS = 16
"""A larger batch always goes to Triton."""
MOST_TOKENS_WITHOUT_TRITON = 64
"""A larger batch goes to the reference."""
ROWS_IN_WARP = 4
EXPONENT_OF_UNIT = 127 + 23
SCALE_TYPES = list(ELEMENTS)


class QuantizedLinear(Kernel, ops.QuantizedLinear):
    def pack_weight(self, weight: ops.QuantizedWeight) -> ops.Packed:
        return packed_layout.pack(weight, self.quantization, self.dtype)

    def __call__(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        tokens, (other, multiply) = x.shape[0], self._for_many
        if other == "reference":
            if tokens <= MOST_TOKENS_WITHOUT_TRITON:
                return self._multiply(x, weight, bias)
            weight = packed_layout.as_compact(weight, self.quantization, self.in_features)
        elif tokens <= MOST_TUNED_TOKENS:
            multiply = self.device.tuner.choose(
                *self._choices[next_power_of_two(tokens)],
                lambda candidate: candidate(x, weight, bias),
                own=self.target.toolchain,
            )
        return multiply(x, weight, bias)

    @cached_property
    def _choices(self) -> dict[int, tuple[str, dict[str, Multiply]]]:
        """The tuner's subject and candidates, for each power of two of tokens."""
        own = {str(self.target.toolchain): self._multiply}
        triton = {"triton": self._for_many[1]}
        # By default, tensor cores take over where this kernel would read the weights twice.
        most_by_default = TOKENS_IN_BLOCK * (1 if self.triton_uses_tensor_cores else 2)
        scheme = f"int{self.quantization.bits} in groups of {self.quantization.group_size}"
        gated = ", gated" if self.activation and self.activation.gated else ""
        shape = f"{self.in_features} inputs, {self.out_features} outputs{gated}"
        return {
            tokens: (
                f"the kernel for a quantised product ({ops.dtype_name(self.dtype)}, {scheme}, "
                f"{shape}, up to {tokens} tokens)",
                own | triton if tokens <= most_by_default else triton | own,
            )
            for tokens in (2**power for power in range(MOST_TUNED_TOKENS.bit_length()))
        }

    def _multiply(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        parts, tokens = packed_layout.PackedWeight.of(weight, self.quantization), x.shape[0]
        self.matrix(x, tokens, self.in_features)  # padding would hide a wrong width
        x, out = _in_whole_vectors(parts.ordered(x)), self.output(tokens, self.output_width)
        tokens_in_block = min(next_power_of_two(tokens), TOKENS_IN_BLOCK)
        rows_in_block = PRODUCT_THREADS // self.target.lanes * ROWS_IN_WARP
        self.launch(
            f"QuantizedProduct<{self.quantization.bits}, {tokens_in_block}>",
            (ceil_div(self.out_features, rows_in_block), ceil_div(tokens, tokens_in_block)),
            *self._described(parts),
            *self.matrix(x, *x.shape),
            *self.matrix(out, *out.shape),
            self.matrix(bias, self.out_features).data,
            self.activation is not None,
            FUNCTIONS.index(self.activation.kind) if self.activation else 0,
            EXPONENT_OF_UNIT,
        )
        return out

    def lookup(self, ids: Tensor, weight: ops.Packed) -> Tensor:
        parts, tokens = packed_layout.PackedWeight.of(weight, self.quantization), ids.shape[0]
        out = self.output(tokens, self.in_features)
        self.launch(
            "QuantizedLookup",
            (tokens, ceil_div(self.in_features, BLOCK_THREADS)),
            *self._described(parts),
            self.matrix(ids, tokens, dtype=torch.int32).data,
            self.matrix(parts.order, self.in_features, dtype=torch.int32).data,
            *self.matrix(out, *out.shape),
        )
        return out

    def _described(self, parts: packed_layout.PackedWeight) -> tuple[int, ...]:
        """The fields of a `QuantizedWeight` in `csrc/quantized.h`."""
        of, rows, inputs = self.quantization, self.out_features, self.in_features
        words, groups = packed_layout.words_in_row(of, inputs), of.groups(inputs)
        return (
            *self.matrix(parts.codes, rows, words, dtype=torch.int32),
            *self.matrix(parts.scales, rows, groups, dtype=parts.scales.dtype),
            *self.matrix(parts.zeros, rows, groups, dtype=torch.uint8),
            SCALE_TYPES.index(parts.scales.dtype),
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
    def _for_many(self) -> tuple[str, Multiply]:
        return self.fallback_for(ops.QuantizedLinear, "a quantised product of many tokens")


def _in_whole_vectors(x: Tensor) -> Tensor:
    """Pads and aligns the rows for vector loads. The shapes of real models need no copy."""
    short = -x.shape[1] % packed_layout.RUN
    if short or x.data_ptr() % VECTOR_BYTES or x.stride(0) * x.itemsize % VECTOR_BYTES:
        return functional.pad(x, (0, short)) if short else x.new_empty(x.shape).copy_(x)
    return x

"""The op contracts, served by the compiled kernels: check, allocate the outputs, then launch."""

import logging
import math
from collections.abc import Callable
from ctypes import c_float
from dataclasses import fields
from functools import cache, cached_property
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.gpu.library import Argument, Library, Matrix, load
from polyrail.devices.kernels.gpu.toolchain import ELEMENTS, Target

logger = logging.getLogger(__name__)

WIDEST_HEAD = 256
"""The 32 lanes of a warp hold eight values of a head each."""
BUSY_BLOCKS = 1024
"""Decoding splits each sequence's keys until it has this many thread blocks, to fill the GPU."""
MOST_SPLITS = 64


class Kernel(ops.Op):
    target: ClassVar[Target]
    capturable = True

    @property
    def provider(self) -> str:
        return self.target.toolchain

    def unsupported(self) -> str | None:
        if self.dtype not in ELEMENTS or self.activation_dtype != self.dtype:
            return "weights and activations must both be float16, bfloat16 or float32"
        library = load(self.target, self.dtype)
        return library if isinstance(library, str) else None

    def launch(self, kernel: str, *arguments: Argument) -> None:
        library = load(self.target, self.dtype)
        assert isinstance(library, Library), library
        library.launch(kernel, self.device.runtime.current_stream().cuda_stream, *arguments)

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device.torch_device)

    def matrix(
        self, tensor: Tensor | None, *shape: int, dtype: torch.dtype | None = None
    ) -> Matrix:
        """Checks the tensor's shape, dtype and strides, and describes it for a kernel."""
        if tensor is None:
            return Matrix()
        wanted = shape, dtype or self.dtype, self.device.torch_device
        found = tuple(tensor.shape), tensor.dtype, tensor.device
        if found != wanted:
            raise ValueError(f"{self.name} needs a tensor of {wanted}, and got one of {found}.")
        if shape[-1] > 1 and tensor.stride(-1) != 1:
            raise ValueError(f"{self.name} needs contiguous rows, not strides {tensor.stride()}.")
        stride, rows = (tensor.stride(0), shape[0]) if len(shape) == 2 else (0, 1)
        return Matrix(tensor.data_ptr(), stride, rows, shape[-1])

    def fallback_for(self, contract: type[Any], job: str) -> tuple[str, Callable[..., Tensor]]:
        """Returns the provider and the function for a `job` that this kernel does not do.

        That is Triton's kernel if it can run, and otherwise the reference. The result is a bound
        method and not an op, because graph capture treats a nested op as part of the step.
        """
        from polyrail.devices.kernels import triton

        facts = {field.name: getattr(self, field.name) for field in fields(self)}
        portable = getattr(triton, contract.__name__)(**facts)
        if reason := triton.unavailable() or portable.unsupported():
            _warn_once(f"{job} falls back to reference (triton: {reason})")
            return "reference", contract(**facts).__call__
        return "triton", portable.__call__


class Norm(Kernel, ops.Norm):
    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shape = len(x), self.width
        out, total = self.output(*shape), x if residual is None else self.output(*shape)
        self.launch(
            "norm",
            *(self.matrix(rows, *shape) for rows in (x, residual, out, total)),
            *(self.matrix(parameter, self.width) for parameter in (weight, bias)),
            self.kind == "layer",
            c_float(self.eps),
        )
        return out, total


class Activation(Kernel, ops.Activation):
    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = len(x), self.output_width(x.shape[-1])
        out = self.output(tokens, width)
        self.launch(
            "activation",
            self.matrix(x, tokens, 2 * width if self.gated else width),
            self.matrix(out, tokens, width),
            get_args(ops.ActivationKind).index(self.kind),
        )
        return out


class Rope(Kernel, ops.Rope):
    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        tokens = len(q)
        q_out, k_out = self.output(*q.shape), self.output(*k.shape)
        self.launch(
            "rope_and_write",
            *(
                self.matrix(x, tokens, x.shape[-1] // self.head_dim * self.head_dim)
                for x in (q, q_out, k, k_out)
            ),
            *[Matrix()] * 3,  # no values, value cache or slots
            self.matrix(angles, tokens, self.rotary_dim, dtype=torch.float32),
            self.head_dim,
            self.interleaved,
        )
        return q_out, k_out


class Attention(Kernel, ops.Attention):
    """A paged decode kernel. Steps with prefill chunks, which are never captured, fall back."""

    # A decoding query sees every key, whatever the prefix. Both prefill fallbacks implement these
    # extensions too.
    extensions = ("relative_reach", "prefixed")

    def unsupported(self) -> str | None:
        if self.block_size is None:
            return "no kernel for attention without a KV cache"
        if self.head_dim > WIDEST_HEAD:
            return f"heads of {self.head_dim} are wider than {WIDEST_HEAD}"
        return super().unsupported()

    def step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: Tensor | None,
        cache: Tensor,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        if self.rope is None or angles is None:
            return super().step(q, k, v, angles, cache, rows)
        assert rows.slots is not None
        shape = len(k), self.heads * self.head_dim
        turned = self.output(*shape)
        self.launch(
            "rope_and_write",
            self.matrix(q, *shape),
            self.matrix(turned, *shape),
            *self._stores(cache, k, v, rows.slots),
            self.matrix(angles, len(k), self.rope.rotary_dim, dtype=torch.float32),
            self.head_dim,
            self.rope.interleaved,
        )
        return self(turned, cache, rows)

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        stores, absent = self._stores(cache, k, v, slots), Matrix()
        self.launch("rope_and_write", absent, absent, *stores, absent, self.head_dim, False)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        assert self.block_size is not None
        self.launch(
            "copy_blocks",
            *self._keys_and_values(cache, slots_in_row=self.block_size),
            *(self.matrix(ids, len(sources), dtype=torch.int32) for ids in (sources, targets)),
        )

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        assert self.block_size is not None
        assert rows.block_tables is not None
        sequences, width = len(rows.lengths), self.heads * self.head_dim
        if len(q) > sequences:
            _, attend = self._for_prompts
            return attend(q, cache, rows)
        splits = min(MOST_SPLITS, math.ceil(BUSY_BLOCKS / (sequences * self.kv_heads)))
        pieces = self.output(
            sequences * self.heads * splits, self.head_dim + 2, dtype=torch.float32
        )
        out = self.output(sequences, width)
        self.launch(
            "decode",
            self.matrix(q, sequences, width),
            *self._keys_and_values(cache),
            self.matrix(
                rows.block_tables, sequences, rows.block_tables.shape[-1], dtype=torch.int32
            ),
            self.matrix(rows.lengths, sequences, dtype=torch.int32),
            self.matrix(self._slopes, self.heads, dtype=torch.float32),
            self._relative_bias(rows),
            self.matrix(pieces, *pieces.shape, dtype=torch.float32),
            self.matrix(out, sequences, width),
            self.head_dim,
            self.block_size,
            self.window or 0,
            c_float(self.scale),
            c_float(self.soft_cap or 0),
        )
        return out

    def _stores(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Matrix, ...]:
        """Returns the kernel's arguments: keys, key cache, values, value cache and slots."""
        keys, values = self._keys_and_values(cache)
        new_keys, new_values = (self.matrix(x, len(k), keys.columns) for x in (k, v))
        return new_keys, keys, new_values, values, self.matrix(slots, len(k), dtype=torch.int32)

    def _keys_and_values(self, cache: Tensor, slots_in_row: int = 1) -> list[Matrix]:
        if cache.shape != self.cache_shape(cache.shape[1]) or not cache.is_contiguous():
            raise ValueError("attention needs a contiguous cache, shaped by its `cache_shape`.")
        halves = cache.view(2, -1, slots_in_row * self.kv_heads * self.head_dim)
        return [self.matrix(half, *half.shape) for half in halves.unbind()]

    def _relative_bias(self, rows: ops.AttentionMetadata) -> Matrix:
        if self.relative_reach is None:
            return Matrix()
        assert rows.relative_bias is not None
        return self.matrix(rows.relative_bias, 2 * self.relative_reach + 1, self.heads)

    @cached_property
    def _slopes(self) -> Tensor | None:
        slopes = self.alibi_slopes
        return None if slopes is None else self.device.upload(slopes, torch.float32)

    @property
    def provider(self) -> str:
        """The provider for decoding, followed by the provider for prefill."""
        if self.unsupported():
            return self.target.toolchain
        return f"{self.target.toolchain}+{self._for_prompts[0]}"

    @cached_property
    def _for_prompts(self) -> tuple[str, Callable[[Tensor, Tensor, ops.AttentionMetadata], Tensor]]:
        return self.fallback_for(ops.Attention, "attention over prompts")


class Sample(Kernel, ops.Sample):
    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows = len(logits)
        tokens = self.output(rows, dtype=torch.int32)
        self.launch(
            "sample",
            self.matrix(logits, rows, logits.shape[-1]),
            self.matrix(settings, rows, 5, dtype=torch.float32),
            self.matrix(tokens, rows, dtype=torch.int32),
        )
        return tokens


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)

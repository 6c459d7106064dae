"""Takes the codes and the factors out of GGUF's quantised blocks, without expanding them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from polyrail.ops import Quantization

Unpacked = tuple[Tensor, Tensor]
"""Uint8 [blocks, codes], and float16 [blocks, factors] as `ops/encodings.py` orders them."""


def _halves(octets: Tensor) -> Tensor:
    return octets.contiguous().view(torch.float16)


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many codes in its lowest bits, then as many in the next."""
    runs = octets.unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _q8_0(blocks: Tensor) -> Unpacked:
    return blocks[:, 2:] ^ 128, _halves(blocks[:, :2])


def _q4(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, -16:], 4, 16), _halves(blocks[:, :-16])


def _q5(blocks: Tensor) -> Unpacked:
    codes = _fields(blocks[:, -16:], 4, 16) | _fields(blocks[:, -20:-16], 1, 1) << 4
    return codes, _halves(blocks[:, :-20])


def _k_factors(blocks: Tensor) -> Tensor:
    """Sixteen multipliers of 6 bits lie in 12 bytes. The stored offset is to be subtracted."""
    of_scales, of_offsets, low = blocks[:, 4:16].chunk(3, dim=1)
    multipliers = [
        torch.cat([high & 63, nibbles | high >> 6 << 4], dim=1)
        for high, nibbles in ((of_scales, low & 15), (of_offsets, low >> 4))
    ]
    scale, offset = _halves(blocks[:, :4]).chunk(2, dim=1)
    return torch.cat([scale, -offset, torch.stack(multipliers, dim=2).flatten(1).half()], dim=1)


def _q4_k(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, 16:], 4, 32), _k_factors(blocks)


def _q5_k(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, _k_factors(
        blocks
    )


def _q6_k(blocks: Tensor) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    multipliers = blocks[:, 192:208].view(torch.int8).half()
    return codes, torch.cat([_halves(blocks[:, 208:]), multipliers], dim=1)


class BlockType(NamedTuple):
    quantization: Quantization
    unpack: Callable[[Tensor], Unpacked]
    """Takes uint8 [blocks, bytes in a block]."""


BLOCK_TYPES = {
    "Q8_0": BlockType(Quantization(bits=8, group_size=32, symmetric=True), _q8_0),
    "Q4_0": BlockType(Quantization(bits=4, group_size=32, symmetric=True), _q4),
    "Q4_1": BlockType(Quantization.encoded("q4_1"), _q4),
    "Q5_0": BlockType(Quantization.encoded("q5_0"), _q5),
    "Q5_1": BlockType(Quantization.encoded("q5_1"), _q5),
    "Q4_K": BlockType(Quantization.encoded("q4_k"), _q4_k),
    "Q5_K": BlockType(Quantization.encoded("q5_k"), _q5_k),
    "Q6_K": BlockType(Quantization.encoded("q6_k"), _q6_k),
}
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

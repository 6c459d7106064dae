"""Takes codes out of int32 words, which hold them from the low bits to the high."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unpack_across(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> uint8 [rows, codes]."""
    octets = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return octets
    pairs = octets.short()
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def unpack_down(words: Tensor, bits: int, fields: Sequence[int] | None = None) -> Tensor:
    """[words, columns] -> uint8 [codes, columns]. A word's code `i` is in its field `fields[i]`."""
    words, fields = words.contiguous(), fields or range(32 // bits)
    codes = torch.empty(len(words), len(fields), words.shape[1], dtype=torch.uint8)
    for place, field in enumerate(fields):
        codes[:, place] = (words >> field * bits) & ((1 << bits) - 1)
    return codes.flatten(0, 1)


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)

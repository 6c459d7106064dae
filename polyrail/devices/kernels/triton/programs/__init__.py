"""The Triton programs, in the language of Triton 3.0, since vendors' builds lag.

Each takes `index`, the integer type of its offsets. An argument that changes from step to step
is marked `do_not_specialize`, or Triton would compile again for 1 and for multiples of 16.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.activation import activate
from polyrail.devices.kernels.triton.programs.attention import attend, merge_splits
from polyrail.devices.kernels.triton.programs.cache import write_int8_kv, write_kv
from polyrail.devices.kernels.triton.programs.elementwise import apply_gate, concatenate
from polyrail.devices.kernels.triton.programs.experts import (
    group_by_expert,
    mix,
    multiply_groups,
)
from polyrail.devices.kernels.triton.programs.latent import multiply_heads
from polyrail.devices.kernels.triton.programs.lora import expand, shrink
from polyrail.devices.kernels.triton.programs.norm import normalise, normalise_groups
from polyrail.devices.kernels.triton.programs.quantized import (
    look_up_quantized,
    multiply_quantized,
    sum_splits,
)
from polyrail.devices.kernels.triton.programs.recurrent import convolve, scan
from polyrail.devices.kernels.triton.programs.rope import rotate
from polyrail.devices.kernels.triton.programs.routing import route
from polyrail.devices.kernels.triton.programs.sampling import (
    draw,
    find_maxima,
    search_cutoff,
    sum_kept,
)

__all__ = [
    "activate",
    "apply_gate",
    "attend",
    "concatenate",
    "convolve",
    "draw",
    "expand",
    "find_maxima",
    "group_by_expert",
    "look_up_quantized",
    "merge_splits",
    "mix",
    "multiply_groups",
    "multiply_heads",
    "multiply_quantized",
    "normalise",
    "normalise_groups",
    "rotate",
    "route",
    "scan",
    "search_cutoff",
    "shrink",
    "sum_kept",
    "sum_splits",
    "write_int8_kv",
    "write_kv",
]


def index_type(wide: bool) -> tl.dtype:
    return tl.int64 if wide else tl.int32


@triton.jit
def raise_flag(flag: tl.tensor) -> None:
    """A trial kernel, which shows that this Triton can compile for a device and launch there."""
    tl.store(flag, 1)

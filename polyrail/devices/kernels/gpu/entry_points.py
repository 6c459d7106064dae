"""The variants of the kernels that are compiled, and how their arguments lie in memory.

A kernel takes one argument, which is its struct in `csrc/`. It is known by that struct's C++ type.
"""

import re
from struct import Struct
from typing import NamedTuple

BLOCK_THREADS = 256
DECODE_THREADS = 128
PRODUCT_THREADS = 128
VECTOR_BYTES = 16


class Matrix(NamedTuple):
    """As in `csrc/matrix.h`."""

    data: int
    stride: int
    rows: int
    columns: int


ABSENT = Matrix(0, 0, 0, 0)


class EntryPoint(NamedTuple):
    symbol: str
    threads: int
    layout: Struct


# The fields of the structs, in the notation of the `struct` module. Natively aligned, as here, it
# pads as C++ does. `END` is the padding that ends a struct which holds a pointer.
POINTER, INT, FLOAT, BOOL, END = "P", "i", "f", "?", "0P"
MATRIX = POINTER + "q" + 2 * INT
WEIGHT = 3 * MATRIX + 3 * INT + END
DECODE = 4 * MATRIX + 2 * POINTER + 2 * MATRIX + POINTER + MATRIX + 7 * INT + 2 * FLOAT

WIDTHS = ["<1>", "<kVector>"]


def _variants(
    struct: str, template_arguments: list[str], fields: str, threads: int = BLOCK_THREADS
) -> dict[str, EntryPoint]:
    kernels = [struct + arguments for arguments in template_arguments or [""]]
    return {
        kernel: EntryPoint(
            "_".join(["polyrail", *re.findall(r"\w+", kernel)]), threads, Struct(fields + END)
        )
        for kernel in kernels
    }


ENTRY_POINTS = {
    **_variants("Norm", WIDTHS, 4 * MATRIX + 2 * POINTER + BOOL + FLOAT),
    **_variants("Activation", WIDTHS, 2 * MATRIX + INT),
    **_variants("RopeAndWrite", WIDTHS, 6 * MATRIX + POINTER + MATRIX + INT + BOOL),
    **_variants("CopyBlocks", WIDTHS, 4 * MATRIX),
    **_variants(
        "Attend", ["<1, 1>", "<kVector, 1>", "<kVector, 2>", "<kVector, 4>"], DECODE, DECODE_THREADS
    ),
    **_variants("Merge", [], DECODE, DECODE_THREADS),
    **_variants(
        "QuantizedProduct",
        [f"<{bits}, {tokens}>" for bits in (4, 8) for tokens in (1, 2, 4)],
        WEIGHT + 2 * MATRIX + POINTER + BOOL + 2 * INT,
        PRODUCT_THREADS,
    ),
    **_variants("QuantizedLookup", [], WEIGHT + 2 * POINTER + MATRIX),
    **_variants("Sample", [], 2 * MATRIX + POINTER),
}


def source() -> str:
    """The file that every compiler is given. It also checks the size of each layout."""
    lines = [
        f"ENTRY_POINT({entry.symbol}, {entry.layout.size}, {kernel})\n"
        for kernel, entry in ENTRY_POINTS.items()
    ]
    return "".join(['#include "library.h"\n', *lines])

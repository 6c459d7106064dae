"""Reads what ptxas reports about the kernels, under both nvcc and NVRTC."""

import re

from polyrail.devices.kernels.gpu.entry_points import ENTRY_POINTS

SYMBOLS = {entry.symbol for entry in ENTRY_POINTS.values()}


def assert_all_compiled_without_spills(outcome, arch, module):
    assert outcome.succeeded, outcome.log
    assert "warning" not in outcome.log
    kernels = re.findall(rf"Compiling entry function '(\w+)' for '{arch}'", outcome.log)
    assert set(kernels) == SYMBOLS
    frame = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes"
    frames = re.findall(frame, outcome.log)
    assert len(frames) >= len(kernels)
    assert set(frames) == {("0", "0", "0")}, outcome.log
    assert_is_a_cubin_of_all_kernels(module)


def assert_is_a_cubin_of_all_kernels(module):
    image = module.read_bytes()
    assert image.startswith(b"\x7fELF")
    assert all(f".text.{symbol}\0".encode() in image for symbol in SYMBOLS)

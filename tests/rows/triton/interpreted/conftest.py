"""These tests run in Triton's interpreter. It needs TRITON_INTERPRET=1 from the start."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from polyrail.devices.kernels.triton.kernel import Kernel

# It spends a third of its time on overflow checks whose results it ignores.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def quiet_numpy():
    """The interpreter computes with numpy, which warns of harmless overflows and of NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        yield


@pytest.fixture(autouse=True)
def no_stray_access(monkeypatch):
    """Fails a load or a store outside the memory of a launch's tensors, outputs included."""
    spans = []

    def launch(op, name, grid, *arguments, launch=Kernel.launch, **constants):
        storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
        spans[:] = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages]
        launch(op, name, grid, *arguments, **constants)

    def guard(method, mask_position):
        def guarded(builder, pointers, *arguments, **keywords):
            used = pointers.data[arguments[mask_position].data.astype(bool)]
            if spans and used.size:
                assert any(start <= np.min(used) and np.max(used) < end for start, end in spans)
            return original(builder, pointers, *arguments, **keywords)

        original = getattr(InterpreterBuilder, method)
        monkeypatch.setattr(InterpreterBuilder, method, guarded)

    monkeypatch.setattr(Kernel, "launch", launch)
    guard("create_masked_load", 0)
    guard("create_masked_store", 1)

"""The checks as a pytest suite: in a test module, write `TestAcme = suite("acme")`."""

from contextlib import ExitStack
from typing import Any

import pytest
import torch

from polyrail import EngineOptions
from polyrail.ops import dtype_name
from polyrail.testing.check import Check, Trial
from polyrail.testing.plan import all_checks, open_trials


def suite(device: str, **options: Any) -> type:
    """A test class. The options are the engine's `dtype`, `ops`, `threads` and `block_size`.

    A device that is not available is an error, so that a run on the wrong machine cannot pass.
    """
    chosen = EngineOptions.named(options | {"device": device})
    with open_trials(chosen) as trials:
        tests = [
            pytest.param(
                trial.dtype,
                check,
                id=f"{check.subject}-{check.label}-{dtype_name(trial.dtype)}",
            )
            for trial in trials
            for check in all_checks(trial)
        ]
    held = ExitStack()
    by_dtype: dict[torch.dtype, Trial] = {}

    class Suite:
        @classmethod
        def setup_class(cls) -> None:
            by_dtype.update({one.dtype: one for one in held.enter_context(open_trials(chosen))})

        @classmethod
        def teardown_class(cls) -> None:
            by_dtype.clear()
            held.close()

        @pytest.mark.parametrize(("dtype", "check"), tests)
        def test(self, dtype: torch.dtype, check: Check) -> None:
            result = check.run(by_dtype[dtype], catching=False)
            if not result.passed:
                pytest.fail(str(result), pytrace=False)

    return Suite

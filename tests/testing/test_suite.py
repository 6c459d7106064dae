import pytest

from polyrail import DeviceError
from polyrail.devices.cpu import kernels
from polyrail.testing.suite import suite
from tests.support import run_python

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["cyclopts", "rich", "pytest", "transformers"]))
from polyrail.testing import check_device

results = check_device("cpu", dtype="float32", threads=1)
assert all(result.passed for result in results), [str(r) for r in results if not r.passed]
print(*(f"{result.subject}-{result.label}" for result in results))
"""


def test_the_cpu_passes_without_the_commands_packages_or_transformers():
    assert {"sample-edges", "llama-capture", "gpt2-forks"} <= set(
        run_python(WITHOUT_EXTRAS).split()
    )


def test_the_suite_fails_a_wrong_kernel(monkeypatch):
    tests = suite("cpu", dtype="float32", threads=1)
    [mark] = tests.test.pytestmark
    [values] = [one.values for one in mark.args[1] if one.id == "activation-silu-float32"]
    tests.setup_class()
    try:
        tests().test(*values)
        monkeypatch.setattr(kernels.Activation, "__call__", lambda op, x: x.relu())
        with pytest.raises(pytest.fail.Exception, match="activation-silu in float32"):
            tests().test(*values)
    finally:
        tests.teardown_class()


def test_the_suite_of_an_unknown_device_is_an_error():
    with pytest.raises(DeviceError, match="Unknown device"):
        suite("cpuu")

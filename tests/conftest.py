import signal
from unittest import mock

import pytest

from polyrail import Engine
from polyrail.devices import Accelerator
from tests.tiny import GPT2, SMOL, write_tiny


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell's background job ignores SIGINT, and the processes that tests start would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _accelerators_start_quickly():
    """Emulated cards take seconds to check and warm up. The tests of those turn them on again."""
    with mock.patch.multiple(Accelerator, checks_kernels=False, warms_up=False):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder. Tests that edit a checkpoint write their own."""
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def engine(tiny):
    with Engine(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def smol():
    with Engine(SMOL, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="session")
def gpt2():
    with Engine(GPT2) as engine:
        yield engine

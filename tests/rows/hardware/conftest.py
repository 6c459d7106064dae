"""These tests run on the card that `DEVICE` names, as a stage of the hardware row."""

import os

import pytest

from tests.models.conftest import variant  # noqa: F401


@pytest.fixture(scope="session")
def device():
    return os.environ["DEVICE"]

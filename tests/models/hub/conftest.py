"""Fixtures for fetching models from the double of each hub."""

import pytest

from polyrail.models.loading.hub import background
from tests.models.hub.support import server  # noqa: F401


@pytest.fixture(params=["huggingface", "modelscope"])
def hub(request, server):  # noqa: F811
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """A call that cuts the deadlines short. The test of a whole process keeps the real ones."""

    def shorten(uncached=0.3, cached=0.3):
        monkeypatch.setattr(background, "TIMEOUT", uncached)
        monkeypatch.setattr(background, "TIMEOUT_IF_CACHED", cached)

    return shorten

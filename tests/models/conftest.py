from functools import cache

import pytest

from tests.models.variants import SPELLINGS, VARIANTS


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """From a name to its folder and oracle, made once. Copy the folder before editing it."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, cache((VARIANTS | SPELLINGS)[name](folder))

    return made

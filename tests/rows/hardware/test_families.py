"""Every decoder family on the card, in float32, beside transformers on the host."""

import pytest

from polyrail import Engine
from tests.models.oracles import assert_matches
from tests.models.test_families import PROMPTS, SMALL
from tests.models.variants import VARIANTS


@pytest.mark.parametrize("name", VARIANTS)
def test_against_the_oracle(variant, device, name):
    folder, oracle = variant(name)
    with Engine(folder, device=device, dtype="float32", **SMALL) as engine:
        assert_matches(engine, oracle, PROMPTS, 13)

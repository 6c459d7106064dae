"""The newer families that the main suite does not take through every kind of load."""

import pytest

from tests.models.test_any_load import ONE_OF_EACH_MECHANISM, assert_the_same_bits_under_any_load
from tests.models.variants import AS_THEIR_SIZES_SAY, VARIANTS

FAMILIES = {*AS_THEIR_SIZES_SAY.split(), "internlm2", "minicpm"} - {*ONE_OF_EACH_MECHANISM}


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_the_same_bits_under_any_load(tmp_path, family):
    VARIANTS[family](tmp_path)
    assert_the_same_bits_under_any_load(tmp_path)

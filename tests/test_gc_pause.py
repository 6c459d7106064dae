import gc
from contextlib import ExitStack

import pytest

from polyrail import Engine, ModelError
from polyrail.gc_pause import gc_paused


def test_an_engine_that_ends_its_start_does_not_end_anothers_capture():
    with ExitStack() as start:
        start.enter_context(gc_paused())
        with gc_paused():
            start.close()
            assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize("was_on", [True, False])
def test_a_start_leaves_the_collector_as_it_was(tiny, tmp_path, was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with Engine(tiny), pytest.raises(ModelError):
            Engine(tmp_path)
        assert gc.isenabled() == was_on
    finally:
        gc.enable()

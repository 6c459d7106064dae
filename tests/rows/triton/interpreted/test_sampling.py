"""The sampler on rows that span several tiles and programs, where the shared cases have one."""

import math

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels.triton import Sample, sampling
from tests.rows.triton.doubles import LaunchRecorder

VOCABULARY = 75
ALMOST_ONE = 1 - 2**-24
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=ops.dtype_name)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Five tiles, of which the last is not full, and two programs that get three and two."""
    monkeypatch.setattr(sampling, "TILE", 16)
    monkeypatch.setattr(sampling, "MOST_PARTS", 2)


def row(others, **special):
    """`row(0, at_70=1)` is a row of zeros with a 1 at token 70."""
    values = [others] * VOCABULARY
    for name, value in special.items():
        values[int(name.removeprefix("at_"))] = value
    return values


def test_edges(dtype):
    inf, step = math.inf, torch.finfo(dtype).eps
    logits, settings, expected = zip(
        # Greedy takes the first of the best, in whichever program's tile, and ignores the filters.
        (row(0, at_20=1, at_33=1), (0, 9, 0.5, 1, 0.9), 20),
        (row(-2, at_74=-1), (0, 0, 1, 0, 0), 74),
        # Ties with the last kept token are kept, and the two zeros tie.
        (row(-1, at_3=0.0, at_70=-0.0), (1, 1, 1, 0, 0.9), 70),
        (row(-3), (1, 2, 0.1, 0, 0.5), 37),
        # Neighbouring values do not tie, on either side of zero.
        (row(1, at_40=1 + step), (1, 1, 1, 0, 0), 40),
        (row(-1 - step, at_40=-1), (1, 0, 0.001, 0, 0), 40),
        # Top-p is a share of what top-k has kept, and reaching it exactly is enough.
        (row(0, at_5=1, at_50=0.5), (1, 2, 0.6, 0, 0.9), 5),
        (row(-inf, at_5=0, at_50=0, at_60=-200), (1, 0, ALMOST_ONE, 0, ALMOST_ONE), 50),
        # A draw at either end, or between two tiles, lands on a token that has weight.
        (row(-inf, at_37=0, at_50=0), (1, 0, 1, 0, 0), 37),
        (row(-inf, at_15=0, at_50=0), (1, 0, 1, 0, 0.5), 50),
        (row(-inf, at_2=0, at_17=0), (1, 70, 1, 0, ALMOST_ONE), 17),
        (row(0, at_66=1), (1, 999, 1, 1, 0.1), 66),
        (row(0, at_74=math.nan), (1, 5, 0.5, 0, 0.5), ops.NO_TOKEN),
        (row(0, at_20=inf), (0, 0, 1, 0, 0), ops.NO_TOKEN),
        strict=True,
    )
    given = torch.tensor(logits, dtype=dtype), torch.tensor(settings)
    assert Sample()(*given).tolist() == ops.Sample()(*given).tolist() == list(expected)


def test_a_replay_follows_new_logits_and_settings(dtype, monkeypatch):
    recorder, random = LaunchRecorder(monkeypatch), torch.Generator().manual_seed(0)
    logits, settings = torch.zeros(6, VOCABULARY, dtype=dtype), torch.zeros(6, 5)
    recorder.begin()
    tokens = Sample()(logits, settings)
    replay = recorder.end()
    filters = torch.tensor(
        [
            (0, 0, 1, 0),
            (1, 0, 1, 0),
            (2, 9, 1, 0),
            (2, 0, 0.7, 0),
            (3, 0, 1, 0.3),
            (5, 30, 0.8, 0.1),
        ]
    )
    # Each row gets other filters than before, so it must not use what its last search left behind.
    for turn in range(3):
        logits.copy_(torch.randn(logits.shape, generator=random) * 3 - 5 * turn)
        settings[:, :4], settings[:, 4] = filters.roll(turn, 0), torch.rand(6, generator=random)
        replay()
        assert tokens.tolist() == ops.Sample()(logits, settings).tolist()

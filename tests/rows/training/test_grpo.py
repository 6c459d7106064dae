"""GRPO on every family, on several ranks, and on a real model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.train.support import curve, write_data
from tests.train.test_exactness import FAMILIES
from tests.train.test_grpo import REWARDS, assert_follows_the_formula, lines, train


# Phi-3's RoPE changes with a sequence's length, so its sampler and its trainer differ.
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"phi3"}))
def test_every_family_follows_the_formula(tmp_path, family):
    data = write_data(tmp_path / "data.jsonl", "grpo", count=4)
    assert_follows_the_formula(tmp_path, data, tmp_path / "out", family)


@pytest.mark.parametrize(
    ("layout", "options", "is_exact"),
    [
        ({"dp": 2}, {}, True),
        ({"dp": 2}, {"lora_rank": 3, "dtype": "bfloat16"}, True),
        ({"fsdp": 2}, {}, True),
        ({"tp": 2}, {}, False),
        ({"pp": 2}, {"lora_rank": 3}, False),
    ],
    ids=str,
)
def test_it_follows_one_process(tiny, tmp_path, layout, options, is_exact):
    data = write_data(tmp_path / "data.jsonl", "grpo", count=4)  # The second step has one prompt.
    options = options | {"batch_size": 3, "kl_beta": 0.1, "learning_rate": 1e-4, "eval_data": data}
    expected = train(tiny, data, tmp_path / "one", **options)
    found = train(tiny, data, tmp_path / "many", **options, **layout)
    mismatches = curve(found, "logprob_mismatch")
    assert max(mismatches) == 0 if is_exact else 0 < max(mismatches) < 1e-3
    steps = 1 if "dtype" in options else 3  # FSDP rounds its gradients to bfloat16.
    samples = [lines(tmp_path / one / "samples.jsonl")[:steps] for one in ("one", "many")]
    assert samples[0] == samples[1]
    norms = [curve(one, "grad_norm")[:steps] for one in (found, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02 if "dtype" in options else 1e-3)


def test_one_ranks_faulty_reward_stops_them_all(tiny, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "fault": "nan"}')
    with pytest.raises(Exception, match=r"returned nan, for .*line 2"):
        train(tiny, data, tmp_path / "out", reward=[f"{REWARDS}:faulty"], dp=2)


def test_the_example_teaches_a_real_model():
    example = Path(__file__).parents[3] / "examples/grpo.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    before, after = map(int, re.findall(r"(\d+) of 48 right", printed))
    assert before < 5
    assert after > 36

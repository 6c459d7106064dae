"""A model that has no family generates, and the commands that need a family say so."""

import pytest

from tests.tiny import write_tiny
from tests.train.support import write_data


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("granite"), "granite")


def test_the_flag_chooses_the_path(polyrail, granite):
    ask = "generate", "--model", granite, "--prompt", "Hi", "--max-tokens", 2
    assert polyrail(*ask).out
    assert "model_impl native" in polyrail(*ask, "--model-impl", "native").refusal


@pytest.mark.parametrize("command", [("train", "sft"), ("quantize",)])
def test_training_and_calibration_are_refused(polyrail, granite, tmp_path, command):
    write_data(data := tmp_path / "data.jsonl")
    done = polyrail(*command, "--model", granite, "--data", data, "--output-dir", tmp_path / "out")
    assert "'granite' is not supported here, because it has no family" in done.refusal

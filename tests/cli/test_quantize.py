import json
import shutil

import pytest

from polyrail import Engine, SamplingParams
from polyrail.models.loading import loader
from tests.support import edit_json

SMALL = ("--num-samples", 4, "--sample-length", 64, "--threads", 1)


@pytest.fixture
def data(tmp_path):
    rows = [{"text": f"The square of {n} is {n * n}."} for n in range(20)]
    rows += [{"messages": [{"role": "user", "content": f"What is {n}?"}]} for n in range(20)]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def run(polyrail, tiny, data, tmp_path):
    def run(*more, model=tiny, to=tmp_path / "new/awq"):
        return polyrail("quantize", "--model", model, "--data", data, "--output-dir", to, *more)

    return run


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(loader.ModelSource, "stored_weights", None)


def test_it_writes_a_model_that_chats_and_reports_on_it(run, tmp_path):
    (report,) = run(*SMALL, "--json").records
    assert (report["group_size"], report["calibration_tokens"]) == (64, 256)
    assert report["quantized_bytes"] < report["original_bytes"] / 2
    assert report["divergence"]["tokens"] == 4 * 31
    assert 0 < report["divergence"]["mean_kl"] < 0.25

    folder = tmp_path / "new/awq"
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": 64,
        "zero_point": True,
        "modules_to_not_convert": None,
    }
    with Engine(folder, model_format="awq") as engine:
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        (result,) = engine.chat([{"role": "user", "content": "Hi"}], params)
    assert len(result.outputs[0].token_ids) == 3

    again = run(*SMALL, to=tmp_path / "again")
    assert f"mean KL divergence {report['divergence']['mean_kl']:.4f}" in again.out
    assert "already quantised" in run(model=folder, to=tmp_path / "twice").refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--group-size", 128), "widths (64, 128), and is 128. Choose from: 64, 32."),
        (("--group-size", 0), "must be 32, 64 or 128"),
        (("--num-samples", 0), "--num-samples must be at least 1"),
        (("--sample-length", 2), "--sample-length must be at least 16"),
        (("--sample-length", 5000), "too short"),
        (("--device", "cpuu"), "Unknown device"),
    ],
)
def test_bad_options_are_refused_before_the_weights_are_read(run, no_weights, flags, message):
    result = run(*flags)
    assert result.status == 1
    assert message in result.err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "opt", "ffn_dim": 128}, "'opt' cannot be calibrated"),
        ({"intermediate_size": 120}, "down_proj.weight has the shape [64, 120]"),
    ],
)
def test_other_models_are_refused_by_their_config(run, tiny, tmp_path, changes, message):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    edit_json(model / "config.json", **changes)
    refusal = run(model=model).refusal
    assert message in refusal
    assert "--quantization int4" in refusal


def test_it_never_writes_over_anything(run, tiny, data, no_weights):
    assert "already holds" in run(to=tiny).refusal
    assert "is not a folder" in run(to=data).refusal
    assert "cannot be written" in run(*SMALL, to=data / "inside").refusal

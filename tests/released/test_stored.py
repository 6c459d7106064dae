"""Files that the release wrote still open, and mean the same."""

import json

import pytest

from polyrail import Engine, SamplingParams
from tests.released.support import STORED

OUTPUTS = json.loads((STORED / "outputs.json").read_text())
MODELS = {
    "base": {"model": STORED / "base"},
    "adapter": {"model": STORED / "base", "lora": STORED / "adapter"},
    "tuned": {"model": STORED / "tuned"},
    "awq": {"model": STORED / "awq", "model_format": "awq"},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_outputs_that_it_gave(name):
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=True)
    with Engine(**MODELS[name], device="cpu", dtype="float32") as engine:
        [result] = engine.chat([{"role": "user", "content": "red sky"}], params)
    [output] = result.outputs
    assert output.token_ids == OUTPUTS[name]["token_ids"]
    # The last bits depend on the processor's vector width.
    logprobs = result.prompt_logprobs[1:] + output.token_logprobs
    assert logprobs == pytest.approx(OUTPUTS[name]["logprobs"], abs=1e-4)


@pytest.mark.parametrize("finished_rows", [1, 4])
def test_a_batch_job_that_was_killed_is_resumed(polyrail, tmp_path, finished_rows):
    lines = (STORED / "answers.jsonl").read_bytes().splitlines(keepends=True)
    finished = b"".join(lines[:finished_rows])
    (answers := tmp_path / "answers.jsonl").write_bytes(finished + lines[finished_rows][:20])
    model = "--model", STORED / "base", "--device", "cpu", "--dtype", "float32"
    files = "--input-file", STORED / "prompts.jsonl", "--output-file", answers
    run = polyrail("generate", *model, *files, "--max-tokens", 4, "--resume")
    assert run.status == 0, run.err
    assert answers.read_bytes().startswith(finished)
    for line, released in zip(answers.read_bytes().splitlines(), lines, strict=True):
        record, expected = json.loads(line), json.loads(released)
        assert bool(record.get("error")) == bool(expected.pop("error", None))
        assert {key: record[key] for key in expected} == expected

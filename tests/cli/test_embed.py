"""`polyrail embed`, and the list of models that `polyrail serve` reads."""

import json

import pytest

from polyrail import Engine
from tests.embedders import write_encoder, write_modules


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("embedder"))
    return write_modules(folder, {"pooling_mode": "mean"})


def test_a_job_that_was_cut_off_resumes_to_the_same_file(polyrail, model, tmp_path):
    source, target = tmp_path / "texts.jsonl", tmp_path / "vectors.jsonl"
    rows = [{"id": "x", "text": "sky"}, {"input": "a " * 200}, {"src": "a"}, {"prompt": "sea"}]
    source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    command = "embed", "--model", model, "--input-file", source, "--output-file", target
    assert "Answered 2 of 4 rows" in polyrail(*command).err
    whole = target.read_bytes()
    first, too_long, unnamed, last = map(json.loads, whole.splitlines())
    with Engine(model) as engine:
        expected = [output.embedding for output in engine.embed(["sky", "sea"])]
    assert (first["id"], [first["embedding"], last["embedding"]]) == ("x", expected)
    assert "too long" in too_long["error"]
    assert "one of text, input and prompt" in unnamed["error"]

    target.write_bytes(whole[:-50])
    assert "3 were already done" in polyrail(*command, "--resume").err
    assert target.read_bytes() == whole


def test_one_text_is_cut_at_its_end(polyrail, model):
    flags = "embed", "--model", model, "--dimensions", 4
    (cut,) = polyrail(*flags, "--text", "a " * 94 + "b " * 9, "--truncate").records
    assert polyrail(*flags, "--text", "a " * 94).records == [cut | {"truncated": False}]
    assert len(cut["embedding"]) == 4


def test_commands_refuse_a_model_for_another_task(polyrail, model, tiny):
    assert "cannot embed texts" in polyrail("embed", "--model", tiny, "--text", "a").refusal
    assert "cannot generate" in polyrail("generate", "--model", model, "--prompt", "a").refusal


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: []", "models must be a list"),
        ("models: a", "models must be a list"),
        ("models: [a]\nmodel: b", "Give either --model"),
        ("models: [a, a]", "Two models or adapters are named 'a'"),
        ("models: [a, {model: b, port: 1}]", "Entry 2 of models: port is a setting of the whole"),
        ("models: [{model: a, dtyp: x}]", "Entry 1 of models: Unknown option"),
        ("models: [{dtype: float32}]", "Entry 1 of models"),
        ("models: [a, b]\ntp: 2", "Only one of a server's models"),
    ],
)
def test_a_bad_list_of_models_is_refused(polyrail, tmp_path, content, message):
    (config := tmp_path / "serve.yaml").write_text(content)
    assert message in polyrail("serve", "--config", config).refusal

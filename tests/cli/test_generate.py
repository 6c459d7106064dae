import io
import json
import shutil
import signal
import sys

import pytest

from polyrail import Engine, SamplingParams
from polyrail.cli.terminal import show, show_json, standard_streams
from polyrail.core.engine.loop import EngineLoop
from tests.searching import write_encoder_decoder
from tests.text.mbart_tokenizers import VOCAB_SIZE, write_mbart_tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]
ENDLESS = ("--prompt", "Why?", "--logit-bias", '{"97": 100}')


@pytest.fixture
def generate(polyrail, tiny):
    return lambda *words: polyrail("generate", "--model", tiny, "--max-tokens", 12, *words)


@pytest.fixture(scope="module")
def expected(tiny):
    params = SamplingParams(max_tokens=12)
    with Engine(str(tiny)) as engine:
        return {"chat": engine.chat(QUESTION, params)[0], "raw": engine.generate("Why?", params)[0]}


def test_the_answer_alone_is_printed_and_the_template_applies(generate, expected):
    run = generate("--prompt", "Why?")
    assert (run.status, run.out) == (0, expected["chat"].outputs[0].text + "\n")
    assert expected["chat"].outputs[0].text != expected["raw"].outputs[0].text


def test_raw_leaves_the_template_out(generate, expected):
    assert generate("--prompt", "Why?", "--raw").out == expected["raw"].outputs[0].text + "\n"


def test_a_model_with_no_template_continues_the_text(polyrail, tiny, tmp_path, expected):
    plain = shutil.copytree(tiny, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    settings = json.loads((plain / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (plain / "tokenizer_config.json").write_text(json.dumps(settings))
    run = polyrail("generate", "--model", plain, "--prompt", "Why?", "--max-tokens", 12)
    assert run.out == expected["raw"].outputs[0].text + "\n"
    assert "no chat template" in polyrail("chat", "--model", plain).refusal


def test_a_batch_of_eight_runs_together_and_prints_eight_answers(generate, expected, monkeypatch):
    batches, step = [], EngineLoop.step
    monkeypatch.setattr(EngineLoop, "step", lambda loop: batches.append(step(loop)) or batches[-1])
    answer = expected["chat"].outputs[0].text
    out = generate("--prompt", "Why?", "--batch-size", 8).out
    assert out == "".join(f"--- {number} of 8 ---\n{answer}\n" for number in range(1, 9))
    assert max(map(len, batches)) == 8


def test_json_has_a_line_for_each_request_with_all_that_was_asked(generate, expected):
    records = generate(
        *("--prompt", "Why?", "--json", "--batch-size", 2, "--n", 3, "--ignore-eos"),
        *("--temperature", 1, "--logprobs", 2, "--prompt-logprobs"),
    ).records
    outputs = [output for record in records for output in record["outputs"]]
    assert len(records) == 2
    assert len({tuple(output["token_ids"]) for output in outputs}) == 6
    assert records[0]["prompt_token_ids"] == expected["chat"].prompt_token_ids
    assert len(records[0]["prompt_logprobs"]) == records[0]["prompt_tokens"]
    assert [len(best) for best in outputs[0]["top_logprobs"]] == [2] * 12


def test_a_long_prompt_is_refused_or_else_cut_with_a_warning(generate):
    words = ("--prompt", "long " * 50, "--max-model-len", 64)
    assert "64" in generate(*words).refusal
    run = generate(*words, "--truncate")
    assert run.status == 0
    assert run.err.startswith("warning: The prompt was cut")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--prompt", "x", "--device", "abacus"), "abacus"),
        (("--prompt", "x", "--stop-token-ids", 999), "999"),
        (("--prompt", "bad byte \udcff"), "encoding"),
    ],
)
def test_what_the_engine_refuses_is_one_line(generate, words, complaint):
    assert complaint in generate(*words).refusal


def test_a_broken_model_is_one_line(polyrail, tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9999])
    assert weights.name in polyrail("generate", "--model", weights.parent, "--prompt", "x").refusal


def test_the_answer_streams_and_ctrl_c_leaves_quietly(spawn, tiny):
    process = spawn("generate", "--model", tiny, *ENDLESS)
    assert process.stdout.read(1) == b"a"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == b""
    assert process.returncode == 130


def test_a_closed_pipe_leaves_quietly(spawn, tiny):
    process = spawn("generate", "--model", tiny, *ENDLESS)
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait(timeout=60) == 141


@pytest.mark.parametrize("as_json", [False, True])
def test_any_text_gets_through_an_ascii_locale(monkeypatch, as_json):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    with standard_streams():
        (show_json if as_json else show)("[bold]鲸")
    assert stdout.buffer.getvalue().decode() == ('"[bold]鲸"\n' if as_json else "[bold]\\u9cb8\n")


def test_beams_of_an_encoder_decoder(polyrail, tmp_path):
    write_encoder_decoder(tmp_path, "mbart", vocab_size=VOCAB_SIZE)
    write_mbart_tokenizer(tmp_path)
    words = ["generate", "--model", tmp_path, "--prompt", "the sky", "--max-tokens", 9]
    words += ["--num-beams", 3, "--target-language", "fr_XX", "--forced-prefix", "blue"]
    (record,) = polyrail(*words, "--n", 2, "--json").records
    best, second = record["outputs"]
    assert best["score"] >= second["score"]
    assert best["text"].startswith("blue")
    assert polyrail(*words).out == best["text"] + "\n"

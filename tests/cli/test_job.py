import json
import time

import pytest

from polyrail import Engine, SamplingParams
from polyrail.core.engine.loop import EngineLoop
from tests.searching import write_encoder_decoder
from tests.text.mbart_tokenizers import VOCAB_SIZE, write_mbart_tokenizer


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(tiny, source):
    return ("generate", "--model", tiny, "--input-file", source, "--max-tokens", 6)


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_kind_of_row_gets_the_answer_that_the_engine_gives(polyrail, job, tiny, source):
    turn = [{"role": "user", "content": "Why?"}]
    write(source, [{"prompt": "Why?"}, {"src": "Why?"}, {"messages": turn}, {"prompt": [7, 8]}])
    with Engine(str(tiny)) as engine:
        params = SamplingParams(max_tokens=6)
        results = engine.chat(turn, params) + engine.generate(["Why?", [7, 8]], params)
    chat, raw, ids = (result.outputs[0].token_ids for result in results)

    def answers(*words):
        return [record["outputs"][0]["token_ids"] for record in polyrail(*job, *words).records]

    assert answers() == [chat, chat, chat, ids]
    assert answers("--raw") == [raw, raw, chat, ids]


def test_a_file_is_translated_by_beams_with_their_scores(polyrail, source, tmp_path):
    write_encoder_decoder(tmp_path, "mbart", vocab_size=VOCAB_SIZE)
    write_mbart_tokenizer(tmp_path)
    write(source, [{"src": "the sky"}])
    fields = {"source_language": "de_DE", "target_language": "fr_XX", "max_tokens": 5}
    fields |= {"num_beams": 3, "n": 2}
    flags = [f"--{name}={value}" for name, value in fields.items()]
    (record,) = polyrail("generate", "--model", tmp_path, "--input-file", source, *flags).records
    with Engine(tmp_path) as engine:
        (result,) = engine.generate("the sky", SamplingParams(**fields))
    expected = [(one.token_ids, one.score) for one in result.outputs]
    assert [(one["token_ids"], one["score"]) for one in record["outputs"]] == expected


def test_batch_size_is_how_many_rows_run_at_once(polyrail, job, source, monkeypatch):
    batches, step = [], EngineLoop.step
    monkeypatch.setattr(EngineLoop, "step", lambda loop: batches.append(step(loop)) or batches[-1])
    write(source, [{"prompt": str(number)} for number in range(10)])
    assert [one["id"] for one in polyrail(*job, "--batch-size", 3).records] == list(range(1, 11))
    assert max(map(len, batches)) == 3


def test_bad_rows_get_error_records_and_the_job_goes_on(polyrail, job, source, output):
    source.write_bytes(
        b'{"id": "a", "prompt": "fine"}\n\n{"id": "b", \n{"id": "c", "prompt": "caf\xe9"}\n'
        b'{"id": "d", "prompt": [9999]}\n{"id": "e", "prompt": "%s"}\n'
        b'{"id": "f", "messages": [{"role": "user"}]}\n{"id": "g", "prompt": "\\ud800"}\n'
        b'{"id": "h", "prompt": "fine"}\n' % (b"long " * 50)
    )
    run = polyrail(*job, "--output-file", output, "--max-model-len", 64)
    records = read(output)
    assert (run.status, run.out) == (0, "")
    assert run.err.startswith("Answered 2 of 8 rows. 6 failed, the first on line 3: ")
    assert [record["id"] for record in records] == ["a", 2, *"cdefgh"]
    assert [record["line"] for record in records if "error" in record] == [3, 4, 5, 6, 7, 8]
    assert records[0]["outputs"] == records[-1]["outputs"]


def test_a_job_that_answers_nothing_fails(polyrail, job, source, output):
    write(source, [{"question": "Why?"}] * 2)
    assert "No row was answered" in polyrail(*job, "--output-file", output).refusal


def test_flags_that_fit_no_row_are_refused_once_and_cost_no_output(polyrail, job, source, output):
    write(source, [{"prompt": "x"}])
    output.write_text("old")
    run = polyrail(*job, "--output-file", output, "--overwrite", "--stop-token-ids", 999)
    assert "999" in run.refusal
    assert output.read_text() == "old"


@pytest.mark.parametrize(
    ("side", "kept", "lost"), [((), b"END", b"START"), (("right",), b"START", b"END")]
)
def test_truncation_keeps_the_template_and_marks_the_row(polyrail, job, source, side, kept, lost):
    write(source, [{"prompt": "short"}, {"prompt": "START" + "." * 99 + "END"}])
    run = polyrail(*job, "--max-model-len", 64, "--prompt-logprobs", "--truncate", *side)
    short, long = run.records
    text = bytes(token for token in long["prompt_token_ids"] if token < 256)
    assert (short["truncated"], long["truncated"]) == (False, True)
    assert kept in text
    assert lost not in text
    assert long["prompt_token_ids"][:6] == short["prompt_token_ids"][:6]
    assert long["prompt_token_ids"][-13:] == short["prompt_token_ids"][-13:]
    assert "Truncated 1." in run.err


def test_existing_output_is_refused_before_the_model_is_sought(polyrail, source, output):
    write(source, [{"prompt": "x"}])
    output.write_text("old")
    run = polyrail("generate", "--model", "./none", "--input-file", source, "--output-file", output)
    assert "--resume" in run.refusal


def test_a_terminal_gets_a_progress_bar(polyrail, job, source, output, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    write(source, [{"prompt": "x"}] * 3)
    err = polyrail(*job, "--output-file", output).err
    assert "━" in err
    assert "3/3" in err


def test_resuming_after_sigkill_completes_every_row_once(polyrail, spawn, job, source, output):
    rows = [{"id": f"row-{number}", "prompt": f"{number}?"} for number in range(300)]
    sampled = ("--temperature", 1, "--seed", 5, "--batch-size", 8)
    write(source, rows)
    uninterrupted = polyrail(*job, *sampled).records

    # Fed through a pipe that stays open, the job cannot finish before it is killed.
    piped = ["/dev/stdin" if word == source else word for word in job]
    process = spawn(*piped, *sampled, "--output-file", output)
    process.stdin.write(b"".join(source.read_bytes().splitlines(keepends=True)[:200]))
    while not output.exists() or output.read_bytes().count(b"\n") < 50:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    assert "Another job" in polyrail(*job, "--output-file", output, "--resume").refusal
    process.kill()
    process.wait()

    done = output.read_bytes().count(b"\n")
    run = polyrail(*job, *sampled, "--output-file", output, "--resume")
    assert run.err == f"Answered 300 of 300 rows ({done} were already done).\n"
    assert read(output) == uninterrupted
    assert [record["id"] for record in uninterrupted] == [row["id"] for row in rows]

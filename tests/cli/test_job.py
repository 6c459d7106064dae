import json
import shutil
import time
import zlib

import pytest
from safetensors.torch import load_file, save_file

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
    write(source, [{"prompt": ""}] * 2)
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


def test_a_rows_own_fields_override_the_flags(polyrail, job, tiny, tmp_path):
    (table := tmp_path / "in.csv").write_text(
        "ID,Text,system,max_tokens,temperature,seed,note\n"
        '7,"Why,\nthen?",Be brief.,3.0,1.5,4,x\n8,Hi,,,,,\n'
    )
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why,\nthen?"}]
    with Engine(str(tiny)) as engine:
        expected = engine.chat(asked, SamplingParams(max_tokens=3, temperature=1.5, seed=4))
        expected += engine.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=6))
    done = polyrail(*job[:3], "--input-file", table, "--columns", "prompt=text", *job[5:])
    assert [(one["id"], one["line"]) for one in done.records] == [("7", 2), ("8", 4)]
    for record, result in zip(done.records, expected, strict=True):
        assert record["outputs"][0]["token_ids"] == result.outputs[0].token_ids
        assert record["prompt_tokens"] == len(result.prompt_token_ids)
    assert done.err.count("not used: 'note'") == 1


def test_openais_batch_files_go_in_and_come_out(polyrail, job, tiny, source, output):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    turn = [{"role": "user", "content": "Why?"}]
    bodies = [
        ("/v1/chat/completions", {"model": "gpt-4o", "messages": turn, "temperature": 0}),
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2, "temperature": 0, "n": 1}),
        ("/v1/chat/completions", {"messages": turn, "top_p": 7}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/images", {}),
    ]
    rows = [
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body}
        for at, (url, body) in enumerate(bodies)
    ]
    write(source, rows[:1])
    assert "'gpt-4o'" in polyrail(*job, "--output-file", output).err
    write(source, rows[1:2])
    assert len(polyrail(*job, "--n", 3).records[0]["response"]["body"]["choices"]) == 2
    write(source, rows)
    assert "2 of 5 rows (1 were" in polyrail(*job, "--output-file", output, "--resume").err
    records = read(output)
    assert [one["custom_id"] for one in records] == [row["custom_id"] for row in rows]
    assert [one["response"]["status_code"] for one in records] == [200, 200, 400, 400, 404]
    assert records[0]["error"] is None
    assert "top_p" in records[2]["error"]["message"]
    with Engine(str(tiny)) as engine:
        expected = engine.chat(turn, SamplingParams(max_tokens=6))
        expected += engine.generate(["a", "b"], SamplingParams(max_tokens=2))
    chat = ChatCompletion.model_validate(records[0]["response"]["body"])
    completion = Completion.model_validate(records[1]["response"]["body"])
    texts = [chat.choices[0].message.content, *(one.text for one in completion.choices)]
    assert texts == [result.outputs[0].text for result in expected]


def test_a_job_resumes_only_with_its_own_model_and_settings(
    polyrail, tiny, source, output, tmp_path
):
    def run(model, *flags):
        files = "--input-file", source, "--output-file", output, "--resume"
        return polyrail("generate", "--model", model, *files, *flags)

    usual = "--max-tokens", 2, "--logit-bias", '{"5": -Infinity}'
    write(source, [{"prompt": "a"}])
    assert run(tiny, *usual).status == 0
    write(source, [{"prompt": "a"}, {"prompt": "b"}])
    before = output.read_bytes()
    assert "--max-tokens was 2, and is now 3" in run(tiny, "--max-tokens", 3, *usual[2:]).refusal
    assert "--quantization was not given" in run(tiny, *usual, "--quantization", "int8").refusal
    retrained = shutil.copytree(tiny, tmp_path / "retrained")
    weights = load_file(path := retrained / "model.safetensors")
    save_file({name: one * 1.01 for name, one in weights.items()}, path)
    assert "--model was" in run(retrained, *usual).refusal
    assert output.read_bytes() == before
    assert run(shutil.copytree(tiny, tmp_path / "moved"), *usual, "--batch-size", 1).status == 0
    assert ["settings" in record for record in read(output)] == [True, False]


def test_a_job_of_the_first_release_resumes(polyrail, job, source, output):
    line = '{"ID": "x", "prompt": "a"}'
    source.write_text(f"{line}\n{line}\n")
    old = {"id": 1, "line": 1, "checksum": f"{zlib.crc32(line.encode()):08x}", "outputs": []}
    output.write_text(json.dumps(old) + '\n{"id": 2, "li')
    assert polyrail(*job, "--output-file", output, "--resume").status == 0
    first, second = read(output)
    assert (first, second["line"], second["settings"]["max_tokens"]) == (old, 2, 6)


def test_a_closed_stdout_gets_one_line(polyrail, job, source, monkeypatch):
    write(source, [{"prompt": "a"}])
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", None)
        assert "stdout is closed" in polyrail(*job).refusal

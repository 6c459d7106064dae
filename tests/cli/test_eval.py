import os
import sys
from pathlib import Path

import pytest
import torch

from polyrail.cli import spellings
from polyrail.core.sampling.sampler import Sampler
from tests.evaluate.samples import as_csv, ceval_records, laid_out, write
from tests.support import run_python, scripted
from tests.tiny import EOS

TABLE = """Subject,Correct,Total,Accuracy
farm_animals,1,3,0.3333
logic,1,2,0.5000
Overall,2,5,0.4000
"""


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", laid_out())


@pytest.fixture
def evaluate(polyrail, tiny, data):
    def run(*words, model=tiny):
        return polyrail("eval", "--model", model, "--bench", "mmlu", "--data-dir", data, *words)

    return run


@pytest.fixture
def always_b():
    with scripted([ord("B"), EOS]):
        yield


def test_ceval_by_log_likelihood(polyrail, tiny, tmp_path, submitted):
    write(tmp_path, laid_out(columns=ceval_records, form=as_csv))
    words = ["--bench", "C-Eval", "--method", "log-likelihood", "--num_fewshot", 2, "--json"]
    (record,) = polyrail("eval", "--model", tiny, "--cache_dir", tmp_path, *words).records
    assert (record["split"], record["shots"], record["chat_template"]) == ("val", 2, False)
    assert (record["overall"]["total"], record["overall"]["no_letter"]) == (2, 0)
    assert bytes(submitted[0][0]).decode().count("答案") == 4


@pytest.mark.parametrize("raw", [False, True])
def test_generation_uses_the_chat_template_unless_raw(evaluate, submitted, raw):
    run = evaluate("--max-new-tokens", 1, "--json", f"--raw={raw}")
    assert run.records[0]["chat_template"] is not raw
    assert {(EOS in ids, params.max_tokens) for ids, params in submitted} == {(not raw, 1)}


def test_what_does_not_fit_is_said(evaluate):
    words = ["--method", "loglikelihood", "--shots", 2, "--json", "--max-model-len"]
    run = evaluate(*words, 150)
    assert "4 of 5 questions lost their first shots, 2 at most" in run.err
    assert "1 of 5 questions do not fit" in run.err
    assert "farm_animals_test.csv, line 2" in run.err
    assert "No question fits" in evaluate(*words, 20, "--subject", "logic").refusal


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--split tset", "Did you mean 'test'?"),
        ("--subject logik", "Did you mean 'logic'?"),
        ("--subject ,", "--subject is empty"),
        ("--method likelihood", "Did you mean 'loglikelihood'?"),
        ("--method loglikelihood --max-tokens 3", "needs --method generate"),
        ("--shots -1", "at least 0"),
        ("--num-samples 0", "at least 1"),
        ("--output-csv nowhere/out.csv", "Cannot write nowhere/out.csv"),
        ("--output-csv test", "is a folder"),
        ("--subject logic --output-csv dev/logic_dev.csv", "one of the data files"),
    ],
)
def test_a_mistake_is_found_before_the_model_is_sought(
    evaluate, data, monkeypatch, words, complaint
):
    monkeypatch.chdir(data)
    assert complaint in evaluate(*words.split(), model="./no/such/model").refusal


@pytest.mark.usefixtures("always_b")
def test_a_failed_write_keeps_the_old_file_and_still_prints(evaluate, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, os.strerror(28))

    output = write(tmp_path, {"out.csv": "earlier"}) / "out.csv"
    monkeypatch.setattr(os, "fsync", full)
    run = evaluate("--output-csv", output)
    assert (run.status, output.read_text()) == (1, "earlier")
    assert "40.00%" in run.out
    assert "No space left" in run.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out.csv"]


def test_ctrl_c_reports_only_finished_subjects(evaluate, tmp_path, monkeypatch):
    steps = iter(range(4))

    def sample(*_):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return {"token_ids": (torch.tensor([ord("B")]),)}

    monkeypatch.setattr(Sampler, "sample", sample)
    run = evaluate("--batch-size", 1, "--max-tokens", 1, "--output-csv", tmp_path / "out.csv")
    assert (run.status, run.out) == (130, "")
    assert run.err.endswith("Finished farm_animals: 1 of 3, 33.33%\n")
    assert not (tmp_path / "out.csv").exists()


def test_the_manual_lists_every_spelling():
    manual = (Path(__file__).parents[2] / "docs" / "eval.md").read_text("utf-8")
    assert [flag for flag in spellings.COMMAND_SYNONYMS["eval"] if flag not in manual] == []


def test_the_package_needs_neither_the_commands_libraries_nor_pyarrow():
    code = """
import importlib, pkgutil, sys
sys.modules.update(cyclopts=None, rich=None, pyarrow=None)
import polyrail.evaluate as package
for module in pkgutil.iter_modules(package.__path__, "polyrail.evaluate."):
    print(importlib.import_module(module.name).__name__)
"""
    assert "polyrail.evaluate.exam" in run_python(code)


def test_a_real_encoder_decoder_knows_easy_answers_by_likelihood(polyrail, tmp_path):
    rows = "Which animal barks?,Cat,Dog,Cow,Duck,B\nWhich is a fruit?,car,table,stone,apple,D\n"
    data = write(tmp_path, {"test/facts_test.csv": rows})
    words = ("--bench", "mmlu", "--data-dir", data, "--method", "loglikelihood")
    run = polyrail("eval", "--model", "google/flan-t5-small", *words)
    assert run.out.splitlines()[-1].split() == ["Overall", "2", "2", "100.00%"]


def test_a_launchers_other_ranks_need_no_data(polyrail, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("polyrail.core.distributed.job.run_launched", lambda *_: sys.exit(0))
    with pytest.raises(SystemExit, match="0"):
        polyrail("eval", "--model", tiny, "--bench", "mmlu", "--data-dir", tmp_path, "--tp", 2)

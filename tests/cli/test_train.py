import json

import pytest

from tests.support import run_python
from tests.train.support import curve, metrics, write_data


@pytest.fixture
def inputs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path / "data.jsonl")
    return "--model", tiny, "--data", "data.jsonl", "--output-dir", "out"


def test_an_adapter_is_trained_resumed_and_served(polyrail, inputs, tiny, tmp_path):
    flags = "--lora-rank", 4, "--learning-rate", 0.03, "--max-length", 90, "--max-steps", 2
    done = polyrail("train", "sft", *inputs, *flags, "--lora-targets", "q_proj,down_proj")
    assert done.out.endswith(f"polyrail serve --model {tiny} --lora {tmp_path}/out\n")

    flags = "--output-dir", "out", "--resume", "--epochs", 2, "--json"
    (report,) = polyrail("train", "sft", *flags).records
    assert report["steps"] == 4
    assert report["loss"] == curve(metrics(tmp_path / "out"))[-1]

    ask = "generate", "--model", tiny, "--prompt", "Hi", "--max-tokens", 8
    assert polyrail(*ask, "--lora", "out").out != polyrail(*ask).out
    assert "Give it as lora" in polyrail("generate", "--model", "out", "--prompt", "Hi").refusal


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.yaml", "learning_rate: 1e-3\nlr_scheduler_type: constant\nnum_train_epochs: 9\n"),
        ("run.json", '{"learning-rate": 1e-3,\t"lr_scheduler": "constant", "max_steps": 9}'),
    ],
)
def test_flags_overrule_a_file(polyrail, inputs, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert polyrail("train", "sft", *inputs, "--config", name, "--max-steps", 2).status == 0
    assert curve(metrics(tmp_path / "out"), "learning_rate") == [1e-3, 1e-3]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("learning_rte: 1", "Did you mean 'learning_rate'"),
        ("lr: 1\nlearning_rate: 2", "sets learning_rate twice"),
        ("learning_rate: fast", "learning_rate must be a number"),
        ("learning_rate: .nan", "learning_rate must be a number"),
        ("learning_rate: 0", "above 0"),
        ("batch_size: 2.5", "batch_size must be an integer"),
        ("recompute: 1", "true or false"),
        ("eval_data: [a]", "must be a string"),
        ("epochs: 1\nmax_steps: 2", "not both"),
        ("dtype: fp16", "Use bfloat16"),
        ("lora_alpha: 8", "need a lora_rank"),
        ("from_scratch: true", "is for pretrain"),
        ("tp: 5", "only 4 attention heads"),
        ("eval_data: absent.jsonl", "absent.jsonl: No such file"),
        ("- a", "must map settings"),
        ("a: [", "not valid JSON or YAML"),
    ],
)
def test_bad_settings(polyrail, inputs, tmp_path, text, complaint):
    (tmp_path / "run.yaml").write_text(text)
    assert complaint in polyrail("train", "sft", *inputs, "--config", "run.yaml").refusal
    assert not (tmp_path / "out").exists()


def test_bad_flags(polyrail, inputs):
    assert "--learning-rate" in polyrail("train", "sft", *inputs, "--learning-rte", 1).refusal
    assert "pretrain" in polyrail("train", "rlhf", *inputs).refusal
    assert "Give --output-dir" in polyrail("train", "sft", *inputs[:4]).refusal


def test_inference_does_not_import_it(tiny):
    program = """
import json, sys
from polyrail.cli.main import main
assert main(["generate", "--model", sys.argv[1], "--prompt", "Hi", "--max-tokens", "1"]) == 0
print("\\n" + json.dumps([name for name in sys.modules if name.startswith("polyrail")]))
"""
    modules = json.loads(run_python(program, tiny).splitlines()[-1])
    assert "polyrail.core.engine.loop" in modules
    assert [name for name in modules if "train" in name.split(".")] == []


def test_a_dry_run_marks_what_is_scored_and_writes_nothing(polyrail, tiny, tmp_path):
    (data := tmp_path / "ads.csv").write_text("Content;Summary;Size\nskirt;A red\x1b one;3\n")
    columns = "prompt=content,completion=summary"
    done = polyrail(
        "train", "sft", "--model", tiny, "--data", data, "--columns", columns, "--dry-run"
    )
    assert "user\nskirt<|im_end|>\n<|im_start|>assistant\n⟦A red\\x1b one<|im_end|>⟧\n" in done.out
    assert done.err.count("not used: 'Size'") == 1
    assert list(tmp_path.iterdir()) == [data]


def test_grpo_takes_trls_flags_and_resumes_from_another_folder(
    polyrail, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text("Question;Answer\nWhy?;So\n")
    (tmp_path / "mine.py").write_text(
        "def first(completion_ids):\n  return [x[0] for x in completion_ids]"
    )
    flags = "--reward", "mine.py:first", "--reward", "exact_answer", "--reward-weights", "0.5,2"
    flags += "--beta", 0.1, "--max-completion-length", 4, "--num-generations", 2
    done = polyrail(
        "train", "grpo", "--model", tiny, "--data", "data.csv", "--output-dir", "out", *flags
    )
    assert "Trained for 1 steps, reward" in done.out
    monkeypatch.chdir(tmp_path / "out")
    (report,) = polyrail(
        "train", "grpo", "--output-dir", ".", "--resume", "--epochs", 2, "--json"
    ).records
    last = metrics(tmp_path / "out")[-1]
    assert report["reward"] == last["reward"] == last["reward/first"] / 2
    assert last["kl"] > 0

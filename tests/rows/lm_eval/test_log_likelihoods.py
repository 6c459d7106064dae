"""lm-eval scores a small task through the server, and through transformers."""

import json
import subprocess
from pathlib import Path

import pytest

from polyrail.models.loading.hub import fetch
from tests.server.servers import NAME, in_a_process
from tests.tiny import SMOL

LM_EVAL = Path(__file__).parents[3] / "build/lm-eval/bin/lm_eval"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("1, 2, 3, 4,", ["5", "9", "5, 6, 7"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation", "north"]),
    ("The opposite of hot is", ["cold", "warm", "very hot indeed"]),
    ("A whale, or 鲸鱼, lives in the", ["ocean", "desert", "🐳 attic"]),
    ("def add(a, b):\n    return a", ["+ b", "- b", "if b else None"]),
]


def write_task(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "small.yaml").write_text(json.dumps(task))


def scored(folder, backend, **arguments):
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    command = [LM_EVAL, "--model", backend, "--tasks", "small", "--include_path", "."]
    command += ["--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())]
    command += ["--device", "cpu", "--batch_size", "4", "--log_samples", "--output_path", backend]
    subprocess.run(command, cwd=folder, check=True)
    [samples] = (folder / backend).rglob("samples_*.jsonl")
    with samples.open() as lines:
        pairs = [pair for line in lines for pair in json.loads(line)["filtered_resps"]]
    return [float(score) for score, _ in pairs], [str(greedy) for _, greedy in pairs]


def test_they_agree(tmp_path, monkeypatch):
    write_task(tmp_path)
    model = fetch(SMOL, "huggingface", weights=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or the datasets library reports each load
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    expected, expected_greedy = scored(tmp_path, "hf", pretrained=model, dtype="float32")
    with in_a_process(model, "--dtype", "float32") as served:
        url = f"{served.url}/v1/completions"
        scores, greedy = scored(
            tmp_path, "local-completions", model=NAME, base_url=url, tokenizer=model
        )
    print("Largest difference:", max(abs(a - b) for a, b in zip(scores, expected, strict=True)))
    assert len(scores) == 18
    assert scores == pytest.approx(expected, abs=1e-3)
    assert greedy == expected_greedy
    assert set(greedy) == {"True", "False"}

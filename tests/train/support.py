"""Data to train on, and ways to run and to look into a run."""

import json
import random
from contextlib import closing, contextmanager

import torch

from polyrail import SamplingParams
from polyrail.core.distributed.topology import Topology
from polyrail.train.grpo.run import GrpoRun
from polyrail.train.launch import launch
from polyrail.train.output import OutputDir
from polyrail.train.parallel_context import open_parallel_context
from polyrail.train.run import Run
from polyrail.train.settings import Settings


def words(draw, most):
    return " ".join(draw.choices(["red", "sky", "is", "a", "blue", "sea"], k=draw.randint(1, most)))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_data(path, kind="sft", count=12, seed=0):
    draw = random.Random(seed)
    keys = {"sft": ("src", "tgt"), "dpo": ("prompt", "chosen", "rejected"), "pretrain": ("text",)}
    keys["grpo"] = ("prompt", "answer")
    return write_lines(path, [{key: words(draw, 8) for key in keys[kind]} for _ in range(count)])


def settings(model, data, output_dir, **others):
    usual = {"device": "cpu", "batch_size": 4, "learning_rate": 1e-3}
    paths = {"model": model, "data": data, "output_dir": output_dir}
    if "eval_data" in others:
        paths["eval_data"] = others.pop("eval_data")
    return Settings(**{name: str(path) for name, path in paths.items()}, **usual | others)


def train(model, data, output_dir, kind="sft", **others):
    """The run's metrics."""
    launch(kind, settings(model, data, output_dir, **others))
    return metrics(output_dir)


def metrics(output_dir):
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def curve(records, name="loss"):
    return [record[name] for record in records if name in record]


@contextmanager
def opened(model, data, output_dir, kind="sft", **others):
    """A run that has made no step yet."""
    given = settings(model, data, output_dir, **others)
    with (
        open_parallel_context(given, Topology.find(given.engine)) as ranks,
        closing(OutputDir(given)) as folder,
        closing((GrpoRun if kind == "grpo" else Run)(kind, given, ranks, folder)) as run,
    ):
        yield run


def scores(oracle, examples):
    """Each row's log-probability under a transformers model that sees it alone."""
    found = []
    for row in (row for example in examples for row in example.rows):
        ids = torch.tensor(row.ids).long()
        predicted = oracle(ids[None]).logits[0, :-1].log_softmax(-1)
        found.append(predicted.gather(1, ids[1:, None])[torch.tensor(row.scored)].sum())
    return torch.stack(found)


def mean_loss(oracle, examples):
    scored = sum(row.scored.sum() for example in examples for row in example.rows)
    return -scores(oracle, examples).sum() / scored


def assert_served(engine, expected, ids):
    """The engine gives a prompt the log-probabilities that a transformers or PEFT model does."""
    (result,) = engine.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=True))
    with torch.no_grad():
        theirs = expected(torch.tensor([ids])).logits[0].log_softmax(-1)
    chosen = theirs[range(len(ids) - 1), ids[1:]]
    torch.testing.assert_close(torch.tensor(result.prompt_logprobs[1:]), chosen, atol=1e-3, rtol=0)

"""Compares several ranks with one, and looks at their processes."""

import time
from contextlib import contextmanager

import psutil
import pytest

from polyrail import Engine, SamplingParams
from tests.support import random_ids

TOLERANCE = 1e-3
UNEVEN = {
    "hidden_size": 72,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "vocab_size": 321,
}
"""Nothing here divides by 2 and 3 and 4."""


def greedy(tokens=12, **fields):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=2, **fields)


def mixed_jobs(vocabulary=256, scored=True):
    """Prompts and their settings: greedy, scored, sampled, searched, and two that start alike."""
    lengths = 40, 3, 21, 9, 14
    prompts = [random_ids(length, seed, vocabulary) for seed, length in enumerate(lengths)]
    params = [
        greedy(prompt_logprobs=scored),
        greedy(30),
        SamplingParams(max_tokens=10, temperature=0.8, seed=1, n=3, logprobs=0),
        SamplingParams(max_tokens=10, num_beams=3, n=2, logprobs=1),
        greedy(20, repetition_penalty=1.3),
    ]
    return [*prompts, prompts[0][:35] + prompts[1]], [*params, greedy()]


def assert_alike(results, expected):
    def close(values):
        return pytest.approx(values, abs=TOLERANCE)

    for result, wanted in zip(results, expected, strict=True):
        assert result.prompt_logprobs == close(wanted.prompt_logprobs)
        for ours, theirs in zip(result.outputs, wanted.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
            assert ours.token_logprobs == close(theirs.token_logprobs)
            assert ours.score == close(theirs.score)


@contextmanager
def with_workers(model, **options):
    """An engine and the processes that it started, by rank from 1. None may outlive it."""
    before = set(psutil.Process().children())
    with Engine(model, **options) as engine:
        started = set(psutil.Process().children()) - before
        workers = sorted(started, key=lambda worker: int(worker.cmdline()[-2]))
        assert len(workers) == engine.info.options.ranks - 1
        yield engine, workers
    assert not any(worker.is_running() for worker in workers)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)

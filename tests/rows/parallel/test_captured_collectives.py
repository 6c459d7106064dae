"""Tensor parallelism on an off-host device whose collectives can be captured, as NCCL's can."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from polyrail import Engine


@pytest.mark.parametrize("failing_rank", ["", "1"])
def test_ranks_replay_together_or_not_at_all(tiny, offhost_environment, failing_rank):
    environment = offhost_environment | {"CAPTURES_COLLECTIVES": "1", "FAILING_RANK": failing_rank}
    command = [sys.executable, "-m", "tests.rows.parallel.test_captured_collectives", tiny]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert ("A graph capture failed (on another rank)" in done.stderr) == bool(failing_rank)


def test_a_kernel_that_fails_on_one_rank_is_passed_over_on_all(tiny, offhost_environment, tmp_path):
    environment = offhost_environment | {"FAULTY_CARD": "1", "POLYRAIL_KERNEL_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "polyrail", "generate", "--model", tiny, "--prompt", "a"]
    command += ["--device", "offhost", "--tp", "2", "--max-tokens", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Norm: on rank 1, it failed its check" in done.stderr


def count_on_two_ranks(model):
    """Installing the device changes torch for good, so this runs in a process of its own."""
    from tests.rows.offhost import test_engine as cases
    from tests.rows.offhost.test_graphs import UNEDITED, counts_of_each_step

    replays = 0 if os.environ["FAILING_RANK"] else 1
    sizes = {"max_batch_size": 4, "max_batch_tokens": 64, "max_model_len": 64}
    with Engine(model, device="offhost", tp=2, **sizes) as engine:
        for params, sorts in ((cases.GREEDY, 0), (replace(UNEDITED, seed=1), 1)):
            requests = [engine.prepare(prompt, params) for prompt in cases.PROMPTS]
            assert set(counts_of_each_step(engine, requests)[1:-1]) == {(replays, 1, sorts)}
            expected = cases.on_the_cpu(model, params=params)
            cases.assert_alike([request.result() for request in requests], expected)


if __name__ == "__main__":
    count_on_two_ranks(sys.argv[1])

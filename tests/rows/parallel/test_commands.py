"""The server and batch jobs on several ranks, started by the engine and by launchers."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from polyrail import Engine, SamplingParams
from tests.core.parallel.support import is_gone
from tests.models import legacy
from tests.rows.parallel.commands import POLYRAIL, free_port, running, url_of
from tests.text import legacy_tokenizers

CHAT = [{"role": "user", "content": "The sky"}]
PROMPTS = ["The sky is", "One, two,", "A", "Why", "It was a dark night"]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.mark.parametrize("layout", ["--tp 2 --device-ids 3,1", "--pp 2", "--dp 2"])
def test_a_tiny_chatglm3_is_served_from_the_off_host_device(
    tmp_path, log, offhost_environment, layout
):
    (model := tmp_path / "chatglm3").mkdir()
    legacy.chatglm(model, 3)
    legacy_tokenizers.write_chatglm3(model)
    with Engine(model, device="cpu") as engine:
        (expected,) = engine.chat(CHAT, SamplingParams(max_tokens=8, logprobs=0))[0].outputs
    assert expected.text

    command = [*POLYRAIL, "serve", "--model", model, "--device", "offhost", "--port", 0]
    command += ["--max-batch-size", 4, "--max-batch-tokens", 32]  # so that the warm-up is short
    with running([*command, *layout.split()], log, env=offhost_environment) as server:
        url = url_of(server, log)
        asked = {"model": str(model), "messages": CHAT, "max_tokens": 8, "temperature": 0}

        def ask(_):
            body = asked | {"logprobs": True}
            return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120).json()

        with ThreadPoolExecutor(3) as threads:
            for answer in threads.map(ask, range(3)):
                (choice,) = answer["choices"]
                assert choice["message"]["content"] == expected.text
                found = [token["logprob"] for token in choice["logprobs"]["content"]]
                assert found == pytest.approx(expected.token_logprobs[: len(found)], abs=1e-3)
        (worker,) = server.children()
        server.terminate()
        assert server.wait(60) == 0
        assert is_gone(worker)


def test_a_server_whose_worker_dies_tells_its_clients_and_fails(tiny, log):
    with running([*POLYRAIL, "serve", "--model", tiny, "--port", 0, "--tp", 2], log) as server:
        url, (worker,) = url_of(server, log), server.children()
        assert httpx.get(f"{url}/health", timeout=60).status_code == 200
        asked = {"model": str(tiny), "prompt": "A", "max_tokens": 500, "n": 64, "ignore_eos": True}
        body = asked | {"stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as reply:
            lines = reply.iter_lines()
            next(lines)
            worker.kill()
            start = time.monotonic()
            assert "Rank 1 died" in "".join(lines)
            assert time.monotonic() - start < 10
        with suppress(httpx.TransportError):  # it may have gone already
            assert httpx.get(f"{url}/health").status_code == 503
        assert server.wait(30) == 1
    last_line = log.read_text().splitlines()[-1]
    assert last_line.startswith("error: ")
    assert "Rank 1 died" in last_line


@pytest.mark.parametrize(
    ("launcher", "layout"), [("none", "--dp"), ("torchrun", "--dp"), ("mpirun", "--tp")]
)
def test_a_batch_job_gives_one_ranks_answers(tiny, tmp_path, log, launcher, layout):
    (rows := tmp_path / "rows.txt").write_text("\n".join(PROMPTS))
    results, port = tmp_path / "results.jsonl", free_port()
    launch = {
        "none": POLYRAIL,
        "torchrun": [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2),
            *("--master-addr", "127.0.0.1", "--master-port", port, "-m", "polyrail"),
        ],
        "mpirun": [
            *("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2),
            *("-x", f"MASTER_PORT={port}", *POLYRAIL),
        ],
    }[launcher]
    job = ["--input-file", rows, "--output-file", results, "--raw", "--max-tokens", 8]
    command = [*launch, "generate", "--model", tiny, *job, layout, 2]
    with running(command, log) as process:
        assert process.wait(240) == 0
    assert log.read_text().count("Answered 5 of 5 rows") == 1
    if launcher == "torchrun":  # with nothing left to do, no rank is left waiting
        with running([*command, "--resume"], log) as process:
            assert process.wait(240) == 0
    with Engine(tiny) as engine:
        expected = engine.generate(PROMPTS, SamplingParams(max_tokens=8))
    found = [json.loads(line)["outputs"][0] for line in results.read_text().splitlines()]
    assert [one["token_ids"] for one in found] == [one.outputs[0].token_ids for one in expected]

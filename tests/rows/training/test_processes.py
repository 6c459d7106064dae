"""Runs as users start and lose them: killed, interrupted, and under torchrun."""

import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from polyrail import Engine
from tests.core.parallel.support import wait_until
from tests.models.test_adapters import IDS, write_adapter
from tests.rows.parallel.commands import POLYRAIL, free_port, running
from tests.train.support import assert_served, curve, metrics, train, write_data

OPTIONS = {
    "max_steps": 9,
    "save_steps": 3,
    "warmup_steps": 2,
    "batch_size": 4,
    "learning_rate": 1e-3,
}

DIES_WHILE_SAVING = """
import os, signal, sys
from polyrail.cli.main import main
from polyrail.train import tensor_store

look_up, saves = tensor_store._Writer.lookup_object, {}

def dying(writer, index):
    saves[writer] = saves.get(writer, 0) + 1
    if len(saves) == 2 and saves[writer] == 12 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return look_up(writer, index)

tensor_store._Writer.lookup_object = dying
sys.exit(main())
"""


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data.jsonl")


def arguments(model, data, out, **options):
    given = {"model": model, "data": data, "output_dir": out, "device": "cpu", **OPTIONS, **options}
    return ["train", "sft", *(f"--{name}={value}" for name, value in given.items())]


def torchrun(ranks):
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    return [*words, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("lora_rank", "before", "after"),
    [(0, {"fsdp": 2}, {"tp": 3}), (4, {"tp": 2}, {"pp": 2}), (0, {}, {"dp": 1})],
    ids=str,
)
def test_killed_while_saving_it_resumes_on_another_layout(
    tiny, data, tmp_path, lora_rank, before, after
):
    expected = train(tiny, data, tmp_path / "whole", lora_rank=lora_rank, **OPTIONS)
    out, script = tmp_path / "out", tmp_path / "dying.py"
    script.write_text(DIES_WHILE_SAVING)
    command = [*torchrun(2), script, *arguments(tiny, data, out, lora_rank=lora_rank, **before)]
    with running(command, tmp_path / "log") as process:
        assert process.wait(120) != 0
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == [
        "step-000003",
        "unfinished",
    ]
    assert (out / "checkpoints/unfinished/__1_0.distcp").stat().st_size > 0
    assert len(metrics(out)) == 6

    found = train(tiny, data, out, resume=True, lora_rank=lora_rank, **OPTIONS, **after)
    assert curve(found, "step") == list(range(1, 10))
    assert curve(found) == pytest.approx(curve(expected), abs=1e-4)


@pytest.mark.parametrize("blow", ["interrupt", "terminate", "kill a rank", "kill the parent"])
def test_no_rank_outlives_a_run(tiny, data, tmp_path, blow):
    out, log = tmp_path / "out", tmp_path / "log"
    words = arguments(tiny, data, out, pp=2, max_steps=10**6, save_steps=10**6)
    with running([*POLYRAIL, *words], log) as process:
        wait_until(lambda: (path := out / "metrics.jsonl").exists() and path.stat().st_size, 120)
        ranks = sorted(process.children(), key=lambda rank: int(rank.cmdline()[-2]))
        assert len(ranks) == 2
        for one in (process, *ranks):
            listening = (x.laddr.ip for x in one.net_connections() if x.status == "LISTEN")
            assert set(listening) == {"127.0.0.1"}
        victim = ranks[1] if blow == "kill a rank" else process
        if blow == "terminate":  # as a scheduler does
            for one in (process, *ranks):
                one.terminate()
        else:
            victim.send_signal(signal.SIGINT if blow == "interrupt" else signal.SIGKILL)
        status = process.wait(60)
        wait_until(lambda: not any(map(is_alive, ranks)), 60)
    if blow == "kill a rank":
        assert status == 1
        assert re.fullmatch(r"error: Rank 1 died of signal 9 .* Give --resume .*\n", said(log))
    else:
        assert status == {"interrupt": 130, "terminate": 143}.get(blow, -signal.SIGKILL)
        assert (out / f"checkpoints/step-{len(metrics(out)):06}").exists()
        assert re.fullmatch(r"warning: Saved after step .*\n", said(log))


@pytest.mark.parametrize("ending", ["finish", "interrupt", "kill a rank"])
def test_a_launchers_ranks_end_together(tiny, data, tmp_path, ending):
    """The test is the launcher, so that nothing but Polyrail ends a rank."""
    out, logs = tmp_path / "out", [tmp_path / f"log{rank}" for rank in range(2)]
    steps = 3 if ending == "finish" else 10**6
    command = [*POLYRAIL, *arguments(tiny, data, out, tp=2, max_steps=steps, save_steps=steps)]
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(command, log, env=shared | {"RANK": n, "LOCAL_RANK": n}))
            for n, log in zip("01", logs, strict=True)
        ]
        wait_until(lambda: (path := out / "metrics.jsonl").exists() and path.stat().st_size, 120)
        if ending == "interrupt":
            for rank in ranks:
                rank.send_signal(signal.SIGINT)
        elif ending == "kill a rank":
            ranks[1].kill()
        statuses = [rank.wait(60) for rank in ranks]
    expected, first_line = {
        "finish": ([0, 0], "Trained for 3 steps"),
        "interrupt": ([130, 130], "warning: Saved after step"),
        "kill a rank": ([1, -signal.SIGKILL], "error: Rank 1 died"),
    }[ending]
    assert statuses == expected
    assert said(logs[0]).startswith(first_line)
    assert not said(logs[1])


def said(log):
    """Without what torch 2.8's gloo prints, in any order, as its ranks connect."""
    lines = log.read_text().splitlines(keepends=True)
    return "".join(line for line in lines if not re.search(r"Gloo|connected|^\d*$", line))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ranks_give_one_line_for_a_bad_one(tiny, data, tmp_path):
    data.write_text(data.read_text() + "{}\n")
    with running(
        [*POLYRAIL, *arguments(tiny, data, tmp_path / "out", dp=2)], log := tmp_path / "log"
    ) as process:
        assert process.wait(120) == 1
    assert re.fullmatch(rf"error: {data}, line 13: .*\n", said(log))


def test_several_ranks_serve_an_adapter(tiny, tmp_path):
    theirs = write_adapter(tiny, tmp_path, target_modules="all-linear")
    with Engine(tiny, lora=tmp_path, tp=2) as engine:
        assert_served(engine, theirs, IDS)


def test_the_example_teaches_a_real_model(tmp_path):
    example = Path(__file__).parents[3] / "examples/finetune.py"
    with running([sys.executable, example], log := tmp_path / "log") as process:
        assert process.wait(900) == 0
    before, after = map(int, re.findall(r"(\d+) of 48 right", log.read_text()))
    assert before < 5
    assert after > 36

"""Ranks that hang, idle, fail to load, or lose their parent."""

import gc
import signal
import subprocess
import sys
import time

import psutil
import pytest

from polyrail import DeviceError, Engine
from polyrail.core.distributed.world import World
from tests.core.parallel.support import greedy, is_gone, wait_until, with_workers
from tests.internals import loop_of, runner_of

UNGUARDED = """
import sys
from polyrail import Engine, SamplingParams

print("started", flush=True)
engine = Engine(sys.argv[1], tp=3)
print(len(engine.generate([1], SamplingParams(max_tokens=3))[0].outputs[0].token_ids), flush=True)
input()
"""
TIMEOUT = 4


@pytest.mark.parametrize("kind", ["tp", "pp", "dp"])
def test_a_pause_is_no_hang_and_a_hang_ends_in_time(tiny, kind):
    with with_workers(tiny, rank_timeout=TIMEOUT, **{kind: 2}) as (engine, (worker,)):
        streams = [engine.stream([seed], greedy(400)) for seed in range(2)]
        for stream in streams:
            next(stream)
        time.sleep(TIMEOUT + 12)  # with steps in flight, and past the collectives' own timeout
        assert [len(list(stream)) > 0 for stream in streams] == [True, True]
        assert worker.cpu_percent(interval=1) < 20

        worker.suspend()
        start = time.monotonic()
        with pytest.raises(DeviceError, match=f"hangs: .* {TIMEOUT} s \\(rank_timeout\\)"):
            engine.generate([[1], [2]], greedy(3))
        assert TIMEOUT - 0.5 < time.monotonic() - start < TIMEOUT + 4
        wait_until(lambda: is_gone(worker), 10)


@pytest.mark.parametrize("kind", ["tp", "pp", "dp"])
def test_a_death_ends_a_step_that_waits_for_the_dead(tiny, kind):
    with with_workers(tiny, **{kind: 2}) as (engine, (worker,)):
        worker.suspend()
        killer = subprocess.Popen(["sh", "-c", f"sleep 1; kill -9 {worker.pid}"])
        start = time.monotonic()
        with pytest.raises(DeviceError, match="Rank 1 died of signal 9"):
            engine.generate([[1], [2]], greedy(3))
        assert time.monotonic() - start < 10
        killer.wait()


def test_a_step_that_a_failure_overtook_finishes_no_request(tiny, monkeypatch):
    """As on a card, where an aborted collective returns as if it had run."""
    with Engine(tiny, tp=2) as engine:
        loop = loop_of(engine)

        def logits(*arguments, logits=loop.executor.runner.logits):
            found = logits(*arguments)
            loop.executor._monitor.fail("Rank 1 died.")
            return found

        monkeypatch.setattr(loop.executor.runner, "logits", logits)
        loop.submit(request := loop.prepare([1], greedy(1)))
        with pytest.raises(DeviceError, match="Rank 1 died"):
            loop.step()
        assert request.error is loop.executor.failure


@pytest.mark.parametrize("ending", ["return", "sigkill", "sigkill while starting"])
def test_no_worker_outlives_a_script_with_no_main_guard(tiny, tmp_path, ending):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([sys.executable, script, tiny], text=True, **pipes) as parent:
        try:
            wait_until(lambda: len(parent.children()) == 2, 120)
            workers = parent.children()
            if ending != "sigkill while starting":
                assert [parent.stdout.readline() for _ in range(2)] == ["started\n", "3\n"]
                workers[0].suspend()  # so that it cannot end itself
            if ending == "return":
                assert parent.communicate("\n", timeout=60) == ("", "")
                assert parent.returncode == 0
        finally:
            if parent.poll() is None:
                parent.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, workers)), 10)


def test_an_engine_that_is_dropped_takes_its_workers_along(tiny):
    before = set(psutil.Process().children())
    engine = Engine(tiny, tp=2)
    (worker,) = set(psutil.Process().children()) - before
    del engine
    gc.collect()
    assert is_gone(worker)


def test_a_worker_that_cannot_start_says_why(tiny, monkeypatch):
    def open_and_then_spoil(world, opened=World.open_device):
        device = opened(world)
        monkeypatch.setenv("POLYRAIL_CPU_BUILD", "none")
        return device

    monkeypatch.setattr(World, "open_device", open_and_then_spoil)
    with pytest.raises(DeviceError, match=r"Rank 1 failed: .*POLYRAIL_CPU_BUILD is 'none'"):
        Engine(tiny, tp=2)
    assert not psutil.Process().children()


def test_ranks_divide_the_cores(tiny):
    cpus = psutil.Process().cpu_affinity()
    with with_workers(tiny, tp=2) as (engine, (worker,)):
        with runner_of(engine).device.confined():
            mine = psutil.Process().cpu_affinity()
        assert sorted(mine + worker.cpu_affinity()) == cpus
        engine.generate([1], greedy())
        assert psutil.Process().cpu_affinity() == cpus

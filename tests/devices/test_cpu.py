import os
import subprocess
import sys

import pytest
import torch

from polyrail import DeviceError, Engine, SamplingParams, ops
from polyrail.devices import open_device, survey
from polyrail.devices.cpu import host, native
from polyrail.devices.cpu.memory import BufferPool

V1, V2 = "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box", "0::/pod/box"


def fake_root(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "affinity", "threads"),
    [
        (V2, {"pod/box/cpu.max": "200000 100000"}, 64, 2),
        (V2, {"cpu.max": "250000 100000"}, 64, 2),
        (V2, {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 64, 3),
        (V2, {"cpu.max": "20000 100000"}, 64, 1),
        (V2, {"cpu.max": "800000 100000"}, 1, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 64, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 64),
        (V1, {}, 6, 6),
    ],
)
def test_threads_follow_quota_and_affinity(
    tmp_path, monkeypatch, membership, files, affinity, threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)))
    assert host.usable_cpus(fake_root(tmp_path, membership, files)) == threads


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V2, {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000"}),
        (V1, {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"}),
    ],
)
def test_free_memory_follows_the_cgroup(tmp_path, membership, files):
    assert host.free_memory(fake_root(tmp_path, membership, files)) == 4000


def test_a_users_thread_count_wins(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    for threads, description in ((None, "1 thread,"), (3, "3 threads,")):
        device = open_device("cpu", threads)
        assert description in device.description
        device.close()


def test_without_kernels_it_runs_on_the_references_and_says_so(tiny, engine, monkeypatch, caplog):
    monkeypatch.setattr(native, "find_spec", lambda name: None)
    params = SamplingParams(max_tokens=10)
    with Engine(tiny) as plain:
        assert plain.generate("Hello", params) == engine.generate("Hello", params)
    assert caplog.text.count("no native kernels") == 1
    assert "compiler" in survey()[0].detail


def test_kernels_for_another_cpu_are_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(native, "find_spec", lambda name: name.endswith("_builds") or None)
    assert "compiled for another CPU" in survey()[0].detail


def test_a_build_that_the_host_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv(native.BUILD_VARIABLE, "avx1024")
    with pytest.raises(DeviceError, match=r"avx1024.*portable"):
        open_device("cpu")


def test_helpers_that_come_and_go_do_each_task_once():
    """Far more threads than cores, so most jobs end while some helpers are not running."""
    device = open_device("cpu", 8 * host.usable_cpus())
    add = device.registry(torch.float32).bind(ops.Add())
    total, ones = torch.zeros(500, 64), torch.ones(500, 64)
    for _ in range(2000):
        add.call("add", total, ones, total)
    device.close()
    assert (total == 2000).all()


def test_a_buffer_is_lent_again_only_when_its_views_are_gone():
    pool = BufferPool()
    view = pool.empty(4, 8)[1:]
    address = view.untyped_storage().data_ptr()
    assert (other := pool.empty(4, 8)).data_ptr() != address
    del view
    assert pool.empty(4, 8).data_ptr() == address != other.data_ptr()


def test_the_boundary_checks_what_would_corrupt_memory():
    device = open_device("cpu")
    embed, table = device.registry(torch.float32).bind(ops.Embed()), torch.ones(4, 8)
    ids = torch.tensor([1, 3], dtype=torch.int32)
    with pytest.raises(ValueError, match="wrong dtype"):
        embed(ids.long(), table)
    with pytest.raises(ValueError, match="contiguous"):
        embed(ids, table.T)
    with pytest.raises(IndexError, match="outside the table"):
        embed(ids + 1, table)
    assert embed(ids, table).sum() == 16
    device.close()


EXITS_WITH_AN_ENGINE_HELD = """
import sys, threading
from polyrail import Engine

def hold(engine):
    threading.Event().wait()

threading.Thread(target=hold, args=[Engine(sys.argv[1], device="cpu")], daemon=True).start()
sys.exit("failed")
"""


def test_kernels_that_are_alive_at_exit_print_nothing(tiny):
    command = [sys.executable, "-c", EXITS_WITH_AN_ENGINE_HELD, tiny]
    assert subprocess.run(command, capture_output=True, text=True, check=False).stderr == "failed\n"

"""Tensor and pipeline ranks together, as real processes. The row `parallel` has the rest."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import ip_address
from unittest import mock

import psutil
import pytest

from polyrail import DeviceError, Engine
from tests.core.parallel.support import (
    UNEVEN,
    assert_alike,
    greedy,
    is_gone,
    mixed_jobs,
    wait_until,
    with_workers,
)
from tests.internals import is_idle, loop_of, runner_of
from tests.support import random_ids
from tests.tiny import write_tiny

CRAMPED = {"num_blocks": 24, "block_size": 4, "max_batch_tokens": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("uneven"), **UNEVEN)


@pytest.fixture(scope="module")
def solo(model):
    with Engine(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def ranks(model):
    """Made on a thread that then ends, which Linux would take for the workers' parent."""
    options = with_workers(model, tp=2, pp=2, draft_model=model, **CRAMPED)
    with ExitStack() as held:
        with ThreadPoolExecutor(1) as thread:
            made = thread.submit(held.enter_context, options).result()
        yield made


def test_a_crowd_in_a_small_cache_gets_one_ranks_answers(ranks, solo):
    engine, _ = ranks
    assert_alike(engine.generate(*mixed_jobs()), solo.generate(*mixed_jobs()))
    stats = engine.stats()
    assert min(stats.preemptions, stats.prefix_hit_tokens, stats.accepted_tokens) > 0
    assert is_idle(engine)


def test_each_stage_has_a_step_of_its_own(ranks):
    engine, _ = ranks
    runner, away = runner_of(engine), []

    def receive_oldest(receive=runner.receive_oldest):
        away.append(len(runner.in_ring))
        return receive()

    with mock.patch.object(runner, "receive_oldest", receive_oldest):
        engine.generate([random_ids(3, seed) for seed in range(4)], greedy(8))
    assert away.count(2) > len(away) / 2


def test_a_request_that_is_dropped_in_flight_harms_no_other(ranks, solo):
    engine, _ = ranks
    loop, prompts = loop_of(engine), [random_ids(5, seed) for seed in range(2)]
    requests = [loop.prepare(prompt, greedy(20)) for prompt in prompts]
    for request in requests:
        loop.submit(request)
    (dropped,) = requests[1].choices
    while not dropped.generated or dropped.sequence.num_scheduled == dropped.sequence.num_computed:
        loop.step()
    loop.abort(requests[1])
    while loop.busy:
        assert requests[1] not in loop.step()
    assert_alike([requests[0].result()], solo.generate(prompts[0], greedy(20)))
    assert is_idle(engine)


def test_nothing_listens_beyond_the_loopback(ranks):
    _, workers = ranks
    addresses = [
        ip_address(connection.laddr.ip)
        for process in (psutil.Process(), *workers)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(addresses) > len(workers)
    assert all(address.is_loopback for address in addresses)


def test_a_death_fails_every_open_request_and_ends_the_other_workers(ranks):
    engine, workers = ranks
    streams = [engine.stream(random_ids(3, seed), greedy(30)) for seed in range(2)]
    for stream in streams:
        next(stream)
    os.kill(workers[-1].pid, signal.SIGKILL)
    start = time.monotonic()
    for stream in streams:
        with pytest.raises(DeviceError, match="Rank 3 died of signal 9"):
            list(stream)
    assert time.monotonic() - start < 10
    with pytest.raises(DeviceError, match="Rank 3 died"):
        engine.generate([1])
    wait_until(lambda: all(map(is_gone, workers)), 10)
    wait_until(lambda: "polyrail-watch" not in {one.name for one in threading.enumerate()}, 10)

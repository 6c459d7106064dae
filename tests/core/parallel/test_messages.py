"""What travels between ranks, with both ends in this process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from polyrail.core.distributed.link import Link
from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import launcher_store
from polyrail.core.parallel import wire
from polyrail.core.sequence import Chunk, Group, Sequence, Step
from polyrail.core.staging import Staging
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature, listed


def test_a_step_stages_the_same_on_the_far_side(engine):
    marks = {
        "roles": listed([0, 1, 1, 2]),
        "stretch": TokenFeature(torch.float32, lambda at: 1 + at / 3),
    }
    groups = [
        Group([], PromptInputs([2], [7] * length, prefix, marks), cross_blocks=blocks)
        for length, prefix, blocks in ((5, 0, [9, 8]), (3, 2, [6]))
    ]
    chunks = [
        Chunk(groups[0], Sequence(list(range(10, 20)), blocks=[3, 1, 4]), 6, 9),
        Chunk(groups[1], Sequence([5, 6, 7], blocks=[2]), 0, 3),
    ]
    step = Step(chunks, [(0, 1), (5, 4)], 6, to_encode=groups[1:], recurs=True)
    kind, numbers = wire.unpack(wire.pack(wire.START, wire.step_as_numbers(step)))
    received = wire.step_from_numbers(numbers, marks)
    assert (kind, received.copies, received.tokens, received.recurs) == (
        wire.START,
        step.copies,
        6,
        True,
    )

    def staged(step):
        cache = SimpleNamespace(block_size=4, blocks=10, prefixed=True, tensors={})
        staging = Staging(8, 4, 3, cache, engine._loop.runner.device)
        return repr((staging.sources(step.to_encode), staging.batch(step, padding=1)))

    assert staged(received) == staged(step)


def test_mpirun_on_one_host_meets_on_the_loopback_only(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("MASTER_PORT", str(port))
    with ThreadPoolExecutor(2) as threads:
        topologies = [Topology(2, 1, 1, rank, rank, 2, launched=True) for rank in range(2)]
        first, second = threads.map(launcher_store, topologies)
    first.set("key", "value")
    assert second.get("key") == b"value"
    listeners = [one for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert [one.laddr.ip for one in listeners if one.laddr.port == port] == ["127.0.0.1"]


def test_two_ends_that_both_send_much_do_not_wait_for_each_other():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = Link(socket.create_connection(listener.getsockname())), Link(listener.accept()[0])
    messages = [b"first", bytes(range(256)) * 100_000, b"", b"last"]
    for end in ends:
        for message in messages:
            end.send(message)
    for end in ends:
        assert [end.receive() for _ in messages] == messages
        assert not end.has_message()
    ends[0].close()
    with pytest.raises(ConnectionError):
        ends[1].receive()
    ends[1].close()

"""What travels between ranks, with both ends in this process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass, replace
from unittest import mock

import psutil
import pytest

from polyrail import Engine, SamplingParams
from polyrail.core.distributed.link import Link
from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import launcher_store
from polyrail.core.execution.records import ModelInput
from tests.internals import runner_of
from tests.searching import write_encoder_decoder


def test_a_step_is_the_same_batch_on_the_far_side(tmp_path):
    write_encoder_decoder(tmp_path, "bart")
    with Engine(tmp_path, block_size=4) as engine:
        runner = runner_of(engine)
        with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
            engine.generate([[5] * 9, [6] * 3], SamplingParams(num_beams=3, max_tokens=3))
        steps = [call.args[0] for call in forward.call_args_list]
        assert steps[0].encoder_input
        assert steps[1].block_copies
        steps[1].token_features = {"stretch": ("float32", [1 + row / 3 for row in range(6)])}

    def as_lists(value):
        if is_dataclass(value):
            value = vars(value)
        if isinstance(value, dict):
            return {name: as_lists(one) for name, one in value.items()}
        return list(map(as_lists, value)) if isinstance(value, list | tuple) else value

    for step in steps:
        received = ModelInput.from_bytes(step.to_bytes())
        assert as_lists(received) == as_lists(replace(step, beams=None))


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

"""Process groups on the backends that vendors register with torch.distributed."""

from types import SimpleNamespace
from unittest import mock

import pytest
from torch.distributed import Backend, HashStore, PrefixStore

from polyrail.core.distributed.world import World


@pytest.fixture
def join(monkeypatch):
    """Makes one rank's side of the group of ranks 2 and 3. Returns it and the rank's monitor."""
    monkeypatch.setenv("HCCL_SOCKET_IFNAME", "lo")

    def join(backend, store, rank, **methods):
        def create(facts, options):
            return SimpleNamespace(facts=facts, **methods)

        plugin = SimpleNamespace(creator_fn=create, extended_api=True)
        monkeypatch.setitem(Backend._plugins, backend.upper(), plugin)
        world = World(SimpleNamespace(rank=rank), SimpleNamespace(rank_timeout=5))
        world.store, world._address = PrefixStore("job", store), "127.0.0.1"
        return world.group(SimpleNamespace(collective_backend=backend), [2, 3]), world.monitor

    return join


def test_a_group_lists_its_ranks_and_has_a_name_that_only_its_members_share(join):
    one_engine, another_engine = HashStore(), HashStore()
    first, second = (join("hccl", one_engine, rank)[0].facts for rank in (3, 2))
    other = join("hccl", another_engine, 2)[0].facts
    assert (first.group_rank, first.global_ranks_in_group) == (1, [2, 3])
    assert first.group_id == second.group_id != other.group_id


@pytest.mark.parametrize(
    ("backend", "method", "arguments"),
    [("hccl", "abort_hccl_comm", 1), ("cncl", "_shutdown", 0), ("mccl", "abort", 0)],
)
def test_a_failure_calls_the_abort_that_works(join, backend, method, arguments):
    methods = {name: mock.Mock() for name in ("abort", "abort_hccl_comm", "_shutdown")}
    _, monitor = join(backend, HashStore(), 2, **methods)
    monitor.sound_alarms()
    assert [name for name, one in methods.items() if one.called] == [method]
    assert len(methods[method].call_args.args) == arguments

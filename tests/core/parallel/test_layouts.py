"""Where ranks stand, and what is refused before any of them starts."""

import pytest

from polyrail import Engine, ModelError, OptionError, SamplingParams
from polyrail.core.distributed import monitor
from polyrail.core.distributed.topology import LAUNCHERS, Topology
from polyrail.core.options import EngineOptions
from tests.tiny import write_tiny


@pytest.fixture(autouse=True)
def _no_worker_starts(monkeypatch):
    started = []
    monkeypatch.setattr(monitor, "_start_worker", lambda *arguments: started.append(arguments))
    yield
    assert not started


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tp": 5}, "tp is 5, but .* 1 to 4"),
        ({"pp": 3, "dp": 2}, "pp is 3, but .* 1 to 2"),
        ({"tp": 0}, "tp must be an integer of at least 1"),
        ({"dp": 1.5}, "dp must be an integer"),
        ({"tp": 2, "device_ids": [1, 1]}, "different cards"),
        ({"device_ids": "0,1"}, "such as \\[0, 2\\]"),
        ({"device_ids": [0]}, "cpu has no cards"),
        ({"tp": 2, "rank_timeout": 0}, "rank_timeout must be a number from 1"),
        ({"tp": 2, "max_model_len": 513}, "the model's context is 512"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tiny, options, complaint):
    with pytest.raises(OptionError, match=complaint):
        Engine(tiny, **options)


def test_a_missing_shard_is_found_at_once(tmp_path):
    shard = sorted(write_tiny(tmp_path, shards=3).glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        Engine(tmp_path, tp=2)


@pytest.mark.parametrize("variables", LAUNCHERS)
def test_a_launcher_says_where_a_rank_stands(monkeypatch, variables):
    for name, value in zip(variables, (11, 12, 3, 4), strict=True):
        monkeypatch.setenv(name, str(value))
    topology = Topology.find(EngineOptions(tp=2, pp=3, dp=2))
    assert (topology.rank, topology.local_rank, topology.local_ranks, topology.stage) == (
        11,
        3,
        4,
        2,
    )
    assert (list(topology.peers), list(topology.ring)) == ([10, 11], [7, 9, 11])
    assert [topology.controller_of(rank) for rank in (11, 6, 5)] == [6, 0, 0]
    with pytest.raises(OptionError, match="Set MASTER_ADDR"):
        topology.master_address()
    with pytest.raises(OptionError, match=r"started 12 ranks .* is 2"):
        Topology.find(EngineOptions(tp=2))


def test_one_rank_takes_no_notice_of_a_launcher(monkeypatch, tiny):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with Engine(tiny) as engine:
        assert len(engine.generate([1], SamplingParams(max_tokens=1))) == 1

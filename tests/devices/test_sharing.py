"""How the ranks of a host share its cores and its cards."""

import os
from types import SimpleNamespace

import pytest
import torch

from polyrail import OptionError
from polyrail.devices import Claim
from polyrail.devices.cpu.cores import share
from polyrail.devices.cpu.device import Cpu
from polyrail.devices.discovery import choose_cards
from polyrail.devices.vendors.nvidia import Nvidia
from tests.devices.test_cpu import V2, fake_root


@pytest.fixture
def shares(tmp_path, monkeypatch):
    """On two nodes of four cores, where CPUs n and n + 8 are one core."""
    system = "../../devices/system"
    files = {
        f"{system}/node/node0/cpulist": "0-3,8-11",
        f"{system}/node/node1/cpulist": "4-7,12-15",
    }
    for cpu in range(16):
        files[f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"

    def shares(ranks, allowed=range(16), quota="max", **claim):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16) if pid else allowed))
        root = fake_root(tmp_path, V2, files | {"cpu.max": f"{quota} 100000"})
        each = [share(Claim(rank=rank, ranks=ranks, **claim), root) for rank in range(ranks)]
        return [(sorted(cpus), threads) for cpus, threads in each]

    return shares


def test_ranks_keep_to_whole_cores_of_one_node(shares):
    assert shares(1) == [([], 16)]
    assert shares(2) == [([0, 1, 2, 3, 8, 9, 10, 11], 8), ([4, 5, 6, 7, 12, 13, 14, 15], 8)]
    assert shares(4)[1:3] == [([2, 3, 10, 11], 4), ([4, 5, 12, 13], 4)]
    assert shares(3) == [([0, 1, 2, 3, 8, 9, 10, 11], 5), ([4, 5, 12, 13], 4), ([6, 7, 14, 15], 4)]


def test_ranks_share_the_smaller_of_quota_and_affinity(shares):
    assert [threads for _, threads in shares(2, quota=200000)] == [1, 1]
    assert shares(2, allowed=[1, 2, 3, 9]) == [([1, 9], 2), ([2, 3], 2)]
    assert shares(2, allowed=[5]) == [([], 1), ([], 1)]
    assert shares(2, allowed=[0, 1], threads=3) == [([], 3), ([], 3)]


def test_cores_that_a_launcher_gave_are_not_divided_again(shares):
    assert shares(4, allowed=[0, 1, 8, 9], launched=True)[0] == ([], 4)
    assert shares(4, allowed=[0, 1, 2, 3, 8, 9, 10, 11], launched=True)[0] == ([], 4)
    assert shares(4, launched=True) == shares(4)


def test_the_callers_thread_is_pinned_only_while_it_works():
    allowed, device = os.sched_getaffinity(0), Cpu(Claim(rank=1, ranks=2))
    with device.confined():
        assert len(os.sched_getaffinity(0)) < max(len(allowed), 2)
    assert os.sched_getaffinity(0) == allowed
    assert device.cache_share == Cpu.cache_share / 2
    device.close()


def test_cards_are_chosen_among_the_visible_ones(monkeypatch):
    chosen, card = [], SimpleNamespace(name="Test Card", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert choose_cards(Nvidia, (), 2) == [0, 1]
    assert choose_cards(Nvidia, (2, 0), 2) == [2, 0]
    assert (Nvidia(Claim(card=2)).torch_device, chosen) == (torch.device("cuda", 2), [2])
    for wanted, ranks, complaint in (
        ((), 4, "4 ranks need a card each, and nvidia shows 3 cards.* CUDA_VISIBLE_DEVICES"),
        ((0, 3), 2, "names the card 3, .* CUDA_VISIBLE_DEVICES"),
        ((0, 1), 1, "names 2 cards, and this host runs 1"),
    ):
        with pytest.raises(OptionError, match=complaint):
            choose_cards(Nvidia, wanted, ranks)

"""The three plugins that use these kernels, over the emulated driver."""

from types import SimpleNamespace

import pytest
import torch

from polyrail.devices import Claim
from polyrail.devices.kernels import flash_attention, gpu
from polyrail.devices.vendors.dcu import Dcu
from polyrail.devices.vendors.nvidia import Nvidia
from polyrail.devices.vendors.rocm import Rocm


@pytest.mark.parametrize(
    ("plugin", "facts", "target", "driver"),
    [
        (Nvidia, {"major": 12, "minor": 0}, gpu.Target("cuda", "sm_120", 32), "13000"),
        (Nvidia, {"major": 8, "minor": 0}, gpu.Target("cuda", "sm_80", 64), "13000"),
        (Rocm, {"gcnArchName": "gfx1100"}, gpu.Target("hip", "gfx1100", 64), "60443482"),
        (Dcu, {"gcnArchName": "gfx928:xnack-"}, gpu.Target("hip", "gfx928", 32), "60443482"),
    ],
)
def test_the_claimed_card_gives_the_target_and_identity(monkeypatch, plugin, facts, target, driver):
    """Most of these warp sizes are not the architecture's, so only the card can have given them."""
    cards = {1: SimpleNamespace(name="Test Card", warp_size=target.lanes, **facts)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    device = plugin(Claim(card=1))
    assert device.kernels()[0].target == target
    identity = device.identity()
    assert (identity["card"], identity["architecture"]) == ("Test Card", target.arch)
    assert identity["driver"].split()[0] == driver


def test_flash_attention_comes_first_on_nvidia_where_it_is_installed(monkeypatch):
    card = SimpleNamespace(name="Test Card", warp_size=32, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    device = Nvidia(Claim(card=0))
    without = device.kernels()
    monkeypatch.setattr(flash_attention, "installed", lambda module: True)
    first, *rest = device.kernels()
    assert issubclass(first, flash_attention.Attention)
    assert (first.arch, len(rest)) == ("sm_90", len(without))

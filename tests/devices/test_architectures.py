"""A card that the installed torch has no code for is not available."""

from types import SimpleNamespace

import pytest
import torch

from polyrail.devices import open_device, survey
from polyrail.devices.vendors.architectures import has_cuda_code, has_hip_code
from tests.devices.machine import refusal


@pytest.mark.parametrize(
    ("built_for", "card", "runs"),
    [
        ("sm_75 sm_80", (7, 0), False),
        ("sm_75 sm_80", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_80 sm_90", (12, 0), False),
        ("sm_80 compute_90", (12, 0), True),
        ("compute_90", (8, 6), False),
        ("sm_100", (10, 3), True),
        ("sm_100f", (10, 3), True),
        ("sm_100a", (10, 3), False),
        ("sm_90a", (9, 0), True),
        ("compute_90a compute_100f", (12, 0), False),
        ("", (6, 1), True),
        ("sm_90 lto_90", (6, 1), True),
    ],
)
def test_cuda_code_runs_on_later_minor_versions_and_ptx_on_any_later_card(built_for, card, runs):
    assert has_cuda_code(built_for.split(), *card) == runs


@pytest.mark.parametrize(
    ("built_for", "arch", "runs"),
    [
        ("gfx1030 gfx1100", "gfx1031", False),
        ("gfx1030 gfx1100", "gfx1100", True),
        ("gfx90a:xnack-", "gfx90a", True),
        ("gfx90a:xnack-", "gfx942", False),
        ("gfx10-3-generic", "gfx1031", True),
        ("gfx10-3-generic", "gfx1010", False),
        ("amdgcnspirv", "gfx1201", True),
        ("", "gfx1201", True),
    ],
)
def test_hip_code_runs_only_on_its_own_architecture_or_family(built_for, arch, runs):
    assert has_hip_code(built_for.split(), arch) == runs


@pytest.mark.parametrize(
    ("name", "card", "built_for", "cure"),
    [
        ("nvidia", {"major": 6, "minor": 1}, "sm_75", "a CUDA build of torch that includes sm_61"),
        ("rocm", {"arch": "gfx1031"}, "gfx1030", "a ROCm build of torch that includes gfx1031"),
    ],
)
def test_auto_passes_over_the_card_and_says_why(machine, caplog, name, card, built_for, cure):
    getattr(machine, name)(**card)
    machine.built_for(built_for)
    assert f"only for {built_for}; install {cure}." in refusal(name)
    open_device("cpu").close()
    assert cure not in caplog.text
    device = open_device("auto")
    device.close()
    assert device.name == "cpu"
    assert f"Running on cpu, not {name}: torch {torch.__version__} has no code" in caplog.text


def test_auto_says_nothing_where_there_is_no_card(machine, caplog):
    machine.nvidia(count=0)
    open_device("auto").close()
    assert "nvidia" not in caplog.text


def test_among_unlike_cards_the_current_one_decides(machine):
    machine.nvidia()
    machine.built_for("sm_90")
    cards = [SimpleNamespace(name=f"Card {major}", major=major, minor=0) for major in (6, 9)]
    machine.patch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    assert "or hide card 0 with CUDA_VISIBLE_DEVICES" in refusal("nvidia")
    cards.reverse()
    first = survey()[0]
    assert (first.name, first.available) == ("nvidia", True)
    assert "no code for card 1 (sm_60)" in first.detail


@pytest.mark.parametrize("name", ["kunlun", "metax", "iluvatar", "dcu"])
def test_the_list_of_another_vendors_build_is_not_trusted(machine, name):
    getattr(machine, name)()
    machine.built_for("sm_50")
    assert survey()[0].name == name

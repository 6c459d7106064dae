"""A device from an outside package, found through its entry point."""

import sys

import pytest

from polyrail import DeviceError, Engine, SamplingParams
from polyrail.devices import open_device, survey

PLUGIN = """
import torch
from polyrail import ops
from polyrail.devices import Device, Probe, hookimpl

calls = []

class Norm(ops.Norm):
    provider = "acme"

    def __call__(self, *arguments):
        calls.append(self.width)
        return super().__call__(*arguments)

class Acme(Device):
    name = "acme"
    contract_version = 1
    description = "an Acme card"
    collective_backend = "gloo"
    torch_device = torch.device("cpu")
    dtypes = (torch.float32,)
    block_size = 5

    @classmethod
    def probe(cls):
        return Probe(True, cls.description)

    def free_memory(self):
        return 10_000_000

    def kernels(self):
        return [Norm]

@hookimpl
def polyrail_device():
    return Acme
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "acme_plugin.py").write_text(source)
        (info := tmp_path / "acme-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[polyrail.devices]\nacme = acme_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme_plugin", None)


def test_auto_prefers_it_and_it_runs_the_same_model(install, tiny, caplog):
    install(PLUGIN)
    params = SamplingParams(max_tokens=20, temperature=1, seed=1, n=2)
    with Engine(tiny) as acme, Engine(tiny, device="cpu") as cpu:
        assert acme.generate("Hello there", params) == cpu.generate("Hello there", params)
        assert acme.info.block_size == 5
    assert sys.modules["acme_plugin"].calls
    assert caplog.text.count("attention falls back to reference") == 1
    assert "norm falls back" not in caplog.text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (PLUGIN.replace("Probe(True, cls.description)", "Probe(False, 'no card')"), "no card"),
        (PLUGIN.replace("contract_version = 1", "contract_version = 99"), "contract 99"),
        ("import acme_driver", "acme_driver"),
        ("", "no polyrail_device hook"),
    ],
)
def test_a_plugin_that_cannot_serve_says_why_and_the_cpu_goes_on(install, source, reason):
    install(source)
    cpu, acme = (finding for finding in survey() if finding.name in ("cpu", "acme"))
    assert (cpu.name, cpu.available, acme.name, acme.available) == ("cpu", True, "acme", False)
    with pytest.raises(DeviceError, match=reason):
        open_device("acme")

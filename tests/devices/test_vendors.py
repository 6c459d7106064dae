"""The vendors' plugins, over stand-ins for each vendor's torch runtime and packages."""

import sys
import warnings

import pytest
import torch

from polyrail import DeviceError, Engine, ops
from polyrail.devices import TORCH_KERNELS, open_device, survey
from polyrail.devices.kernels import gpu, triton
from polyrail.devices.vendors.gcu import HostSample
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check
from tests.devices.machine import refusal
from tests.support import run_python

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
VISIBILITY = {
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "dcu": "HIP_VISIBLE_DEVICES",
    "kunlun": "XPU_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "gcu": "TOPS_VISIBLE_DEVICES",
    "cambricon": "MLU_VISIBLE_DEVICES",
    "moore": "MUSA_VISIBLE_DEVICES",
    "metax": "CUDA_VISIBLE_DEVICES",
    "iluvatar": "CUDA_VISIBLE_DEVICES",
}
CUDA_VENDORS = {
    "nvidia": "NVIDIA",
    "rocm": "AMD",
    "dcu": "Hygon",
    "kunlun": "Kunlunxin",
    "metax": "MetaX",
    "iluvatar": "Iluvatar",
}
IPEX = "intel_extension_for_pytorch"


@pytest.fixture
def tiers(monkeypatch):
    """Makes each shared tier of kernels a single entry that tells how it was asked for."""
    monkeypatch.setattr(gpu, "kernels", lambda target: [target])
    monkeypatch.setattr(triton, "kernels", lambda wide_indices=True: [("triton", wide_indices)])


@pytest.mark.parametrize(
    ("name", "torch_type", "collectives", "block_size"),
    [
        ("nvidia", "cuda", "nccl", 16),
        ("rocm", "cuda", "nccl", 16),
        ("dcu", "cuda", "nccl", 16),
        ("kunlun", "cuda", "nccl", 16),
        ("xpu", "xpu", "xccl", 64),
        ("gcu", "gcu", "eccl", 64),
        ("cambricon", "mlu", "cncl", 16),
        ("moore", "musa", "mccl", 16),
        ("metax", "cuda", "nccl", 16),
        ("iluvatar", "cuda", "nccl", 16),
    ],
)
def test_auto_finds_the_vendor(machine, name, torch_type, collectives, block_size):
    getattr(machine, name)()
    assert [finding.name for finding in survey() if finding.available] == [name, "cpu"]
    assert survey()[0].detail == "2 x Test Card"
    device = open_device("auto")
    assert (device.name, device.torch_device.type) == (name, torch_type)
    assert (device.collective_backend, device.block_size) == (collectives, block_size)
    assert device.recorder is not None
    assert device.free_memory() == 3000


@pytest.mark.parametrize(
    ("arch", "version", "packaged_as", "name"),
    [
        ("gfx906", "2.8.0+rocm6.4", None, "rocm"),
        ("gfx906", "2.5.1+das.opt1.dtk25041", None, "dcu"),
        ("gfx906", "2.5.1", "2.5.1+das.opt1.dtk25041", "dcu"),
        ("gfx936", "2.5.1", None, "dcu"),
        ("gfx92a", "2.5.1", None, "dcu"),
        ("gfx946", "2.5.1", None, "dcu"),
    ],
)
def test_hygon_is_told_from_amd(machine, arch, version, packaged_as, name):
    machine.rocm(arch=arch, version=version)
    if packaged_as:
        machine.distribution("torch", packaged_as)
    assert open_device("auto").name == name


@pytest.mark.parametrize(
    ("holder", "attribute", "name"),
    [(torch.version, "maca", "metax"), (torch, "corex", "iluvatar")],
    ids=["metax", "iluvatar"],
)
def test_a_build_with_no_tag_is_told_from_nvidias_by_an_attribute(machine, holder, attribute, name):
    machine.nvidia()
    machine.patch.setattr(holder, attribute, True, raising=False)
    assert open_device("auto").name == name


def test_an_alibaba_ppu_is_not_taken_for_nvidias(machine):
    machine.nvidia()
    machine.patch.setenv("PPU_SDK", "/usr/local/PPU_SDK")
    assert "Alibaba's PPUs, which have no plugin" in refusal("nvidia")
    assert survey()[0].name == "cpu"


@pytest.mark.parametrize("owner", CUDA_VENDORS)
def test_cuda_names_whichever_vendor_is_behind_it(machine, owner):
    getattr(machine, owner)()
    assert open_device("cuda").name == owner
    machine.cards("cuda", 0)
    with pytest.raises(DeviceError, match=f"'{owner}' is not available: torch finds no card"):
        open_device("cuda")


@pytest.mark.parametrize(
    ("alias", "name"), [("cuda", "nvidia"), ("npu", "ascend"), ("hygon", "dcu")]
)
def test_an_alias_of_a_missing_device_says_what_to_install(machine, alias, name):
    with pytest.raises(DeviceError, match=f"'{name}' is not available: .*install"):
        open_device(alias)


def test_hygon_never_names_an_amd_card(machine):
    machine.dcu()
    assert open_device("hygon").name == "dcu"
    machine.rocm()
    with pytest.raises(DeviceError, match="drives AMD cards"):
        open_device("hygon")


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("kunlun", {"torch_xmlir": "1.0.0.1"}),
        ("xpu", {"driver": "1.6.3", "ipex": "none"}),
        ("gcu", {"torch_gcu": "2.8.0+3.5"}),
        ("cambricon", {"torch_mlu": "1.25.0"}),
        ("moore", {"torch_musa": "2.7.1", "musa": "4.3.0"}),
        ("metax", {"maca": "2.10.0+metax3.8.0.7"}),
        ("iluvatar", {"corex": "2.10.0+corex.4.5.0"}),
    ],
)
def test_identity_adds_the_vendors_versions(machine, name, versions):
    getattr(machine, name)()
    expected = versions | {"device": name, "card": "Test Card"}
    assert expected.items() <= open_device(name).identity().items()


def test_kunlun_has_graphs_only_with_the_vendors_switch(machine, caplog):
    machine.kunlun()
    machine.patch.delenv("XMLIR_FORCE_USE_XPU_GRAPH")
    assert open_device("kunlun").recorder is None
    assert "Export XMLIR_FORCE_USE_XPU_GRAPH=1" in caplog.text


def test_an_xpu_build_that_is_older_than_its_graphs_still_opens(machine):
    machine.xpu()
    machine.patch.delattr(torch.xpu, "XPUGraph")
    assert open_device("xpu").recorder is None


@pytest.mark.parametrize("owner", CUDA_VENDORS)
def test_the_other_cuda_plugins_say_whose_cards_they_are(machine, owner):
    getattr(machine, owner)()
    for name in CUDA_VENDORS.keys() - {owner}:
        assert f"drives {CUDA_VENDORS[owner]} cards (--device {owner})" in refusal(name)


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("nvidia", "install a CUDA build of torch"),
        ("rocm", "install a ROCm build of torch"),
        ("dcu", "install Hygon's DTK build of torch"),
        ("kunlun", "install Kunlunxin's xpytorch"),
        ("xpu", "install an XPU build of torch"),
        ("gcu", "install Enflame's TopsRider, and its torch_gcu for torch 2.8.0"),
        ("cambricon", "install Cambricon's Neuware, and its torch and torch_mlu"),
        ("moore", "install Moore Threads' MUSA SDK, and its torch and torch_musa"),
        ("metax", "install MetaX's MACA build of torch"),
        ("iluvatar", "install Iluvatar's CoreX build of torch"),
    ],
)
def test_a_missing_package_is_named_and_the_cpu_does_not_step_in(tiny, machine, name, cure):
    assert cure in refusal(name)
    with pytest.raises(DeviceError, match=cure):
        Engine(tiny, device=name)


@pytest.mark.parametrize("name", VISIBILITY)
def test_a_missing_card_names_the_driver_and_the_variable(machine, name):
    getattr(machine, name)(count=0)
    for hint in ("finds no card; install", "driver", VISIBILITY[name]):
        assert hint in refusal(name)
    assert survey()[0].name == "cpu"


def test_torchs_warning_of_an_old_driver_joins_the_line(machine, recwarn):
    machine.nvidia(count=0)
    warning = "The NVIDIA driver is too old (found version 11040). Please update it.\nOr else."
    machine.patch.setattr(torch.cuda, "is_available", lambda: warnings.warn(warning, stacklevel=1))
    assert "(found version 11040)); install an NVIDIA driver for CUDA 12.8" in refusal("nvidia")
    assert not recwarn


@pytest.mark.parametrize("failure", ["OSError('no libvendor.so\\nat all')", "SystemExit(1)"])
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("kunlun", "torch_xmlir"),
        ("gcu", "torch_gcu"),
        ("cambricon", "torch_mlu"),
        ("moore", "torch_musa"),
    ],
)
def test_a_package_that_does_not_load_stops_nothing_else(machine, name, package, failure):
    getattr(machine, name)()
    machine.module(package, f"raise {failure}")
    assert f"{package} does not load" in refusal(name)
    assert [finding.name for finding in survey() if finding.available] == ["cpu"]


@pytest.mark.parametrize(
    ("name", "card", "bfloat16"),
    [
        ("nvidia", {"major": 7, "minor": 5}, False),
        ("nvidia", {"major": 8}, True),
        ("rocm", {"arch": "gfx906"}, False),
        ("rocm", {"arch": "gfx90a"}, True),
        ("rocm", {"arch": "gfx1030"}, False),
        ("rocm", {"arch": "gfx1100"}, True),
        ("dcu", {"arch": "gfx926"}, False),
        ("dcu", {"arch": "gfx928"}, True),
        ("xpu", {"bfloat16": False}, False),
        ("xpu", {}, True),
        ("kunlun", {}, True),
        ("gcu", {}, True),
        ("cambricon", {"bfloat16": False}, False),
        ("cambricon", {}, True),
        ("moore", {"minor": 1}, False),
        ("moore", {}, True),
        ("moore", {"major": 3, "minor": 1}, True),
        ("metax", {}, True),
        ("iluvatar", {}, True),
    ],
)
def test_dtypes_are_the_cards_own(machine, name, card, bfloat16):
    getattr(machine, name)(**card)
    assert open_device(name).dtypes == ((BF16, FP16, FP32) if bfloat16 else (FP16, FP32))


@pytest.mark.parametrize(
    ("name", "card", "target"),
    [
        ("nvidia", {"major": 7, "minor": 5}, ("cuda", "sm_75", 32)),
        ("nvidia", {"major": 12}, ("cuda", "sm_120", 32)),
        ("rocm", {"arch": "gfx90a"}, ("hip", "gfx90a", 64)),
        ("rocm", {"arch": "gfx1100"}, ("hip", "gfx1100", 32)),
        ("dcu", {"arch": "gfx928"}, ("hip", "gfx928", 64)),
    ],
)
@pytest.mark.usefixtures("tiers")
def test_compiled_kernels_come_first(machine, name, card, target):
    getattr(machine, name)(**card)
    assert open_device(name).kernels() == [gpu.Target(*target), ("triton", True), *TORCH_KERNELS]


@pytest.mark.parametrize(
    ("name", "backend", "wide", "own"),
    [
        ("kunlun", "triton.backends.xpu", True, []),
        ("xpu", "triton.backends.intel", True, []),
        ("gcu", "triton.backends.enflame", False, [HostSample]),
        ("gcu", "triton_gcu.triton", False, [HostSample]),
        ("cambricon", "triton.backends.mlu", True, []),
        ("moore", "triton.backends.mtgpu", True, []),
        ("moore", "triton.backends.mthreads", True, []),
        ("metax", "triton.backends.metax", True, []),
        ("iluvatar", "triton.backends.iluvatar", True, []),
    ],
)
@pytest.mark.usefixtures("tiers")
def test_triton_serves_only_with_the_vendors_backend(machine, caplog, name, backend, wide, own):
    getattr(machine, name)()
    machine.triton_backend("triton.backends.nvidia")
    assert open_device(name).kernels() == [*own, *TORCH_KERNELS]
    assert f"{backend} is not installed" in caplog.text
    machine.triton_backend(backend)
    assert open_device(name).kernels() == [("triton", wide), *own, *TORCH_KERNELS]


@pytest.mark.parametrize(
    ("version", "torch_version", "source", "reason"),
    [
        ("2.8.10+xpu", "2.9.0+xpu", "import os; os._exit(127)", "not built for torch 2.9.0"),
        ("2.10.10+xpu", "2.1.0+xpu", "import os; os._exit(127)", "not built for torch 2.1.0"),
        ("2.6.10+xpu", "2.6.0+xpu", "", "needs 2.8 or later"),
        ("2.8.0", "2.8.0+xpu", "", "it is the CPU build"),
        ("2.8.10+xpu", "2.8.0+xpu", "raise OSError('no libsycl.so')", "no libsycl.so"),
    ],
)
def test_an_unfit_ipex_is_left_alone(machine, caplog, version, torch_version, source, reason):
    machine.xpu()
    machine.torch_build(torch_version)
    machine.distribution(IPEX, version)
    machine.module(IPEX, source)
    assert open_device("xpu").kernels() == list(TORCH_KERNELS)
    assert reason in caplog.text
    assert IPEX not in sys.modules


@pytest.mark.usefixtures("tiers")
def test_a_fitting_ipex_comes_before_triton(machine):
    machine.xpu()
    machine.triton_backend("triton.backends.intel")
    machine.distribution(IPEX, "2.8.10+xpu")
    machine.module(IPEX, "llm = None")
    machine.modules.append("polyrail.devices.vendors.xpu.kernels")
    kernels = open_device("xpu").kernels()
    assert {kernel.name for kernel in kernels[:4]} == {"norm", "activation", "rope", "attention"}
    assert kernels[4:] == [("triton", True), *TORCH_KERNELS]


def test_an_intel_gpu_that_cannot_report_free_memory_still_opens(machine):
    def refuse(index):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    machine.xpu()
    machine.patch.setattr(torch.xpu, "mem_get_info", refuse)
    assert open_device("xpu").free_memory() == 4000


@pytest.mark.parametrize("name", ["sample-greedy", "sample-all-filters", "sample-edges"])
def test_host_sampling_passes_the_cases(name):
    (case,) = (case for case in all_cases() if case.name == name)
    verdict = check(case, ops.OpRegistry([HostSample], FP16, FP16), torch.device("cpu"))
    assert (verdict.provider, verdict.passed) == ("host", True)


class NeverSorted(torch.Tensor):
    """Logits on a card that cannot sort."""

    def sort(self, *arguments, **options):
        raise RuntimeError("sorted on the card")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize(("temperature", "first"), [(0, 1), (1, 2)])
def test_host_sampling_never_sorts_on_the_card(temperature, first):
    logits = torch.tensor([[0, 3, 3], [0, torch.nan, 1], [-torch.inf] * 3]).as_subclass(NeverSorted)
    settings = torch.tensor([[temperature, 0, 1, 0, 0.9]] * 3)
    assert HostSample()(logits, settings).tolist() == [first, ops.NO_TOKEN, ops.NO_TOKEN]


def test_probing_imports_no_kernels():
    code = "import sys, polyrail.devices; polyrail.devices.survey(); print(*sys.modules)"
    loaded = set(run_python(code).split())
    assert {f"polyrail.devices.vendors.{name}" for name in VISIBILITY} <= loaded
    assert not loaded & {
        "triton",
        "polyrail.devices.kernels.gpu",
        "polyrail.devices.vendors.xpu.kernels",
    }

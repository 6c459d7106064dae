"""Hygon DCUs, whose toolkit, DTK, is a fork of ROCm."""

from polyrail.devices import Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import probe_cuda
from polyrail.devices.vendors.rocm import Rocm


class Dcu(Rocm):
    name = "dcu"
    captures_collectives = False  # no source says that DTK's collectives can be captured

    without_bfloat16 = ("gfx906", "gfx926")  # Z100 and K100

    @classmethod
    def probe(cls) -> Probe:
        build, driver = "Hygon's DTK build of torch", "Hygon's DCU driver"
        return probe_cuda(cls.name, build, driver, cls.visibility)


@hookimpl
def polyrail_device() -> type[Device]:
    return Dcu

"""Kernels in CUDA C++, which also compile as HIP. They serve NVIDIA, AMD and Hygon cards."""

from polyrail.devices.gpu.toolchain import Target
from polyrail.devices.gpu.wrappers import kernels

__all__ = ["Target", "kernels"]

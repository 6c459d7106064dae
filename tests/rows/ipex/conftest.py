"""The xpu plugin's IPEX kernels, on host tensors, over the real CPU build of IPEX."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from polyrail.devices import TORCH_KERNELS, Device, Finding, Probe, discovery
from polyrail.devices.vendors.xpu import kernels

CPU_BUILD = kernels.llm.modules.PagedAttention


class GpuLayout:
    """The GPU build's cache layout and argument checks, in front of the CPU build's calls.

    A GPU's cache is [blocks, block_size, kv_heads, head_dim]. The CPU swaps the middle two.
    """

    @staticmethod
    def reshape_and_cache_flash(k, v, keys, values, slots):
        assert k.shape[1:] == v.shape[1:] == keys.shape[2:]
        assert k.stride()[1:] == v.stride()[1:] == (k.shape[2], 1)
        swapped = [cache.transpose(1, 2).contiguous() for cache in (keys, values)]
        CPU_BUILD.reshape_and_cache_flash(k, v, *swapped, slots)
        for cache, written in zip((keys, values), swapped, strict=True):
            cache.copy_(written.transpose(1, 2))

    @staticmethod
    def flash_attn_varlen_func(out, q, keys, values, *arguments, **options):
        query_starts, key_starts, _, _, _, _, tables, _ = arguments
        indices = query_starts, key_starts, tables
        assert all(tensor.is_contiguous() for tensor in (out, q, keys, values, *indices))
        assert all(tensor.dtype == torch.int32 for tensor in indices)
        assert q.dtype == keys.dtype == values.dtype != torch.float32
        assert len(tables) == len(query_starts) - 1 == len(key_starts) - 1
        swapped = [cache.transpose(1, 2).contiguous() for cache in (keys, values)]
        CPU_BUILD.flash_attn_varlen_func(out, q, *swapped, *arguments, **options)


class IpexOnHost(Device):
    name = "ipex"
    contract_version = 1
    description = "IPEX's CPU build"
    collective_backend = "gloo"
    torch_device = torch.device("cpu")
    block_size = 64
    card = SimpleNamespace(has_subgroup_2d_block_io=True)

    @classmethod
    def probe(cls):
        return Probe(True, cls.description)

    def free_memory(self):
        return 10_000_000

    def kernels(self):
        return [*kernels.KERNELS, *TORCH_KERNELS]


@pytest.fixture(autouse=True, scope="session")
def _plugin():
    found = [*discovery.survey(), Finding(IpexOnHost.name, True, "", IpexOnHost)]
    with (
        mock.patch.object(discovery, "survey", return_value=found),
        mock.patch.object(kernels.llm.modules, "PagedAttention", GpuLayout),
    ):
        yield

"""The off-host device as a plugin, in two forms: on the references alone, and fully captured."""

from unittest import mock

import pytest
import torch

from polyrail import ops
from polyrail.devices import TORCH_KERNELS, Accelerator, Finding, Probe, discovery
from tests import offhost

offhost.install("offhost")


class Plain(Accelerator):
    name = "plain"
    contract_version = 1
    torch_type = "offhost"
    graph_class = "Graph"
    collective_backend = "gloo"
    dtypes = (torch.float16, torch.float32)

    @classmethod
    def probe(cls):
        return Probe(True, "a test device")


class ShapeOnlyAttention(ops.Attention):
    """Like a real kernel, it takes lengths from the device: each row sees its whole table."""

    capturable = True
    provider = "shape-only"
    extensions = ("int8_cache",)

    def __call__(self, q, cache, rows):
        row = torch.arange(len(q), device=q.device)
        sequence = (row[:, None] >= rows.query_starts[1:]).sum(1)
        lengths = rows.lengths[sequence]
        positions = lengths - rows.query_starts[sequence + 1] + row
        offsets = torch.arange(self.block_size, device=q.device)
        slots = rows.block_tables[sequence, :, None] * self.block_size + offsets
        k, v = self._read(cache, slots.flatten(1))
        return self._padded(q[:, None], k, v, positions[:, None], rows, sequence)[:, 0]


class Captured(Plain):
    name = "captured"

    def kernels(self):
        return [ShapeOnlyAttention, *TORCH_KERNELS]


@pytest.fixture(autouse=True, scope="session")
def _plugins():
    found = [Finding(device.name, True, "", device) for device in (Plain, Captured)]
    with mock.patch.object(discovery, "survey", return_value=found + discovery.survey()):
        yield


@pytest.fixture
def runtime():
    return offhost.runtime

"""From a hub name or a folder to a model that is ready for inference."""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.checkpoint import Checkpoint, read_json
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.families import skeleton
from polyrail.models.hub import fetch
from polyrail.models.layers import Layer
from polyrail.models.weights import RandomWeights, StoredWeights, Weights, stores_its_own_head


class ModelSource:
    """Fetches the small files first, so that a model that cannot run costs no long download."""

    def __init__(self, name: str, hub: str) -> None:
        self.name, self.hub = name, hub
        self.folder = fetch(name, hub, weights=False)
        path = self.folder / "config.json"
        self.config = Config(read_json(path), str(path))
        self.model = skeleton(self.config)

    def stored_weights(self) -> tuple[Weights, torch.dtype]:
        checkpoint = Checkpoint(fetch(self.name, self.hub, weights=True))
        if self.model.embedding is None and stores_its_own_head(self.model.names, checkpoint):
            self.config.values["tie_word_embeddings"] = False
            self.model = skeleton(self.config)
        return StoredWeights(self.model, checkpoint), checkpoint.dtype

    def random_weights(self) -> tuple[Weights, torch.dtype]:
        name = self.config.values.get("dtype") or self.config.values.get("torch_dtype")
        return RandomWeights(), getattr(torch, str(name), torch.float32)


def load(
    model: Decoder, weights: Weights, registry: ops.OpRegistry, on: torch.device, block_size: int
) -> None:
    """Binds the skeleton's ops, then fills and packs its parameters one at a time."""
    for layer in model.modules():
        if isinstance(layer, Layer):
            if isinstance(layer.op, ops.Attention):
                layer.op = replace(layer.op, block_size=block_size)
            layer.op = registry.bind(layer.op)
            for name, buffer in layer.named_buffers():
                setattr(layer, name, buffer.to(on))

    # Largest first: a parameter is held twice while it is packed, and memory is emptiest now.
    parameters = sorted(model.named_parameters(), key=lambda named: -named[1].numel())
    for size, alike in groupby(parameters, key=lambda named: named[1].numel()):
        # One buffer serves many: the host's allocator would keep the freed ones resident.
        values = None
        for name, empty in alike:
            if values is None:
                values = torch.empty(size, dtype=registry.dtype, device=on)
            if _install(model, name, weights, values.view(empty.shape)):
                values = None


def _install(model: Decoder, name: str, weights: Weights, values: Tensor) -> bool:
    """Makes a parameter by way of `values`, and says whether the parameter kept that memory."""
    path, _, kind = name.rpartition(".")
    layer = model.get_submodule(path)
    assert isinstance(layer, Layer)
    weights.fill(name, values)
    packed = layer.op.pack(kind, values)
    setattr(layer, kind, nn.Parameter(packed, requires_grad=False))
    return bool(packed.untyped_storage().data_ptr() == values.untyped_storage().data_ptr())

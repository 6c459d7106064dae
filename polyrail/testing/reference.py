"""What a device is compared with: the reference ops on the host, in float32, with no cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from polyrail.devices import Claim, Device, Probe
from polyrail.models.batch import Batch
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.layers.blocks import CrossAttention
from polyrail.models.loading.loader import ModelSource, load
from polyrail.ops import AttentionMetadata


class Host(Device):
    """The CPU without its kernels, which may be what is on trial."""

    torch_device = torch.device("cpu")

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, "the host")

    def free_memory(self) -> int:
        return 0


HOST = Host(Claim())


class ReferenceModel:
    def __init__(self, folder: Path) -> None:
        source = ModelSource(str(folder), "huggingface")
        weights, _ = source.stored_weights()
        self._model = source.model
        load(self._model, weights, HOST.registry(torch.float32), HOST.torch_device, HOST.block_size)

    def log_probs(self, tokens: list[int], source: Sequence[int] = ()) -> Tensor:
        """[tokens, vocabulary]: the distribution that follows each of the tokens."""
        batch = _whole(tokens)
        if isinstance(self._model, EncoderDecoder):
            _attend_to(self._model, source, batch)
        return self._model.logits(self._model(batch)).log_softmax(-1)


def _whole(tokens: Sequence[int]) -> Batch:
    length = len(tokens)
    ids, positions, starts, lengths = (
        HOST.upload(values, torch.int32)
        for values in (tokens, range(length), [0, length], [length])
    )
    return Batch(ids, positions, AttentionMetadata(starts, lengths, [0, length], [length]))


def _attend_to(model: EncoderDecoder, source: Sequence[int], batch: Batch) -> None:
    """Cross-attention reads only from a cache, so the source gets one, with its blocks in order."""
    blocks = math.ceil(len(source) / HOST.block_size)
    crossing = [one.attend for one in model.modules() if isinstance(one, CrossAttention)]
    sources = _whole(source)
    sources.rows.slots = sources.positions
    sources.caches = batch.caches = {
        layer: torch.zeros(layer.op.cache_shape(blocks)) for layer in crossing
    }
    model.encode(sources)
    batch.cross = replace(
        batch.rows,
        lengths=sources.rows.lengths,
        host_lengths=[len(source)],
        block_tables=HOST.upload([list(range(blocks))], torch.int32),
    )

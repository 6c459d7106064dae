"""The check at load: a few sequences share chunked steps, and must get the logits of each alone.

Anything that mixes tokens outside attention, or takes a token's place in the batch for its
position, gives other logits there.
"""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder
from polyrail.models.general.refusal import UnsupportedError
from polyrail.ops import AttentionMetadata

STEPS = ((3, 1, 2), (4, 6, 1), (2, 2, 6))
"""How many tokens each sequence has in each step."""
NUM_SEQS, LENGTH = len(STEPS[0]), sum(step[0] for step in STEPS)
BLOCK_SIZE = 4
"""For the references. A device's kernels are checked with the engine's own."""
FLOAT32_TOLERANCE = 1e-3
DEVICE_TOLERANCE = 0.5
"""It only tells 16-bit rounding from nonsense: unrelated logits have an error of about 1.4."""


def expected_logits(module: Any, vocab_size: int) -> Tensor:
    """From the unchanged module, as [sequences, tokens, vocabulary]."""
    logits: Tensor = module(input_ids=_ids(vocab_size), use_cache=False, return_dict=True).logits
    return logits.float()


def paged_logits(model: Decoder, on: torch.device) -> Tensor:
    layers = [layer for block in model.cached_layers() for layer in block]
    size = layers[0].op.block_size
    assert size is not None
    width = math.ceil(LENGTH / size)
    tables = torch.arange(NUM_SEQS * width).view(width, NUM_SEQS).T  # Their blocks alternate.
    caches: dict[nn.Module, Tensor] = {}
    for layer in layers:
        op, source = layer.op, layer.kv_source
        shape = op.cache_shape(tables.numel())
        new_cache = op.device.new_cache if op.device else _host_cache
        caches[layer] = new_cache(shape, op.cache_dtype) if source is layer else caches[source]

    def upload(values: Any) -> Tensor:
        return torch.as_tensor(values).int().contiguous().to(on)

    ids, lengths = _ids(model.vocab_size), [0] * NUM_SEQS
    logits = torch.empty(*ids.shape, model.vocab_size)
    for counts in STEPS:
        places = [(seq, lengths[seq] + at) for seq, n in enumerate(counts) for at in range(n)]
        seqs, positions = torch.tensor(places).T
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        starts, slots = [0, *accumulate(counts)], tables[seqs, positions // size] * size
        paging = upload(tables), upload(slots + positions % size)
        rows = AttentionMetadata(upload(starts), upload(lengths), starts, lengths, *paging)
        hidden = model(Batch(upload(ids[seqs, positions]), upload(positions), rows, caches))
        logits[seqs, positions] = model.logits(hidden).float().cpu()
    return logits


def compare(ours: Tensor, expected: Tensor, tolerance: float, by_median: bool, how: str) -> None:
    """The median suits a mixture, in which rounding may send the odd token to another expert."""
    if ours.shape != expected.shape:
        raise UnsupportedError("its logits are not as wide as its output head")
    ours, expected = (x - x.mean(-1, keepdim=True) for x in (ours, expected))
    errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    if not errors.isfinite().all():
        raise UnsupportedError(f"{how}, its logits are not finite")
    if (error := float(errors.median() if by_median else errors.max())) > tolerance:
        raise UnsupportedError(
            f"{how}, its logits differ from the unchanged module's (relative error {error:.2g})"
        )


def _ids(vocab_size: int) -> Tensor:
    # Special tokens, which a multimodal model may treat apart, tend to be at either end.
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size // 8, vocab_size // 2, (NUM_SEQS, LENGTH), generator=generator)


def _host_cache(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)

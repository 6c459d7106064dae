"""Real configs build on the meta device, and ask for just what their weight indexes list."""

import json
import math
import os
from pathlib import Path

import pytest

from polyrail.models.layers.basic import Attention
from polyrail.models.loading.loader import ModelSource

# Its rotary table is not a weight: 32 frequencies, which the index counts.
UNUSED = {"chatglm3-6b": {"transformer.rotary_pos_emb.inv_freq": 32}}


def published(name):
    folder = Path(os.environ["POLYRAIL_PUBLISHED"]) / name
    (index,) = folder.glob("*.index.json")
    return ModelSource(str(folder), "huggingface").model, json.loads(index.read_text())


@pytest.mark.parametrize("name", ["qwen-7b", "chatglm3-6b", "baichuan2-13b-chat"])
def test_the_tensors_are_those_of_the_index(name):
    model, index = published(name)
    assert all(parameter.is_meta for parameter in model.parameters())
    parts = [part for own, _ in model.named_parameters() for part in model.names.parts(model, own)]
    unused = UNUSED.get(name, {})
    listed = [model.names.bare(stored) for stored in index["weight_map"].keys() - unused]
    assert sorted(part.name for part in parts) == sorted(listed)
    assert all(Path(stored).match(model.names.ignored[0]) for stored in unused)
    numbers = sum(math.prod(part.shape) for part in parts) + sum(unused.values())
    assert 2 * numbers == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("name", "context", "heads", "rotary_dim", "converted"),
    [
        ("qwen-7b", 32768, (32, 32, 128), 128, set()),
        ("chatglm3-6b", 8192, (32, 2, 128), 64, set()),
        ("baichuan2-13b-chat", 4096, (40, 40, 128), None, {"head"}),
    ],
)
def test_the_variant_is_recognised(name, context, heads, rotary_dim, converted):
    model, _ = published(name)
    op = next(layer.op for layer in model.modules() if isinstance(layer, Attention))
    assert model.context_length == context
    assert (op.heads, op.kv_heads, op.head_dim) == heads
    assert (op.rope and op.rope.rotary_dim) == rotary_dim
    assert bool(op.alibi_slopes) == (rotary_dim is None)
    assert set(model.names.converted) == converted

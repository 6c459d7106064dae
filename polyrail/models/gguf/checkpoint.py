"""A GGUF file's tensors, under transformers' names and in its order of rows."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.stored import map_tensor
from polyrail.models.config import Config
from polyrail.models.files import get_again
from polyrail.models.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from polyrail.models.gguf.header import TensorInfo
from polyrail.models.quantized.checkpoint import QuantizedCheckpoint
from polyrail.models.quantized.format import Matrix
from polyrail.models.quantized.shards import read_shard
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

OUTSIDE_BLOCKS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
}
SANDWICH_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
OTHER_NAMES = {
    "gemma2": SANDWICH_NORMS,
    "gemma3_text": SANDWICH_NORMS,
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    },
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""These are settings, which the config takes."""
CODES_AT_ONCE = 1 << 20


class GgufCheckpoint(QuantizedCheckpoint):
    def __init__(self, tensors: dict[str, TensorInfo], config: Config) -> None:
        self._config, self._model_type = config, config.values["model_type"]
        self.shapes, self.dtypes, self.changes, self.matrices = {}, {}, {}, {}
        self._floats: dict[str, Callable[[], Tensor]] = {}
        for stored_name, stored in tensors.items():
            if stored_name not in ROPE_TENSORS:
                for name, info in self._renamed(stored_name, stored):
                    self._add_tensor(name, info)
        largest = max(tensors.values(), key=lambda one: math.prod(one.shape))
        self.dtype = torch.bfloat16 if self.matrices else FLOAT_TYPES[largest.type.name]

    def read_stored(self, name: str) -> Tensor:
        return self._floats[name]() if name in self._floats else super().read_stored(name)

    def _renamed(self, name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
        """An unknown tensor keeps its name, with which the loader will refuse it."""
        layer, _, kind = name.rpartition(".")
        in_a_block = IN_A_BLOCK | OTHER_NAMES.get(self._model_type, {})
        if not ((found := re.fullmatch(r"blk\.(\d+)\.(\w+)", layer)) and found[2] in in_a_block):
            ours = OUTSIDE_BLOCKS.get(layer)
            yield f"{ours}.{kind}" if ours else f"layers.{name}", info
            return
        ours = f"layers.{found[1]}.{in_a_block[found[2]]}.{kind}"
        if "{}" not in ours or info.shape[:-2] != (self._config.values.get("num_local_experts"),):
            yield ours, info
            return
        for expert in range(info.shape[0]):
            start = info.start + expert * info.shape[1] * info.row_bytes
            yield ours.format(expert), info._replace(start=start, shape=info.shape[1:])

    def _add_tensor(self, name: str, info: TensorInfo) -> None:
        self.shapes[name] = info.shape
        self.dtypes[name] = FLOAT_TYPES.get(info.type.name, torch.float16)
        if info.type.name in FLOAT_TYPES:
            self._floats[name] = partial(self._read_floats, name, info)
            return
        if len(info.shape) != 2:
            raise ModelError(f"{info.path}: {name} is quantised, and is not a matrix.")
        of = BLOCK_TYPES[info.type.name].quantization
        read = partial(
            read_shard, partial(self._read_blocks, name, info), of, tile=(1, of.group_size)
        )
        self.matrices[name] = Matrix((info.shape[0], info.shape[1]), of, None, read)

    def _stored_rows(self, name: str, info: TensorInfo) -> Tensor | None:
        """llama.cpp reorders Llama's query and key rows, so that RoPE's pairs are neighbours."""
        if self._model_type in ("llama", "mixtral") and re.search(r"\.[qk]_proj\.", name):
            pairs = self._config.size("head_dim") // 2
            return torch.arange(info.shape[0]).view(-1, pairs, 2).mT.flatten()
        return None

    def _read_floats(self, name: str, info: TensorInfo) -> Tensor:
        values = read_floats(info)
        if self._model_type.startswith("gemma") and name.endswith("norm.weight"):
            return values.double() - 1  # The converter has added it, and the family will too.
        rows = self._stored_rows(name, info)
        return values if rows is None else values[rows]

    def _read_blocks(self, name: str, info: TensorInfo, shard: ShardSpec) -> QuantizedWeight:
        (of, unpack), (height, width) = BLOCK_TYPES[info.type.name], shard.shape
        rows, order = shard.row_numbers(), self._stored_rows(name, info)
        rows = rows if order is None else order[rows]
        codes, factors = torch.empty(height, width, dtype=torch.uint8), None
        wanted = slice(shard.columns.start // of.group_size, shard.columns.stop // of.group_size)
        at_once = max(1, CODES_AT_ONCE // width)
        for top in range(0, height, at_once):
            # A new mapping each time, so that the pages that have been read leave the memory.
            stored = map_tensor(
                info.path,
                info.start,
                (info.num_rows, info.row_bytes),
                (info.row_bytes, 1),
                torch.uint8,
            )
            blocks = stored[rows[top : top + at_once]].unflatten(
                1, (info.shape[1] // of.group_size, -1)
            )[:, wanted]
            some_codes, some_factors = unpack(blocks.flatten(0, 1))
            if not some_factors.isfinite().all():
                raise ModelError(
                    f"{info.path}: {name} holds a scale that is not finite. {get_again(info.path)}"
                )
            if factors is None:
                factors = some_factors.new_empty(height, blocks.shape[1], some_factors.shape[1])
            codes[top : top + at_once] = some_codes.view(len(blocks), width)
            factors[top : top + at_once] = some_factors.view(len(blocks), *factors.shape[1:])
        assert factors is not None
        return QuantizedWeight(codes, factors.squeeze(2))


def read_floats(info: TensorInfo) -> Tensor:
    count, dtype = math.prod(info.shape), FLOAT_TYPES[info.type.name]
    return map_tensor(info.path, info.start, (count,), (1,), dtype).view(info.shape)

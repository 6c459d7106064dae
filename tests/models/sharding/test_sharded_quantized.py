"""Quantised models on several ranks, beside themselves on one."""

import pytest
import torch

from tests.models.quantized.checkpoints import write_pair
from tests.models.quantized.packers import Awq, Gptq
from tests.models.quantized.test_formats import GRIDS, ONE_LAYER, WIDE
from tests.models.sharding.ranks import Model
from tests.tiny import write_tiny


def stored(folder, packer, family="qwen2", **how):
    return Model(write_pair(folder, packer, family, **how)[0])


def held(model, path):
    return [rank.model.blocks[0].get_submodule(path).op for rank in model.stages[0]]


@pytest.mark.parametrize("name", GRIDS)
def test_each_grid(tmp_path, name):
    packer, grid = GRIDS[name]
    stored(tmp_path, packer, sizes=WIDE, **grid).assert_as_on_one_rank((3, 1))


@pytest.mark.parametrize(("groups", "shards"), [(43, [21, 22]), (3, [1, 2])])
def test_awq_is_sharded_on_the_edges_of_its_groups(tmp_path, groups, shards):
    sizes = WIDE | {"intermediate_size": groups * 128}
    model = stored(tmp_path, Awq(), sizes=sizes, group_size=128)
    model.assert_as_on_one_rank((2, 1))
    downs = held(model, "mlp.down")
    assert [(op.quantization.group_size, op.in_features / 128) for op in downs] == [
        (128, shard) for shard in shards
    ]


def test_heads_that_end_inside_a_group_make_the_groups_smaller(tmp_path):
    sizes = WIDE | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = stored(tmp_path, Awq(), sizes=sizes, group_size=128)
    model.assert_as_on_one_rank((3, 1), (2, 1))
    outs = held(model, "attention.out")
    assert [(op.in_features, op.quantization.group_size) for op in outs] == [(192, 128), (384, 64)]


@pytest.mark.parametrize("packer", [Awq(), Gptq()], ids=["awq", "gptq"])
def test_heads_that_end_inside_a_word(tmp_path, packer):
    sizes = WIDE | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 12}
    stored(tmp_path, packer, sizes=sizes, group_size=-1).assert_as_on_one_rank((3, 1))
    stored(tmp_path / "grouped", packer, sizes=sizes).assert_as_on_one_rank((3, 1))


@pytest.mark.parametrize(
    ("family", "packer", "how"),
    [
        ("bloom", Gptq(), {"order": "own", "sizes": {"n_layer": 1}}),
        ("codegen", Awq(), {"sizes": {"n_layer": 1}}),
        ("gpt2", Gptq(), {"order": "own", "sizes": {"n_layer": 1}}),
        ("llama", Gptq(), {"order": "own", "sizes": ONE_LAYER}),
        ("mixtral", Awq(), {"skip": "^$", "group_size": 64, "sizes": ONE_LAYER}),
        ("qwen3_moe", Awq(), {"skip": "^$", "sizes": ONE_LAYER}),
    ],
)
def test_regrouped_transposed_expanded_and_experts(tmp_path, family, packer, how):
    stored(tmp_path, packer, family, **how).assert_as_on_one_rank((3, 1))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama-odd", "gpt2", "bloom-six-heads", "qwen3-moe"])
def test_rounding_at_load_gives_one_ranks_model(variant, name, quantization):
    Model(variant(name)[0], quantization).assert_as_on_one_rank((2, 2), (3, 1))


def test_inputs_are_rounded_in_one_ranks_groups(tmp_path):
    """A last bit that differs may still tip a code, so the bound is far above float32's."""
    sizes = WIDE | {"head_dim": 32, "intermediate_size": 416}
    folder = write_tiny(tmp_path, tokenizer=False, **sizes)
    Model(folder, "int8", torch.bfloat16).assert_as_on_one_rank((4, 1), tolerance=1e-3)


def test_made_up_codes_are_the_same_on_any_ranks(tmp_path):
    folder = write_pair(tmp_path, Awq(), sizes=WIDE, group_size=128)[0]
    Model(folder, random=True).assert_as_on_one_rank((4, 1))

"""What each rank holds, which needs no weights, and families that come from outside."""

import random
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from polyrail import OptionError, ops
from polyrail.models import families
from polyrail.models.loading.loader import sizes
from polyrail.models.parts import Block, Config, Llama, Norm, Scale, SelfAttention
from polyrail.models.registry import skeleton
from polyrail.models.sharding import check_layout, shard, stage_blocks
from polyrail.models.sharding.partition import divide
from tests.models.sharding.ranks import Model
from tests.support import edit_json
from tests.tiny import ROTARY_SIZES

TINY = ROTARY_SIZES | {"model_type": "llama", "vocab_size": 64}


def llama(width, inner, depth, heads, kv_heads, vocabulary, tied=False):
    values = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    values |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    values |= {"model_type": "llama", "vocab_size": vocabulary, "tie_word_embeddings": tied}
    return skeleton(Config(values))


def weight_bytes(model):
    return sum(sizes(model, torch.bfloat16).values())


def test_shards_cover_all_and_are_whole_units_or_lie_in_one():
    draw = random.Random(0)
    for _ in range(2000):
        size, unit = draw.randint(1, 700), 32 * draw.randint(1, 4)
        ranks = draw.randint(1, min(size, 40))
        shards = divide(range(size), ranks, unit, 32)
        assert len(shards) == ranks
        assert all(shards)
        assert [one for local in shards for one in local] == list(range(size))
        for local in shards:
            is_whole = local.start % unit == 0 and (local.stop % unit == 0 or local.stop == size)
            assert is_whole or local[0] // unit == local[-1] // unit
        if size >= ranks * unit:
            assert max(map(len, shards)) < size / ranks + 2 * unit


def test_no_other_stages_have_a_lighter_fullest_one():
    draw = random.Random(0)
    for _ in range(30):
        weights, outside = draw.choices(range(1, 30), k=draw.randint(1, 7)), draw.randint(1, 60)
        model = nn.Module()
        model.blocks = nn.ModuleList(nn.Linear(one, 1, bias=False) for one in weights)
        model.head = nn.Linear(outside, 1, bias=False)
        weights[0] += outside
        for stages in range(1, len(weights) + 1):
            found = stage_blocks(model, stages)
            assert all(found)
            assert [one for run in found for one in run] == list(range(len(weights)))
            assert max(sum(weights[run.start : run.stop]) for run in found) == min(
                max(sum(weights[a:b]) for a, b in pairwise([0, *edges, len(weights)]))
                for edges in combinations(range(1, len(weights)), stages - 1)
            )


@pytest.mark.parametrize(
    ("shape", "tp", "pp", "most"),
    [
        pytest.param((2048, 8192, 24, 32, 32, 49152, True), 2, 1, 0.501, id="SmolLM2-1.7B"),
        pytest.param((576, 1536, 30, 9, 3, 49152, True), 2, 1, 0.534, id="SmolLM2-135M"),
        pytest.param((8192, 28672, 80, 64, 8, 128256), 4, 2, 0.126, id="Llama-3-70B"),
    ],
)
def test_the_last_rank_of_each_stage_holds_its_shard(shape, tp, pp, most):
    for stage in range(pp):
        whole = weight_bytes(model := llama(*shape))
        shard(model, ops.Peers(SimpleNamespace(rank=lambda: tp - 1, size=lambda: tp)), stage, pp)
        assert weight_bytes(model) <= most * whole


@pytest.mark.parametrize(
    ("tp", "pp", "complaint"),
    [
        (10, 1, "tp is 10, but the model has only 9 attention heads.*any of 1 to 9"),
        (2, 4, "pp is 4, but the model has only 3 blocks.*any of 1 to 3"),
    ],
)
def test_a_layout_that_cannot_work_names_those_that_can(tp, pp, complaint):
    check_layout(model := llama(576, 1536, 3, 9, 3, 1000), 9, 3)
    with pytest.raises(OptionError, match=complaint):
        check_layout(model, tp, pp)


class WideNormAttention(SelfAttention):
    """Normalises the queries of all heads together, as OLMo 2 does."""

    def __init__(self, width, op):
        super().__init__(width, op, qkv_bias=False, out_bias=False)
        self.q_norm = Norm("rms", op.heads * op.head_dim, 1e-6)

    def forward(self, x, batch, angles=None):
        q, k, v = self.qkv.parts(x)
        return self.out(self.attend(self.q_norm.of(q), k, v, angles, batch))


class DampedBlock(Block):
    def __init__(self, block):
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self.damp = Scale(0.7)

    def forward(self, x, residual, batch, angles=None):
        x, stream = super().forward(x, residual, batch, angles)
        return self.damp(x), stream


class Outsider(Llama):
    """It also computes between its blocks."""

    def __init__(self, config):
        super().__init__(config)
        self.damp = Scale(0.5)

    def make_block(self, config, index):
        return DampedBlock(super().make_block(config, index))

    def make_attention(self, config, op):
        return WideNormAttention(self.width, op)

    def forward(self, batch):
        x, residual, angles = self.embed(batch.ids), None, self.rotary(batch)
        for block in self.blocks:
            x, residual = block.forward(self.damp(x), residual, batch=batch, angles=angles)
        return self.norm.of(x, residual)


def test_an_outside_family_keeps_whole_only_what_it_has_added_weights_to(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(families.FAMILIES, "llama", Outsider)
    edit_json(tmp_path / "config.json", **TINY | {"num_hidden_layers": 4})
    model = Model(tmp_path, random=True)
    model.assert_as_on_one_rank((2, 2))
    block = model.stages[0][0].model.blocks[0]
    assert (block.attention.attend.op.heads, block.mlp.down.op.in_features) == (4, 64)
    assert "WideNormAttention has layers of its own" in caplog.text


def test_blocks_of_another_form_are_not_divided_into_stages():
    model = skeleton(Config(TINY))
    model.blocks[1] = model.blocks[1].attention
    with pytest.raises(OptionError, match=r"SelfAttention does not take.*Set pp to 1\."):
        check_layout(model, 1, 2)

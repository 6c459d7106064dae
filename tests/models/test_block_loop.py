"""The loop over blocks that `Decoder` owns, and families from outside that keep their own."""

import pytest
import torch

from polyrail.models import families
from polyrail.models.legacy_forward import has_own_forward
from polyrail.models.parts import Block, Config, Llama, Scale
from polyrail.models.registry import skeleton
from polyrail.models.sharding import shard, stage_blocks
from polyrail.train.objectives import CrossEntropy
from tests.models.sharding.ranks import Model
from tests.quantize.support import quantize
from tests.tiny import ROTARY_SIZES, write_tiny
from tests.train.support import opened, write_data


class Scaled(Llama):
    """Each subclass writes the same model in another way: Llama with a doubled embedding."""

    def __init__(self, config):
        super().__init__(config)
        self.twice = Scale(2)


class OverridesInput(Scaled):
    def input_to_first_block(self, embedded, batch):
        return self.twice(embedded), None


class OverridesEmbed(Scaled):
    def embed(self, ids):
        return self.twice(super().embed(ids))


class CallsSuper(OverridesEmbed):
    def forward(self, batch):
        return super().forward(batch)


class OwnLoop(Scaled):
    def forward(self, batch):
        x, residual, angles = self.twice(self.embed(batch.ids)), None, self.rotary(batch)
        for block in self.blocks:
            x, residual = block(x, residual, batch, angles)
        return self.norm.of(x, residual)


RELEASED_STYLES = [OverridesEmbed, CallsSuper, OwnLoop]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), num_hidden_layers=4)


@pytest.fixture
def use(monkeypatch):
    return lambda family: monkeypatch.setitem(families.FAMILIES, "llama", family)


@pytest.mark.parametrize("family", families.FAMILIES.values())
def test_no_built_in_family_has_its_own_forward(family):
    assert not has_own_forward(family.__new__(family))


@pytest.mark.parametrize("stage", range(3))
def test_a_stage_is_the_unpatched_model_with_a_range_of_its_blocks(stage):
    values = ROTARY_SIZES | {"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 6}
    model = skeleton(Config(values))
    blocks, indices = list(model.blocks), stage_blocks(model, 3)[stage]
    shard(model, None, stage, 3)
    assert list(model.blocks) == [x if at in indices else None for at, x in enumerate(blocks)]
    assert len(model.cached_layers()) == len(indices)
    assert not any("forward" in vars(x) or x._forward_hooks for x in model.modules())


@pytest.mark.parametrize("family", RELEASED_STYLES)
def test_a_released_style_of_family_runs_on_several_ranks(folder, use, family):
    use(OverridesInput)
    (expected,) = Model(folder).log_probs()
    use(family)
    model = Model(folder)
    assert torch.equal(model.log_probs(pp=3)[0], expected)
    model.assert_as_on_one_rank((2, 2))


@pytest.mark.parametrize("family", [OverridesInput, *RELEASED_STYLES])
def test_recompute_runs_each_block_twice_for_the_same_gradients(
    folder, tmp_path, use, monkeypatch, family
):
    def counted(self, x, residual, batch, angles):
        calls.append(self)
        return forward(self, x, residual, batch, angles)

    def gradients(family, recompute):
        use(family)
        calls.clear()
        with opened(folder, data, tmp_path / str(recompute), recompute=recompute) as run:
            run.passes.learn(run.order.examples(1), CrossEntropy())
            named = run._plan.source.model.named_parameters()
            return {name: parameter.grad for name, parameter in named}, len(calls)

    calls, forward, data = [], Block.forward, write_data(tmp_path / "data.jsonl")
    monkeypatch.setattr(Block, "forward", counted)
    (expected, once), (found, twice) = gradients(OverridesInput, False), gradients(family, True)
    assert twice == 2 * once > 0
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_every_style_of_family_is_calibrated_alike(folder, tmp_path, use):
    def checkpoint(family):
        use(family)
        quantize(folder, tmp_path / family.__name__)
        return (tmp_path / family.__name__ / "model.safetensors").read_bytes()

    expected = checkpoint(OverridesInput)
    assert all(checkpoint(family) == expected for family in RELEASED_STYLES)
    assert checkpoint(Llama) != expected

"""Every family, rounded at load, beside its float self."""

from unittest import mock

import pytest
import torch

from polyrail import Engine, SamplingParams
from polyrail.models.families import FAMILIES
from polyrail.models.layers.basic import Experts, Linear
from polyrail.models.layers.blocks import MoE
from tests import searching
from tests.models.prefix_models import write_prefix_model
from tests.models.quantized.checkpoints import quantized_layers
from tests.models.variants import VARIANTS
from tests.support import random_ids, scripted

VARIANT_OF = {
    "baichuan": "baichuan2-7b",
    "chatglm": "chatglm3",
    "gemma3_text": "gemma3-text",
    "opt": "opt-350m",
    "qwen2": "qwen2-tied",
    "qwen3_moe": "qwen3-moe",
}
PREFIX_MODELS = {"unified_transformer": "plato", "unimo": "unimo"}
PROMPTS = [[5 + token for token in random_ids(12, seed, vocabulary=40)] for seed in range(6)]
REPLY = [7, 31, 12, 44, 20]

# A tiny random model is far touchier than a trained one. An unrelated one would be at 1.4.
FARTHEST = {"int8": 0.12, "int4": 0.65}


def scores(engine):
    """The logits, less their mean, before each token of the one reply."""
    runner, seen = engine._loop.runner, []
    logits = runner.logits

    def watched(hidden, rows):
        seen.append(logits(hidden, rows).clone())
        return seen[-1].clone()

    with scripted(engine, REPLY), mock.patch.object(runner, "logits", watched):
        engine.generate(PROMPTS, SamplingParams(max_tokens=len(REPLY), ignore_eos=True))
    return torch.cat(seen) - torch.cat(seen).mean(1, keepdim=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_stays_near_its_float_self(variant, tmp_path, family):
    folder = tmp_path
    if (name := VARIANT_OF.get(family, family)) in VARIANTS:
        folder = variant(name)[0]
    elif family in PREFIX_MODELS:
        write_prefix_model(folder, PREFIX_MODELS[family])
    else:
        searching.write_encoder_decoder(folder, family, vocab_size=64)
    with Engine(folder, num_blocks=32) as engine:
        exact = scores(engine)
    for quantization, farthest in FARTHEST.items():
        with Engine(folder, num_blocks=32, quantization=quantization) as engine:
            distance = (scores(engine) - exact).std() / exact.std()
            layers = list(engine._loop.runner.model.modules())
            products = sum(isinstance(layer, Linear | Experts) for layer in layers)
            routers = sum(isinstance(layer, MoE) for layer in layers)
            assert len(quantized_layers(engine)) == products - routers
        assert distance < farthest

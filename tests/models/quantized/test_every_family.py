"""Every family, rounded at load, against a float model that has the same rounded weights."""

from unittest import mock

import pytest
import torch

from polyrail import Engine, SamplingParams
from polyrail.models.families import FAMILIES
from polyrail.models.layers.basic import Experts, GateLinear, Linear
from polyrail.models.layers.blocks import MoE
from polyrail.models.quantized.rounding import rounded
from tests import searching
from tests.internals import runner_of
from tests.models.prefix_models import write_prefix_model
from tests.models.quantized.checkpoints import quantized_layers
from tests.models.variants import VARIANTS
from tests.support import random_ids, scripted
from tests.tiny import write_tiny

VARIANT_OF = {
    "baichuan": "baichuan2-7b",
    "chatglm": "chatglm3",
    "gemma3_text": "gemma3-text",
    "opt": "opt-350m",
    "qwen2": "qwen2-tied",
    "qwen3_moe": "qwen3-moe",
}
ALL_EXPERTS = {"qwen3_5_moe_text": {"num_experts_per_tok": 4}} | dict.fromkeys(
    ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "nemotron_h"),
    {"num_experts_per_tok": 8, "topk_group": 4},  # noqa: RUF024
)
"""A rounded input may choose another expert. In these models that would hide every other error,
so they choose all."""
PREFIX_MODELS = {"unified_transformer": "plato", "unimo": "unimo"}
PROMPTS = [[5 + token for token in random_ids(12, seed, vocabulary=40)] for seed in range(6)]
REPLY = [7, 31, 12, 44, 20]

# In bfloat16 a kernel also rounds its inputs. An unrelated model would be at 1.4.
FARTHEST = {"float32": 1e-4, "bfloat16": 0.12}
WORST_ROUNDING = {"int8": 0.01, "int4": 0.1}


def scores(engine):
    """The logits, less their mean, before each token of the one reply."""
    runner, seen = runner_of(engine), []
    logits = runner.logits

    def watched(hidden, rows):
        seen.append(logits(hidden, rows).clone())
        return seen[-1].clone()

    with scripted(REPLY), mock.patch.object(runner, "logits", watched):
        engine.generate(PROMPTS, SamplingParams(max_tokens=len(REPLY), ignore_eos=True))
    return torch.cat(seen) - torch.cat(seen).mean(1, keepdim=True)


@torch.inference_mode()
def scores_with_rounded_weights(folder, quantized_ops, worst_rounding):
    """The float model on the torch references, once those layers' weights have been rounded."""
    with Engine(folder, num_blocks=32, dtype="float32", ops="reference") as engine:
        for path, op in quantized_ops.items():
            layer = runner_of(engine).model.get_submodule(path)
            if isinstance(layer, Experts):
                weights = [(layer.up, op.up_quantization), (layer.down, op.down_quantization)]
            else:
                weights = [(layer.weight, op.quantization)]
            for weight, scheme in weights:
                nearest = scheme.expand(rounded([weight], weight.shape, scheme, weight.device))
                assert (nearest - weight).norm() < worst_rounding * weight.norm()
                weight.copy_(nearest)
        return scores(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_float_model_with_rounded_weights(variant, tmp_path, family):
    folder = tmp_path
    if family in ALL_EXPERTS:
        write_tiny(folder, family, tokenizer=False, **ALL_EXPERTS[family])
    elif (name := VARIANT_OF.get(family, family)) in VARIANTS:
        folder = variant(name)[0]
    elif family in PREFIX_MODELS:
        write_prefix_model(folder, PREFIX_MODELS[family])
    else:
        searching.write_encoder_decoder(folder, family, vocab_size=64)
    for quantization, worst_rounding in WORST_ROUNDING.items():
        found = {}
        for dtype in FARTHEST:
            with Engine(folder, num_blocks=32, quantization=quantization, dtype=dtype) as engine:
                found[dtype], quantized_ops = scores(engine), quantized_layers(engine)
                layers = list(runner_of(engine).model.modules())
                products = sum(isinstance(layer, Linear | Experts) for layer in layers)
                routers = sum(isinstance(layer, MoE | GateLinear) for layer in layers)
                assert len(quantized_ops) == products - routers
        expected = scores_with_rounded_weights(folder, quantized_ops, worst_rounding)
        for dtype, farthest in FARTHEST.items():
            assert (found[dtype] - expected).std() / expected.std() < farthest

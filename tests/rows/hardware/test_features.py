"""The engine's features on the card, in float32, beside the references on the host."""

import asyncio
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from polyrail import AsyncEngine, Engine, EngineOptions
from polyrail.quantize.job import Job
from tests.models.prefix_models import CLS, SEP, write_prefix_model
from tests.models.quantized.checkpoints import write_pair
from tests.models.quantized.packers import Gptq
from tests.quantize.support import WINDOWS, quantize
from tests.rows.offhost.test_engine import (
    BEAMS,
    GREEDY,
    PARAMS,
    PROMPTS,
    SAMPLED,
    SMALL,
    WRITERS,
    assert_alike,
    on_the_cpu,
)
from tests.rows.offhost.test_run_ahead import PENALISED
from tests.rows.offhost.test_speculation import FEW_TOKENS
from tests.tiny import write_tiny
from tests.tools import PERSON
from tests.train.support import curve, train, write_data


@pytest.fixture
def compare(device):
    def compare(model, prompts=PROMPTS, params=PARAMS, tolerance=1e-3, **options):
        """Returns the statistics of the engine on the card."""
        options = SMALL | {"dtype": "float32"} | options
        with Engine(model, device="cpu", ops="reference", **options) as engine:
            expected = engine.generate(prompts, params)
        with Engine(model, device=device, **options) as engine:
            for _ in range(2):  # the second time, from captured graphs and the prefix cache
                assert_alike(engine.generate(prompts, params), expected, tolerance)
            return engine.stats()

    return compare


def test_chunked_preempted_and_prefix_cached(tiny, compare):
    stats = compare(tiny, num_blocks=16, block_size=5, max_batch_tokens=11)
    assert stats.preemptions > 0
    assert stats.prefix_hit_tokens > 0


def test_penalties_and_a_schema(tiny, compare):
    compare(tiny, params=[PENALISED, GREEDY, replace(GREEDY, json_schema=PERSON)])


@pytest.mark.parametrize("model", WRITERS)
def test_beams_with_encoders_and_dynamic_rope(tmp_path, compare, model):
    WRITERS[model](tmp_path)
    compare(tmp_path, params=[BEAMS, SAMPLED, replace(BEAMS, diversity_rate=0.5)])


@pytest.mark.parametrize("kind", ["plato-xl", "unimo"])
def test_bidirectional_prefixes(tmp_path, compare, kind):
    write_prefix_model(tmp_path, kind)
    prompts = [[CLS, *range(10, 10 + length), SEP, 9, 8, SEP, CLS] for length in (1, 13, 30)]
    compare(tmp_path, prompts, GREEDY, max_batch_tokens=20)


@pytest.mark.parametrize("drafter", ["speculate", "draft_model"])
def test_speculation(tiny, compare, drafter):
    params = [replace(one, logit_bias=FEW_TOKENS) for one in PARAMS]
    options = {drafter: "ngram" if drafter == "speculate" else tiny}
    assert compare(tiny, params=params, **options).accepted_tokens > 0


def test_an_int8_cache(tiny, compare):
    compare(tiny, tolerance=0.01, kv_cache_dtype="int8")  # a tie may round either way


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_weights_that_are_quantised_at_load(tmp_path, compare, family, quantization):
    params = replace(GREEDY, max_tokens=5)
    compare(write_tiny(tmp_path, family), params=params, quantization=quantization)


def test_a_checkpoint_with_zero_points_and_act_order(tmp_path, compare):
    compare(write_pair(tmp_path, Gptq(), order="shared")[0], params=GREEDY)


def test_the_engines_own_thread(tiny, device):
    async def scenario():
        async with AsyncEngine(tiny, device=device, **SMALL) as engine:
            return await asyncio.gather(*map(engine.generate, PROMPTS, PARAMS))

    assert_alike([result for [result] in asyncio.run(scenario())], on_the_cpu(tiny))


@pytest.mark.parametrize(("kind", "lora_rank"), [("sft", 0), ("dpo", 2)])
def test_training_follows_the_cpu(tmp_path, device, kind, lora_rank):
    model = write_tiny(tmp_path / "model", "mistral", num_hidden_layers=1)
    data = write_data(tmp_path / "data.jsonl", kind)
    options = {"lora_rank": lora_rank, "batch_size": 2, "lr_scheduler": "constant"}
    options |= {"dtype": "float32"}
    expected = train(model, data, tmp_path / "host", kind, max_steps=3, **options)
    options |= {"device": device, "resume": True}
    for steps in (2, 3):
        found = train(model, data, tmp_path / "card", kind, max_steps=steps, **options)
    assert curve(found) == pytest.approx(curve(expected), abs=1e-4)


def test_calibration_writes_what_the_cpu_does(tmp_path, device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "intermediate_size": 32}
    model = write_tiny(tmp_path, "qwen3_moe", mlp_only_layers=[1], head_dim=8, **sizes)
    quantize(model, tmp_path / "host")
    Job(str(model), tmp_path / "card", EngineOptions(device=device)).run(WINDOWS)
    expected, found = (load_file(tmp_path / one / "model.safetensors") for one in ("host", "card"))
    torch.testing.assert_close(found, expected)

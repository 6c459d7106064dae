"""The whole engine on a device that is not the host. Every feature has a case here."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from polyrail import Engine, OptionError, SamplingParams, ops
from polyrail.core.execution.buffers import Buffer
from polyrail.devices import open_device
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check
from tests import offhost
from tests.internals import graphs_of, runner_of
from tests.searching import write_encoder_decoder
from tests.support import random_ids
from tests.tiny import write_tiny

GREEDY = SamplingParams(max_tokens=14, ignore_eos=True, logprobs=2)
SAMPLED = replace(GREEDY, temperature=0.9, top_k=40, top_p=0.9, seed=5, repetition_penalty=1.2)
BEAMS = replace(GREEDY, num_beams=3, n=2, no_repeat_ngram_size=2, forced_prefix=[7], temperature=2)
PROMPTS = [random_ids(length, length) for length in (1, 13, 40)]
PARAMS = [
    replace(GREEDY, max_tokens=22),
    replace(SAMPLED, n=3),
    replace(GREEDY, prompt_logprobs=True, max_tokens=9),
]
SMALL = {"max_model_len": 64, "num_blocks": 40}

either_form = pytest.mark.parametrize("device", ["plain", "captured"])


def assert_alike(results, expected, tolerance=1e-3):
    for result, wanted in zip(results, expected, strict=True):
        assert result.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=tolerance)
        for output, twin in zip(result.outputs, wanted.outputs, strict=True):
            assert output.token_ids == twin.token_ids
            assert output.token_logprobs == pytest.approx(twin.token_logprobs, abs=tolerance)
            assert output.score == pytest.approx(twin.score, abs=tolerance)


def waits_of_each_step(engine, requests):
    totals = [offhost.runtime.syncs, *(offhost.runtime.syncs for _ in engine.run(requests))]
    return [after - before for before, after in pairwise(totals)]


def on_the_cpu(model, prompts=PROMPTS, params=PARAMS):
    with Engine(model, device="cpu", ops="reference", dtype="float32") as engine:
        return engine.generate(prompts, params)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_the_references_run_here(case):
    device = open_device("plain")
    assert check(case, device.registry(torch.float32), device.torch_device).passed


@either_form
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_gives_the_references_tokens(tmp_path, runtime, device, family):
    replays = runtime.replays
    with Engine(write_tiny(tmp_path, family), device=device, **SMALL) as engine:
        assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tmp_path))
        graphs = graphs_of(engine)
        assert runtime.replays > replays
        assert {1, 4, 8} <= set(graphs)  # five sequences are padded to eight
        assert (len(graphs[8].segments) == 1) == (device == "captured")


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "captured") for family in ("deepseek_v3", "gemma4_text", "gpt_oss", "phi3")),
        ("qwen3_5_moe_text", "captured"),
        ("mamba2", "plain"),
    ],
)
def test_states_latents_sinks_and_shared_kv(tmp_path, runtime, device, family):
    replays = runtime.replays
    with Engine(write_tiny(tmp_path, family), device=device, **SMALL) as engine:
        assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tmp_path))
    assert runtime.replays > replays


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
WRITERS = {
    "bart": lambda folder: write_encoder_decoder(folder, "bart", vocab_size=256),
    "t5": lambda folder: write_encoder_decoder(folder, "t5", vocab_size=256),
    "dynamic-rope": lambda folder: write_tiny(
        folder, max_position_embeddings=16, rope_parameters=DYNAMIC_ROPE
    ),
}


@either_form
@pytest.mark.parametrize("model", WRITERS)
def test_beams_sources_and_marks_in_a_padded_batch(tmp_path, runtime, device, model):
    WRITERS[model](tmp_path)
    params = [BEAMS, replace(SAMPLED, forced_bos_token_id=9), replace(BEAMS, diversity_rate=0.5)]
    replays = runtime.replays
    with Engine(tmp_path, device=device, **SMALL) as engine:
        results = engine.generate(PROMPTS, params)
        assert 8 in graphs_of(engine)  # seven sequences
    assert runtime.replays > replays
    with Engine(tmp_path, device="cpu", ops="reference", **SMALL) as engine:
        assert_alike(results, engine.generate(PROMPTS, params))


@either_form
def test_chunked_preempted_and_prefix_cached(tiny, device):
    with Engine(tiny, device=device, num_blocks=16, block_size=5, max_batch_tokens=11) as engine:
        for _ in range(2):
            assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tiny))
        assert engine.stats().preemptions > 0
        assert engine.stats().prefix_hit_tokens > 0


@either_form
def test_an_int8_cache(tiny, runtime, device):
    params, options = [BEAMS, *PARAMS[1:]], SMALL | {"kv_cache_dtype": "int8"}
    replays = runtime.replays
    with Engine(tiny, device=device, **options) as engine:
        results = engine.generate(PROMPTS, params)
        runner = runner_of(engine)
        assert {cache.dtype for cache in runner.cache.tensors.values()} == {torch.int8}
        assert (len(runner.graphs.by_size[8].segments) == 1) == (device == "captured")
    assert runtime.replays > replays
    with Engine(tiny, device="cpu", ops="reference", **options) as engine:
        assert_alike(results, engine.generate(PROMPTS, params), 0.01)  # a tie may round either way


@either_form
def test_auto_picks_a_dtype_that_the_device_has(tmp_path, device):
    write_tiny(tmp_path, dtype=torch.bfloat16)
    params = replace(GREEDY, max_tokens=8)
    with Engine(tmp_path, device=device, **SMALL) as engine:
        assert engine.info.dtype == "float16"
        assert_alike(engine.generate(PROMPTS, params), on_the_cpu(tmp_path, params=params), 0.05)
    with pytest.raises(OptionError, match="cannot run bfloat16"):
        Engine(tmp_path, device=device, dtype="bfloat16")


@pytest.mark.parametrize("kinds", [[SAMPLED] * 3, [BEAMS] * 3, [BEAMS, SAMPLED, BEAMS]])
def test_the_host_waits_once_a_step(tiny, runtime, kinds):
    with Engine(tiny, device="captured", **SMALL) as engine:
        pairs = zip(PROMPTS, kinds, strict=True)
        requests = [engine.prepare(prompt, replace(params, n=2)) for prompt, params in pairs]
        waits = waits_of_each_step(engine, requests)
    # Outputs fork before their first token. If the loop runs ahead, that takes one more step.
    assert len(waits) == 14 + (SAMPLED in kinds) + (BEAMS not in kinds)
    assert set(waits) == {1}


def test_the_cache_is_sized_from_free_memory_and_its_spare_block_is_in_the_budget(tiny):
    for options, budget in [({}, 0.8 * 200e6), ({"kv_cache_memory": 10**6}, 10**6)]:
        with Engine(tiny, device="plain", max_batch_size=10_000, **options) as engine:
            taken = engine.info.kv_cache_bytes
        assert taken == pytest.approx(budget, rel=0.01)
    assert taken <= 10**6


def test_a_missing_transfer_fails(tiny, monkeypatch):
    monkeypatch.setattr(Buffer, "_first_rows", lambda self, rows: self._host[:rows])
    with pytest.raises(RuntimeError, match="host tensor"):
        Engine(tiny, device="plain", **SMALL).generate([1, 2], GREEDY)


def test_a_host_read_inside_a_captured_step_falls_back(tiny, monkeypatch, caplog):
    expected, embed = on_the_cpu(tiny), ops.Embed.__call__
    monkeypatch.setattr(ops.Embed, "__call__", lambda *call: call[1].tolist() and embed(*call))
    with Engine(tiny, device="plain", **SMALL) as engine:
        assert_alike(engine.generate(PROMPTS, PARAMS), expected)
        assert not graphs_of(engine)
    assert caplog.text.count("A graph capture failed (the host waited for the device") == 1

"""`quantization="int8"` and `"int4"`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import DeviceError, Engine, ModelError, SamplingParams
from polyrail.models.quantized.rounding import rounded, scheme
from tests.internals import runner_of
from tests.models.quantized.checkpoints import (
    SCORED,
    WEIGHTS,
    edit_tensor,
    quantized_layers,
    write_pair,
)
from tests.models.quantized.packers import Gptq
from tests.searching import write_encoder_decoder
from tests.support import log_probs, oracle, random_ids
from tests.tiny import write_tiny


@pytest.mark.parametrize(("quantization", "family"), [("int4", "mixtral"), ("int8", "qwen2")])
def test_it_is_transformers_on_the_rounded_weights(tmp_path, quantization, family):
    """The tied embedding is the head, at 8 bits, and the router stays as it was."""
    write_tiny(tmp_path, family, tie_word_embeddings=True, intermediate_size=100, tokenizer=False)
    with Engine(tmp_path, quantization=quantization, dtype="float32") as engine:
        result = engine.generate(random_ids(20), SCORED)[0]
    tensors = load_file(tmp_path / WEIGHTS)
    for name, weight in tensors.items():
        if weight.ndim == 2 and not name.endswith(".gate.weight"):
            to = scheme(8 if "embed" in name else int(quantization[-1]), weight.shape[1])
            tensors[name] = to.expand(rounded([weight], weight.shape, to, weight.device))
    save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
    ids = result.prompt_token_ids + result.outputs[0].token_ids
    expected = log_probs(oracle(tmp_path), ids[:-1])[range(len(ids) - 1), ids[1:]].tolist()
    found = result.prompt_logprobs[1:] + result.outputs[0].token_logprobs
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("stored", "chosen"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float16)]
)
def test_auto_runs_in_16_bits(tmp_path, stored, chosen):
    with Engine(write_tiny(tmp_path, dtype=stored), quantization="int8") as engine:
        assert getattr(torch, engine.info.dtype) == chosen


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e8])
def test_a_weight_that_cannot_be_rounded_is_named(tmp_path, value):
    def spoilt(weight):
        weight[3, 5] = value
        return weight

    write_tiny(tmp_path, tokenizer=False)
    edit_tensor(tmp_path, "model.layers.1.mlp.down_proj.weight", spoilt)
    for quantization in ("int8", "int4"):
        with pytest.raises(ModelError, match=r"blocks\.1\.mlp\.down\.weight cannot be rounded"):
            Engine(tmp_path, quantization=quantization)


def test_memory_is_counted_as_it_is_held(tiny, monkeypatch):
    with Engine(tiny, quantization="int4", ops="reference") as engine:
        runner = runner_of(engine)
        layers = map(runner.model.get_submodule, quantized_layers(engine))
        held = sum(part.nbytes for layer in layers for part in layer.weight)
        held += sum(2 * parameter.numel() for parameter in runner.model.parameters())
        assert runner.weight_bytes == held - runner.model.embedding.weight.nbytes
    monkeypatch.setattr("polyrail.devices.cpu.device.free_memory", lambda: held)
    Engine(tiny, quantization="int4", num_blocks=2).close()
    with pytest.raises(DeviceError, match="GB in int8"):
        Engine(tiny, quantization="int8", num_blocks=2)


@pytest.mark.parametrize("kind", ["int8", "int4", "gptq"])
def test_the_same_answer_under_any_load(tmp_path, kind):
    if kind == "gptq":
        folder, options = write_pair(tmp_path, Gptq(), order="shared")[0], {}
    else:
        folder, options = write_tiny(tmp_path, "mixtral"), {"quantization": kind}
    prompts = [random_ids(length, length) for length in (1, 2, 15, 33, 90)]
    params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2, prompt_logprobs=True)
    with Engine(folder, threads=1, **options) as engine:
        alone = [engine.generate(prompt, params)[0] for prompt in prompts]
    crowded = {"threads": 2, "max_batch_tokens": 41, "num_blocks": 8}
    with Engine(folder, **options | crowded) as engine:
        assert engine.generate(prompts, params) == alone
        assert all(op.provider != "reference" for op in quantized_layers(engine).values())


def test_beams_over_an_int8_cache_survive_preemption(tmp_path):
    write_encoder_decoder(tmp_path, "t5", vocab_size=64)
    prompts = [random_ids(length, length, vocabulary=64) for length in (1, 15, 33, 20, 27)]
    params = SamplingParams(max_tokens=20, min_tokens=20, num_beams=3, n=2)
    options = {"quantization": "int4", "kv_cache_dtype": "int8", "block_size": 16}
    with Engine(tmp_path, threads=1, **options) as engine:
        alone = [engine.generate(prompt, params)[0] for prompt in prompts]
    with Engine(tmp_path, threads=2, num_blocks=12, **options) as engine:
        assert engine.generate(prompts, params) == alone
        assert engine.stats().preemptions > 0

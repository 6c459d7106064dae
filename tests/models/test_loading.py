"""Checkpoints that do not agree with their config, and the memory that loading takes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import DeviceError, Engine, ModelError, SamplingParams
from polyrail.models.loading.hub import fetch
from tests.support import edit_json, log_probs, oracle, random_ids, run_python
from tests.tiny import GPT2, SMOL, write_tiny


def edit_weights(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def assert_gives(folder, model, **options):
    prompt = random_ids(20)
    with Engine(folder, **options) as engine:
        (result,) = engine.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=True))
    expected = log_probs(model, prompt[:-1])[range(19), prompt[1:]]
    assert result.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_model_may_store_its_head(tmp_path, keep_embedding):
    model = oracle(write_tiny(tmp_path / "original", tie_word_embeddings=True))

    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not keep_embedding:
            del tensors["model.embed_tokens.weight"]

    edit_weights(write_tiny(tmp_path / "edited", tie_word_embeddings=True), store_head)
    assert_gives(tmp_path / "edited", model)


def test_a_head_that_differs_is_used_though_the_config_says_tied(tmp_path):
    model = oracle(write_tiny(tmp_path))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_gives(tmp_path, model)


def test_a_normalised_head_is_not_rounded_to_the_stored_type(tmp_path):
    model = oracle(write_tiny(tmp_path, dtype=torch.bfloat16))
    model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)

    def pack(tensors):
        for attention in (f"model.layers.{n}.self_attn" for n in range(2)):
            parts = [tensors.pop(f"{attention}.{one}_proj.weight") for one in "qkv"]
            tensors[f"{attention}.W_pack.weight"] = torch.cat(parts)

    edit_weights(tmp_path, pack)
    edit_json(tmp_path / "config.json", model_type="baichuan", norm_head=True)
    assert_gives(tmp_path, model, dtype="float32")


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_a_missing_tensor_is_named(tmp_path, name):
    edit_weights(write_tiny(tmp_path), lambda tensors: tensors.pop(name))
    with pytest.raises(ModelError, match=f"lacks the tensor {name.removeprefix('model.')}"):
        Engine(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "is_harmless"),
    [
        ("v_head.summary.weight", 1, True),
        ("model.layers.0.self_attn.k_scale", 1, True),
        ("model.layers.0.self_attn.o_proj.bias", 0, True),
        ("model.layers.0.self_attn.o_proj.bias", 1, False),
        ("model.layers.0.self_attn.q_norm.weight", 1, False),
    ],
)
def test_a_leftover_tensor_gets_a_warning_if_it_changes_nothing(
    tmp_path, caplog, name, value, is_harmless
):
    model = oracle(write_tiny(tmp_path))
    edit_weights(tmp_path, lambda tensors: tensors.update({name: torch.ones(64) * value}))
    if is_harmless:
        assert_gives(tmp_path, model)
        assert f"does not use, such as {name}" in caplog.text
    else:
        with pytest.raises(ModelError, match=f"holds a tensor {name}"):
            Engine(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*llama"),
        ({"model_type": None}, "model_type"),
        ({"num_hidden_layers": 1}, "holds a tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"intermediate_size": 96}, r"gate_proj.weight has the shape \[128, 64\].*\[96, 64\]"),
        ({"hidden_size": None}, "hidden_size must be a positive integer, and is missing"),
        ({"num_attention_heads": "4"}, "num_attention_heads must be a positive integer"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"hidden_act": "swiglu2"}, "hidden_act 'swiglu2'"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral'"),
        ({"rope_scaling": {"factor": 4}}, "rope_type must be given beside factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "beside full_attention"),
        ({"is_causal": False}, "is_causal is false"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, 'is "bitsandbytes"'),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, change, message):
    edit_json(write_tiny(tmp_path) / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        Engine(tmp_path)


def test_random_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    with Engine(tmp_path, random_weights=True) as engine:
        (result,) = engine.generate([1, 2, 3], SamplingParams(max_tokens=5, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 5


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    edit_json(tmp_path / "config.json", intermediate_size=10**11)
    with pytest.raises(DeviceError, match="The weights take"):
        Engine(tmp_path, random_weights=True)


def test_auto_keeps_the_stored_dtype(tmp_path):
    with Engine(write_tiny(tmp_path, dtype=torch.float16)) as engine:
        assert engine.info.dtype == "float16"


PEAK = """
import re, sys
from polyrail import Engine

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

before = status("VmRSS")
engine = Engine(sys.argv[1])
print(status("VmHWM") - before, engine.info.kv_cache_bytes)
"""


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_loading_peaks_near_the_weights_and_leaves_the_cache_untouched(name):
    folder = fetch(name, "huggingface", weights=True)
    peak, cache = map(int, run_python(PEAK, folder).split())
    weights = (folder / "model.safetensors").stat().st_size
    assert cache > 0.3 * weights
    assert 0.8 * weights < peak < 1.3 * weights

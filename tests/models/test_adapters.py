"""Adapters that PEFT made, beside PEFT running them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from polyrail import Engine
from polyrail.errors import ModelError, OptionError
from tests.models.quantized.checkpoints import quantized_layers, write_pair
from tests.models.quantized.packers import Gptq
from tests.models.quantized.test_small_floats import write_gpt_oss
from tests.support import edit_json, oracle, random_ids
from tests.tiny import write_tiny
from tests.train.support import assert_served

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(30)
TIED = {"tie_word_embeddings": True}
CASES = {
    "usual": ("llama", {}, {}),
    "patterns": (
        "llama",
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"1.self_attn.q_proj": 3},
        },
    ),
    "dora": ("gpt2", {}, {"use_dora": True, "target_modules": "all-linear"}),
    "fused-by-head": ("bloom", {}, {"target_modules": "all-linear", "bias": "all"}),
    "embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "head": ("gpt2", {}, {"target_modules": ["lm_head", "c_attn"]}),
    "whole": ("gemma2", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "dora-embedding": (
        "llama",
        {},
        {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]},
    ),
    "lora-bias": (
        "llama",
        {},
        {"lora_bias": True, "target_modules": ["v_proj", "up_proj", "o_proj"]},
    ),
    "lora-bias-on-a-bias": ("qwen2", {}, {"lora_bias": True}),
    "tokens": ("llama", {}, {"trainable_token_indices": IDS[:3]}),
    "tied-tokens": ("llama", TIED, {"trainable_token_indices": {"embed_tokens": IDS[:3]}}),
    "experts": ("qwen3_moe", {}, {"target_modules": "all-linear"}),
    "renamed-experts": ("mixtral", {}, {"target_modules": "all-linear"}),
    "one-of-stacked-experts": (
        "gpt_oss",
        {},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]},
    ),
}


def write_adapter(model, folder, safe=True, **config):
    """Gives PEFT's own reading of it."""
    torch.manual_seed(0)
    tuned = get_peft_model(oracle(model), LoraConfig(r=4, lora_alpha=6, **config))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, safe_serialization=safe)
    return PeftModel.from_pretrained(
        oracle(model, attn_implementation="eager"), folder, torch_device="cpu"
    )


@pytest.mark.parametrize("name", CASES)
def test_it_gives_pefts_log_probabilities(tmp_path, name):
    family, sizes, config = CASES[name]
    model = write_tiny(tmp_path / "model", family, **sizes)
    theirs = write_adapter(model, tmp_path / "lora", safe=name != "patterns", **config)
    with Engine(model, lora=tmp_path / "lora") as engine:
        assert_served(engine, theirs, IDS)
        with pytest.raises(AssertionError):
            assert_served(engine, oracle(model), IDS)


@pytest.mark.parametrize(
    ("size", "sizes", "config"),
    [
        (322, {}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (322, {}, {}),
        (322, TIED, {}),
        (322, {}, {"target_modules": ["embed_tokens", "lm_head"]}),
        (300, {}, {}),
    ],
)
def test_a_vocabulary_that_was_resized_for_training(tmp_path, size, sizes, config):
    base = oracle(model := write_tiny(tmp_path / "model", **sizes))
    torch.manual_seed(0)
    base.resize_token_embeddings(size, mean_resizing=False)
    tuned = get_peft_model(base, LoraConfig(r=4, **config))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    with Engine(model, lora=tmp_path / "lora") as engine:
        assert engine.info.vocab_size == size
        assert_served(engine, tuned, [size - 1, 5, size - 2, 9, size - 1])


@pytest.mark.parametrize("saves", ["tokenizer", "template", "both"])
def test_the_tokenizer_and_template_beside_it_are_used(tiny, tmp_path, saves):
    write_adapter(tiny, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    if saves != "template":
        tokenizer.add_tokens(["<ebb>"])
    if saves != "tokenizer":
        tokenizer.chat_template = "{% for m in messages %}Q: {{ m.content }} {% endfor %}A:"
    tokenizer.save_pretrained(tmp_path)
    if saves == "template":
        for path in tmp_path.glob("tokenizer*"):
            path.unlink()
    chat = [{"role": "user", "content": "When is the <ebb>?"}]
    with Engine(tiny, lora=tmp_path) as engine:
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert engine.tokenizer.encode_chat(chat).ids == expected


def test_over_mxfp4_experts(tmp_path):
    quantized, twin = write_gpt_oss(tmp_path)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    theirs = write_adapter(twin, tmp_path / "lora", target_modules=[], target_parameters=targets)
    with Engine(quantized, lora=tmp_path / "lora", dtype="float32") as engine:
        assert_served(engine, theirs, IDS)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_over_a_quantised_checkpoint(tmp_path, family, caplog):
    quantized, twin = write_pair(tmp_path, Gptq(), family)
    theirs = write_adapter(twin, tmp_path / "lora")
    with Engine(quantized, lora=tmp_path / "lora", dtype="float32") as engine:
        assert_served(engine, theirs, IDS)
        assert {path.rpartition(".")[2] for path in quantized_layers(engine)} == {
            "out",
            "up",
            "down",
        }
    assert "expanded to floats" in caplog.text


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"peft_type": "IA3"}, "reads only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the model"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"lora_alpha": "big"}, "lora_alpha must be a number"),
    ],
)
def test_variants_that_cannot_be_merged_are_refused(tiny, tmp_path, change, complaint):
    write_adapter(tiny, tmp_path)
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(ModelError, match=complaint):
        Engine(tiny, lora=tmp_path)


def test_another_models_adapter_is_refused(tiny, tmp_path):
    write_adapter(tiny, adapter := tmp_path / "lora")
    with pytest.raises(
        ModelError, match=rf"for \[64, 64\], and it is \[32, 32\]. It was made for {tiny}"
    ):
        Engine(write_tiny(tmp_path / "narrow", hidden_size=32), lora=adapter)
    with pytest.raises(ModelError, match="which the model does not have"):
        Engine(write_tiny(tmp_path / "gpt2", "gpt2"), lora=adapter)
    with pytest.raises(ModelError, match="not a folder with an adapter_config"):
        Engine(tiny, lora=tiny)
    with pytest.raises(OptionError, match="not both"):
        Engine(tiny, lora=adapter, random_weights=True)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(ModelError, match="safetensors is missing"):
        Engine(tiny, lora=adapter)

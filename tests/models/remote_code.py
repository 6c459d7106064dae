"""Families that transformers lacks, written from a model of its own that computes the same."""

import math

import torch
from safetensors.torch import load_file, save_file

from polyrail.models.files import read_json
from tests.models.oracles import whole
from tests.support import edit_json, oracle
from tests.tiny import write_tiny

INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "lm_head": "output",
}


def llama_to_internlm2(folder):
    config, tensors = read_json(folder / "config.json"), load_file(folder / "model.safetensors")
    kv_heads = config["num_key_value_heads"]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        qkv = [tensors.pop(f"{layer}.self_attn.{x}_proj.weight").chunk(kv_heads) for x in "qkv"]
        by_kv_head = [rows for group in zip(*qkv, strict=True) for rows in group]
        tensors[f"{layer}.attention.wqkv.weight"] = torch.cat(by_kv_head)
    for old, new in INTERNLM2_NAMES.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "converted")
    (folder / "converted").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", ["attention_bias"], model_type="internlm2", bias=False)


def granite_to_minicpm(folder):
    """Granite has the same three multipliers, where MiniCPM's config states what they come from."""
    own = {
        "architectures": ["MiniCPMForCausalLM"],
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 16,
    }
    edit_json(folder / "config.json", [*MULTIPLIERS, "model_type"], **own)


MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 1.4 / math.sqrt(2),
    "logits_scaling": 64 / 16,
    "attention_multiplier": 16**-0.5,
}
TWINS = {
    "internlm2": ("llama", {}, llama_to_internlm2),
    "minicpm": ("granite", MULTIPLIERS, granite_to_minicpm),
}
"""transformers' family, its config, and what converts its checkpoint."""


def from_twin(family, folder):
    twin, config, convert = TWINS[family]
    model = oracle(write_tiny(folder, twin, tokenizer=False, **config))
    convert(folder)
    return whole(model)

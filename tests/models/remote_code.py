"""Families that transformers lacks, written from a model of its own that computes the same."""

import math

import torch
from safetensors.torch import load_file, save_file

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


def internlm2(folder):
    model = oracle(write_tiny(folder, "llama", tokenizer=False))
    tensors, kv_heads = load_file(folder / "model.safetensors"), model.config.num_key_value_heads
    for layer in (f"model.layers.{index}" for index in range(model.config.num_hidden_layers)):
        qkv = [tensors.pop(f"{layer}.self_attn.{x}_proj.weight").chunk(kv_heads) for x in "qkv"]
        by_kv_head = [rows for group in zip(*qkv, strict=True) for rows in group]
        tensors[f"{layer}.attention.wqkv.weight"] = torch.cat(by_kv_head)
    for old, new in INTERNLM2_NAMES.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", ["attention_bias"], model_type="internlm2", bias=False)
    return whole(model)


def minicpm(folder):
    """Granite has the same three multipliers, where MiniCPM's config states what they come from."""
    multipliers = {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 1.4 / math.sqrt(2),
        "logits_scaling": 64 / 16,
        "attention_multiplier": 16**-0.5,
    }
    model = oracle(write_tiny(folder, "granite", tokenizer=False, **multipliers))
    own = {
        "architectures": ["MiniCPMForCausalLM"],
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 16,
    }
    edit_json(folder / "config.json", [*multipliers, "model_type"], **own)
    return whole(model)

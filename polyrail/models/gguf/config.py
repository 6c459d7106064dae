"""Translates a GGUF file's metadata into the config that transformers would have."""

from typing import Any

from polyrail.errors import ModelError
from polyrail.models.config import Config
from polyrail.models.gguf.blocks import FLOAT_TYPES
from polyrail.models.gguf.checkpoint import read_floats
from polyrail.models.gguf.header import TensorInfo

MODEL_TYPES = {
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "llama": "llama",  # Mistral's and Mixtral's files say so too.
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
SETTINGS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
YARN_SETTINGS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3": 62}
"""These scale their attention by the width over the heads. Only their depth tells them apart."""


def model_config(metadata: Config, tensors: dict[str, TensorInfo]) -> dict[str, Any]:
    architecture = metadata.values.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in MODEL_TYPES:
        raise ModelError(
            f"{metadata.source} has the architecture {architecture!r:.60}. Of GGUF's, Polyrail "
            f"reads {', '.join(MODEL_TYPES)}. Use the model's safetensors release."
        )
    prefix, entries = f"{architecture}.", metadata.values.items()
    own = Config(
        {key.removeprefix(prefix): value for key, value in entries if key.startswith(prefix)},
        metadata.source,
    )
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ModelError(
            f"{metadata.source} lacks the tensor token_embd.weight, so it is no model."
        )
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    depth, head_dim = own.size("block_count"), own.size("attention.key_length", width // heads)
    experts = tensors.get("blk.0.ffn_down_exps.weight")
    # A skeleton is built before its shapes are checked, so these must not be huge.
    if depth > len(tensors):
        raise own.complaint("block_count", "the number of blocks in the file")
    if own.count("expert_count", 0) != (experts.shape[0] if experts else 0):
        raise own.complaint("expert_count", "the number of experts in blk.0.ffn_down_exps.weight")
    if head_dim > max(max(one.shape) for one in tensors.values()):
        raise own.complaint("attention.key_length", "the size of a head in the file")
    config = {ours: value for key, ours in SETTINGS.items() if (value := own.values.get(key))}
    config |= {
        "model_type": "mixtral"
        if experts and architecture == "llama"
        else MODEL_TYPES[architecture],
        "vocab_size": embedding.shape[0],
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own.size("context_length"),
        "partial_rotary_factor": own.size("rope.dimension_count", head_dim) / head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "norm_topk_prob": True,
        **_rope(own, tensors),
    }
    if architecture in GEMMA_27B_BLOCKS:
        is_27b = depth == GEMMA_27B_BLOCKS[architecture]
        config["query_pre_attn_scalar"] = width / heads if is_27b else head_dim
        if "sliding_window" not in config:
            config["sliding_window_pattern"] = 1
    return config


def _rope(own: Config, tensors: dict[str, TensorInfo]) -> dict[str, Any]:
    def factors(name: str) -> list[float] | None:
        info = tensors.get(f"{name}.weight")
        is_vector = info and info.type.name in FLOAT_TYPES and len(info.shape) == 1
        return read_floats(info).tolist() if info and is_vector else None

    original = own.values.get("rope.scaling.original_context_length")
    if "rope_factors_long.weight" in tensors:
        scaling = {
            "rope_type": "longrope",
            "long_factor": factors("rope_factors_long"),
            "short_factor": factors("rope_factors_short"),
            "attention_factor": own.values.get("rope.scaling.attn_factor"),
        }
        return {"rope_scaling": scaling, "original_max_position_embeddings": original}
    if "rope_freqs.weight" in tensors:  # The converter works out Llama 3's scaling.
        return {"rope_scaling": {"rope_type": "factors", "factors": factors("rope_freqs")}}
    if (kind := own.choice("rope.scaling.type", ("none", "linear", "yarn"), "none")) == "none":
        return {}
    scaling = {ours: own.values.get(f"rope.scaling.{key}") for key, ours in YARN_SETTINGS.items()}
    scaling["attention_factor"] = own.values.get("rope.scaling.yarn_attn_factor")
    return {
        "rope_scaling": scaling | {"rope_type": kind, "factor": own.positive("rope.scaling.factor")}
    }


def generation_config(metadata: Config, stop_ids: list[int]) -> dict[str, Any]:
    names = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    names["penalty_repeat"] = "repetition_penalty"
    stated = {ours: metadata.values.get(f"general.sampling.{key}") for key, ours in names.items()}
    sampling = {name: value for name, value in stated.items() if value is not None}
    return {"eos_token_id": stop_ids, "do_sample": bool(sampling.get("temperature")), **sampling}

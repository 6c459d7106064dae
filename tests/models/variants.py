"""Every decoder family and its variants: each writes a tiny checkpoint and returns its oracle."""

from functools import partial

from safetensors.torch import load_file

from tests.models.legacy import baichuan, chatglm, qwen, save_bin_shards
from tests.models.oracles import each_length, stepwise, whole
from tests.models.remote_code import TWINS, from_twin
from tests.support import edit_json, oracle
from tests.tiny import SIZES, tiny_model, write_tiny


def saved(family, edits=None, read=whole, bin_shards=False, **config):
    """As transformers saves it. `edits` then respell the config, for both readers."""

    def write(folder):
        write_tiny(folder, family, tokenizer=False, **config)
        edit_json(folder / "config.json", without=list(edits or ()))
        edit_json(
            folder / "config.json", **{k: v for k, v in (edits or {}).items() if v is not ...}
        )
        # Only the eager attention heeds GPT-2's scaling options and Gemma 2's cap.
        model = oracle(folder, attn_implementation="eager")
        if bin_shards:
            save_bin_shards(folder, load_file(folder / "model.safetensors"))
            (folder / "model.safetensors").unlink()
        return read(model)

    return write


def with_tower(family, text_family, **others):
    """As transformers saves a model that also takes images, with its text path as the oracle."""

    def write(folder):
        from transformers import AutoModelForImageTextToText

        text = SIZES[text_family] | {"model_type": text_family, "vocab_size": 320}
        text["pad_token_id"] = 0
        model = tiny_model(family, AutoModelForImageTextToText, text_config=text, **others)
        model.save_pretrained(folder)
        return whole(model)

    return write


def as_in_memory(family):
    """With the names and the stacked experts that transformers' own modules have."""

    def write(folder):
        (model := tiny_model(family)).save_pretrained(folder, save_original_format=False)
        return whole(model)

    return write


def older(scaling, **others):
    """RoPE as configs spelt it before transformers 5. `...` removes an entry."""
    return {"rope_parameters": ..., "rope_theta": 300, "rope_scaling": scaling} | others


def newer(scaling):
    return {"rope_parameters": {"rope_theta": 300} | scaling}


LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False}
DYNAMIC = {"read": stepwise, "max_position_embeddings": 40}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
GEMMA3_ROPES = {
    "full_attention": LINEAR | {"rope_theta": 5000},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "num_position_embeddings": 4,
}
SCORED_YARN = YARN | {"rope_type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707}
GEMMA4_MIXTURE = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
GEMMA4_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MIXTURE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
AS_THEIR_SIZES_SAY = (
    "deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe gemma4_text glm4_moe glm4_moe_lite gpt_oss "
    "granitemoehybrid internlm3 lfm2 mamba2 ministral3 nemotron_h qwen2_moe qwen3_5_moe_text "
    "qwen3_5_text qwen3_next smollm3"
)

VARIANTS = {
    "llama": saved("llama"),
    "llama-tied-head-dim": saved("llama", tie_word_embeddings=True, head_dim=32),
    "llama-biases": saved("llama", attention_bias=True, mlp_bias=True, hidden_act="gelu"),
    "llama-odd": saved("llama", hidden_size=72, intermediate_size=101, vocab_size=331, shards=3),
    "linear": saved("llama", newer(LINEAR)),
    "linear-older": saved("llama", older({"type": "linear", "factor": 4.0}), bin_shards=True),
    "dynamic": saved("llama", newer({"rope_type": "dynamic", "factor": 8.0}), **DYNAMIC),
    "dynamic-older-glm": saved("glm", older({"type": "dynamic", "factor": 8.0}), **DYNAMIC),
    "llama3": saved("llama", newer(LLAMA3)),
    "llama3-older": saved("llama", older(LLAMA3)),
    "yarn": saved("llama", newer(TUNED_YARN | {"mscale": 2.0, "mscale_all_dim": 0.5})),
    "yarn-older": saved("qwen2", older(YARN | {"type": "yarn"}, max_position_embeddings=128)),
    "yarn-glm": saved("glm", newer(TUNED_YARN | {"attention_factor": 1.3})),
    "yarn-older-glm4": saved("glm4", older(YARN | {"type": "yarn"}, partial_rotary_factor=0.25)),
    "mistral": saved("mistral"),
    "mistral-no-window": saved("mistral", sliding_window=None, head_dim=32),
    "mixtral": saved("mixtral", sliding_window=20),
    "qwen2-tied": saved("qwen2", {"sliding_window": 20}, tie_word_embeddings=True),
    "qwen2-window": saved("qwen2", {"layer_types": ...}, max_window_layers=1, **WINDOW),
    "qwen3": saved("qwen3"),
    "qwen3-biases-window": saved(
        "qwen3", attention_bias=True, layer_types=["sliding_attention", "full_attention"], **WINDOW
    ),
    "qwen3-moe": saved("qwen3_moe", norm_topk_prob=True, mlp_only_layers=[1]),
    "qwen3-moe-unnormalised": saved(
        "qwen3_moe", {"num_local_experts": ..., "num_experts": 4}, decoder_sparse_step=2, **WINDOW
    ),
    "glm": saved("glm"),
    "glm4": saved("glm4", attention_bias=False),
    "gemma": saved("gemma", {"hidden_act": "gelu", "hidden_activation": None}),
    "gemma2": saved(
        "gemma2", {"layer_types": ...}, attn_logit_softcapping=2.0, final_logit_softcapping=5.0
    ),
    "gemma3-text": saved("gemma3_text", rope_parameters=GEMMA3_ROPES, tie_word_embeddings=False),
    "gemma3-text-older": saved(
        "gemma3_text",
        older(LINEAR, rope_local_base_freq=70, layer_types=..., sliding_window_pattern=2),
    ),
    "gemma3": saved(
        "gemma3",
        text_config=SIZES["gemma3_text"] | {"vocab_size": 320, "rope_scaling": LINEAR},
        vision_config=VISION | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    ),
    "opt": saved("opt"),
    "opt-350m": saved("opt", word_embed_proj_dim=32, do_layer_norm_before=False, bin_shards=True),
    "opt-no-biases": saved("opt", enable_bias=False, activation_function="gelu"),
    "bloom": saved("bloom"),
    "bloom-six-heads": saved(
        "bloom",
        {"hidden_size": ..., "n_embed": 96, "n_head": ..., "num_attention_heads": 6},
        hidden_size=96,
        n_head=6,
    ),
    "gptj": saved("gptj"),
    "codegen": saved("codegen"),
    "gpt2": saved("gpt2"),
    "gpt2-options": saved(
        "gpt2", scale_attn_by_inverse_layer_idx=True, n_inner=100, tie_word_embeddings=False
    ),
    **{family: saved(family) for family in AS_THEIR_SIZES_SAY.split()},
    "phi3": saved("phi3", read=each_length),
    **{family: partial(from_twin, family) for family in TWINS},
    "qwen": qwen,
    "qwen-august": partial(qwen, august=True),
    "qwen-ntk-logn": partial(qwen, seq_length=37),
    "qwen-ntk": partial(qwen, seq_length=36, logn=False),
    "qwen-logn": partial(qwen, seq_length=40, ntk=False),
    "chatglm2": partial(chatglm, generation=2),
    "chatglm2-32k": partial(
        chatglm, generation=2, rope=LINEAR | {"factor": 16.0}, rope_ratio=16, seq_length=32768
    ),
    "chatglm3": partial(chatglm, generation=3),
    "chatglm3-ungrouped": partial(chatglm, generation=3, grouped=False),
    "glm-4-9b-chat": partial(chatglm, generation=4, rope={"rope_theta": 5e6}, rope_ratio=500),
    "baichuan-7b": partial(baichuan, generation=1, alibi=False),
    "baichuan-13b": partial(baichuan, generation=1, alibi=True),
    "baichuan2-7b": partial(baichuan, generation=2, alibi=False),
    "baichuan2-13b": partial(baichuan, generation=2, alibi=True),
}

SPELLINGS = {
    "deepseek-v2-lite": saved(
        "deepseek_v2", older(SCORED_YARN), q_lora_rank=None, topk_method="greedy"
    ),
    "deepseek-v3-halves": saved(
        "deepseek_v3", rope_interleave=False, attention_bias=True, norm_topk_prob=False
    ),
    "ernie-biases": saved("ernie4_5_moe", use_bias=True, moe_num_shared_experts=1),
    "ernie-in-memory": as_in_memory("ernie4_5_moe"),
    "gemma4-mixture": saved(
        "gemma4_text",
        {"per_layer_config": ..., "global_head_dim": 16, "num_global_key_value_heads": 1},
        **GEMMA4_MIXTURE,
    ),
    "gemma4-tower": with_tower(
        "gemma4",
        "gemma4_text",
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "position_embedding_size": 4,
        },
    ),
    "granite-dense-older": saved(
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"]},
        num_local_experts=0,
        position_embedding_type="rope",
        mamba_proj_bias=True,
    ),
    "granite-in-memory": as_in_memory("granitemoehybrid"),
    "lfm2-older": saved("lfm2", {"layer_types": ..., "full_attn_idxs": [1]}, conv_bias=True),
    "mistral3-tower": with_tower(
        "mistral3",
        "ministral3",
        vision_config=VISION | {"model_type": "pixtral", "num_attention_heads": 1},
    ),
    "nemotron-latent-older": saved(
        "nemotron_h",
        {"layers_block_type": ..., "hybrid_override_pattern": "ME*-"},
        moe_latent_size=32,
        mlp_bias=True,
        time_step_limit=(0.7, 1.2),
    ),
    "qwen2-moe-window": saved("qwen2_moe", {"layer_types": ...}, norm_topk_prob=True, **WINDOW),
    "qwen3.5-moe-in-memory": as_in_memory("qwen3_5_moe_text"),
    "qwen3.5-moe-tower": with_tower("qwen3_5_moe", "qwen3_5_moe_text", vision_config=QWEN_VISION),
    "qwen3.5-tower": with_tower("qwen3_5", "qwen3_5_text", vision_config=QWEN_VISION),
    "smollm3-window": saved("smollm3", {"layer_types": ...}, **WINDOW),
}
"""Further options and ways of storing, which need only be compared with their oracle."""

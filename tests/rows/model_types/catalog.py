"""The model types that most engines run, and a tiny random model of each."""

from contextlib import nullcontext
from copy import deepcopy
from unittest import mock

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from tests.tiny import SIZES, tiny_model

TYPES = """
afmoe apertus arcee beam cohere cohere2 cohere2_moe cohere2_vision deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 dots3_note ernie4_5_moe exaone4 exaone_moe falcon_h1 flint gemma gemma2
gemma3 gemma3n gemma4 gemma4_unified glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm5_next
glm_moe_dsa glm_ocr gpt2 gpt_bigcode gpt_oss granite granite_swa granitemoe granitemoe_swa
granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 inkling2
inkling2_loop kimi_linear laguna lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4 llava
mamba mamba2 mellum mimo_v2_flash minicpm3 minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl
ministral3 mistral mistral3 mixtral muse_glimmer muse_spark nemotron_h nemotron_h_omni olmo olmo2
olmoe paddleocr_vl phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4_exp stablelm starcoder2 step3p7 zaya
""".split()  # noqa: SIM905


def each(value, names):
    return dict.fromkeys(names.split(), value)


def m_rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections)}}


# A config gets those of these entries that it has. A window or a chunk is shorter than a prompt.
SMALL = {
    **each(320, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **each(512, "max_position_embeddings n_positions"),
    **each(
        64, "hidden_size n_embd embed_dim out_hidden_size text_hidden_size projector_hidden_size"
    ),
    **each(96, "intermediate_size intermediate_size_mlp dense_intermediate_size"),
    **each(48, "moe_intermediate_size moe_hidden_size share_expert_dim shared_intermediate_size"),
    **each(40, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    **each(4, "num_hidden_layers n_layer num_attention_heads n_head num_heads"),
    **each(4, "swa_num_attention_heads linear_num_heads linear_num_value_heads"),
    **each(2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads depth"),
    **each(16, "head_dim swa_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    **each(8, "num_experts num_local_experts n_routed_experts"),
    **each(2, "num_experts_per_tok"),
    **each(1, "n_group topk_group"),
    **each(32, "q_lora_rank kv_lora_rank o_lora_rank"),
    **each(8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank"),
    **each(16, "qk_nope_head_dim v_head_dim index_head_dim index_topk"),
    **each(20, "sliding_window sliding_window_size"),
    "attention_chunk_size": 100,
    "floor_scale": 90,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": 0,
}
# For each type, the entries that SMALL lacks or gets wrong.
OWN = {
    **each(m_rope(2, 3, 3), "glm4v_text glm_ocr_text paddleocr_vl_text"),
    **each(m_rope(2, 3, 3), "qwen2_vl_text qwen2_5_vl_text"),
    "dots3_note_text": each(4, "num_key_value_heads swa_num_attention_heads swa_num_key_value_heads"),
    "glm4v_moe_text": m_rope(2, 1, 1),
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.7, 0.0, 0.0, 0.0],
    },
    "gemma4_text": {"pad_token_id": 0},
    "glm5_next_text": {"num_key_value_heads": 4, "qk_rope_head_dim": 0},
    "minicpm3": {"num_key_value_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {
        **each(4, "indexer_n_heads indexer_compress_ratio"),
        **each(64, "indexer_head_dim ngram_vocab_size_base"),
        "indexer_kv_heads": 1,
        "indexer_budget": 16,
    },
    "radio": {"video_temporal_patch_size": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(model_type):
    kind = CONFIG_MAPPING[model_type]
    is_multimodal = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with _without_timm() if model_type == "gemma3n" else nullcontext():
        model = tiny_model(model_type, auto_class, **_entries(kind()))
    model.set_attn_implementation("eager")  # The others leave out sinks and soft caps.
    return model


def _without_timm():
    """Gemma 3n's vision tower is timm's, which Polyrail does not install. Text never reaches it."""

    def build(config):
        is_tower = config.model_type == "gemma3n_vision"
        return nn.Linear(2, 2) if is_tower else AutoModel.from_config(config)

    target = "transformers.models.gemma3n.modeling_gemma3n.AutoModel"
    return mock.patch(target, mock.Mock(from_config=build))


def _entries(default):
    kind = default.model_type
    if SIZES.get(kind):
        entries = {"vocab_size": 320, "pad_token_id": None} | SIZES[kind]
    else:
        entries = {name: value for name, value in SMALL.items() if name in vars(default)}
    parts = {name: getattr(default, name) for name in default.sub_configs}
    parts = {
        name: {"model_type": part.model_type, **_entries(part)}
        for name, part in parts.items()
        if part is not None
    }
    return deepcopy(entries | parts | OWN.get(kind, {}))

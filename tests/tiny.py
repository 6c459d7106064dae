"""Tiny random checkpoints, written by transformers, and the names of two real ones."""

import json
import math
from copy import deepcopy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# A byte's id is its value, and these follow. Higher ids have no text, as in a padded vocabulary.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, TURN, EOS = 256, 257, 258

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

ROTARY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
GPT_SIZES = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}
STATED_HEADS = ROTARY_SIZES | {"head_dim": 32, "pad_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
GEMMA = STATED_HEADS | {"query_pre_attn_scalar": 48, "sliding_window": 20}
THREE_LAYERS = STATED_HEADS | {"num_hidden_layers": 3}
HYBRID = THREE_LAYERS | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET = HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 1.5,
}
LATENT = ROTARY_SIZES | GROUPED_EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 40}
LATENT |= {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 0.8}
LONG_ROPE = {"short_factor": [1.0, 1.1, 1.3, 1.5, 1.6, 2.0], "long_factor": [1.0, 2, 3, 5, 7, 9]}
SCALED_QUERIES = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 32}
SIZES = {
    "deepseek_v2": LATENT | {"first_k_dense_replace": 1, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
    "ernie4_5": STATED_HEADS,
    "ernie4_5_moe": ROTARY_SIZES | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 48},
    "gemma4_text": STATED_HEADS
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "sliding_window": 20,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 320,
        "final_logit_softcapping": 5.0,
    },
    "glm4_moe": STATED_HEADS | GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT,
    "gpt_oss": STATED_HEADS | EXPERTS | {"sliding_window": 20, "intermediate_size": 48},
    "granitemoehybrid": ROTARY_SIZES
    | EXPERTS
    | MULTIPLIERS
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "attention_multiplier": 0.2,
        "intermediate_size": 48,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
    "internlm3": STATED_HEADS,
    "lfm2": ROTARY_SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "mamba2": {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_heads": 8,
        "head_dim": 16,
        "state_size": 12,
        "n_groups": 4,
        "chunk_size": 32,
    },
    "ministral3": STATED_HEADS
    | {
        "rope_parameters": SCALED_QUERIES | {"rope_type": "yarn", "factor": 16.0, "rope_theta": 300}
    },
    "nemotron_h": STATED_HEADS
    | GROUPED_EXPERTS
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "moe_shared_expert_intermediate_size": 40,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "phi3": ROTARY_SIZES
    | {
        "pad_token_id": None,
        "original_max_position_embeddings": 40,
        "rope_parameters": LONG_ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.75},
    },
    "qwen2_moe": ROTARY_SIZES | SHARED_EXPERT,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [1]},
    "smollm3": ROTARY_SIZES | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "codegen": GPT_SIZES | {"n_embd": 128, "n_head": 8, "rotary_dim": 8},
    "gemma": STATED_HEADS,
    "gemma2": GEMMA,
    "gemma3": {},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "glm": STATED_HEADS,
    "glm4": STATED_HEADS,
    "gpt2": GPT_SIZES,
    "gptj": GPT_SIZES | {"rotary_dim": 8},
    "granite": ROTARY_SIZES,
    "llama": ROTARY_SIZES,
    "mistral": ROTARY_SIZES | {"sliding_window": 20},
    "mixtral": ROTARY_SIZES | EXPERTS,
    "opt": {"hidden_size": 64, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "qwen2": ROTARY_SIZES,
    "qwen3": STATED_HEADS,
    "qwen3_moe": STATED_HEADS | QWEN_EXPERTS,
}


def write_tiny(
    folder: Path,
    family: str = "llama",
    *,
    dtype: torch.dtype = torch.float32,
    shards: int = 1,
    tokenizer: bool = True,
    seed: int = 0,
    **config,
) -> Path:
    """Saves a random two-layer model in `folder`. `config` overrides transformers' config."""
    model = tiny_model(family, seed=seed, **config)
    model.to(dtype).save_pretrained(folder, max_shard_size=_shard_size(model, shards))
    if tokenizer:
        _write_tokenizer(folder)
    return folder


def tiny_model(family: str, auto_class=None, *, seed: int = 0, **config):
    """The same model, in memory."""
    # Imported here, so that a test which needs only the names above does not wait for it.
    from transformers import AutoConfig, AutoModelForCausalLM

    last_id = config.setdefault("vocab_size", 320) - 1
    ends = {"bos_token_id": min(BOS, last_id), "eos_token_id": min(EOS, last_id)}
    with torch.random.fork_rng(devices=[]):
        model = (auto_class or AutoModelForCausalLM).from_config(
            AutoConfig.for_model(family, **deepcopy(SIZES.get(family, {}) | ends | config))
        )
    _randomise(model, torch.Generator().manual_seed(seed))
    return model.eval().requires_grad_(False)


@torch.no_grad()
def _randomise(model, generator):
    """The default initialisation attends almost evenly, which hides wrong positions."""
    is_qwen_hybrid = model.config.model_type.startswith(("qwen3_5", "qwen3_next"))
    stored = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    for name, parameter in (*model.named_parameters(), *buffers):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.1 * noise)
        elif name.endswith("A_log"):  # Some heads must remember for a hundred tokens.
            parameter.copy_(1.5 * noise - 3)
        elif name.endswith(("conv.weight", "conv1d.weight")):
            parameter.copy_(0.5 * noise)
        elif parameter.ndim == 1 and is_qwen_hybrid and not parameter.any():
            parameter.copy_(0.3 * noise)  # These norms add 1 to their weights.
        elif parameter.ndim == 1:
            parameter.copy_(1 + 0.3 * noise)
        else:
            parameter.copy_(1.75 * noise / math.sqrt(model.config.get_text_config().hidden_size))


def _shard_size(model, shards):
    """The least size in bytes at which the weights fit in that many files."""
    sizes = [parameter.nbytes for parameter in model.parameters()]
    if shards == 1:
        return sum(sizes) + sum(buffer.nbytes for buffer in model.buffers())

    def files(limit):
        count, room = 0, 0
        for size in sizes:
            if size > room:
                count, room = count + 1, limit
            room -= size
        return count

    limit = next(n for n in range(max(sizes), sum(sizes), 64) if files(n) <= shards)
    assert files(limit) == shards, f"These weights do not split into {shards} shards."
    return limit


def _write_tokenizer(folder):
    # Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

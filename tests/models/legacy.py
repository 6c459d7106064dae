"""Checkpoints in the layouts that Qwen, ChatGLM and Baichuan publish with their own code.

Each writer saves the weights of a tiny relative from transformers, and returns an oracle.
Nothing here comes from the loader.
"""

import json
import math
from functools import partial

import torch
from safetensors.torch import save_file

from tests.models.oracles import by_formula, whole
from tests.text.legacy_tokenizers import VOCAB_SIZE
from tests.tiny import tiny_model


def save(folder, config, tensors, form):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if form == "safetensors":
        save_file(tensors, folder / "model.safetensors")
    elif form == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_bin_shards(folder, tensors)


def save_bin_shards(folder, tensors):
    files = {name: f"pytorch_model-0000{n % 3 + 1}-of-00003.bin" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def qkv(layer, kind):
    return [getattr(getattr(layer.self_attn, f"{one}_proj"), kind) for one in "qkv"]


def qwen(folder, august=False, seq_length=512, ntk=True, logn=True):
    theta, eps = 3000, 1e-3
    model = tiny_model(
        "qwen2", vocab_size=VOCAB_SIZE, num_key_value_heads=4, rope_theta=theta, rms_norm_eps=eps
    )
    tensors = {
        "transformer.wte.weight": model.model.embed_tokens.weight,
        "transformer.ln_f.weight": model.model.norm.weight,
        "lm_head.weight": model.lm_head.weight,
    }
    for n, layer in enumerate(model.model.layers):
        own = {
            "ln_1.weight": layer.input_layernorm.weight,
            "attn.c_attn.weight": torch.cat(qkv(layer, "weight")),
            "attn.c_attn.bias": torch.cat(qkv(layer, "bias")),
            "attn.c_proj.weight": layer.self_attn.o_proj.weight,
            "ln_2.weight": layer.post_attention_layernorm.weight,
            "mlp.w1.weight": layer.mlp.up_proj.weight,
            "mlp.w2.weight": layer.mlp.gate_proj.weight,
            "mlp.c_proj.weight": layer.mlp.down_proj.weight,
        }
        tensors |= {f"transformer.h.{n}.{name}": tensor for name, tensor in own.items()}
    keys = (
        "n_embd n_head n_layer n_positions ffn_hidden_size"
        if august
        else "hidden_size num_attention_heads num_hidden_layers max_position_embeddings "
        "intermediate_size"
    )
    config = dict(zip(keys.split(), (64, 4, 2, 512, 256), strict=True)) | {
        "model_type": "qwen",
        "vocab_size": VOCAB_SIZE,
        "kv_channels": 16,
        "layer_norm_epsilon": eps,
        "no_bias": True,
        "rotary_emb_base": theta,
        "rotary_pct": 1.0,
        "seq_length": seq_length,
        "tie_word_embeddings": False,
        "use_dynamic_ntk": ntk,
        "use_logn_attn": logn,
    }
    save(folder, config, tensors, "bin" if august else "safetensors")
    if seq_length == 512:
        return whole(model)
    return by_formula(model, partial(_qwen_turn, theta, seq_length, ntk, logn))


def _qwen_turn(theta, trained, ntk, logn, q, k, prompt_length):
    _, length, width = q.shape
    alpha = max(1, 2 ** math.ceil(math.log2(prompt_length / trained) + 1) - 1) if ntk else 1
    base = theta * alpha ** (width / (width - 2))
    angles = torch.outer(torch.arange(length), base ** -(torch.arange(0, width, 2) / width))

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    gains = [math.log(n, trained) if logn and n > trained else 1 for n in range(1, length + 1)]
    return turned(q) * torch.tensor(gains)[:, None], turned(k)


def chatglm(folder, generation, rope=None, grouped=True, **settings):
    """`rope` is what the generation's code makes of the `rope_ratio` among the settings."""
    eps = 1e-3
    model = tiny_model(
        "glm",
        vocab_size=VOCAB_SIZE,
        num_key_value_heads=2 if grouped else 4,
        rms_norm_eps=eps,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4} | (rope or {}),
    )

    def fused(parts):
        if grouped:
            return torch.cat(parts)
        return torch.cat([part[32 * head : 32 * head + 32] for head in range(4) for part in parts])

    tensors = {
        "transformer.embedding.word_embeddings.weight": model.model.embed_tokens.weight,
        "transformer.encoder.final_layernorm.weight": model.model.norm.weight,
        "transformer.output_layer.weight": model.lm_head.weight,
        "transformer.rotary_pos_emb.inv_freq": torch.ones(8),
    }
    if generation == 2:
        tensors["lm_head.weight"] = model.lm_head.weight
    for n, layer in enumerate(model.model.layers):
        own = {
            "input_layernorm.weight": layer.input_layernorm.weight,
            "self_attention.query_key_value.weight": fused(qkv(layer, "weight")),
            "self_attention.query_key_value.bias": fused(qkv(layer, "bias")),
            "self_attention.dense.weight": layer.self_attn.o_proj.weight,
            "post_attention_layernorm.weight": layer.post_attention_layernorm.weight,
            "mlp.dense_h_to_4h.weight": layer.mlp.gate_up_proj.weight,
            "mlp.dense_4h_to_h.weight": layer.mlp.down_proj.weight,
        }
        tensors |= {f"transformer.encoder.layers.{n}.{name}": one for name, one in own.items()}
    config = {
        "model_type": "chatglm",
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "ffn_hidden_size": 128,
        "hidden_size": 64,
        "kv_channels": 32,
        "layernorm_epsilon": eps,
        "multi_query_attention": grouped,
        "multi_query_group_num": 2,
        "num_attention_heads": 4,
        "num_layers": 2,
        "original_rope": True,
        "padded_vocab_size": VOCAB_SIZE,
        "seq_length": 512,
        "tie_word_embeddings": False,
    }
    save(folder, config | settings, tensors, "safetensors" if generation == 4 else "shards")
    return whole(model)


def baichuan(folder, generation, alibi, hidden_size=80):
    """The published sizes tell the variant. At these, the config must."""
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 128,
        "num_attention_heads": 5,
        "num_hidden_layers": 2,
        "rms_norm_eps": 1e-3,
        "vocab_size": VOCAB_SIZE,
    }
    model = tiny_model("llama", num_key_value_heads=5, **sizes)
    tensors = model.state_dict()
    for n in range(2):
        attention = f"model.layers.{n}.self_attn"
        parts = [tensors.pop(f"{attention}.{one}_proj.weight") for one in "qkv"]
        tensors[f"{attention}.W_pack.weight"] = torch.cat(parts)
        if not alibi:
            tensors[f"{attention}.rotary_emb.inv_freq"] = torch.ones(8)
    config = sizes | {"model_type": "baichuan", "hidden_act": "silu", "tie_word_embeddings": False}
    if alibi:
        config |= {"position_embedding": "ALIBI", "model_max_length": 512}
    else:
        config |= {"max_position_embeddings": 512}
    save(folder, config | {"norm_head": generation == 2}, tensors, "shards")
    if generation == 2:
        model.lm_head.weight.copy_(torch.nn.functional.normalize(model.lm_head.weight))
    if not alibi:
        return whole(model)
    slopes = build_alibi_tensor(torch.ones(1, 2), 5, torch.float32)[..., 1:]
    return by_formula(model, lambda q, k, _: (q, k), lambda at: slopes * (at - at[:, None]))

"""GGUF files from the gguf package's writer, each beside a float twin that the package expands."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import BOS, CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, write_tiny

Type = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SCALES_AT = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,)}


def packed(weight, kind):
    """The package cannot quantise to K types, so those get random blocks of a plausible size."""
    if kind not in SCALES_AT:
        return gguf.quantize(weight, kind)
    random, size = (
        np.random.default_rng(int(abs(weight[0, 0]) * 1e6)),
        gguf.GGML_QUANT_SIZES[kind][1],
    )
    blocks = random.integers(0, 256, (weight.size // 256, size), dtype=np.uint8)
    middle = {Type.Q4_K: 8, Type.Q5_K: 16, Type.Q6_K: 48}[kind]
    scales = (weight.std() / middle / 30 * random.uniform(0.5, 1.5, (len(blocks), 1))).astype(
        np.float16
    )
    for at, factor in zip(SCALES_AT[kind], (1, middle), strict=False):
        blocks[:, at : at + 2] = (scales * factor).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def neighbouring_pairs(rows, head_dim=64):
    """The order in which llama.cpp keeps Llama's query and key rows."""
    return np.arange(rows).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).reshape(-1)


def write_gguf(folder, types, metadata=(), split_max_tensors=0, **sizes):
    """Returns the file and its twin. A tensor has the type of its first match in `types`."""
    twin = write_tiny(folder / "twin", **SIZES | sizes)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=split_max_tensors)
    config = json.loads((twin / "config.json").read_text())
    writer.add_context_length(512)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)

    vocabulary = json.loads((twin / "tokenizer.json").read_text())["model"]["vocab"]
    padding = [f"[PAD{number}]" for number in range(260, 320)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(
        [*sorted(vocabulary, key=vocabulary.get), *SPECIAL_TOKENS, "~~", *padding]
    )
    writer.add_token_types([1] * 256 + [3] * 3 + [1] + [5] * 60)
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(CHAT_TEMPLATE)
    for key, value in dict(metadata).items():
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names, floats = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
        load_file(twin / "model.safetensors"),
    )
    for name, tensor in floats.items():
        stored, weight = names.get_name(name, try_suffixes=[".weight"]), tensor.numpy()
        if weight.ndim == 1:
            writer.add_tensor(stored, weight)
            continue
        kind = Type[next(kind for pattern, kind in types.items() if re.search(pattern, stored))]
        content = packed(weight, kind)
        floats[name] = torch.from_numpy(gguf.dequantize(content, kind).copy())
        if re.search("attn_[qk]", stored):
            content = content[neighbouring_pairs(len(content), config["hidden_size"] // 4)]
        writer.add_tensor(stored, content, raw_dtype=kind)
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf")), twin

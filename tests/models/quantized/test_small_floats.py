"""FP8 and MXFP4 checkpoints, against transformers on the weights as it expands them."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from polyrail import Engine, ModelError
from tests.models.quantized.checkpoints import (
    NEVER_QUANTISED,
    WEIGHTS,
    assert_runs_as_its_twin,
    edit_section,
    edit_tensor,
)
from tests.tiny import write_tiny

Q_PROJ = "model.layers.0.self_attn.q_proj"


def write_pair(folder, family, section, pack, **sizes):
    """`pack` gives a tensor's stored form and its expanded values, or None to leave it."""
    twin = write_tiny(folder / "twin", family, tokenizer=False, **sizes)
    floats, stored = load_file(twin / WEIGHTS), {}
    for name, weight in floats.items():
        tensors, floats[name] = pack(name, weight) or ({name: weight}, weight)
        stored |= tensors
    save_file(floats, twin / WEIGHTS, {"format": "pt"})
    (quantized := folder / "quantized").mkdir()
    save_file(stored, quantized / WEIGHTS)
    config = json.loads((twin / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return quantized, twin


def in_fp8(block, scales_as="weight_scale_inv", **settings):
    config = FineGrainedFP8Config(weight_block_size=block, **settings)

    def pack(name, weight):
        if weight.ndim != 2 or re.search(
            f"lm_head|{NEVER_QUANTISED}", name.removesuffix(".weight")
        ):
            return None
        # transformers packs only whole blocks, and published checkpoints have partial ones.
        rows, columns = weight.shape
        short = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
        quantizer = SimpleNamespace(quantization_config=config)
        codes, scales = (
            Fp8Quantize(quantizer).convert({name: torch.nn.functional.pad(weight, short)}).values()
        )
        expanded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        tensors = {
            name: codes[:rows, :columns].contiguous(),
            name.replace("weight", scales_as): scales,
        }
        return tensors, expanded[:rows, :columns].contiguous()

    return config.to_dict(), pack


@pytest.mark.parametrize(
    ("family", "block", "settings"),
    [
        ("llama", [48, 32], {}),
        ("qwen3_moe", [32, 32], {"scale_fmt": "ue8m0"}),
        ("deepseek_v3", [32, 32], {}),
        ("qwen2", None, {"activation_scheme": "static"}),
    ],
)
def test_fp8_is_held_as_it_is_stored(tmp_path, family, block, settings):
    quantized, twin = write_pair(tmp_path, family, *in_fp8(block, **settings))
    edit_tensor(quantized, "model.layers.0.self_attn.o_proj.input_scale", lambda _: torch.ones(()))
    layers = assert_runs_as_its_twin(quantized, twin)
    assert "blocks.1.attention.out" in layers
    assert ("blocks.1.mlp.experts" in layers) == (family in ("qwen3_moe", "deepseek_v3"))


def test_a_modelopt_checkpoint_is_read_or_refused_before_its_weights_are(tmp_path):
    quantized, twin = write_pair(tmp_path, "llama", None, in_fp8(None, "weight_scale")[1])
    edit_tensor(quantized, "model.layers.0.self_attn.k_proj.k_scale", lambda _: torch.ones(()))
    settings = quantized / "hf_quant_config.json"
    settings.write_text(
        json.dumps({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}})
    )
    assert assert_runs_as_its_twin(quantized, twin, ["auto"])
    settings.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    (quantized / WEIGHTS).unlink()
    with pytest.raises(ModelError, match='quant_algo is "NVFP4"'):
        Engine(quantized)


def test_damaged_fp8_is_refused(tmp_path):
    quantized, _ = write_pair(tmp_path, "llama", *in_fp8([32, 32]))
    edit_section(quantized, weight_block_size=[64, 64])
    with pytest.raises(ModelError, match="weight_scale_inv has the shape"):
        Engine(quantized)
    edit_section(quantized, weight_block_size=[32, 32])
    edit_tensor(quantized, f"{Q_PROJ}.weight", lambda old: (old.float() * torch.nan).to(old.dtype))
    with pytest.raises(ModelError, match=r"q_proj\.weight holds NaN"):
        Engine(quantized)


def in_mxfp4(name, weight):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    random = torch.Generator().manual_seed(len(name))
    shape = experts, outputs, inputs // 32
    blocks = torch.randint(0, 256, (*shape, 16), generator=random, dtype=torch.uint8)
    scales = torch.randint(121, 125, shape, generator=random, dtype=torch.uint8)
    expanded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, expanded


def write_gpt_oss(folder):
    return write_pair(folder, "gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4, intermediate_size=96)


def test_mxfp4_is_held_as_it_is_stored(tmp_path):
    layers = assert_runs_as_its_twin(*write_gpt_oss(tmp_path))
    assert [op.up_quantization.size(1, 32) for op in layers.values()] == [17, 17]

"""Checkpoints whose codes were packed by each format's own library."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.quantized import packers
from tests.models.quantized.checkpoints import WEIGHTS, assert_runs_as_its_twin, write_pair
from tests.rows.quantized_formats.libraries import library
from tests.support import oracle
from tests.tiny import write_tiny

ONE_WIDE_LAYER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def linear_of(layer):
    linear = torch.nn.Linear(*layer.codes.shape[::-1], bias=False)
    linear.weight.data = layer.weight
    return linear


class AutoAwq(packers.Awq):
    def tensors(self, layer):
        size = int((layer.groups == 0).sum())
        return (
            library("awq.modules.linear.gemm")
            .WQLinear_GEMM.from_linear(
                linear_of(layer), 4, size, scales=layer.scales.T.float(), zeros=layer.zeros.T
            )
            .state_dict()
        )


class AutoGptq(packers.Gptq):
    def tensors(self, layer):
        (outputs, inputs), size = layer.codes.shape, int((layer.groups == 0).sum())
        packed = library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
            layer.bits, size, inputs, outputs, bias=True
        )
        packed.pack(linear_of(layer), layer.scales.float(), layer.zeros.float(), layer.groups.int())
        return packed.state_dict()


@pytest.mark.parametrize(
    ("packer", "grid"),
    [
        (AutoAwq(), {"group_size": 32}),
        (AutoAwq(), {"group_size": 128}),
        (AutoGptq(), {"group_size": 128, "symmetric": True}),
        (AutoGptq(), {"group_size": 32, "order": "shared"}),
        (AutoGptq(), {"group_size": 64, "order": "shared", "bits": 8}),
        (AutoGptq(), {"group_size": -1}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_autoawq_and_autogptq(tmp_path, packer, grid):
    pair = write_pair(tmp_path, packer, "qwen2", sizes=ONE_WIDE_LAYER, **grid)
    assert len(assert_runs_as_its_twin(*pair)) == 4


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8_DYNAMIC"])
def test_compressed_tensors(tmp_path, preset):
    """The library also picks the format, writes the config and dequantises the twin."""
    tools, quantization = library("compressed_tensors"), library("compressed_tensors.quantization")
    utils = library("compressed_tensors.quantization.utils")
    twin = write_tiny(tmp_path / "twin", "qwen2", tokenizer=False, **ONE_WIDE_LAYER)
    model = oracle(twin)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in filter(utils.is_module_quantized, model.modules()):
        groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        layer.weight_scale.data, layer.weight_zero_point.data = utils.calculate_qparams(
            groups.amin(2), groups.amax(2), layer.quantization_scheme.weights
        )
    compressor = tools.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    quantized = tmp_path / "quantized"
    model.config.save_pretrained(quantized)
    compressor.update_config(quantized)
    save_file(model.state_dict(), quantized / WEIGHTS)
    compressor.decompress_model(model)
    save_file(
        {name: model.state_dict()[name] for name in load_file(twin / WEIGHTS)}, twin / WEIGHTS
    )

    layers = assert_runs_as_its_twin(quantized, twin)
    assert [op.quantization.bits for op in layers.values()] == 4 * [4 if "W4" in preset else 8]
    section = json.loads((quantized / "config.json").read_text())["quantization_config"]
    kind = "float" if "FP8" in preset else "int" if preset.endswith("A8") else "pack"
    assert section["format"] == f"{kind}-quantized"

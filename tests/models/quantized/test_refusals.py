"""What cannot be read as it was meant is refused by name."""

import json
import shutil
from functools import cache

import pytest
import torch

from polyrail import Engine, ModelError, OptionError
from tests.models.quantized.checkpoints import WEIGHTS, edit_section, edit_tensor, write_pair
from tests.models.quantized.packers import Awq, CompressedTensors, Gptq
from tests.support import edit_json

LAYER = "model.layers.0.mlp.down_proj"
KINDS = {
    "awq": (Awq(), {}),
    "gptq": (Gptq(), {"symmetric": True, "order": "shared"}),
    "w4a16": (CompressedTensors(), {"order": "shared"}),
    "w8a8": (CompressedTensors("int-quantized"), {"bits": 8, "group_size": -1, "symmetric": True}),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @cache
    def written(kind):
        packer, grid = KINDS[kind]
        sizes = {"num_hidden_layers": 1}
        return write_pair(tmp_path_factory.mktemp(kind), packer, sizes=sizes, **grid)[0]

    return written


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals(kind), tmp_path / "model")


def change(folder, path, value):
    """`path` leads into the quantisation's config. "group" is its first config group."""
    config = json.loads((folder / "config.json").read_text())
    *parents, key = path.replace("group.", "config_groups.group_0.").split(".")
    section = config["quantization_config"]
    for parent in parents:
        section = section[parent]
    section[key] = value
    edit_json(folder / "config.json", **config)


@pytest.mark.parametrize(
    ("kind", "path", "value", "named"),
    [
        ("awq", "quant_method", "hqq", 'quant_method is "hqq"'),
        ("awq", "quant_method", None, "quant_method is missing"),
        ("awq", "bits", 8, "bits is 8"),
        ("awq", "bits", "4", 'bits is "4"'),
        ("awq", "version", "GEMV", 'version is "GEMV"'),
        ("awq", "version", "marlin", 'version is "marlin"'),
        ("awq", "format", "gemv_fast", 'format is "gemv_fast"'),
        ("awq", "backend", "llm-awq", 'backend is "llm-awq"'),
        ("awq", "zero_point", False, "zero_point is false"),
        ("awq", "group_size", 16, "group_size is 16"),
        ("awq", "group_size", 0, "group_size is 0"),
        ("gptq", "bits", 3, "bits is 3"),
        ("gptq", "bits", None, "bits is missing"),
        ("gptq", "checkpoint_format", "marlin", 'checkpoint_format is "marlin"'),
        ("gptq", "format", "bitblas", 'format is "bitblas"'),
        ("gptq", "is_marlin_format", True, "is_marlin_format is true"),
        ("gptq", "pack_dtype", "int16", 'pack_dtype is "int16"'),
        ("gptq", "adapter", {"name": "lora"}, "adapter is"),
        ("gptq", "dynamic", {"+:.*mlp": {"bits": 2}}, "mlp: bits is 2"),
        ("gptq", "dynamic", {"(": {}}, "not a regular expression"),
        ("w4a16", "format", "marlin-24", 'format is "marlin-24"'),
        ("w4a16", "format", "mixed-precision", "group_0: format is missing"),
        ("w4a16", "quantization_status", "calibration", 'quantization_status is "calibration"'),
        ("w4a16", "kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme is"),
        ("w4a16", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config: format"),
        ("w4a16", "transform_config", {"config_groups": {"v": {}}}, "transform_config is"),
        ("w4a16", "config_groups", {}, "config_groups must be"),
        ("w4a16", "group.targets", ["Embedding"], "targets is .*Embedding"),
        ("w4a16", "group.targets", "Linear", "targets must be a list"),
        ("w4a16", "group.weights", None, "num_bits is missing"),
        ("w4a16", "group.weights.num_bits", 2, "num_bits is 2"),
        ("w4a16", "group.weights.type", "float", "weights: num_bits is 4"),
        ("w4a16", "group.weights.strategy", "block", 'strategy is "block"'),
        ("w8a8", "group.input_activations.dynamic", False, "input_activations: dynamic is false"),
        ("w8a8", "group.input_activations.num_bits", 4, "input_activations: num_bits is 4"),
        ("w8a8", "group.input_activations.type", "float", "input_activations: type"),
        ("w8a8", "group.input_activations.strategy", "tensor", "input_activations: strategy"),
        ("w8a8", "group.output_activations", {"num_bits": 8}, "output_activations is"),
    ],
)
def test_a_variant_is_refused_before_the_weights_are_needed(copy_of, kind, path, value, named):
    folder = copy_of(kind)
    (folder / WEIGHTS).unlink()
    change(folder, path, value)
    with pytest.raises(ModelError, match=named):
        Engine(folder)


@pytest.mark.parametrize(
    ("kind", "path", "value", "named"),
    [
        ("awq", "group_size", 64, "scales has the shape .* 4 bits in groups of 64"),
        ("awq", "quant_method", "gptq", "scales has the shape"),
        ("gptq", "quant_method", "awq", 'checkpoint_format is "gptq"'),
        ("gptq", "bits", 8, "scales has the shape .* 8 bits"),
        ("gptq", "checkpoint_format", "gptq_v2", "qzeros .* config says symmetric"),
        ("w4a16", "group.weights.num_bits", 8, "weight_shape says"),
        ("w4a16", "group.weights.symmetric", True, "weight_zero_point .* says symmetric"),
        ("w4a16", "group.targets", ["re:.*self_attn"], "mlp.down_proj .* no target"),
        ("w8a8", "group.weights.symmetric", False, "lacks the tensor .*weight_zero_point"),
        ("w8a8", "group.weights.num_bits", 4, "do not fit in 4 bits"),
    ],
)
def test_a_config_that_belies_its_weights(copy_of, kind, path, value, named):
    folder = copy_of(kind)
    change(folder, path, value)
    with pytest.raises(ModelError, match=named):
        Engine(folder)


@pytest.mark.parametrize(
    ("kind", "tensor", "edit", "named"),
    [
        ("awq", "scales", lambda x: None, "lacks the tensor {}"),
        ("awq", "qweight", lambda x: None, "lacks the tensor {}"),
        ("awq", "scales", lambda x: x.T, "{} has the shape"),
        ("awq", "scales", lambda x: x / 0, "{} holds a scale that is not finite"),
        ("awq", "scales", lambda x: x.int(), "{} holds int32"),
        ("awq", "qzeros", lambda x: x[1:], "{} has the shape"),
        ("awq", "qweight", lambda x: x.short(), "{} holds int16"),
        ("awq", "qweight", lambda x: x.flatten(), "{} .* should be a matrix"),
        ("awq", "qweight", lambda x: x[1:], r"down_proj.weight has the shape \[64, 127\]"),
        ("awq", "weight", lambda _: torch.zeros(64, 128), "{} is stored beside"),
        ("awq", "g_idx", lambda _: torch.zeros(128).int(), "{}, which config.json has no place"),
        ("awq", "act.scales", lambda _: torch.ones(128), "{} rescales an activation"),
        ("gptq", "g_idx", lambda x: None, "lacks the tensor {}"),
        ("gptq", "g_idx", lambda x: x + 1, "{} does not divide the inputs"),
        ("gptq", "g_idx", lambda x: x // 2, "{} does not divide the inputs"),
        ("gptq", "g_idx", lambda x: x[1:], "{} has the shape"),
        ("gptq", "bias", lambda x: x + 1, "{}, which config.json has no place"),
        ("w4a16", "weight_g_idx", lambda x: None, "lacks the tensor {}"),
        ("w4a16", "weight_scale", lambda x: x[:, :1], "{} has the shape"),
        ("w4a16", "weight_zero_point", lambda x: x[1:], "{} has the shape"),
        ("w8a8", "weight_scale", lambda x: None, "down_proj.weight does not hold float"),
        ("w8a8", "weight", lambda x: x.to(torch.float8_e4m3fn), "{} holds float8_e4m3fn"),
        ("w8a8", "input_scale", lambda _: torch.ones(1), "{}, which config.json has no place"),
    ],
)
def test_a_tensor_that_belies_the_others(copy_of, kind, tensor, edit, named):
    folder = copy_of(kind)
    edit_tensor(folder, f"{LAYER}.{tensor}", edit)
    with pytest.raises(ModelError, match=named.format(f"{LAYER}.{tensor}")):
        Engine(folder)


def test_float_weights_under_a_quantised_config(copy_of, originals):
    folder = copy_of("awq")
    shutil.copy(originals("awq").parent / "twin" / WEIGHTS, folder)
    with pytest.raises(ModelError, match="names awq, but no layer is stored that way"):
        Engine(folder)


def test_a_quantisers_own_file_is_named_in_its_own_words(copy_of):
    folder = copy_of("awq")
    edit_json(folder / "config.json", without=["quantization_config"])
    edit_json(folder / "quant_config.json", w_bit=3)
    with pytest.raises(ModelError, match=r"quant_config\.json: w_bit is 3"):
        Engine(folder)


def test_what_only_the_quantisers_own_file_says_is_heeded(copy_of):
    folder = copy_of("gptq")
    edit_section(folder, without=["checkpoint_format"])
    edit_json(folder / "quantize_config.json", checkpoint_format="marlin")
    with pytest.raises(ModelError, match='checkpoint_format is "marlin"'):
        Engine(folder)


@pytest.mark.parametrize("option", ["model_format", "quantization"])
def test_the_format_that_the_user_expects_is_checked(originals, tiny, option):
    with Engine(originals("awq"), **{option: "awq"}) as engine:
        assert engine.info.quantization == "awq (4 bits in groups of 32)"
    with pytest.raises(OptionError, match=r"model_format is gptq, but .* names awq"):
        Engine(originals("awq"), **{option: "gptq"})
    with pytest.raises(OptionError, match="names no quantisation"):
        Engine(tiny, **{option: "awq"})
    with pytest.raises(OptionError, match=option):
        Engine(tiny, **{option: "fp8"})


def test_two_formats_at_once(tiny):
    with pytest.raises(OptionError, match="quantization is awq, but model_format is gptq"):
        Engine(tiny, quantization="awq", model_format="gptq")

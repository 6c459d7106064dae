"""Each format beside transformers, which runs the dequantised weights."""

import json
import resource

import psutil
import pytest
import torch
from safetensors.torch import load_file

from polyrail import Engine, SamplingParams
from tests.models.quantized.checkpoints import (
    WEIGHTS,
    assert_runs_as_its_twin,
    edit_section,
    edit_tensor,
    quantized_layers,
    write_pair,
)
from tests.models.quantized.packers import Awq, CompressedTensors, Gptq
from tests.support import edit_json

ONE_LAYER = {"num_hidden_layers": 1}
WIDE = ONE_LAYER | {"hidden_size": 128, "intermediate_size": 320}
"""The MLP's last group of 128 is short."""
BYTES = CompressedTensors("int-quantized")
QKV, EXPERTS = "blocks.0.attention.qkv", "blocks.0.mlp.experts"

GRIDS = {
    "awq-32": (Awq(), {}),
    "awq-64": (Awq(), {"group_size": 64}),
    "awq-128": (Awq(), {"group_size": 128}),
    "awq-channel": (Awq(), {"group_size": -1}),
    "gptq-symmetric": (Gptq(), {"group_size": 128, "symmetric": True}),
    "gptq-reordered": (Gptq(), {"group_size": 128, "order": "shared"}),
    "gptq-v2": (Gptq("gptq_v2"), {"group_size": 64}),
    "gptq-8-reordered": (Gptq(), {"bits": 8, "order": "shared"}),
    "gptq-8-v2-channel": (Gptq("gptq_v2"), {"bits": 8, "group_size": -1}),
    "w4a16": (CompressedTensors(), {"group_size": 128, "symmetric": True}),
    "w4a16-zeros-reordered": (CompressedTensors(), {"order": "shared"}),
    "w8a16-zeros": (CompressedTensors(scale_dtype=torch.float32), {"bits": 8, "group_size": 64}),
    "w8a8": (BYTES, {"bits": 8, "group_size": -1, "symmetric": True}),
    "w8a8-zeros": (BYTES, {"bits": 8, "group_size": -1}),
}


@pytest.mark.parametrize("name", GRIDS)
def test_each_grid(tmp_path, name):
    packer, grid = GRIDS[name]
    layers = assert_runs_as_its_twin(*write_pair(tmp_path, packer, "qwen2", sizes=WIDE, **grid))
    assert len(layers) == 4
    down = layers["blocks.0.mlp.down"].quantization
    size = grid.get("group_size", 32)
    assert (down.bits, down.group_size) == (grid.get("bits", 4), 320 if size == -1 else size)
    assert (down.symmetric, down.reordered) == ("symmetric" in grid, "order" in grid)


def test_the_shapes_of_qwen_1_5_at_1_8b(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    sizes = ONE_LAYER | heads | {"hidden_size": 2048, "intermediate_size": 5504}
    pair = write_pair(tmp_path, Awq(), "qwen2", sizes=sizes, group_size=128)
    down = assert_runs_as_its_twin(*pair, ["auto"])["blocks.0.mlp.down"]
    assert down.quantization.groups(down.in_features) == 43


@pytest.mark.parametrize(
    ("family", "packer", "grid"),
    [
        ("bloom", Gptq(), {"order": "own"}),
        ("codegen", Awq(), {}),
        ("gpt2", Gptq(), {"order": "own"}),
    ],
)
def test_rows_that_are_regrouped_or_transposed_stay_quantised(tmp_path, family, packer, grid):
    pair = write_pair(tmp_path, packer, family, sizes={"n_layer": 1}, **grid)
    assert len(assert_runs_as_its_twin(*pair)) == 4


@pytest.mark.parametrize(("family", "size"), [("mixtral", -1), ("qwen3_moe", 32)])
def test_experts_and_a_head(tmp_path, family, size):
    pair = write_pair(tmp_path, Awq(), family, sizes=ONE_LAYER, skip="^$", group_size=size)
    assert {EXPERTS, "head"} <= assert_runs_as_its_twin(*pair).keys()


def test_many_experts_need_few_open_files(tmp_path):
    sizes = ONE_LAYER | {"num_experts": 32}
    folder, _ = write_pair(tmp_path, CompressedTensors(), "qwen3_moe", sizes=sizes, bits=8)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 32, limits[1]))
    try:
        with Engine(folder) as engine:
            assert quantized_layers(engine)[EXPERTS].experts == 32
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_skipped_layer_stays_float(tmp_path, caplog):
    pair = write_pair(tmp_path, Awq(), sizes=ONE_LAYER, skip="lm_head|self_attn")
    assert list(assert_runs_as_its_twin(*pair)) == ["blocks.0.mlp.up", "blocks.0.mlp.down"]
    assert "expanded" not in caplog.text


@pytest.mark.parametrize(
    ("family", "how", "expanded"),
    [
        ("llama", {"skip": "lm_head|k_proj"}, QKV),
        ("llama", {"order": "own"}, QKV),
        ("mixtral", {"order": "shared"}, EXPERTS),
        ("mixtral", {"skip": "lm_head|w2"}, EXPERTS),
    ],
)
def test_parts_that_cannot_share_a_layer_are_expanded(tmp_path, caplog, family, how, expanded):
    pair = write_pair(tmp_path, Gptq(), family, sizes=ONE_LAYER, **how)
    layers = assert_runs_as_its_twin(*pair, ["auto"])
    assert expanded not in layers
    assert "blocks.0.attention.out" in layers
    assert "expanded to floats" in caplog.text


def test_gptqs_settings_for_single_layers(tmp_path):
    finer = {"bits": 8, "group_size": 64}
    quantized, twin = write_pair(tmp_path, Gptq(), sizes=ONE_LAYER, other={"mlp": finer})
    edit_section(quantized, dynamic={"-:lm_head": {}, r"+:.*\.mlp\.": finer})
    layers = assert_runs_as_its_twin(quantized, twin, ["auto"])
    assert [op.quantization.bits for op in layers.values()] == [4, 4, 8, 8]


def test_several_config_groups(tmp_path):
    packer, other = CompressedTensors(), {"down": {"bits": 8}, "o_proj": {"group_size": -1}}
    quantized, twin = write_pair(tmp_path, packer, sizes=ONE_LAYER, other=other)
    groups = {
        target: packer.config(*grid, False, False)["config_groups"]["group_0"]
        | {"targets": [target], "format": "pack-quantized"}
        for target, grid in {
            "Linear": (4, 32),
            "re:.*(down|o)_proj": (8, 32),
            "model.layers.0.self_attn.o_proj": (4, -1),
        }.items()
    }
    edit_section(quantized, config_groups=groups, format="mixed-precision")
    layers = assert_runs_as_its_twin(quantized, twin, ["auto"])
    assert [op.quantization.bits for op in layers.values()] == [4, 4, 4, 8]


def test_one_scale_for_a_whole_tensor(tmp_path):
    grid = {"bits": 8, "group_size": -1, "symmetric": True}
    quantized, twin = write_pair(tmp_path, BYTES, sizes=ONE_LAYER, **grid)
    layer = "model.layers.0.self_attn.k_proj"
    codes = load_file(quantized / WEIGHTS)[f"{layer}.weight"]
    edit_tensor(quantized, f"{layer}.weight_scale", lambda _: torch.tensor([2**-8]).half())
    edit_tensor(twin, f"{layer}.weight", lambda _: codes / 2**8)
    assert QKV in assert_runs_as_its_twin(quantized, twin, ["auto"])


@pytest.mark.parametrize(
    ("bits", "word", "ones"), [(4, 0x08080800, 0x11111111), (8, 0x00800080, 0x01010101)]
)
def test_a_first_version_zero_point_of_0_borrows_from_the_next(tmp_path, bits, word, ones):
    """GPTQModel subtracts the ones from whole words. Here each zero point is 0 or the middle."""
    quantized, twin = write_pair(tmp_path, Gptq(), sizes=ONE_LAYER, bits=bits, symmetric=True)
    layer, middle = "model.layers.0.self_attn.o_proj", 1 << bits - 1
    scales = load_file(quantized / WEIGHTS)[f"{layer}.scales"].T.repeat_interleave(32, dim=1)
    zeros = torch.tensor([word >> at & middle for at in range(0, 32, bits)] * 2 * bits)[:, None]
    edit_section(quantized, sym=False)
    edit_tensor(quantized, f"{layer}.qzeros", lambda words: torch.full_like(words, word - ones))
    edit_tensor(twin, f"{layer}.weight", lambda weight: weight + (middle - zeros) * scales)
    assert_runs_as_its_twin(quantized, twin, ["auto"])


@pytest.mark.parametrize(
    ("packer", "settings", "weights"),
    [
        (Awq(), "quant_config.json", "awq_model_w4_g32.pt"),
        (Gptq(), "quantize_config.json", "gptq_model-4bit-32g.safetensors"),
        (Gptq(), "quantize_config.json", "llama-4bit.safetensors"),
    ],
)
def test_the_quantisers_own_files(tmp_path, packer, settings, weights):
    quantized, twin = write_pair(tmp_path, packer, sizes=ONE_LAYER)
    own = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    own = own if isinstance(packer, Awq) else {"bits": 4, "group_size": 32, "sym": False}
    (quantized / settings).write_text(json.dumps(own))
    edit_json(quantized / "config.json", without=["quantization_config"])
    if weights.endswith(".pt"):
        torch.save(load_file(quantized / WEIGHTS), quantized / weights)
        (quantized / WEIGHTS).unlink()
    else:
        (quantized / WEIGHTS).rename(quantized / weights)
    assert len(assert_runs_as_its_twin(quantized, twin, ["auto"])) == 4


def test_quantization_rounds_only_what_a_checkpoint_left_in_float(tmp_path):
    quantized, _ = write_pair(tmp_path, Awq(), sizes=ONE_LAYER, skip="lm_head|down_proj")
    with Engine(quantized) as engine:
        stored = {path: op.quantization for path, op in quantized_layers(engine).items()}
    with Engine(quantized, quantization="int4") as engine:
        held = {path: op.quantization for path, op in quantized_layers(engine).items()}
        assert engine.info.quantization == "awq (4 bits in groups of 32) and int8"
    assert {path: held.pop(path) for path in stored} == stored
    assert {path: one.bits for path, one in held.items()} == {"head": 8, "blocks.0.mlp.down": 8}


def test_random_weights_take_the_configs_scheme(tmp_path):
    quantized, _ = write_pair(tmp_path, Gptq(), "mixtral", sizes=ONE_LAYER, group_size=64)
    with Engine(quantized) as engine:
        stored = quantized_layers(engine), engine.info.weight_bytes
    (quantized / WEIGHTS).unlink()
    with Engine(quantized, random_weights=True) as engine:
        assert (quantized_layers(engine), engine.info.weight_bytes) == stored
        output = engine.generate([1, 2], SamplingParams(max_tokens=2, logprobs=1))[0].outputs[0]
        assert all(-20 < value < 0 for value in output.token_logprobs)


def test_float16_scales_do_not_outvote_a_bfloat16_model(tmp_path):
    sizes = ONE_LAYER | {"vocab_size": 8, "intermediate_size": 512, "dtype": torch.bfloat16}
    quantized, _ = write_pair(tmp_path, Awq(), sizes=sizes)
    with Engine(quantized) as engine:
        assert engine.info.dtype == "bfloat16"

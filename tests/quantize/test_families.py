"""Every family's scales fold away, and its tensors go back under their published names."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine
from polyrail.evaluate.divergence import compare, predict
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.quantize import block, job, plan
from polyrail.quantize.export import Exporter
from tests.models.legacy import baichuan
from tests.models.oracles import assert_matches
from tests.models.variants import VARIANTS, saved
from tests.quantize.support import CPU, GROUP, WINDOWS, plainly_rounded, quantize
from tests.support import random_ids
from tests.tiny import write_tiny

FOLDED = (
    "llama-tied-head-dim llama-biases mistral mixtral qwen2-tied qwen3-biases-window qwen3-moe "
    "glm4 gemma gemma2 gemma3 qwen-ntk-logn chatglm2 chatglm3-ungrouped baichuan2-13b "
    "internlm2 ministral3 phi3"
)
AS_THEY_ARE = (
    "internlm2 ministral3 phi3 "
    "llama-biases mistral mixtral qwen qwen2-tied qwen3 gemma gemma2 gemma3 gemma3-text glm glm4 "
    "chatglm3-ungrouped"
)
ROUNDED = {name: VARIANTS[name] for name in AS_THEY_ARE.split()} | {
    "qwen3-moe": saved("qwen3_moe", moe_intermediate_size=32, mlp_only_layers=[1]),
    "baichuan2": partial(baichuan, generation=2, alibi=False, hidden_size=160),
}
"""One of every family that can be calibrated, in widths that groups divide."""


@pytest.fixture
def only_folding(monkeypatch):
    """Large random scales, and no rounding."""
    random = torch.Generator().manual_seed(0)

    def scales(weight, costs, channels, group_size):
        return torch.randn(int(channels.max()) + 1, generator=random).exp()

    monkeypatch.setattr(block, "best_scales", scales)
    monkeypatch.setattr(job, "round_readers", lambda *_: {})
    monkeypatch.setattr(plan, "GROUP_SIZES", (16,))
    monkeypatch.setattr(Exporter, "config", lambda self, original, _: original)


@pytest.mark.parametrize("name", FOLDED.split())
def test_folding_changes_the_weights_and_not_the_outputs(tmp_path, only_folding, name):
    oracle = VARIANTS[name](tmp_path)
    report = quantize(tmp_path, tmp_path / "folded")

    before, after = Checkpoint(tmp_path), Checkpoint(tmp_path / "folded")
    assert after.shapes == before.shapes
    changed = [one for one in before.shapes if not torch.equal(before.read(one), after.read(one))]
    assert len(changed) >= 12
    with Engine(tmp_path / "folded") as engine:
        assert_matches(engine, oracle, [random_ids(45)], tokens=2)
    # The original's side of this comes from the layer-wise runner.
    assert report.divergence.mean_kl < 1e-5


def test_a_norms_rounding_to_16_bits_is_undone_in_the_matrix(tmp_path, only_folding, monkeypatch):
    def keeping_matrices_exact(self, part, values):
        return stored(self, part, values) if values.ndim == 1 else values

    stored = Exporter._stored
    monkeypatch.setattr(Exporter, "_stored", keeping_matrices_exact)
    write_tiny(tmp_path, "gemma", dtype=torch.bfloat16)
    quantize(tmp_path, tmp_path / "folded")

    def product(folder):
        tensors, layer = load_file(folder / "model.safetensors"), "model.layers.0"
        norm = tensors[f"{layer}.input_layernorm.weight"]
        assert norm.dtype == torch.bfloat16
        return tensors[f"{layer}.self_attn.q_proj.weight"].float() * (1 + norm.float())

    torch.testing.assert_close(product(tmp_path / "folded"), product(tmp_path))


@pytest.fixture(scope="module", params=ROUNDED)
def folders(request, tmp_path_factory):
    """Of an original, and of its AWQ checkpoint."""
    original, written = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("awq")
    ROUNDED[request.param](original)
    quantize(original, written, GROUP)
    return original, written


def test_the_checkpoint_has_awqs_tensors(folders):
    original, written = folders
    config = json.loads((written / "config.json").read_text())
    floats = config.pop("quantization_config")["modules_to_not_convert"] or []
    assert config == json.loads((original / "config.json").read_text())
    expected = {}
    for tensor, shape in Checkpoint(original).shapes.items():
        layer = tensor.removesuffix(".weight")
        stays = any(one in layer for one in [*floats, "embed", "wte", "lm_head"])
        if stays or len(shape) != 2 or layer == tensor:
            expected[tensor] = shape
        else:
            rows, inputs = shape
            expected[f"{layer}.qweight"] = inputs, rows // 8
            expected[f"{layer}.qzeros"] = inputs // GROUP, rows // 8
            expected[f"{layer}.scales"] = inputs // GROUP, rows
    assert Checkpoint(written).shapes == expected
    assert sum(tensor.endswith("qweight") for tensor in expected) >= 8


def test_the_checkpoint_is_nearer_the_original_than_plain_rounding(folders, tmp_path):
    """No absolute bound would do: plain rounding costs these touchy models 0.1 to 1.9 nats."""
    original, written = folders
    floats, stays = Checkpoint(original), Checkpoint(written).shapes
    tensors = {name: floats.read(name).contiguous().clone() for name in floats.shapes}
    tensors |= {name: plainly_rounded(x) for name, x in tensors.items() if name not in stays}
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(original / "config.json", tmp_path)

    windows, options = WINDOWS.calibration, replace(CPU, dtype="float32")
    exact, *others = (predict(str(one), options, windows) for one in (original, written, tmp_path))
    calibrated, plain = (compare(exact, other, windows).mean_kl for other in others)
    assert 0 < calibrated < plain

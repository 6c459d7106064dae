"""Each step of calibration lowers the error that it is there for."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from polyrail.ops import Quantization
from polyrail.quantize import rounding
from polyrail.quantize.gram import STRIP, Gram
from polyrail.quantize.rounding import round_matrix
from polyrail.quantize.scales import WIDEST, best_scales
from tests.quantize.support import GROUP, WINDOWS, plainly_rounded, quantize
from tests.support import log_probs, oracle
from tests.tiny import write_tiny

INPUTS = 160
AWQ = Quantization(bits=4, group_size=GROUP, symmetric=False)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sensitivity(x):
    gram = Gram(x.shape[1], x.device)
    for piece in x.chunk(2):
        gram.add(piece)
    return gram.sensitivity()


def error_against_plain(weight, found, x):
    ours, plain = (
        (x @ (one - weight).T).square().sum() for one in (found, plainly_rounded(weight))
    )
    return ours / plain


def test_the_factor_gives_back_the_gram_matrix_but_for_its_damping():
    x = drawn(300, STRIP + 40)
    inputs = sensitivity(x)
    damping = inputs.factor @ inputs.factor.T - (x.T @ x)[inputs.order][:, inputs.order]
    assert (damping.diagonal() > 0).all()
    assert damping.fill_diagonal_(0).abs().max() < 0.01


def test_scales_protect_the_weights_of_loud_inputs():
    weight, x = drawn(64, INPUTS), drawn(2000, INPUTS, seed=1)
    x[:, ::40] *= 30
    scales = best_scales(weight, sensitivity(x).costs, torch.arange(INPUTS), GROUP)
    assert error_against_plain(weight, plainly_rounded(weight * scales) / scales, x) < 0.3


def test_clipping_gives_up_large_weights_of_quiet_inputs():
    weight, x = drawn(64, INPUTS), drawn(2000, INPUTS, seed=1)
    weight[:, ::GROUP] *= 8
    x[:, ::GROUP] *= 0.01
    found = AWQ.expand(round_matrix(weight, sensitivity(x), GROUP))
    assert error_against_plain(weight, found, x) < 0.8


def test_later_columns_offset_the_errors_of_earlier_ones(monkeypatch):
    monkeypatch.setattr(rounding, "CLIP_RATIOS", (1.0,))
    weight, mixing = drawn(64, INPUTS), drawn(24, INPUTS, seed=1)
    seen, unseen = (drawn(4000, 24, seed=seed) @ mixing for seed in (2, 3))
    found = round_matrix(weight, sensitivity(seen), GROUP)
    assert error_against_plain(weight, AWQ.expand(found), unseen) < 0.3

    monkeypatch.setattr(rounding, "COLUMNS_AT_ONCE", INPUTS)
    monkeypatch.setattr(rounding, "ROWS_AT_ONCE", 24)
    otherwise_cut = round_matrix(weight, sensitivity(seen), GROUP)
    assert (otherwise_cut.codes != found.codes).float().mean() < 0.01


@pytest.mark.parametrize("tokens", [0, 1, 500])
def test_dead_inputs_and_degenerate_groups_stay_finite(tokens):
    weight, x = drawn(8, INPUTS), drawn(tokens, INPUTS, seed=1)
    weight[0], weight[1], weight[2], weight[:, 5] = 0, 3, weight[2] * 1e-9, 0
    x[:, :100], x[:, -1] = 0, 1e5
    inputs = sensitivity(x)
    scales = best_scales(weight, inputs.costs, torch.arange(INPUTS), GROUP)
    assert ((scales >= 1 / WIDEST) & (scales <= WIDEST)).all()
    found = round_matrix(weight * scales, inputs.divided(scales), GROUP)
    assert found.scales.dtype == torch.float16
    assert ((found.scales > 0) & found.scales.isfinite()).all()
    assert max(found.codes.max(), found.zeros.max()) <= 15
    assert not AWQ.expand(found)[0].any()


def test_calibration_beats_plain_rounding_where_channels_stand_out(tmp_path):
    tensors = load_file(write_tiny(tmp_path) / "model.safetensors")
    for name, tensor in tensors.items():  # The model computes what it did before.
        if name.endswith("layernorm.weight"):
            tensor[::16] *= 20
        elif any(f"{one}_proj" in name for one in ("q", "k", "v", "gate", "up")):
            tensor[:, ::16] /= 20
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    model, (ids,) = oracle(tmp_path), WINDOWS.held_out
    original = log_probs(model, ids)[32:-1]
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parameter.copy_(plainly_rounded(parameter))
    rounded = log_probs(model, ids)[32:-1]
    plain = functional.kl_div(rounded, original, reduction="batchmean", log_target=True)
    assert quantize(tmp_path, tmp_path / "awq", GROUP).divergence.mean_kl < plain / 3

"""Writes a quantised checkpoint, beside the float one that it stands for."""

import json
import re
import zlib
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine, SamplingParams, ops
from tests.internals import runner_of
from tests.support import edit_json, log_probs, oracle, random_ids
from tests.tiny import write_tiny

WEIGHTS = "model.safetensors"
NEVER_QUANTISED = r"embed|wte|wpe|\.gate$"
SCORED = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=1, prompt_logprobs=True)


@dataclass
class Rounded:
    """A layer's weight on a grid. The codes are [outputs, inputs], and the others by group."""

    bits: int
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor
    """Each input's group."""
    weight: torch.Tensor


def on_a_grid(weight, bits=4, group_size=32, symmetric=False, shuffle=None):
    """Scales and zero points vary from group to group, so that a misplaced one shows."""
    (outputs, inputs), middle = weight.shape, 1 << (bits - 1)
    random = torch.Generator().manual_seed(0)
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    shape = outputs, int(groups[-1]) + 1
    scales = ((1 + torch.rand(shape, generator=random)) * 1.5 * weight.std() / middle).half()
    spread = 0 if symmetric else middle // 2
    zeros = middle + torch.randint(-spread, spread + 1, shape, generator=random, dtype=torch.int16)
    if shuffle is not None:
        groups = groups[torch.randperm(inputs, generator=random.manual_seed(shuffle))]
    steps, offsets = (x.float().gather(1, groups.expand_as(weight)) for x in (scales, zeros))
    codes = (weight / steps).round_().add_(offsets).clamp_(0, 2 * middle - 1)
    return Rounded(bits, codes.short(), scales, zeros, groups, codes.sub_(offsets).mul_(steps))


def write_pair(
    folder, packer, family="llama", *, skip="lm_head", order=None, other=None, sizes=None, **grid
):
    """The quantised checkpoint's folder, and its float twin's.

    `skip` matches layers that stay float, and `other` maps patterns to changes of the `grid`.
    `order` is "shared" where layers with one input agree in their order, or "own".
    """
    twin = write_tiny(folder / "twin", family, tokenizer=False, **(sizes or {}))
    floats, stored = load_file(twin / WEIGHTS), {}
    for name, weight in floats.items():
        layer = name.removesuffix(".weight")
        if weight.ndim != 2 or re.search(f"{skip}|{NEVER_QUANTISED}", layer):
            stored[name] = weight
            continue
        transposed = family == "gpt2" and layer != "lm_head"
        shuffle = {None: None, "shared": 1, "own": zlib.crc32(name.encode())}[order]
        changes = next((one for key, one in (other or {}).items() if re.search(key, layer)), {})
        rounded = on_a_grid(weight.T if transposed else weight, shuffle=shuffle, **grid | changes)
        floats[name] = (rounded.weight.T if transposed else rounded.weight).contiguous()
        for kind, tensor in packer.tensors(rounded).items():
            stored.setdefault(f"{layer}.{kind}", tensor.contiguous().clone())
    save_file(floats, twin / WEIGHTS, {"format": "pt"})
    quantized = folder / "quantized"
    quantized.mkdir()
    save_file(stored, quantized / WEIGHTS)
    grid = {"bits": 4, "group_size": 32, "symmetric": False} | grid
    section = {"quantization_config": packer.config(**grid, reordered=order is not None)}
    config = json.loads((twin / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | section))
    return quantized, twin


def edit_section(folder, without=(), **changes):
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    kept = {key: value for key, value in section.items() if key not in without}
    edit_json(folder / "config.json", quantization_config=kept | changes)


def edit_tensor(folder, name, change):
    """`change` gets the tensor, or None if there is none, and gives None to drop it."""
    tensors = load_file(folder / WEIGHTS)
    tensors[name] = change(tensors.get(name))
    kept = {key: x.contiguous().clone() for key, x in tensors.items() if x is not None}
    save_file(kept, folder / WEIGHTS)


def quantized_layers(engine):
    """Each quantised layer's op, by the layer's path in our model."""
    return {
        path: layer.op
        for path, layer in runner_of(engine).model.named_modules()
        if isinstance(getattr(layer, "op", None), ops.QuantizedLinear | ops.QuantizedExperts)
    }


def assert_runs_as_its_twin(quantized, twin, implementations=("auto", "reference")):
    """Against transformers on the dequantised weights. Gives the quantised layers."""
    theirs = oracle(twin, attn_implementation="eager")
    for implementation in implementations:
        with Engine(quantized, dtype="float32", ops=implementation, max_model_len=64) as engine:
            for result in engine.generate([random_ids(1), random_ids(23)], SCORED):
                output = result.outputs[0]
                ids = result.prompt_token_ids + output.token_ids
                expected = log_probs(theirs, ids[:-1])[range(len(ids) - 1), ids[1:]].tolist()
                found = result.prompt_logprobs[1:] + output.token_logprobs
                assert found == pytest.approx(expected, abs=1e-3)
            layers = quantized_layers(engine)
    return layers

"""Times each tier's kernels at real shapes, beside torch's, and prints what tuning has chosen."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ci.hardware.shared import DEVICE, IS_TINY, config_of
from polyrail import ops
from polyrail.devices import open_device, tuning
from polyrail.ops.cases.attention import paged
from polyrail.ops.cases.quantized import INT4, INT8, random_weight
from polyrail.ops.conformance import Call, Inputs

device = open_device(DEVICE)
device.tuner.enabled = True
dtype, config = device.dtypes[0], config_of("llama")
LONG = 64 if IS_TINY else 1024


def show(label: str, call: Call) -> float:
    call()
    seconds = device.measure(call)
    print(f"{label}: {seconds * 1e6:.1f} us")
    return seconds


def each_tier(op: ops.Op) -> list[tuple[Any, Inputs]]:
    """Every kernel of the device that takes the op, with a maker of its inputs."""
    found = []
    for kernel in (one for one in device.kernels() if issubclass(one, type(op))):
        registry = device.registry(dtype)
        registry.logs_fallbacks = False
        registry.kernels = [
            kernel,
            *(one for one in registry.kernels if not issubclass(one, type(op))),
        ]
        if isinstance(bound := registry.bind(op), kernel):
            found.append((bound, Inputs(bound, registry, device.torch_device)))
    return found


def noise(*shape: int, of: torch.dtype | None = None) -> torch.Tensor:
    return torch.randn(
        shape, dtype=of or device.activation_dtype(dtype), device=device.torch_device
    )


def time_bandwidth() -> None:
    source = torch.zeros(LONG * 2**20, dtype=torch.int8, device=device.torch_device)
    seconds = show("A copy", partial(torch.empty_like(source).copy_, source))
    print(f"The memory moves {2 * source.nbytes / seconds / 1e9:.0f} GB/s")


def time_attention() -> None:
    steps = {
        "decoding 32 sequences": [(1, LONG)] * 32,
        "decoding one long sequence among short ones": [(1, 16 * LONG)] + [(1, 16)] * 7,
        "a prompt": [(2 * LONG, 2 * LONG)],
    }
    for heads, kv_heads in ((8, 8), (32, 8), (28, 4)):
        op = ops.Attention(
            heads=heads, kv_heads=kv_heads, head_dim=128, scale=0.1, block_size=device.block_size
        )
        for bound, make in each_tier(op):
            for label, sequences in steps.items():
                show(
                    f"{bound.provider} attention, {heads}/{kv_heads} heads, {label}",
                    paged(bound, make, sequences),
                )
    q = noise(1, 32, 2 * LONG, 128)
    show(
        "torch attention, 32 heads, a prompt",
        partial(torch.nn.functional.scaled_dot_product_attention, q, q, q, is_causal=True),
    )


def time_products() -> None:
    inner, outer = config["intermediate_size"], config["hidden_size"]
    products: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "torch dense": partial(torch.nn.functional.linear, weight=noise(outer, inner))
    }
    for scheme in (INT4, INT8):
        op = ops.QuantizedLinear(in_features=inner, out_features=outer, quantization=scheme)
        for bound, make in each_tier(op):
            weight = bound.pack_weight(random_weight(scheme, outer, inner, make))
            products[f"{bound.provider} int{scheme.bits}"] = partial(
                bound, weight=weight, bias=None
            )
    for rows in (1, 4, 8, 16, 48, 128, LONG):
        for label, product in products.items():
            show(f"{label} down projection, {rows} rows", partial(product, noise(rows, inner)))


def time_samplers() -> None:
    for bound, make in each_tier(ops.Sample()):
        for rows in (1, 256):
            settings = make.floats([(0.8, 40, 0.9, 0, 0.5)] * rows)
            show(
                f"{bound.provider} sampler, {rows} rows",
                partial(bound, noise(rows, config["vocab_size"]), settings),
            )


def time_experts() -> None:
    silu, width = ops.Activation(kind="silu", gated=True), LONG
    op = ops.Experts(
        experts=32, chosen=4, width=width, inner=width // 2, renormalised=True, activation=silu
    )
    for bound, _ in each_tier(op):
        up = bound.pack("up", noise(32 * width, width, of=dtype))
        down = bound.pack("down", noise(32 * width, width // 2, of=dtype))
        for rows in (8, LONG):
            show(
                f"{bound.provider} experts, {rows} rows",
                partial(bound, noise(rows, width), noise(rows, 32), up, down),
            )


for choice in device.store.all(tuning.KIND):
    times = ", ".join(
        f"{label} {seconds * 1e6:.1f} us" for label, seconds in choice["seconds"].items()
    )
    print(f"Tuned {choice['subject']}: {choice.get('chosen')} ({times}) {choice['failures'] or ''}")
with torch.inference_mode():
    for measure in (time_bandwidth, time_products, time_samplers, time_attention, time_experts):
        measure()

"""The physical limit: each step takes the longer of reading its bytes and doing its arithmetic."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from workloads import Workload

FLOAT_PEAKS = ("float32", "bfloat16", "AMX bfloat16")
INT8_PEAKS = (*FLOAT_PEAKS, "int8", "AMX int8")
USABLE_PEAKS = {16: FLOAT_PEAKS, 8: INT8_PEAKS, 4: (*INT8_PEAKS, "int4")}
"""The probe's kinds of arithmetic that can multiply weights of each precision."""


@dataclass(frozen=True)
class Shape:
    """Numbers of weights, and widths of attention summed over the layers."""

    layers: int
    head: int
    queries: int
    keys: int
    encoder: int = 0
    """With the cross-attention's keys and values. Its attention is as wide as the decoder's."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        vocabulary = config["vocab_size"]
        match config["model_type"]:
            case "llama":
                depth, width = config["num_hidden_layers"], config["hidden_size"]
                keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
                layer = width * (2 * width + 2 * keys + 3 * config["intermediate_size"])
                return cls(depth * layer, vocabulary * width, depth * width, depth * keys)
            case "gpt2":
                depth, width = config["n_layer"], config["n_embd"]
                return cls(depth * 12 * width**2, vocabulary * width, depth * width, depth * width)
            case "bart":
                depth, width = config["decoder_layers"], config["d_model"]
                layers = depth * width * (6 * width + 2 * config["decoder_ffn_dim"])
                return cls(layers, vocabulary * width, depth * width, depth * width, layers)
        raise ValueError(f"The shape of {config['model_type']} is not known.")


@dataclass(frozen=True)
class Step:
    weights: float
    """Bytes."""
    products: int
    """Multiplications by a weight."""
    cached: int
    """Tokens whose keys and values are read."""
    pairs: int
    """Of a query and a key."""


def least_seconds(
    shape: Shape, workload: Workload, bits: int, weight_bytes: int, peaks: Mapping[str, float]
) -> float:
    """`weight_bytes` is the size of the weights that a decoding step reads."""
    floats = max(peaks.get(kind, 0) for kind in FLOAT_PEAKS)
    products = max(peaks.get(kind, 0) for kind in USABLE_PEAKS[bits])
    return sum(
        max(
            (step.weights + step.cached * shape.keys * 2 * 2) / peaks["bandwidth"],
            2 * step.products / products + 4 * step.pairs * shape.queries / floats,
        )
        for step in _steps(shape, workload, weight_bytes)
    )


def _steps(shape: Shape, workload: Workload, weights: int) -> Iterator[Step]:
    requests, fresh, context = workload.requests, workload.tokens_in, workload.context
    tokens = requests * fresh
    if shape.encoder:
        encoder_bytes = weights * shape.encoder / (shape.layers + shape.head)
        yield Step(encoder_bytes, tokens * shape.encoder, 0, tokens * fresh)
    else:
        products = tokens * shape.layers + requests * shape.head
        yield Step(weights, products, requests * context, tokens * (context + fresh // 2))
    for made in range(0 if shape.encoder else 1, workload.tokens_out):
        rows, seen = requests * workload.beams, context + fresh + made
        # Beams share their prompt and, at best, their history.
        yield Step(weights, rows * (shape.layers + shape.head), requests * seen, rows * seen)

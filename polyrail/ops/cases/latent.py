import math
from collections.abc import Iterator
from functools import partial

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.latent import LatentProjection


def cases() -> Iterator[Case]:
    def prepare(op: LatentProjection, make: Inputs, tokens: int) -> Call:
        values = make.normal(op.heads * (op.key_dim + op.value_dim), op.rank) / math.sqrt(op.rank)
        weight = make.parameter("weight", values)
        q = make.activation(make.normal(tokens, op.heads * (op.key_dim + op.rope_dim)))
        latents = make.activation(make.normal(tokens, op.heads * op.rank))
        return lambda: (op.absorb(q, weight), op(latents, weight))

    usual = LatentProjection(heads=2, rank=512, key_dim=128, rope_dim=64, value_dim=128)
    odd = LatentProjection(heads=3, rank=45, key_dim=21, rope_dim=6, value_dim=77)
    yield Case("one-token", usual, partial(prepare, tokens=1))
    yield Case("odd", odd, partial(prepare, tokens=301))

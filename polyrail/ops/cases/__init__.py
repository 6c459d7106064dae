"""The conformance cases: declared once, run on every device.

Sizes are mostly odd on purpose, so that every tile, vector and block has a ragged edge.
"""

from polyrail.ops.cases import (
    activation,
    attention,
    elementwise,
    embed,
    experts,
    grouped_norm,
    latent,
    linear,
    lora,
    norm,
    quantized,
    ranking,
    recurrent,
    rope,
    router,
    sampling,
)
from polyrail.ops.conformance import Case

SUBJECTS = (
    embed,
    norm,
    grouped_norm,
    activation,
    elementwise,
    linear,
    lora,
    latent,
    router,
    experts,
    quantized,
    rope,
    attention,
    recurrent,
    sampling,
    ranking,
)


def all_cases() -> list[Case]:
    return [case for subject in SUBJECTS for case in subject.cases()]

"""Each op's contract and torch reference, and the registry that binds it to a device's kernel."""

from polyrail.ops.activation import Activation, ActivationKind
from polyrail.ops.attention import Attention, AttentionMetadata
from polyrail.ops.base import Op, dtype_name
from polyrail.ops.collectives import AllGather, AllReduce, Localize, Peers
from polyrail.ops.elementwise import Add, Concat, Gate, Scale
from polyrail.ops.embed import Embed
from polyrail.ops.experts import Experts
from polyrail.ops.latent import LatentProjection
from polyrail.ops.linear import Linear
from polyrail.ops.lora import SegmentedLora
from polyrail.ops.norm import GroupedNorm, Norm
from polyrail.ops.quantized import (
    Packed,
    Quantization,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedWeight,
)
from polyrail.ops.recurrent import CausalConv, GatedDeltaRule, SelectiveScan
from polyrail.ops.registry import OpRegistry
from polyrail.ops.rope import Rope, RopeAngles
from polyrail.ops.router import Router
from polyrail.ops.sampling import (
    NO_TOKEN,
    ApplyPenalties,
    Argmax,
    EditLogits,
    LogProbs,
    LogSoftmax,
    Sample,
    TopK,
)

Rows = AttentionMetadata
"""The name under which it was first released."""

__all__ = [
    "NO_TOKEN",
    "Activation",
    "ActivationKind",
    "Add",
    "AllGather",
    "AllReduce",
    "ApplyPenalties",
    "Argmax",
    "Attention",
    "AttentionMetadata",
    "CausalConv",
    "Concat",
    "EditLogits",
    "Embed",
    "Experts",
    "Gate",
    "GatedDeltaRule",
    "GroupedNorm",
    "LatentProjection",
    "Linear",
    "Localize",
    "LogProbs",
    "LogSoftmax",
    "Norm",
    "Op",
    "OpRegistry",
    "Packed",
    "Peers",
    "Quantization",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedWeight",
    "Rope",
    "RopeAngles",
    "Router",
    "Rows",
    "Sample",
    "Scale",
    "SegmentedLora",
    "SelectiveScan",
    "TopK",
    "dtype_name",
]

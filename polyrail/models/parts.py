"""The public names that an outside package writes a family with."""

from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Decoder
from polyrail.models.families.llama import Llama
from polyrail.models.layers.basic import Add, Embedding, Linear, Norm, Scale
from polyrail.models.layers.blocks import Block, Mlp, SelfAttention
from polyrail.models.registry import hookimpl
from polyrail.models.weight_names import WeightNames

Dialect = ConfigSchema
"""The name under which `ConfigSchema` was first released."""

__all__ = [
    "Add",
    "Batch",
    "Block",
    "Config",
    "ConfigSchema",
    "Decoder",
    "Dialect",
    "Embedding",
    "Linear",
    "Llama",
    "Mlp",
    "Norm",
    "Scale",
    "SelfAttention",
    "WeightNames",
    "hookimpl",
]

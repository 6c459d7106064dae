"""What a config and an empty module tell about a model, before any weights are downloaded.

The check at load runs a few tokens, so whatever shows only in a long sequence needs a rule here.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from polyrail.models.general.refusal import UnsupportedError

PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT = "some of its layers keep a recurrent state"
INDEXED = "its attention is sparse or compressed"
LAYER_TYPE_REASONS = {
    **dict.fromkeys(("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"), RECURRENT),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), INDEXED),
    "indexed_attention": INDEXED,
}
DEFAULT_CONTEXT = 2048


class Context(NamedTuple):
    length: int
    cause: str = ""
    """Why it is shorter than the model's own, if it is."""


def check_config(their_config: Any) -> None:
    text = their_config.get_text_config(decoder=True)
    if their_config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it attends to an encoder's output")
    if getattr(text, "prefix_lm", False) or not getattr(text, "is_causal", True):
        raise UnsupportedError("its prompts attend in both directions")
    # transformers' own quantisers may download kernels from the hub, and run them.
    if any(getattr(one, "quantization_config", None) for one in (their_config, text)):
        raise UnsupportedError("its checkpoint is quantised")
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in PLAIN_LAYER_TYPES:
            raise UnsupportedError(LAYER_TYPE_REASONS.get(kind, f"it has {kind} layers"))


def check_module(module: Any) -> None:
    decoder = module.get_decoder()
    parts = list(decoder.modules())
    if any("Indexer" in type(part).__name__ for part in parts):
        raise UnsupportedError(INDEXED)
    if getattr(module, "_is_stateful", False) or any(isinstance(x, nn.Conv1d) for x in parts):
        raise UnsupportedError(RECURRENT)
    homes = {sys.modules[type(part).__module__] for part in parts}
    if not any(hasattr(home, "ALL_ATTENTION_FUNCTIONS") for home in homes):
        raise UnsupportedError("it does not use transformers' attention interface")


def context_of(text: Any) -> Context:
    """The longest sequence whose result depends neither on its batch nor on its later tokens."""
    # Dynamic RoPE changes only beyond this length, so it needs no limit of its own.
    stated = getattr(text, "max_position_embeddings", None)
    own = Context(stated) if stated else Context(DEFAULT_CONTEXT, "its config states no length")
    return min([own, *_limits(text)], key=lambda context: context.length)


def ignore_places_in_batch(module: nn.Module) -> None:
    """Llama 4 scales queries by their place in the batch. Within its context the scale is 1."""
    for part in module.modules():
        if getattr(part, "attn_temperature_tuning", False):
            part.attn_temperature_tuning = False  # type: ignore[assignment]


def _limits(text: Any) -> Iterator[Context]:
    if "chunked_attention" in (getattr(text, "layer_types", None) or ()):
        yield Context(text.attention_chunk_size, "attention is chunked beyond it")
    if getattr(text, "attn_temperature_tuning", False):
        yield Context(text.floor_scale - 1, "queries are scaled by position beyond it")
    rope = getattr(text, "rope_parameters", None) or {}
    for one in (rope, *(section for section in rope.values() if isinstance(section, dict))):
        if one.get("rope_type") == "longrope" or "long_mscale" in one:
            yield Context(one["original_max_position_embeddings"], "RoPE changes beyond it")

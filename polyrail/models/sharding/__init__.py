"""Shards a model that has no weights yet, so that it keeps only what one rank loads."""

from polyrail import ops
from polyrail.errors import OptionError
from polyrail.models.decoder import Decoder
from polyrail.models.sharding.pipeline_parallel import (
    hidden_width,
    keep_stage,
    max_pp_size,
    stage_blocks,
    stream_width,
)
from polyrail.models.sharding.tensor_parallel import keep_shard, max_tp_size

__all__ = ["check_layout", "hidden_width", "shard", "stage_blocks", "stream_width"]


def check_layout(model: Decoder, tp: int, pp: int) -> None:
    """Refuses a `tp` or `pp` that is too large. The limits do not depend on quantisation."""
    for option, size, limit in (("tp", tp, max_tp_size), ("pp", pp, max_pp_size)):
        if size == 1:
            continue
        most, reason = limit(model)
        if size > most:
            sizes = f"any of 1 to {most}" if most > 1 else "1"
            raise OptionError(f"{option} is {size}, but {reason}. Set {option} to {sizes}.")


def shard(model: Decoder, peers: ops.Peers | None, stage: int = 0, stages: int = 1) -> None:
    """Call this after the model's weights are found and `swap_ops` has run, and before `load`."""
    check_layout(model, peers.size if peers else 1, stages)
    if stages > 1:
        keep_stage(model, stage, stages)
    if peers and peers.size > 1:
        keep_shard(model, peers)

"""Cuts a skeleton down to what one rank holds. No family knows of it."""

from polyrail import ops
from polyrail.errors import OptionError
from polyrail.models.decoder import Decoder
from polyrail.models.sharding.pipeline_parallel import (
    hidden_width,
    keep_stage,
    most_stages,
    stage_blocks,
    stream_width,
)
from polyrail.models.sharding.tensor_parallel import keep_share, most_shares

__all__ = ["check_layout", "hidden_width", "shard", "stage_blocks", "stream_width"]


def check_layout(model: Decoder, tp: int, pp: int) -> None:
    """Needs no weights, and holds however they are quantised."""
    for option, size, limit in (("tp", tp, most_shares), ("pp", pp, most_stages)):
        if size == 1:
            continue
        most, reason = limit(model)
        if size > most:
            sizes = f"any of 1 to {most}" if most > 1 else "1"
            raise OptionError(f"{option} is {size}, but {reason}. Set {option} to {sizes}.")


def shard(model: Decoder, peers: ops.Peers | None, stage: int = 0, stages: int = 1) -> None:
    """After its weights are found and its ops quantised, and before it is loaded."""
    check_layout(model, peers.size if peers else 1, stages)
    if stages > 1:
        keep_stage(model, stage, stages)
    if peers and peers.size > 1:
        keep_share(model, peers)

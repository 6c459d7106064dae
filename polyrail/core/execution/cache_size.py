"""Divides one memory budget between the KV cache's blocks and the state cache's slots."""

import math

from polyrail.core.execution.image_encoder import IMAGE_CACHE_BYTES
from polyrail.core.execution.model_runner import CacheSize, ModelRunner
from polyrail.errors import DeviceError, OptionError
from polyrail.models.decoder import EncoderDecoder

FREE_MEMORY_MARGIN = 0.05
"""The share of the free memory that is kept for fragmentation, on top of what a trial has used."""
STATE_SHARE, STATE_SHARE_WITHOUT_KV = 0.5, 0.95
"""The most of the budget that recurrent states may take."""
STATES_FOR_EACH_SEQUENCE = 4
"""Two to run with, and two snapshots."""
LEAST_SEQUENCES = 16
"""Even a small batch takes turns among conversations, each of which has its snapshots."""
LEAST_STATES = 2
EMPTY_BLOCK_BYTES = 256
"""Without attention a block holds no KV, but its hash and its entries in the pool still count."""


def plan_cache_size(runners: list[ModelRunner], reserved: int = 0) -> CacheSize:
    """The size of every runner's caches on every rank, in a budget that spares `reserved` bytes."""
    first, options = runners[0], runners[0].options
    free = first.device.free_memory()
    budget = options.kv_cache_bytes
    if options.lora_memory:  # Adapters are loaded after the cache is made.
        reserved += options.lora_bytes // options.pp
    if first.images:
        reserved += IMAGE_CACHE_BYTES
    if budget is None:
        budget = int(free * first.device.cache_share)
        if share := options.memory_utilization:
            budget = _left_of_share(first, share, first.free_at_start - free + reserved)
        if reserved or share:
            budget = min(budget, int(free * (1 - FREE_MEMORY_MARGIN)) - reserved)
    kv_bytes = sum(runner.cache.block_bytes for runner in runners)
    slot_bytes = sum(runner.states.slot_bytes for runner in runners)

    # Every rank takes part, since only the first knows whether a draft model is recurrent.
    sequences = min(options.max_batch_size, options.num_blocks or options.max_batch_size)
    wanted = STATES_FOR_EACH_SEQUENCE * max(sequences, LEAST_SEQUENCES)
    state_share = STATE_SHARE if kv_bytes else STATE_SHARE_WITHOUT_KV
    fitting = int(budget * state_share) // slot_bytes if slot_bytes else wanted
    states = first.least_of_ranks(max(LEAST_STATES, min(wanted, fitting)))

    block_bytes, spares = kv_bytes or EMPTY_BLOCK_BYTES, first.cache.num_spares
    fitting = (budget - states * slot_bytes) // block_bytes
    if options.num_blocks is not None:
        blocks = options.num_blocks
    elif options.kv_cache_bytes is not None:
        if (blocks := fitting - spares) < 1:
            least = (1 + spares) * block_bytes + LEAST_STATES * slot_bytes
            held = "one block and two recurrent states" if slot_bytes else "one block"
            raise OptionError(f"kv_cache_memory must hold at least {held}, {least} bytes.")
    else:
        sides = 2 if isinstance(first.model, EncoderDecoder) else 1
        most = options.max_batch_size * sides * math.ceil(first.context_length / first.block_size)
        blocks = max(1, min(fitting, most))
    if (total := blocks * block_bytes + states * slot_bytes) > free:
        raise DeviceError(
            f"The KV cache would take {total / 1e9:.3g} GB, and only "
            f"{free / 1e9:.3g} GB are free. Lower kv_cache_memory or num_blocks."
        )
    return CacheSize(first.least_of_ranks(blocks), states)


def _left_of_share(runner: ModelRunner, share: float, used: int) -> int:
    allowed = int(share * (runner.device.total_memory or runner.free_at_start))
    if allowed <= used:
        raise DeviceError(
            f"memory_utilization allows {allowed / 1e9:.3g} GB, and the model takes "
            f"{used / 1e9:.3g} GB before any KV cache. Raise it, or set kv_cache_memory."
        )
    return allowed - used

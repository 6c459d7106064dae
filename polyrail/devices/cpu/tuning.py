"""Times the matmuls' prefetching and cache blocking on this host, once for each kind of weight.

No choice here can change a bit of a result. The best ones differ widely: a non-temporal prefetch,
for example, speeds up decoding on some CPUs and halves its speed on others.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from polyrail.devices.cpu.host import free_memory
from polyrail.devices.cpu.native import Native
from polyrail.devices.cpu.trial_matmul import COMPACT, TrialMatmul, pool_bytes
from polyrail.devices.tuning import Tuner
from polyrail.errors import first_line, is_host_error

logger = logging.getLogger(__name__)

LEAST_TUNED_WEIGHT = 1 << 22
"""A model whose matrices all have fewer values fits in the CPU's caches, and is not tuned for."""
LONE_ROWS, FEW_ROWS, MANY_ROWS = 1, 16, 264
VECTOR_TILE_ROWS = 6
POOLS_OF_ROOM = 4
"""Tuning holds up to two pools of trial weights, and leaves as much again to other programs."""
HINTS = ("L2", "L1", "non-temporal")


class Blocking(NamedTuple):
    """As in `csrc/tuning.h`. The default prefetch was the best one on Skylake and on Zen 4."""

    prefetch: str = "L2"
    lead: int = 1024
    chunk_bytes: int = 128 << 10
    tile_rows: int = VECTOR_TILE_ROWS
    unpacks: bool = False


class Tuning(NamedTuple):
    lone: Blocking
    few: Blocking
    many: Blocking
    block_rows: int = MANY_ROWS


class MatmulTuner:
    def __init__(self, native: Native, tuner: Tuner) -> None:
        self._native, self._tuner = native, tuner
        self._most_tile_rows: int = native.calls.MOST_TILE_ROWS
        blocking = Blocking(tile_rows=self._most_tile_rows)
        self._default = Tuning(lone=blocking, few=blocking, many=blocking)
        self._tunings: dict[str, Tuning] = {}
        self._compacts: bool | None = None
        self._lacks_memory = False
        self._to_native = cache(partial(to_native, native))

    def tuning(self, kind: str) -> Any:
        """What a matmul with this kind of weight takes as its first argument."""
        return self._to_native(self._tunings.get(kind, self._default))

    def prepare(self, kind: str, size: int) -> None:
        """Tunes for a weight of `size` values that is about to be packed, if that is worth it."""
        if kind not in self._tunings and self._is_worth_tuning(size):
            with self._timing():
                self._tunings[kind] = self._tune(TrialMatmul(self._native, kind))

    def compacts(self, size: int) -> bool:
        """Whether bfloat16 weights are faster in 12 bits, over steps of one row and of a few."""
        if not hasattr(self._native.calls, "compact_size"):
            return False
        if self._compacts is None and self._is_worth_tuning(size):
            trials = {kind: TrialMatmul(self._native, kind) for kind in (COMPACT, "bfloat16")}
            for kind in trials:
                self.prepare(kind, size)

            def run(trial: TrialMatmul) -> Tensor:
                trial(self.tuning(trial.kind), LONE_ROWS)
                return trial(self.tuning(trial.kind), FEW_ROWS)

            with self._timing():
                chosen = self._tuner.choose("the layout of bfloat16 weights", trials, run)
                self._compacts = chosen.kind == COMPACT
        return self._compacts is not False

    def _is_worth_tuning(self, size: int) -> bool:
        return self._tuner.enabled and size >= LEAST_TUNED_WEIGHT and not self._lacks_memory

    @contextmanager
    def _timing(self) -> Iterator[None]:
        """A host that is short of memory takes the choices of earlier starts, or the defaults."""
        has_room = free_memory() > POOLS_OF_ROOM * pool_bytes(self._native.threads)
        try:
            with self._tuner.timing() if has_room else nullcontext():
                yield
        except Exception as error:
            if not is_host_error(error):
                raise
            self._lacks_memory = True
            logger.info("The matmuls are not tuned: %s", first_line(error))

    def _tune(self, trial: TrialMatmul) -> Tuning:
        """Makes one choice after another, each with the earlier ones in place."""

        def choose(what: str, rows: int, candidates: dict[str, Tuning]) -> Tuning:
            batch = f"{rows} row{'s' * (rows > 1)}"
            return self._tuner.choose(
                f"{what}, for {batch} and {trial.kind} weights",
                candidates,
                lambda candidate: trial(self._to_native(candidate), rows),
            )

        best = self._default
        prefetches = {
            f"{hint}, {lead} bytes ahead": best._replace(lone=Blocking(hint, lead))
            for hint, lead in product(HINTS, (1024, 512, 2048))
        }
        best = choose("prefetching", LONE_ROWS, prefetches)
        for regime, rows in (("few", FEW_ROWS), ("many", MANY_ROWS)):
            for what, changes in self._blocking_choices(trial.kind, best.lone.lead).items():
                candidates = {
                    label: best._replace(**{regime: getattr(best, regime)._replace(**change)})
                    for label, change in changes.items()
                }
                best = choose(what, rows, candidates)
        blocks = {f"{rows} rows": best._replace(block_rows=rows) for rows in (MANY_ROWS, 132, 66)}
        return choose("the size of a block", MANY_ROWS, blocks)

    def _blocking_choices(self, kind: str, lead: int) -> dict[str, dict[str, dict[str, Any]]]:
        """For each choice, the fields that its candidates set, with the default first."""
        tile_rows = (self._most_tile_rows, VECTOR_TILE_ROWS, 4, 3)
        unpacking = {"in each tile": {"unpacks": False}, "once for all tiles": {"unpacks": True}}
        return ({"where 4-bit codes are unpacked": unpacking} if kind == "int4" else {}) | {
            "the rows in a tile": {f"{rows} rows": {"tile_rows": rows} for rows in tile_rows},
            "chunks of weights and their prefetching": {
                f"{size} KiB into {hint}": {
                    "chunk_bytes": size << 10,
                    "prefetch": hint,
                    "lead": lead,
                }
                for size, hint in ((128, "L2"), (48, "L2"), (12, "L1"))
            },
        }


def to_native(native: Native, tuning: Tuning) -> Any:
    blockings = (native.calls.Blocking(*one) for one in (tuning.lone, tuning.few, tuning.many))
    return native.calls.Tuning(*blockings, tuning.block_rows)

"""The raw results, which are kept in a JSON file, and who leads in them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

from workloads import Workload

from peers.home import BenchError
from peers.limit import Shape
from peers.suites import BASELINE, OURS, SUITES

BEHIND = 0.75
"""A peer under this share of the best peer's rate is out of the cell."""
FAIR_TRIAL = 5.0
"""Seconds of measurement that a peer gets before that, since a short turn may be unlucky."""
LEAST_ROUNDS = 3
"""Every ratio in the table rests on at least this many rounds, however long they take."""


@dataclass
class Cell:
    """One workload at one precision."""

    suite: str
    bits: int
    name: str
    shape: Shape
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """Each engine's turns, round by round."""
    ended: dict[str, float] = field(default_factory=dict)
    """The peers that fell behind within a turn, and the seconds after which it was ended."""
    missed: dict[str, list[int]] = field(default_factory=dict)
    """The rounds that each peer sat out, counted from 0."""
    weight_bytes: int = 0
    """The size of the weights that Polyrail reads in a decoding step, as it reports it."""

    @property
    def workload(self) -> Workload:
        return SUITES[self.suite].workloads[self.name]

    def rate(self, engine: str) -> float:
        return self.workload.counted / median(self.seconds[engine])

    def best_peer(self) -> str | None:
        peers = [engine for engine in self.seconds if engine not in (OURS, BASELINE)]
        return max(peers, key=self.rate, default=None)

    def ratios(self, peer: str) -> list[float]:
        """Polyrail's rate over the peer's, in each round that both ran."""
        missed = self.missed.get(peer, [])
        paired = [turn for at, turn in enumerate(self.seconds.get(OURS, [])) if at not in missed]
        return [theirs / ours for ours, theirs in zip(paired, self.seconds[peer], strict=False)]

    def next_round(self, engines: list[str], done: int, rounds: int, budget: float) -> list[str]:
        """Returns the engines that take a turn after `done` rounds. None do in a finished cell."""
        spent = sum(map(sum, self.seconds.values()))
        if done < rounds and (not done or spent <= budget):
            return [engine for engine in engines if not self.is_out(engine)]
        # Only the engines that the table shows go on. If the best peer then falls behind another
        # one, that one is shown instead, and so it has to make up its rounds too.
        shown = [engine for engine in engines if engine in (OURS, BASELINE, self.best_peer())]
        short = [one for one in shown if len(self.seconds[one]) < min(rounds, LEAST_ROUNDS)]
        return [engine for engine in shown if engine in short or (short and engine == OURS)]

    def patience(self, engine: str) -> float | None:
        """The seconds after which the engine would be too far behind the best peer."""
        best = self.best_peer()
        if best is None or engine in (OURS, BASELINE) or engine in self.seconds:
            return None
        return max(FAIR_TRIAL, median(self.seconds[best]) / BEHIND)

    def is_out(self, engine: str) -> bool:
        turns, best = self.seconds.get(engine, []), self.best_peer()
        if best is None or engine in (OURS, BASELINE) or sum(turns) < FAIR_TRIAL:
            return engine in self.ended
        return min(turns) > median(self.seconds[best]) / BEHIND


class Variant(NamedTuple):
    """A model as one engine runs it at one precision."""

    model: str
    bits: int
    engine: str


@dataclass(frozen=True)
class Quality:
    model: str
    bits: int
    engine: str
    windows: int
    mean_kl: float
    """In nats a token, from the unquantised model's distribution."""

    @property
    def variant(self) -> Variant:
        return Variant(self.model, self.bits, self.engine)


@dataclass
class Results:
    machine: str
    peaks: list[dict[str, float]] = field(default_factory=list)
    """The probe's readings."""
    cells: list[Cell] = field(default_factory=list)
    qualities: list[Quality] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        if "qualities" not in saved:
            raise BenchError(
                f"{path} is from an older benchmark. Delete it, or give another --out."
            )
        qualities = [Quality(**quality) for quality in saved["qualities"]]
        cells = [Cell(**{**cell, "shape": Shape(**cell["shape"])}) for cell in saved["cells"]]
        return cls(saved["machine"], saved["peaks"], cells, qualities)

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    def add(self, cell: Cell) -> None:
        """In the place of an earlier run's."""
        cells = {_place(one): one for one in (*self.cells, cell)}
        self.cells = [cells[place] for place in sorted(cells)]
        if (
            OURS in cell.seconds
        ):  # The peers' versions are pinned, but our kernels may have changed.
            self._forget(Variant(cell.workload.model, cell.bits, OURS))

    def add_quality(self, quality: Quality) -> None:
        self._forget(quality.variant)
        self.qualities.append(quality)

    def quality(self, variant: Variant) -> Quality | None:
        return next((one for one in self.qualities if one.variant == variant), None)

    def unscored(self, windows: int) -> list[Variant]:
        """The table's quantised variants whose KL divergence is not known on so many windows."""
        shown = [
            Variant(cell.workload.model, cell.bits, engine)
            for cell in self.cells
            if cell.bits < 16 and OURS in cell.seconds and (peer := cell.best_peer())
            for engine in (OURS, peer)
        ]
        scored = {one.variant for one in self.qualities if one.windows == windows}
        return [variant for variant in dict.fromkeys(shown) if variant not in scored]

    def best_peaks(self) -> dict[str, float]:
        return {kind: max(reading[kind] for reading in self.peaks) for kind in self.peaks[0]}

    def _forget(self, variant: Variant) -> None:
        self.qualities = [one for one in self.qualities if one.variant != variant]


def _place(cell: Cell) -> tuple[int, int, int]:
    workloads = list(SUITES[cell.suite].workloads)
    return list(SUITES).index(cell.suite), -cell.bits, workloads.index(cell.name)

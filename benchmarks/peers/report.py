"""The table and the chart."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from peers.limit import least_seconds
from peers.results import Cell, Results, Variant
from peers.suites import BASELINE, HEADLINE, NAMES, OURS, SUITES

HEADING = (
    "| Model | Bits | Workload | Polyrail | Peer | Its rate | Ratio | Range | Rounds "
    "| Share of limit | Polyrail's KL | Peer's KL |"
)
AHEAD, SHORT, INK = "#2b7bba", "#d1782f", "#444444"


@dataclass(frozen=True)
class Row:
    cell: Cell
    peer: str

    @property
    def model(self) -> str:
        return Path(self.cell.workload.model).name.removesuffix("-Instruct")

    @property
    def ratios(self) -> list[float]:
        return self.cell.ratios(self.peer)


def rows(results: Results) -> list[Row]:
    """Each cell beside its best peer, and beside the baseline where that ran."""
    return [
        Row(cell, peer)
        for cell in results.cells
        for peer in (cell.best_peer(), BASELINE)
        if peer in cell.seconds and OURS in cell.seconds
    ]


def table(results: Results) -> str:
    peaks = results.best_peaks()
    lines = [HEADING, "|---" * (HEADING.count("|") - 1) + "|"]
    for row in rows(results):
        cell, ratios = row.cell, row.ratios
        figures = (
            row.model,
            str(cell.bits),
            cell.name,
            _rate(cell.rate(OURS)),
            NAMES[row.peer],
            _rate(cell.rate(row.peer)),
            f"**{median(ratios):.2f}**",
            f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "",
            str(len(ratios)),
            _share_of_limit(cell, peaks),
            _mean_kl(results, cell, OURS),
            _mean_kl(results, cell, row.peer),
        )
        lines.append(f"| {' | '.join(figures)} |")
    bandwidth, slowest = peaks.pop("bandwidth"), min(one["bandwidth"] for one in results.peaks)
    arithmetic = ", ".join(f"{peak / 1e9:,.0f} in {kind}" for kind, peak in peaks.items())
    return (
        "\n".join(lines)
        + "\n\n"
        + _headline(results)
        + "Rates are tokens a second, but for summaries: documents an hour.\n"
        + _describe_kl(results)
        + f"Measured on {results.machine}.\n"
        + f"Memory gave {slowest / 1e9:.0f} to {bandwidth / 1e9:.0f} GB/s. "
        + f"The peak GOP/s were {arithmetic}.\n"
    )


def _share_of_limit(cell: Cell, peaks: dict[str, float]) -> str:
    least = least_seconds(cell.shape, cell.workload, cell.bits, cell.weight_bytes, peaks)
    turns = cell.seconds[OURS]
    if min(turns) < least:
        # That turn proves that the machine can do more than the probe saw, as it can when a large
        # cache holds the weights. The true limit is then unknown, but is no slower than the turn.
        return f"at most {min(turns) / median(turns):.0%}"
    return f"{least / median(turns):.0%}"


def _mean_kl(results: Results, cell: Cell, engine: str) -> str:
    quality = results.quality(Variant(cell.workload.model, cell.bits, engine))
    return f"{quality.mean_kl:.4f}" if quality else ""


def _describe_kl(results: Results) -> str:
    if not (counts := sorted({quality.windows for quality in results.qualities})):
        return ""
    windows = f"{' or '.join(map(str, counts))} window{'s' * (counts != [1])}"
    return f"KL is the mean divergence from the unquantised model, on {windows} of text.\n"


def _headline(results: Results) -> str:
    shown = [row for row in rows(results) if row.cell.suite == HEADLINE and row.peer != BASELINE]
    if not shown:
        return ""
    suite = SUITES[HEADLINE]
    mean = geometric_mean(median(row.ratios) for row in shown)
    worst = min(shown, key=lambda row: median(row.ratios))
    return (
        f"Over {len(shown)} of {worst.model}'s {len(suite.bits) * len(suite.workloads)} cells, "
        f"the geometric mean of the ratios is {mean:.2f}. The worst is {worst.cell.bits}-bit "
        f"{worst.cell.name}, at {median(worst.ratios):.2f} against {NAMES[worst.peer]}.\n"
    )


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}"


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib import rc_context  # It is slow to import.
    from matplotlib.figure import Figure

    shown = [row for row in rows(results) if row.peer != BASELINE]
    figure = Figure(figsize=(8, 1.2 + 0.26 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        low, middle, high = min(row.ratios), median(row.ratios), max(row.ratios)
        axes.barh(place, middle, height=0.7, color=AHEAD if middle >= 1 else SHORT)
        axes.hlines(place, low, high, color=INK, linewidth=1)
        label = f"  {middle:.2f} x {NAMES[row.peer]}"
        axes.text(max(high, 1), place, label, va="center", fontsize=8, color=INK)
    labels = [f"{row.model}, {row.cell.bits}-bit, {row.cell.name}" for row in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, 1.4 * max([1, *(ratio for row in shown for ratio in row.ratios)]))
    axes.axvline(1, color=INK, linewidth=1, linestyle=":")
    axes.set_xlabel("Polyrail's rate over the best peer's: median and range", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "polyrail"}):
        figure.savefig(path, metadata={"Date": None})

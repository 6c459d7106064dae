"""Draws a benchmark's figures against batch size."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from polyrail.cli.bench.measure import Figures, Workload
from polyrail.errors import OptionError

FORMATS = (".png", ".svg", ".pdf")
PANELS = {
    "output_tokens_per_s": "Output tokens/s",
    "ttft_ms": "Time to first token (ms)",
    "itl_ms": "Inter-token latency (ms)",
}


def check_plot(path: Path) -> None:
    """Checks that the plot can be saved, before the long run starts."""
    if path.suffix.lower() not in FORMATS:
        raise OptionError(f"--plot must end in one of {', '.join(FORMATS)}, and {path} does not.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptionError(f"Cannot write {path}. Choose a file in a folder that you can write to.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise OptionError("--plot needs matplotlib: pip install 'polyrail[plot]'.") from None


def save_plot(path: Path, title: str, results: Mapping[Workload, Figures]) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, dict[int, Figures]] = defaultdict(dict)
    for workload in sorted(results, key=lambda workload: workload.batch_size):
        label = f"{workload.input_len} in, {workload.output_len} out"
        curves[label][workload.batch_size] = results[workload]
    sizes = sorted({workload.batch_size for workload in results})

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, heading) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.set_xscale("log", base=2)
        for label, points in curves.items():
            values = [getattr(figures, name) for figures in points.values()]
            axes.plot(list(points), values, marker="o", label=label)
        axes.set(title=heading, xlabel="Batch size", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.set_xticks(sizes, map(str, sizes))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=150)

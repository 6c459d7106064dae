"""A line of JSON for each step and each evaluation, and a plot of their losses."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from polyrail.train.files import write_text

logger = logging.getLogger(__name__)

Figures = dict[str, float]
CURVES = {"": ("training", "-"), "eval_": ("held out", "o-")}
"""By the prefix of a figure's name."""


class StepLog:
    """A file with a line of JSON for each record. Every record has a `step`."""

    def __init__(self, path: Path, since: int) -> None:
        """Drops the records after step `since`, because a resumed run repeats those steps."""
        self._path = path
        write_text(path, "".join(json.dumps(one) + "\n" for one in self._read(since) if since))

    def add(self, record: Mapping[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def _read(self, last_step: float = math.inf) -> list[Any]:
        records = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a crash may have truncated a line
                if (record := json.loads(line))["step"] <= last_step:
                    records.append(record)
        return records


class Metrics(StepLog):
    def __init__(self, path: Path, plot: Path, since: int) -> None:
        super().__init__(path, since)
        self._plot = plot
        if not find_spec("matplotlib"):
            logger.warning("There will be no loss plot without `pip install 'polyrail[plot]'`.")

    def last(self, name: str) -> float | None:
        return next((record[name] for record in reversed(self._read()) if name in record), None)

    def draw(self, headline: str) -> None:
        """Plots the loss, below the run's main figure if that is another."""
        if not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        names, records = dict.fromkeys((headline, "loss")), self._read()
        figure = Figure(figsize=(7, 1 + 3 * len(names)), layout="constrained")
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(len(names), 1, place, xlabel="Step", ylabel=name.title())
            for prefix, (label, style) in CURVES.items():
                key = prefix + name
                if points := [(one["step"], one[key]) for one in records if key in one]:
                    axes.plot(*zip(*points, strict=True), style, label=label)
                    axes.legend()
            axes.grid(alpha=0.3)
        figure.savefig(self._plot, dpi=120)

"""A line of JSON for each step and each evaluation, and a plot of their losses."""

import json
import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from polyrail.train.files import write_text

logger = logging.getLogger(__name__)

Figures = dict[str, float]
CURVES = {"loss": ("training", "-"), "eval_loss": ("held out", "o-")}


class Metrics:
    def __init__(self, path: Path, plot: Path, since: int) -> None:
        """Drops the records after step `since`, because a resumed run repeats those steps."""
        self._path, self._plot = path, plot
        self.records: list[Figures] = []
        for line in path.read_bytes().splitlines() if since and path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a crash may have truncated a line
                if (record := json.loads(line))["step"] <= since:
                    self.records.append(record)
        write_text(path, "".join(json.dumps(record) + "\n" for record in self.records))
        if not find_spec("matplotlib"):
            logger.warning("There will be no loss plot without `pip install 'polyrail[plot]'`.")

    def add(self, record: Figures) -> None:
        self.records.append(record)
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def last(self, name: str) -> float | None:
        return next((record[name] for record in reversed(self.records) if name in record), None)

    def draw(self) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
        for name, (label, style) in CURVES.items():
            if points := [(one["step"], one[name]) for one in self.records if name in one]:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend()
        axes.grid(alpha=0.3)
        figure.savefig(self._plot, dpi=120)

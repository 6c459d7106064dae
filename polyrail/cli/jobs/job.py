"""A batch job from start to finish."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from polyrail import EngineOptions
from polyrail.cli.answers import load
from polyrail.cli.jobs.results import IfPresent, Results, open_results
from polyrail.cli.jobs.rows import Row, RowFormat, read_rows
from polyrail.cli.jobs.window import in_order
from polyrail.cli.terminal import note, progress
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import OptionError, PolyrailError, RequestError
from polyrail.text.lines import open_text, read_lines

if TYPE_CHECKING:
    from polyrail import Engine
    from polyrail.core.requests.request import BaseRequest


class JobTask(NamedTuple):
    """What a job does with each row."""

    rows: RowFormat
    prepare: Callable[["Engine", Any], "BaseRequest"]
    sample: object
    """A prompt that `prepare` accepts, unless the flags are wrong for every row."""
    as_record: Callable[[Any], dict[str, Any]]


def if_present(resume: bool, overwrite: bool, output_file: Path | None) -> IfPresent:
    if resume and overwrite:
        raise OptionError("Give --resume or --overwrite, not both.")
    if (resume or overwrite) and output_file is None:
        raise OptionError("--resume and --overwrite need --output-file.")
    return "resume" if resume else "overwrite" if overwrite else "refuse"


def run_job(
    model: str,
    options: EngineOptions,
    task: JobTask,
    *,
    input_file: Path,
    output_file: Path | None,
    if_present: IfPresent,
    at_once: int,
) -> None:
    awaited = follow_if_launched(model, options)  # the files are rank 0's
    with (
        open_text(input_file) as source,
        open_results(output_file, input_file, if_present) as results,
    ):
        total = _count_rows(input_file)
        rows = read_rows(source, input_file, task.rows)
        if if_present == "resume":
            rows = results.skip_done(rows)
        earlier = results.rows
        # A job that is already complete needs no model.
        if first := next(rows, None):
            with load(model, options) as engine:
                _answer(engine, chain([first], rows), results, task, at_once, total)
        elif awaited:  # the other ranks leave only when an engine closes
            load(model, options).close()
    if results.failed == results.rows:
        raise RequestError(f"No row was answered. The first error is on {results.first_failure}")
    note(_summary(results, earlier))


def _count_rows(path: Path) -> int | None:
    if not path.is_file():
        return None  # a pipe can be read only once
    with open_text(path) as file:
        return sum(1 for _ in read_lines(file))


def _answer(
    engine: "Engine",
    rows: Iterator[Row],
    results: Results,
    task: JobTask,
    at_once: int,
    total: int | None,
) -> None:
    def request(row: Row) -> "BaseRequest":
        if isinstance(row.prompt, RequestError):
            raise row.prompt
        return task.prepare(engine, row.prompt)

    # Flags that no prompt could satisfy are refused once, not once for each row.
    task.prepare(engine, task.sample)
    # Results that scroll by on the terminal would tear the bar.
    with progress("Rows", total, results.rows, hidden=results.file.isatty()) as advance:
        for row, outcome in in_order(engine, rows, request, at_once):
            if isinstance(outcome, PolyrailError):
                results.write(row, {"error": str(outcome)})
            else:
                results.write(row, task.as_record(outcome))
            advance()


def _summary(results: Results, earlier: int) -> str:
    summary = f"Answered {results.rows - results.failed:,} of {results.rows:,} rows"
    summary += f" ({earlier:,} were already done)." if earlier else "."
    if results.truncated:
        summary += f" Truncated {results.truncated:,}."
    if results.failed:
        summary += f" {results.failed:,} failed, the first on {results.first_failure}"
    return summary

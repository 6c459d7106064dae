"""A batch job from start to finish."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from polyrail import EngineOptions, SamplingParams
from polyrail.cli.answers import as_prompt, as_record, load
from polyrail.cli.jobs.results import IfPresent, Results, open_results
from polyrail.cli.jobs.rows import Row, read_rows
from polyrail.cli.jobs.window import in_order
from polyrail.cli.terminal import note, progress
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import PolyrailError, RequestError
from polyrail.text.lines import open_text, read_lines

if TYPE_CHECKING:
    from polyrail import Engine, Request


def run_job(
    model: str,
    options: EngineOptions,
    params: SamplingParams,
    *,
    input_file: Path,
    output_file: Path | None,
    if_present: IfPresent,
    at_once: int,
    raw: bool,
) -> None:
    awaited = follow_if_launched(model, options)  # the files are rank 0's
    with (
        open_text(input_file) as source,
        open_results(output_file, input_file, if_present) as results,
    ):
        total = _count_rows(input_file)
        rows = read_rows(source, input_file)
        if if_present == "resume":
            rows = results.skip_done(rows)
        earlier = results.rows
        # A job that is already complete needs no model.
        if first := next(rows, None):
            with load(model, options) as engine:
                _answer(engine, chain([first], rows), results, params, raw, at_once, total)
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
    params: SamplingParams,
    raw: bool,
    at_once: int,
    total: int | None,
) -> None:
    def request(row: Row) -> "Request":
        if isinstance(row.prompt, RequestError):
            raise row.prompt
        return engine.prepare(as_prompt(engine, row.prompt, raw), params)

    # Flags that no prompt could satisfy are refused once, not once for each row.
    engine.prepare([0] if params.source_language is None else "a", params)
    # Results that scroll by on the terminal would tear the bar.
    with progress("Rows", total, results.rows, hidden=results.file.isatty()) as advance:
        for row, outcome in in_order(engine, rows, request, at_once):
            if isinstance(outcome, PolyrailError):
                results.write(row, {"error": str(outcome)})
            else:
                results.write(row, as_record(outcome))
            advance()


def _summary(results: Results, earlier: int) -> str:
    summary = f"Answered {results.rows - results.failed:,} of {results.rows:,} rows"
    summary += f" ({earlier:,} were already done)." if earlier else "."
    if results.truncated:
        summary += f" Truncated {results.truncated:,}."
    if results.failed:
        summary += f" {results.failed:,} failed, the first on {results.first_failure}"
    return summary

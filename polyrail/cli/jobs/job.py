"""A batch job from start to finish."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from polyrail import EngineOptions, SamplingParams
from polyrail.cli.answers import load
from polyrail.cli.jobs.results import IfPresent, Results, open_results
from polyrail.cli.jobs.rows import OPENAI_KEYS, JobRow, job_rows
from polyrail.cli.jobs.settings import job_settings
from polyrail.cli.jobs.window import Work, in_order
from polyrail.cli.terminal import note, progress
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import OptionError, PolyrailError, RequestError
from polyrail.rows import Columns, open_rows

if TYPE_CHECKING:
    from polyrail import Engine
    from polyrail.cli.jobs.openai_batch import BatchService
    from polyrail.core.requests.request import BaseRequest


class JobTask(NamedTuple):
    """What a job does with each row."""

    columns: Sequence[str]
    prepare: Callable[["Engine", Mapping[str, Any]], "BaseRequest"]
    sample: Mapping[str, Any]
    """A row that `prepare` accepts, unless the flags are wrong for every row."""
    as_record: Callable[[Any], dict[str, Any]]
    flags: Mapping[str, Any]
    """The command's own flags that change its results."""
    sampling: SamplingParams = SamplingParams()
    """The defaults for the bodies in one of OpenAI's batch files."""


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
    columns: str | None,
    output_file: Path | None,
    if_present: IfPresent,
    at_once: int,
) -> None:
    awaited = follow_if_launched(model, options)  # the files are rank 0's
    named = Columns((*task.columns, "id", *OPENAI_KEYS), columns)
    settings = job_settings(model, options, {**task.flags, "columns": named.renamed or None})
    with (
        open_rows(input_file, named) as source,
        open_results(output_file, input_file, if_present, settings) as results,
    ):
        total = _count_rows(input_file, named)
        rows = job_rows(source, named.known)
        if if_present == "resume":
            rows = results.skip_done(rows)
        earlier = results.rows
        # A job that is already complete needs no model.
        if first := next(rows, None):
            with load(model, options) as engine:
                if not first.is_openai:
                    # Flags that no prompt could satisfy are refused once, not once for each row.
                    task.prepare(engine, task.sample)
                Job(engine, model, task).answer(chain([first], rows), results, at_once, total)
        elif awaited:  # the other ranks leave only when an engine closes
            load(model, options).close()
    if results.failed == results.rows:
        raise RequestError(f"No row was answered. The first error is on {results.first_failure}")
    note(_summary(results, earlier))


class Job:
    def __init__(self, engine: "Engine", model: str, task: JobTask) -> None:
        self._engine, self._model, self._task = engine, model, task

    def answer(
        self, rows: Iterator[JobRow], results: Results, at_once: int, total: int | None
    ) -> None:
        # Results that scroll by on the terminal would tear the bar.
        with progress("Rows", total, results.rows, hidden=results.file.isatty()) as advance:
            for row, outcome in in_order(self._engine, rows, self._work, at_once):
                failed = isinstance(outcome, PolyrailError)
                results.write(row, _failure(row, outcome) if failed else outcome)
                advance()

    def _work(self, row: JobRow) -> Work:
        if row.row.fault:
            raise row.row.fault
        if row.is_openai:
            return self._service.work(row.row.cells)
        request = self._task.prepare(self._engine, row.row.cells)
        return Work([request], lambda: self._task.as_record(request.result()))

    @cached_property
    def _service(self) -> "BatchService":
        from polyrail.cli.jobs.openai_batch import BatchService  # It imports the whole server.

        return BatchService(self._engine, self._model, self._task.sampling)


def _failure(row: JobRow, error: PolyrailError) -> dict[str, Any]:
    if not row.is_openai:
        return {"error": str(error)}
    from polyrail.cli.jobs.openai_batch import failure

    return failure(error)


def _count_rows(path: Path, columns: Columns) -> int | None:
    """This also finds a damaged file before the model loads."""
    if not path.is_file():
        return None  # a pipe can be read only once
    with open_rows(path, columns) as file:
        return sum(1 for _ in file)


def _summary(results: Results, earlier: int) -> str:
    summary = f"Answered {results.rows - results.failed:,} of {results.rows:,} rows"
    summary += f" ({earlier:,} were already done)." if earlier else "."
    if results.truncated:
        summary += f" Truncated {results.truncated:,}."
    if results.failed:
        summary += f" {results.failed:,} failed, the first on {results.first_failure}"
    return summary

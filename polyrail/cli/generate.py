"""`polyrail generate`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from polyrail.cli.answers import as_prompt, as_record, load, stream
from polyrail.cli.flags import (
    DEFAULT_ENGINE,
    DEFAULT_SAMPLING,
    INTEGER,
    ColumnNames,
    EngineFlags,
    Model,
    SamplingFlags,
    Switch,
    require_positive,
)
from polyrail.cli.jobs.job import JobTask, if_present, run_job
from polyrail.cli.jobs.rows import CONTEXT_KEYS, PROMPT_KEYS, prompt_of, with_context
from polyrail.cli.jobs.sampling import SAMPLING_KEYS, with_row_fields
from polyrail.cli.jobs.settings import non_defaults
from polyrail.cli.terminal import show, show_json
from polyrail.errors import OptionError
from polyrail.text.image_parts import about_images

if TYPE_CHECKING:
    from polyrail import Engine, Request, SamplingParams

logger = logging.getLogger(__name__)

JOB = Parameter(group=Group("Batch job", sort_key=0))


def generate(
    *,
    model: Model,
    prompt: str | None = None,
    image: Annotated[list[str] | None, Parameter(metavar="PATH|URL")] = None,
    raw: Switch = False,
    batch_size: Annotated[int | None, INTEGER] = None,
    json: Switch = False,
    input_file: Annotated[Path | None, JOB] = None,
    columns: Annotated[ColumnNames, JOB] = None,
    output_file: Annotated[Path | None, JOB] = None,
    resume: Annotated[Switch, JOB] = False,
    overwrite: Annotated[Switch, JOB] = False,
    sampling: SamplingFlags = DEFAULT_SAMPLING,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Answer a prompt, or every row of a file.

    Args:
        prompt: The text to answer. It goes through the chat template if the model has one.
        image: An image that the prompt is about. Repeat the flag for several.
        raw: Continue the text as it is, without the chat template.
        batch_size: How many requests run at once: copies of the prompt, or rows of the file.
        json: Print each request's result as one line of JSON.
        input_file: A prompt on each line, one of OpenAI's batch files, or JSON, CSV or Parquet
            with `prompt`, `src` or `messages`.
        output_file: Where the rows' results go, as JSON Lines. By default, stdout.
        resume: Continue after the rows that the output file already has.
        overwrite: Replace the output file.
    """
    require_positive("--batch-size", batch_size)
    existing = if_present(resume, overwrite, output_file)
    if image and (raw or prompt is None):
        raise OptionError(
            "--image goes with --prompt, and without --raw. The rows of a file name their own."
        )
    if input_file is not None and prompt is None:
        run_job(
            model,
            engine,
            _task(sampling, raw),
            input_file=input_file,
            columns=columns,
            output_file=output_file,
            if_present=existing,
            at_once=batch_size or engine.max_batch_size * engine.dp,
        )
        return

    if prompt is None or input_file is not None:
        raise OptionError("Give either --prompt or --input-file.")
    if not prompt:
        raise OptionError("--prompt is empty. Give it some text.")
    if columns is not None:
        raise OptionError("--columns needs --input-file.")
    if output_file is not None:
        raise OptionError("--output-file needs --input-file. To save one answer, redirect stdout.")
    if not json and (sampling.logprobs is not None or sampling.prompt_logprobs):
        raise OptionError("Log-probabilities are printed only with --json. Add it.")
    with load(model, engine) as loaded:
        asked = about_images(prompt, image) if image else as_prompt(loaded, prompt, raw)
        requests = [loaded.prepare(asked, sampling) for _ in range(batch_size or 1)]
        if streams := not json and len(requests) == sampling.n == 1:
            stream(loaded, requests[0])
        else:
            for _ in loaded.run(requests):
                pass
        results = [request.result() for request in requests]
    if json:
        for result in results:
            show_json(as_record(result))
        return
    if not streams:
        _show_numbered([output.text for result in results for output in result.outputs])
    if results[0].truncated:
        logger.warning("The prompt was cut to %d tokens.", len(results[0].prompt_token_ids))


def _task(sampling: "SamplingParams", raw: bool) -> JobTask:
    def prepare(loaded: "Engine", cells: Mapping[str, Any]) -> "Request":
        prompt = with_context(prompt_of(cells, PROMPT_KEYS), cells, raw)
        return loaded.prepare(as_prompt(loaded, prompt, raw), with_row_fields(sampling, cells))

    sample = {"prompt": [0] if sampling.source_language is None else "a"}
    flags = non_defaults(sampling) | {"raw": raw or None}
    columns = (*PROMPT_KEYS, *CONTEXT_KEYS, *SAMPLING_KEYS)
    return JobTask(columns, prepare, sample, as_record, flags, sampling)


def _show_numbered(answers: list[str]) -> None:
    for number, answer in enumerate(answers, 1):
        show(f"--- {number} of {len(answers)} ---\n{answer}")

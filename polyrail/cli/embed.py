"""`polyrail embed`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from polyrail import EmbeddingOutput
from polyrail.cli.answers import load
from polyrail.cli.flags import DEFAULT_ENGINE, INTEGER, ColumnNames, EngineFlags, Model, Switch
from polyrail.cli.generate import JOB
from polyrail.cli.jobs.job import JobTask, if_present, run_job
from polyrail.cli.jobs.rows import TEXT_KEYS, prompt_of
from polyrail.cli.terminal import show_json
from polyrail.errors import OptionError

if TYPE_CHECKING:
    from polyrail import Engine
    from polyrail.core.requests.pooling import EmbeddingRequest


def embed(
    *,
    model: Model,
    text: str | None = None,
    prompt_name: str | None = None,
    dimensions: Annotated[int | None, INTEGER] = None,
    truncate: Literal["left", "right"] | None = None,
    input_file: Annotated[Path | None, JOB] = None,
    columns: Annotated[ColumnNames, JOB] = None,
    output_file: Annotated[Path | None, JOB] = None,
    resume: Annotated[Switch, JOB] = False,
    overwrite: Annotated[Switch, JOB] = False,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Embed a text, or every row of a file.

    Args:
        text: The text to embed. The result is printed as one line of JSON.
        prompt_name: One of the checkpoint's prompts, such as query, to put before each text.
        dimensions: Keep only the first values of each embedding.
        truncate: The side to cut from a text that is too long. By default, it is refused.
        input_file: A text on each line, or JSON, CSV or Parquet with `text`, `input` or `prompt`.
        output_file: Where the rows' results go, as JSON Lines. By default, stdout.
        resume: Continue after the rows that the output file already has.
        overwrite: Replace the output file.
    """
    existing = if_present(resume, overwrite, output_file)
    if (text is None) == (input_file is None):
        raise OptionError("Give either --text or --input-file.")
    settings: dict[str, Any] = {
        "prompt_name": prompt_name,
        "dimensions": dimensions,
        "truncate": truncate,
    }

    def prepare(loaded: "Engine", cells: Mapping[str, Any]) -> "EmbeddingRequest":
        return loaded.prepare_embedding(cast(Any, prompt_of(cells, TEXT_KEYS)), **settings)

    if input_file is not None:
        sample = {"text": [0] if prompt_name is None else "a"}
        run_job(
            model,
            engine,
            JobTask(TEXT_KEYS, prepare, sample, _as_record, settings),
            input_file=input_file,
            columns=columns,
            output_file=output_file,
            if_present=existing,
            at_once=engine.max_batch_size * engine.dp,
        )
    elif output_file is not None:
        raise OptionError("--output-file needs --input-file. To save one result, redirect stdout.")
    else:
        with load(model, engine) as loaded:
            show_json(_as_record(loaded.embed(text or "", **settings)[0]))


def _as_record(output: EmbeddingOutput) -> dict[str, Any]:
    return {
        "embedding": output.embedding,
        "prompt_tokens": len(output.prompt_token_ids),
        "truncated": output.truncated,
    }

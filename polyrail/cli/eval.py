"""`polyrail eval`."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from polyrail.cli.answers import load
from polyrail.cli.flags import (
    DEFAULT_ENGINE,
    INTEGER,
    ColumnNames,
    EngineFlags,
    Model,
    Switch,
    require_positive,
)
from polyrail.cli.terminal import note, progress, show_json, show_table
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import OptionError, suggest
from polyrail.evaluate.benchmarks import benchmark_named
from polyrail.evaluate.dataset import Task, load_tasks, subjects_named
from polyrail.evaluate.exam import Answer, answer_tasks
from polyrail.evaluate.file_names import DataFile, find_files
from polyrail.evaluate.methods import Generation, Likelihood, Method, ReplyLikelihood
from polyrail.evaluate.prompts import Prompter
from polyrail.evaluate.scores import COLUMNS, Score, by_subject, check_writable, overall, save_csv

METHODS = ("generate", "loglikelihood")
REPLY_TOKENS = 32
QUESTIONS_AT_ONCE = 64
"""The default batch is large enough to keep the engine busy, and small enough to show progress."""


def evaluate(
    *,
    model: Model,
    bench: Annotated[str, Parameter(metavar="mmlu|ceval")],
    split: str | None = None,
    subject: str = "all",
    num_samples: Annotated[int | None, INTEGER] = None,
    shots: Annotated[int, INTEGER] = 0,
    method: Annotated[str, Parameter(metavar="|".join(METHODS))] = "generate",
    max_tokens: Annotated[int | None, INTEGER] = None,
    raw: Switch = False,
    batch_size: Annotated[int, INTEGER] = QUESTIONS_AT_ONCE,
    data_dir: Path | None = None,
    columns: ColumnNames = None,
    output_csv: Path | None = None,
    json: Switch = False,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Measure accuracy on MMLU or C-Eval, for each subject and overall.

    Args:
        bench: The benchmark.
        split: test, val, dev, or all (val and test). The default is test for MMLU, val for C-Eval.
        subject: One subject, a comma-separated list, or all.
        num_samples: Ask only the first N questions of each subject.
        shots: How many solved examples from the dev split go before each question.
        method: generate reads the letter from a greedy reply. loglikelihood picks the most
            probable of the four letters.
        max_tokens: The most tokens in a generated reply. By default, 32.
        raw: Generate from plain text, without the chat template.
        batch_size: How many questions go to the engine at once.
        data_dir: A local folder or file of questions in CSV, JSON Lines, Parquet or Arrow.
            By default, the questions are downloaded from Hugging Face.
        output_csv: Also save the table in this file.
        json: Print the result as one line of JSON.
    """
    benchmark, method = benchmark_named(bench), _method_named(method)
    splits = benchmark.splits(split)
    require_positive("--num-samples", num_samples)
    require_positive("--max-tokens", max_tokens)
    require_positive("--batch-size", batch_size)
    if shots < 0:
        raise OptionError(f"--shots must be at least 0, not {shots}.")
    if max_tokens is not None and method != "generate":
        raise OptionError("--max-tokens needs --method generate: no reply is written otherwise.")
    follow_if_launched(model, engine)  # Only rank 0 goes on to read and write files.
    if output_csv is not None:
        output_csv = output_csv.expanduser()
        check_writable(output_csv)
    tasks = load_tasks(
        benchmark,
        splits,
        subjects=subjects_named(subject),
        num_samples=num_samples,
        shots=shots,
        data_dir=data_dir,
        columns=columns,
    )
    if output_csv is not None and data_dir is not None:
        _protect_data(output_csv, find_files(data_dir, benchmark, splits[0]))

    with load(model, engine) as loaded:
        prompter = Prompter(loaded, benchmark)
        chat = method == "generate" and prompter.has_chat_template and not raw
        likelihood = ReplyLikelihood if prompter.closes_prompts else Likelihood
        scorer: Method = (
            Generation(loaded, prompter, chat, max_tokens or REPLY_TOKENS)
            if method == "generate"
            else likelihood(loaded, prompter)
        )
        answers = _collect(answer_tasks(scorer, tasks, loaded.max_length, batch_size), tasks)

    subjects, total = by_subject(answers), overall(answers, loaded.max_length)
    split = "+".join(splits)
    try:
        if json:
            setting = {"model": model, "bench": benchmark.name, "split": split, "shots": shots}
            setting |= {"method": method, "chat_template": chat}
            show_json(setting | {"subjects": list(map(asdict, subjects)), "overall": asdict(total)})
        else:
            how = f"{shots}-shot, {method}{' through the chat template' if chat else ''}"
            title = f"{model} on {benchmark.title} {split}, {how}"
            show_table(title, COLUMNS, map(_cells, [*subjects, total]), numeric=True)
    finally:  # Save the CSV file even if stdout is a closed pipe.
        if output_csv is not None:
            save_csv(output_csv, [*subjects, total])


def _method_named(name: str) -> str:
    word = name.lower().replace("-", "").replace("_", "")
    if word not in METHODS:
        raise OptionError(f"Unknown method {name!r}. {suggest(word, METHODS)}")
    return word


def _protect_data(output: Path, files: Sequence[DataFile]) -> None:
    if output.exists() and any(output.samefile(file.path) for file in files):
        raise OptionError(f"{output} is one of the data files. Choose another --output-csv.")


def _collect(results: Iterable[Answer], tasks: Sequence[Task]) -> list[Answer]:
    answers = []
    try:
        with progress("Questions", len(tasks)) as advance:
            for answer in results:
                answers.append(answer)
                advance()
    finally:  # After Ctrl-C or a failure, still report the subjects that were finished.
        if len(answers) < len(tasks):
            unfinished = tasks[len(answers)].question.subject
            for score in by_subject(answers):
                if score.subject != unfinished:
                    note("Finished {}: {} of {}, {}".format(*_cells(score)))
    return answers


def _cells(score: Score) -> list[str]:
    return [score.subject, str(score.correct), str(score.total), f"{score.accuracy:.2%}"]

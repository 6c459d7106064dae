"""Gathers the questions to ask, and the solved examples that go before them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from polyrail.errors import OptionError
from polyrail.evaluate.benchmarks import Benchmark
from polyrail.evaluate.file_names import POOLED, DataFile, find_files
from polyrail.evaluate.question_files import QuestionColumns, read_rows
from polyrail.evaluate.questions import Question, check_subjects, subject_key, to_question

logger = logging.getLogger(__name__)


class Task(NamedTuple):
    question: Question
    shots: Sequence[Question] = ()


def subjects_named(text: str) -> list[str] | None:
    """Parses a comma-separated list of subjects. Returns None for all subjects."""
    names = [name for name in map(subject_key, text.split(",")) if name]
    if not names:
        raise OptionError("--subject is empty. Give a subject, a comma list, or all.")
    return None if "all" in names else list(dict.fromkeys(names))


def load_tasks(
    benchmark: Benchmark,
    splits: Sequence[str],
    *,
    subjects: Sequence[str] | None = None,
    num_samples: int | None = None,
    shots: int = 0,
    data_dir: Path | None = None,
    columns: str | None = None,
) -> list[Task]:
    """Loads each subject's first `num_samples` questions. Refuses data that lacks answers."""
    if data_dir is None:
        from polyrail.evaluate.hub import fetch_files

        files = fetch_files(benchmark, subjects, {*splits, "dev"} if shots else splits)
    else:
        files = find_files(data_dir, benchmark, splits[0])
    reader = QuestionFiles(benchmark, files, str(data_dir or benchmark.repository), columns)

    by_split = {split: reader.read(split, subjects) for split in splits}
    names = subjects or sorted({name for found in by_split.values() for name in found})
    asked: dict[str, list[Question]] = {name: [] for name in names}
    for split, found in by_split.items():
        reader.check(split, names, found)
        for name in names:
            asked[name] += found[name]
    if subjects is None and len(names) != benchmark.subject_count:
        logger.warning(
            "%s has %d subjects, and %s holds %d. Overall covers those.",
            *(benchmark.title, benchmark.subject_count, reader.where, len(names)),
        )

    examples = reader.read("dev", names) if shots else {}
    if shots:
        reader.check("dev", names, examples)
    tasks = [
        Task(question, _shots_for(question, examples.get(name, []), splits)[:shots])
        for name in names
        for question in asked[name][:num_samples]
    ]
    if (fewest := min(len(task.shots) for task in tasks)) < shots:
        logger.warning("The dev split gives some questions only %d of %d shots.", fewest, shots)
    return tasks


def _shots_for(
    question: Question, examples: list[Question], splits: Sequence[str]
) -> list[Question]:
    """Leaves a dev question out of its own few-shot examples, which would reveal its answer."""
    return [example for example in examples if "dev" not in splits or example != question]


class QuestionFiles:
    """A benchmark's files, read as they are needed."""

    def __init__(
        self, benchmark: Benchmark, files: list[DataFile], where: str, columns: str | None
    ) -> None:
        self.benchmark, self.files, self.where = benchmark, files, where
        self._columns = QuestionColumns(columns)

    def read(self, split: str, subjects: Sequence[str] | None) -> dict[str, list[Question]]:
        files = [file for file in self.files if file.split == split]
        # Skip files only if file names cover every subject. Otherwise any file may hold the rest.
        if subjects and {file.subject for file in files}.issuperset(subjects):
            files = [file for file in files if file.subject in subjects]
        copies: dict[str, dict[Path, list[Question]]] = defaultdict(lambda: defaultdict(list))
        # Prefer a subject's own file to a file of all subjects, and then a newer to an older one.
        priorities: dict[Path, tuple[bool, float]] = {}
        for file in files:
            priorities[file.source] = (file.subject != POOLED, file.path.stat().st_mtime)
            for question in self._questions(file):
                copies[question.subject][file.source].append(question)
        return {subject: _preferred_copy(tables, priorities) for subject, tables in copies.items()}

    def check(self, split: str, subjects: Sequence[str], found: dict[str, list[Question]]) -> None:
        """Refuses a split that lacks a subject or an answer, which would look like a low score."""
        if not found:
            raise self._no_split(split)
        check_subjects(subjects, found, f"the {split} split of {self.where}")
        for subject in subjects:
            unanswered = [question for question in found[subject] if question.answer is None]
            if len(unanswered) == len(found[subject]):
                advice = "Use --split val, or a copy" if split == "test" else "Use a copy"
                raise OptionError(
                    f"The {split} split of {subject} has no answers ({unanswered[0].place} and "
                    f"on), so it cannot be scored. {advice} that has an answer column."
                )
            if unanswered:
                raise OptionError(
                    f"{unanswered[0].place}: the answer is missing. Write it, or remove the row."
                )

    def _questions(self, file: DataFile) -> list[Question]:
        rows = read_rows(file.path, self._columns, self.benchmark.legacy_encoding)
        if questions := [to_question(row, file.subject, self.benchmark) for row in rows]:
            return questions
        raise OptionError(f"{file.path} holds no questions. Get it again, or remove it.")

    def _no_split(self, split: str) -> OptionError:
        if others := sorted({file.split for file in self.files}):
            use = "--shots takes its examples from dev. " if split == "dev" else ""
            return OptionError(
                f"{self.where} has no {split} split, only {' and '.join(others)}. "
                f"{use}Add its files, or change {'--shots or ' if use else ''}--split."
            )
        return OptionError(
            f"{self.where} holds no {self.benchmark.title} files. Expected names such as "
            f"{split}/SUBJECT_{split}.csv or SUBJECT/{split}-00000-of-00001.parquet, "
            "in CSV, JSON Lines, Parquet or Arrow. Unpack an archive first."
        )


def _preferred_copy(
    tables: dict[Path, list[Question]], priorities: dict[Path, tuple[bool, float]]
) -> list[Question]:
    """Picks one of several copies of a subject, so that no question counts twice."""
    best = tables[max(tables, key=priorities.__getitem__)]
    for other in tables.values():
        if other != best:
            logger.warning(
                "Two copies of %s differ. Using the one from %s, not from %s.",
                *(best[0].subject, best[0].place, other[0].place),
            )
    return best

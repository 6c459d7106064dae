"""Counts the answers of each subject, and saves the counts as CSV."""

import csv
import io
import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from polyrail.errors import OptionError
from polyrail.evaluate.exam import Answer

logger = logging.getLogger(__name__)

COLUMNS = ("Subject", "Correct", "Total", "Accuracy")


@dataclass(frozen=True)
class Score:
    subject: str
    correct: int
    total: int
    accuracy: float
    no_letter: int
    too_long: int
    fewer_shots: int

    @classmethod
    def of(cls, subject: str, answers: Sequence[Answer]) -> "Score":
        correct = sum(answer.correct for answer in answers)
        return cls(
            subject,
            correct,
            total=len(answers),
            accuracy=correct / len(answers),
            no_letter=sum(answer.letter is None and not answer.too_long for answer in answers),
            too_long=sum(answer.too_long for answer in answers),
            fewer_shots=sum(answer.shots_dropped > 0 for answer in answers),
        )


def by_subject(answers: Sequence[Answer]) -> list[Score]:
    groups = groupby(answers, lambda answer: answer.question.subject)
    return [Score.of(subject, list(group)) for subject, group in groups]


def overall(answers: Sequence[Answer], max_length: int) -> Score:
    """Scores all questions together, and warns of skipped questions and dropped shots."""
    score = Score.of("Overall", answers)
    context = f"the context of {max_length} tokens"
    if score.too_long == score.total:
        raise OptionError(
            f"No question fits {context}. Raise --max-model-len or --kv-cache-memory, "
            "or use a model with a longer context."
        )
    if score.too_long:
        first = next(answer.question.place for answer in answers if answer.too_long)
        logger.warning(
            "%d of %d questions do not fit %s, and count as wrong. The first is %s.",
            *(score.too_long, score.total, context, first),
        )
    if score.fewer_shots:
        most = max(answer.shots_dropped for answer in answers)
        logger.warning(
            "%d of %d questions lost their first shots, %d at most, to fit %s.",
            *(score.fewer_shots, score.total, most, context),
        )
    if score.no_letter:
        logger.warning(
            "%d of %d replies name no letter, and count as wrong. "
            "Try --shots, more --max-tokens, or --method loglikelihood.",
            *(score.no_letter, score.total),
        )
    return score


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise OptionError(f"{path} is a folder. Give --output-csv a file's name.")
    if path.exists() and not os.access(path, os.W_OK):
        raise OptionError(f"{path} is read-only. Choose another --output-csv.")
    if not _is_stream(path):
        with _temporary_file_for(path) as temporary:
            temporary.touch()


def save_csv(path: Path, scores: Sequence[Score]) -> None:
    """Saves the scores atomically, so that a failure leaves an earlier file as it was."""
    text = io.StringIO()
    rows = [(one.subject, one.correct, one.total, f"{one.accuracy:.4f}") for one in scores]
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    if _is_stream(path):
        path.write_text(text.getvalue(), "utf-8")
        return
    with _temporary_file_for(path) as temporary:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(text.getvalue())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path.resolve())


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _temporary_file_for(path: Path) -> Iterator[Path]:
    temporary = path.resolve().with_name(f".{uuid.uuid4().hex}.incomplete")
    try:
        yield temporary
    except OSError as error:
        raise OptionError(
            f"Cannot write {path} ({error.strerror}). Choose another --output-csv."
        ) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()

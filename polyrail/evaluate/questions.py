"""Converts a row of MMLU or C-Eval into a `Question`."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from polyrail.errors import OptionError, suggest
from polyrail.evaluate.benchmarks import Benchmark
from polyrail.rows import Row, structured

LETTERS = ("A", "B", "C", "D")
NO_ANSWER = ("", "-1")


@dataclass(frozen=True)
class Question:
    subject: str
    text: str
    choices: tuple[str, ...]
    answer: str | None
    """A letter, or None where the publisher withholds it."""
    place: str = field(compare=False)
    """The file and the line, for messages."""


def subject_key(name: str) -> str:
    """Normalises a subject's name, so that `High School Physics` becomes `high_school_physics`."""
    return "_".join(re.findall(r"[\w+#]+", unicodedata.normalize("NFKC", name).lower()))


def check_subjects(wanted: Iterable[str], known: Collection[str], where: str) -> None:
    for subject in wanted:
        if subject not in known:
            raise OptionError(
                f"There is no subject {subject!r} in {where}. {suggest(subject, known)}"
            )


def to_question(row: Row, subject: str, benchmark: Benchmark) -> Question:
    """Builds a question. `subject` is the default for a row that has no subject column."""
    if row.fault:
        raise OptionError(f"{row.place}: {row.fault}")
    try:
        text = _text(_cell(row, "question"), "the question")
        if not text:
            raise ValueError("the question is empty. Write it, or remove the row.")
        subject = subject_key(_text(row.cells.get("subject"), "the subject")) or subject
        return Question(subject, text, _choices(row), _answer(row, benchmark), row.place)
    except ValueError as error:
        raise OptionError(f"{row.place}: {error}") from None


def _cell(row: Row, name: str) -> object:
    if name.lower() not in row.cells:
        raise ValueError(
            f"there is no {name!r} among {', '.join(row.cells) or 'its columns'}. A row needs "
            "question, answer, and either choices or A, B, C and D. --columns can name others."
        )
    return row.cells[name.lower()]


def _text(cell: object, what: str) -> str:
    if cell is None:
        return ""
    if not isinstance(cell, str | int | float):
        raise ValueError(f"{what} must be text, not {cell!r:.60}.")
    if re.search("[\ud800-\udfff]", text := str(cell).strip()):
        raise ValueError(f"{what} holds a lone surrogate, which is not a character. Remove it.")
    return text


def _choices(row: Row) -> tuple[str, ...]:
    if row.cells.get("choices") is None:
        cells: object = [_cell(row, letter) for letter in LETTERS]
        if row.cells.get("e"):
            raise ValueError("there is a choice E. A question has four choices.")
    else:
        cells = structured(row.cells["choices"])
    if not isinstance(cells, list) or len(cells) != len(LETTERS):
        raise ValueError(f"choices must be a list of four texts, not {row.cells['choices']!r:.60}.")
    # A single choice may be blank, because converters mistake the text "None" for a missing value.
    if not any(choices := tuple(_text(cell, "a choice") for cell in cells)):
        raise ValueError("the choices are empty. Write them, or remove the row.")
    return choices


def _answer(row: Row, benchmark: Benchmark) -> str | None:
    written = _text(row.cells.get("answer"), "the answer")
    answer = unicodedata.normalize("NFKC", written).upper().removesuffix(".0")
    if answer in NO_ANSWER:
        return None
    known = dict(zip(LETTERS, LETTERS, strict=True))
    if benchmark.has_numeric_answers:
        known |= {str(index): letter for index, letter in enumerate(LETTERS)}
    if answer not in known:
        numbers = ", or 0 to 3" if benchmark.has_numeric_answers else ""
        raise ValueError(f"the answer must be A, B, C or D{numbers}, not {written!r:.60}.")
    return known[answer]

"""The columns and the encodings of MMLU's and C-Eval's files."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from polyrail.errors import OptionError
from polyrail.rows import SUFFIXES, Columns, Row, columnar, open_rows
from polyrail.rows.columns import folded

logger = logging.getLogger(__name__)


class QuestionColumns(Columns):
    without_header = ("question", "a", "b", "c", "d", "answer")  # as in MMLU's original files

    def __init__(self, flag: str | None = None) -> None:
        super().__init__((*self.without_header, "e", "choices", "subject"), flag)

    def count_in_header(self, cells: Sequence[str]) -> int:
        """Requires several names, because a question's choices may read "A" or "question"."""
        names = [self._ours.get(folded(cell)) for cell in cells]
        has_choices = "choices" in names or {"a", "b", "c", "d"}.issubset(names)
        has_others = has_choices and ("question" in names or "answer" in names)
        has_ends = len(names) > 2 and (names[0] == "question" or names[-1] == "answer")
        return super().count_in_header(cells) if has_others or has_ends else 0


def read_rows(path: Path, columns: Columns, legacy_encoding: str) -> Iterator[Row]:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise OptionError(f"{path} is not a file of questions. Give one of {', '.join(SUFFIXES)}.")
    is_legacy = suffix not in columnar.SUFFIXES and _is_saved_in(path.read_bytes(), legacy_encoding)
    if is_legacy:
        logger.warning("%s is not UTF-8, and was read as %s.", path, legacy_encoding)
    with open_rows(path, columns, legacy_encoding if is_legacy else None) as rows:
        yield from rows


def _is_saved_in(content: bytes, encoding: str) -> bool:
    """UTF-8 with a damaged byte must not be read as something else, so most must be invalid."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    if 2 * text.count("\ufffd") > sum(not letter.isascii() for letter in text):
        with suppress(UnicodeDecodeError):
            return "\0" not in content.decode(encoding)
    return False

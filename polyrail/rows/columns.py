"""A row of a data file, and the names of its columns."""

import ast
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from polyrail.errors import OptionError, RequestError, suggest

EXAMPLE = "--columns prompt=question,completion=reply"


@dataclass
class Row:
    path: Path
    unit: Literal["line", "row"]
    number: int
    """The line that the row starts on. Where the format has no lines, its position, from 1."""
    source: str
    """The row as text, for checksums."""
    cells: dict[str, Any] = field(default_factory=dict)
    """The values by column. An empty cell is None."""
    fault: RequestError | None = None
    """Why the row cannot be used. It is kept, not raised, so that a batch job can go on."""

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    @contextmanager
    def checked(self) -> Iterator[dict[str, Any]]:
        """Yields the cells. The row's fault, or one that the block finds, names its place."""
        try:
            if self.fault:
                raise self.fault
            yield self.cells
        except RequestError as error:
            raise OptionError(f"{self.place}: {error}") from None


class Columns:
    """The columns that a command reads. Their letter case and surrounding spaces are ignored."""

    without_header: ClassVar[tuple[str, ...]] = ()
    """The columns of a table that has no header. If there are none, it is refused."""

    def __init__(self, known: Sequence[str], flag: str | None = None) -> None:
        """`known[0]` takes a line of plain text. `flag` is the value of `--columns`."""
        self.known = known
        self.renamed = _parsed_flag(flag, known) if flag else {}
        """The file's name for each of our columns that has another. An empty name hides it."""
        self._ours = {name: name for name in known if name not in self.renamed}
        self._ours |= {folded(theirs): ours for ours, theirs in self.renamed.items() if theirs}

    def count_in_header(self, cells: Sequence[str]) -> int:
        """How many of our columns these cells would name, as a header."""
        return len({folded(cell) for cell in cells} & self._ours.keys())

    def named(self, cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Gives known columns our names, and leaves the others as the file spells them."""
        named: dict[str, Any] = {}
        for spelling, cell in cells:
            name = self._ours.get(folded(spelling))
            if name is None and folded(spelling) in self.renamed:
                continue  # The user has hidden this column, or put another in its place.
            if named.setdefault(name or spelling, cell) != cell and name:
                raise RequestError(f"Two columns are named {name!r}. Remove one.")
        return named


def folded(name: str) -> str:
    return name.removeprefix("\ufeff").strip().lower()


def structured(cell: Any) -> Any:
    """Parses a list, an object or a number that a cell holds as text, in JSON or Python syntax."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return {"TRUE": True, "FALSE": False}.get(cell, cell) if isinstance(cell, str) else cell


def messages_or_text(cell: str) -> Any:
    """A table has only text, so a cell that spells a list of messages is taken as that list."""
    turns = structured(cell) if cell.lstrip().startswith("[") else None
    if not (isinstance(turns, list) and turns):
        return cell
    return (
        turns if all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in turns) else cell
    )


def describe(cells: Mapping[str, Any]) -> str:
    """The names of the cells that hold something, for a message."""
    return (
        f"{', '.join(name for name, cell in cells.items() if cell is not None) or 'nothing':.200}"
    )


def _parsed_flag(flag: str, known: Sequence[str]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for pair in filter(str.strip, flag.split(",")):
        ours, sign, theirs = pair.partition("=")
        if not sign:
            raise OptionError(f"--columns takes pairs, as in {EXAMPLE}, and not {pair!r}.")
        if (ours := folded(ours)) not in known:
            raise OptionError(
                f"--columns has Polyrail's name on the left of each =, and the file's on the "
                f"right. This command reads no {ours!r}. {suggest(ours, known)}"
            )
        if ours in renamed or (theirs.strip() and folded(theirs) in map(folded, renamed.values())):
            raise OptionError(f"--columns uses a name of {pair!r} twice. Keep one.")
        renamed[ours] = theirs.strip()
    return renamed

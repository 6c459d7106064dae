"""The rows of a batch job's input, and the prompts that they hold."""

import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from polyrail.errors import OptionError, RequestError
from polyrail.rows import Row, RowFile, describe, structured
from polyrail.text.chat import Chat
from polyrail.text.image_parts import about_images
from polyrail.text.messages import with_system

if TYPE_CHECKING:
    from polyrail.core.requests.builder import Prompt

logger = logging.getLogger(__name__)

PROMPT_KEYS = ("prompt", "src", "messages")
TEXT_KEYS = ("text", "input", "prompt")
CHAT_KEYS = {
    "tools": "tools",
    "tool_choice": "tool_choice",
    "chat_template_kwargs": "template_kwargs",
}
"""Maps the optional keys of a conversation to the arguments of `Chat`."""
CONTEXT_KEYS = ("system", "image", "images", *CHAT_KEYS)
OPENAI_KEYS = ("custom_id", "method", "url", "body")
MOST_LISTED = 50


@dataclass(frozen=True)
class JobRow:
    row: Row
    position: int
    """Among the rows, counted from 1."""
    is_openai: bool
    """Whether it is a line of one of OpenAI's batch files."""

    @property
    def label(self) -> dict[str, object]:
        """The start of the row's record. The checksum lets a resumed job notice a changed row."""
        cells, checksum = self.row.cells, zlib.crc32(self.row.source.encode(errors="surrogatepass"))
        label = {"id": self.position if cells.get("id") is None else cells["id"]}
        if self.is_openai:
            label = {"id": f"batch_req_{self.position}", "custom_id": cells.get("custom_id")}
        return label | {"line": self.row.number, "checksum": f"{checksum:08x}"}


def job_rows(file: RowFile, known: Sequence[str]) -> Iterator[JobRow]:
    """Reads the first row now, to refuse an empty file early. The other rows are read lazily."""
    rows = iter(file)
    if (first := next(rows, None)) is None:
        raise OptionError(f"{file.path} has no rows. Give it a prompt on each line.")
    return _numbered(chain([first], rows), known)


def _numbered(rows: Iterator[Row], known: Sequence[str]) -> Iterator[JobRow]:
    is_openai, listed = False, set(known)
    for position, row in enumerate(rows, 1):
        if row.cells:  # A line that cannot be parsed is taken to be like the one before it.
            is_openai = "custom_id" in row.cells and "body" in row.cells
        unused = [name for name in row.cells if name not in listed]
        if unused and len(listed) < len(known) + MOST_LISTED:
            logger.info("These columns of %s are not used: %.200s.", row.path, str(unused)[1:-1])
            listed.update(unused)
        yield JobRow(row, position, is_openai)


def prompt_of(cells: Mapping[str, Any], keys: Sequence[str]) -> "Prompt":
    """The value of whichever of `keys` the row has."""
    given = [
        (key, structured(cells[key]) if key == "messages" else cells[key])
        for key in keys
        if cells.get(key) is not None
    ]
    match given:
        case [(key, "" | [])]:
            raise RequestError(f"The row's {key} is empty.")
        case [("messages", turns)]:
            if isinstance(turns, list) and all(map(_is_object, turns)):
                return turns
            raise RequestError(
                "The row's messages must be a list of objects with role and content."
            )
        case [(_, str(text))]:
            return text
        case [("prompt", list(turns))] if all(map(_is_object, turns)):
            return turns
        case [(_, list(ids))] if all(type(token) is int for token in ids):
            return ids
        case [(key, _)]:
            raise RequestError(f"The row's {key} must be a string or a list of token ids.")
    found = " and ".join(key for key, _ in given) or f"none (only {describe(cells)})"
    raise RequestError(
        f"A row needs exactly one of {', '.join(keys[:-1])} and {keys[-1]}, and this has {found}. "
        "--columns can name another."
    )


def with_context(prompt: Any, cells: Mapping[str, Any], raw: bool) -> "Prompt":
    """Adds the row's system prompt, images and tools, which make text into a conversation."""
    if not (given := [key for key in CONTEXT_KEYS if cells.get(key)]):
        return prompt  # type: ignore[no-any-return]
    images = structured(cells.get("images")) or cells.get("image")
    if isinstance(prompt, str) and images:
        prompt = about_images(prompt, images if isinstance(images, list) else [images])
    elif images:
        raise RequestError(
            "The row's images need a prompt of text. In messages, give them as image_url parts."
        )
    elif isinstance(prompt, str) and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if not _is_object(prompt[0]):
        raise RequestError(
            f"The row's {given[0]} needs the chat template, which token ids and --raw bypass. "
            f"Leave it out with --columns {given[0]}=."
        )
    extras = {name: structured(cells[key]) for key, name in CHAT_KEYS.items() if key in given}
    return Chat(with_system(prompt, cells.get("system")), **extras)


def _is_object(value: object) -> bool:
    return isinstance(value, dict)

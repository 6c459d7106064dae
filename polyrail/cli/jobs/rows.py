"""Parses each line of a batch job's input file into a prompt."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from polyrail.errors import OptionError, RequestError
from polyrail.text.chat import Chat
from polyrail.text.image_parts import about_images
from polyrail.text.lines import LONGEST, UNDECODABLE, is_json_lines, parsed, read_lines

if TYPE_CHECKING:
    from polyrail.core.requests.builder import Prompt

RowFormat = tuple[str, ...]
"""The keys that may hold a JSON row's prompt."""

PROMPT_KEYS: RowFormat = ("prompt", "src", "messages")
TEXT_KEYS: RowFormat = ("text", "input", "prompt")
CHAT_KEYS = {
    "tools": "tools",
    "tool_choice": "tool_choice",
    "chat_template_kwargs": "template_kwargs",
}
"""Maps the optional keys of a row with messages to the arguments of `Chat`."""


@dataclass(frozen=True, kw_only=True)
class Row:
    id: object
    """The row's `id` field, or else its position among the rows, counted from 1."""
    line: int
    checksum: str
    """A checksum of the line, which lets a resumed job notice that its input has changed."""
    prompt: "Prompt | RequestError"


def read_rows(file: TextIO, path: Path, keys: RowFormat = PROMPT_KEYS) -> Iterator[Row]:
    """Reads the first line now, to refuse an empty file early. The other lines are read lazily."""
    lines = read_lines(file)
    first = next(lines, None)
    if first is None:
        raise OptionError(f"{path} has no rows. Give it a prompt on each line.")
    is_json = is_json_lines(path, first[1].strip())
    return (
        _row(place, line, text, is_json, keys)
        for place, (line, text) in enumerate(chain([first], lines), 1)
    )


def _row(place: int, line: int, text: str, is_json: bool, keys: RowFormat) -> Row:
    record: dict[str, Any] = {}
    prompt: Prompt | RequestError
    try:
        if len(text) > LONGEST:
            raise RequestError(f"The line has more than {LONGEST:,} characters. Split or cut it.")
        record = parsed(text) if is_json else {"prompt": text}
        if UNDECODABLE in text:
            raise RequestError("The line has invalid bytes. Save the file as UTF-8.")
        prompt = _prompt(record, keys)
    except RequestError as error:
        prompt = error
    own_id = record.get("id")
    checksum = f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    return Row(id=place if own_id is None else own_id, line=line, checksum=checksum, prompt=prompt)


def _prompt(record: dict[str, Any], keys: RowFormat) -> "Prompt":
    given = [(key, record[key]) for key in keys if record.get(key) is not None]
    images = record.get("images") or record.get("image")
    match given:
        case [(key, "" | [])]:
            raise RequestError(f"The row's {key} is empty.")
        case [("prompt" | "src", str(text))] if images:
            return about_images(text, images if isinstance(images, list) else [images])
        case [_] if images:
            raise RequestError(
                "The row's images need a prompt of text. In messages, give them as image_url parts."
            )
        case [("messages", list(turns))] if all(isinstance(turn, dict) for turn in turns):
            extras = {name: record[key] for key, name in CHAT_KEYS.items() if record.get(key)}
            return Chat(turns, **extras) if extras else turns
        case [("messages", _)]:
            raise RequestError(
                "The row's messages must be a list of objects with role and content."
            )
        case [(_, str(text))]:
            return text
        case [(_, list(ids))] if all(type(token) is int for token in ids):
            return ids
        case [(key, _)]:
            raise RequestError(f"The row's {key} must be a string or a list of token ids.")
    found = " and ".join(key for key, _ in given) or "none"
    raise RequestError(
        f"A row needs exactly one of {', '.join(keys[:-1])} and {keys[-1]}, and this has {found}."
    )

"""Describes a model's replies as data, which the parser, the grammars and the prompts all use."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from polyrail.errors import RequestError, first_line
from polyrail.text.replies.patterns import ID, INDEX, KEY, NAME, SLOTS, ends_with

Call = tuple[str, Mapping[str, Any]]
"""A function's name and its arguments."""

QUOTES = ('"', "'")
JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
SHORTEST_MARKER = 3
"""Anything shorter, such as a comma, is too common in prose to announce a call."""
ENVELOPE = re.compile(
    rf'([^{NAME}]*)\{{\s*(?:"(\w+)":\s*"[{ID}{INDEX}]",\s*)?"(\w+)":\s*"{NAME}",.*"(\w+)":\s*',
    re.DOTALL,
)


class Delimiters(NamedTuple):
    opening: str
    closing: str

    @property
    def quote(self) -> str | None:
        """The quotation mark, if these enclose a Python string, which has backslash escapes."""
        return self.closing.strip() if self.closing.strip() in QUOTES else None


class Envelope(NamedTuple):
    """A call that is one JSON object. Models write its keys in any order."""

    before: str
    id_key: str | None
    name_key: str
    arguments_key: str
    after: str


@dataclass(frozen=True)
class KeywordSyntax:
    """Arguments that are written one at a time, as XML tags or Python keywords are."""

    first: str
    """The pattern before the first argument's name."""
    next: str
    """The pattern before each later name."""
    values: Mapping[str, Delimiters]
    """For each JSON type: the patterns between the name and the value, and after the value."""
    other_strings: tuple[Delimiters, ...] = ()
    """Further ways to write a string, such as a CDATA section."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            around = self.values[json_type(value)]
            is_raw = isinstance(value, str)
            text = value if is_raw else to_json(value)
            if is_raw and around.quote:
                text = text.replace("\\", "\\\\").replace(around.quote, f"\\{around.quote}")
            written.append(key + around.opening + text + around.closing.replace(KEY, key))
        return self.first + self.next.join(written) if written else ""


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """A reply's calls are `opening`, calls with `separator` between them, and `closing`.

    Each call is `head`, its arguments, and `tail`.
    """

    head: str
    tail: str = ""
    opening: str = ""
    after_text: str = ""
    """What takes the place of `opening` when the reply has text before its calls."""
    separator: str | None = None
    """None if a turn can hold only one call."""
    closing: str = ""
    keywords: KeywordSyntax | None = None
    """None if the arguments are a JSON object."""

    @cached_property
    def envelope(self) -> Envelope | None:
        found = ENVELOPE.fullmatch(self.head)
        if found is None or self.keywords:
            return None
        return Envelope(found[1], found[2], found[3], found[4], self.tail.partition("}")[2])

    def is_marked(self, lead: str) -> bool:
        """Whether `lead` and the start of the head cannot be mistaken for ordinary text."""
        marker = re.split(f"[{{{SLOTS}]", lead + self.head)[0]
        return len(marker.strip()) >= SHORTEST_MARKER

    @cached_property
    def leads_in_text(self) -> list[str]:
        """The patterns that may come between text and a call's head."""
        leads = dict.fromkeys([self.after_text, self.opening, self.separator or ""])
        return list(filter(self.is_marked, leads))

    def write(self, calls: Sequence[Call]) -> str:
        written = []
        for index, (name, arguments) in enumerate(calls):
            slots = {ord(NAME): name, ord(ID): f"call{index:05}", ord(INDEX): str(index)}
            text = self.keywords.write(arguments) if self.keywords else to_json(arguments)
            written.append(self.head.translate(slots) + text + self.tail.translate(slots))
        return self.opening + (self.separator or "\n").join(written) + self.closing

    def patterns(self) -> Iterator[str]:
        yield from (self.head, self.tail, self.opening, self.after_text, self.closing)
        yield self.separator or ""
        if keywords := self.keywords:
            yield from (keywords.first, keywords.next)
            for around in (*keywords.values.values(), *keywords.other_strings):
                yield from around


THINK_TAGS = Delimiters("<think>", "</think>")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A reply is an optional thought, then text, tool calls, or both."""

    calls: tuple[CallSyntax, ...]
    """The ways in which the model writes calls. Forced calls use the first."""
    thought: Delimiters = THINK_TAGS
    header_closes_thought: bool = False
    """Whether a thought is closed by starting a new turn, as every prompt also does."""
    text_opening: str = ""
    """The pattern that starts the text, such as a channel's name."""
    endings: tuple[str, ...] = ()
    """What may come between the end of the text or the calls, and the stop token."""
    ignored: tuple[str, ...] = ()
    """Markers that are taken out of the text when no call follows them."""
    has_header: bool = False
    """Whether a reply without calls starts with an empty line."""

    def is_thinking(self, prompt_end: str) -> bool | None:
        """Return True if a prompt ends by opening a thought, False if by closing one, or None."""
        opening, closing = self.thought
        if ends_with(prompt_end, opening + closing if self.header_closes_thought else closing):
            return False
        return ends_with(prompt_end, opening) or None

    def patterns(self, thoughts: bool, calls: bool) -> Iterator[str]:
        """The patterns that the parser must be able to see, even if they are special tokens."""
        if thoughts or calls:
            yield from (self.text_opening, *self.endings, *self.ignored)
        if thoughts:
            yield from self.thought
        for syntax in self.calls if calls else ():
            yield from syntax.patterns()


def json_type(value: object) -> str:
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}
    return "null" if value is None else kinds.get(type(value), "array")


def to_json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"Tools and their arguments must be JSON ({first_line(error)})."
        ) from None

"""Reads a JSON or Python literal, and writes it as JSON while it arrives. No code is ever run."""

import json
import re
from collections.abc import Callable, Collection

from polyrail.text.replies.format import QUOTES
from polyrail.text.replies.scanner import MismatchError, Scanner, Wait, finish, is_word_character

Write = Callable[[str], object]

DEEPEST = 60
"""Below the server's limit on nesting, so that a client can send any call back."""
LONGEST_WORD = 1000
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {one: one for one in "\"'\\/"}
TYPE_BY_START = {'"': "string", "t": "boolean", "f": "boolean", "n": "null"}
TYPE_BY_START |= {"[": "array", "{": "object"}


class ValueReader:
    def __init__(self, scanner: Scanner, raw_quote: str | None = None) -> None:
        """`raw_quote` is a marker that a model puts around strings in place of quotation marks."""
        self._scanner = scanner
        self._quotes = (*QUOTES, raw_quote) if raw_quote else QUOTES

    def value(self, write: Write, depth: int = 0) -> Wait[None]:
        scanner = self._scanner
        if depth > DEEPEST:
            raise MismatchError
        if (yield from scanner.match("{")):
            write("{")
            yield from self.members(write, lambda _: self.value(write, depth + 1))
            write("}")
        elif (yield from scanner.match("[")):
            write("[")
            yield from self._items("]", write, lambda: self.value(write, depth + 1))
            write("]")
        elif quote := (yield from self._opening_quote()):
            yield from self.string(write, quote[0], lambda: scanner.exactly(quote), quote in QUOTES)
        else:
            yield from scanner.skip_space()
            word = yield from scanner.take_while(_is_in_number_or_word, LONGEST_WORD)
            if not (NUMBER.fullmatch(word) or word.lower() in CONSTANTS):
                raise MismatchError
            write(CONSTANTS.get(word.lower(), word))

    def whole_value(self) -> Wait[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def whole_string(self) -> Wait[str]:
        if not (yield from self.sees_string()):
            raise MismatchError
        return str(json.loads((yield from self.whole_value())))

    def members(
        self,
        write: Write,
        read_value: Callable[[str], Wait[None]],
        is_expected: Callable[[str], bool] = lambda key: True,
    ) -> Wait[None]:
        """Read an object whose `{` has been taken. `read_value` is called with each key."""

        def member() -> Wait[None]:
            if not is_expected(key := (yield from self._key())):
                raise MismatchError
            write(f"{quoted(key)}: ")
            yield from self._scanner.expect(":")
            yield from read_value(key)

        yield from self._items("}", write, member)

    def string(
        self, write: Write, stops: str, take_end: Callable[[], Wait[bool]], has_escapes: bool
    ) -> Wait[None]:
        """Read an opened string. `take_end` is tried at each character that is in `stops`."""
        scanner = self._scanner
        write('"')
        while character := (yield from scanner.peek()):
            if character in stops and (yield from take_end()):
                write('"')
                return
            if character == "\\" and has_escapes:
                write((yield from self._escape()))
            else:
                write(quoted(scanner.take_run(stops + "\\"))[1:-1])
        raise MismatchError

    def sees_string(self) -> Wait[bool]:
        start = self._scanner.at
        quote = yield from self._opening_quote()
        self._scanner.at = start
        return quote is not None

    def _items(self, closing: str, write: Write, read: Callable[[], Wait[None]]) -> Wait[None]:
        is_first = True
        while not (yield from self._scanner.match(closing)):
            if not is_first:
                yield from self._scanner.expect(",")
                if (yield from self._scanner.match(closing)):
                    return
                write(", ")
            is_first = False
            yield from read()

    def _key(self) -> Wait[str]:
        if (yield from self.sees_string()):
            return (yield from self.whole_string())
        yield from self._scanner.skip_space()
        if not (key := (yield from self._scanner.take_while(is_word_character, LONGEST_WORD))):
            raise MismatchError
        return key

    def _opening_quote(self) -> Wait[str | None]:
        for quote in self._quotes:
            if (yield from self._scanner.match(quote)):
                return quote
        return None

    def _escape(self) -> Wait[str]:
        """As in Python, a backslash that starts no escape is an ordinary character."""
        scanner = self._scanner
        scanner.at += 1
        start, letter = scanner.at, (yield from scanner.take())
        if letter in ESCAPES:
            return quoted(ESCAPES[letter])[1:-1]
        if length := {"u": 4, "x": 2}.get(letter):
            digits = yield from scanner.take_while("0123456789abcdefABCDEF".__contains__, length)
            if len(digits) == length:
                return quoted(chr(int(digits, 16)))[1:-1]
        scanner.at = start
        return "\\\\"


def quoted(text: str) -> str:
    # UTF-8 cannot encode a surrogate. Python's escape for one is valid JSON too.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def type_of(json_text: str) -> str:
    return TYPE_BY_START.get(json_text[0], "number")


def parse_literal(text: str) -> str | None:
    """Return the JSON of a text that is exactly one literal, and otherwise None."""
    scanner = Scanner(text)
    try:
        value = finish(ValueReader(scanner).whole_value())
    except MismatchError:
        return None
    return value if finish(scanner.sees_end()) else None


def typed(text: str, types: Collection[str]) -> str:
    """Return the JSON of a text: its value if that has one of `types`, or else a string."""
    value = parse_literal(text)
    return (
        value if value and type_of(value) != "string" and type_of(value) in types else quoted(text)
    )


def _is_in_number_or_word(character: str) -> bool:
    return character.isalnum() or character in "+-."

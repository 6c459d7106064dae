"""Reads a call's arguments, and writes them as JSON with the types that its schema gives them."""

import json

from polyrail.text.replies.format import JSON_TYPES, Delimiters, KeywordSyntax
from polyrail.text.replies.parameters import Schema, parameter_types
from polyrail.text.replies.patterns import KEY, first_atom, leading_space, trailing_space
from polyrail.text.replies.scanner import MismatchError, Scanner, Wait, is_word_character
from polyrail.text.replies.values import ValueReader, Write, quoted, type_of, typed

LONGEST_KEY = 256


class JsonArguments:
    """Writes the members of the arguments' object. The caller writes the braces."""

    def __init__(
        self, scanner: Scanner, function: Schema, write: Write, raw_quote: str | None = None
    ) -> None:
        self._scanner, self._function, self._write = scanner, function, write
        self._values = ValueReader(scanner, raw_quote)

    def read(self) -> Wait[None]:
        yield from self._scanner.expect("{")
        yield from self._values.members(self._write, self._literal)

    def _literal(self, key: str) -> Wait[None]:
        """Models put quotation marks around numbers, and leave them off postal codes."""
        types = parameter_types(self._function, key)
        if (yield from self._values.sees_string()):
            if "string" not in types:
                self._write(typed((yield from self._values.whole_string()), types))
                return
        elif "string" in types and "number" not in types:
            value = yield from self._values.whole_value()
            self._write(quoted(value) if type_of(value) == "number" else value)
            return
        yield from self._values.value(self._write, depth=1)


class KeywordArguments(JsonArguments):
    def __init__(
        self, scanner: Scanner, function: Schema, write: Write, syntax: KeywordSyntax, tail: str
    ) -> None:
        string = syntax.values["string"]
        has_raw_quote = not string.quote and not syntax.values["object"].closing.strip()
        super().__init__(scanner, function, write, string.closing if has_raw_quote else None)
        self._syntax, self._end = syntax, first_atom(tail)
        every = dict.fromkeys([*syntax.values.values(), *syntax.other_strings])
        self._delimiters = sorted(every, key=lambda around: -len(around.opening.strip()))

    def read(self) -> Wait[None]:
        is_first = True
        while not (yield from self._sees_tail()):
            key, around = yield from self._key(
                self._syntax.first if is_first else self._syntax.next
            )
            self._write(f"{'' if is_first else ', '}{quoted(key)}: ")
            is_first = False
            if around.closing.strip():
                yield from self._enclosed_value(key, around)
            else:
                yield from self._literal(key)

    def _sees_tail(self) -> Wait[bool]:
        scanner = self._scanner
        return (yield from scanner.sees(self._end) if self._end else scanner.sees_end())

    def _key(self, lead: str) -> Wait[tuple[str, Delimiters]]:
        scanner, stop = self._scanner, self._delimiters[-1].opening.strip()[:1]
        yield from scanner.expect(lead)
        yield from scanner.skip_space()
        # A name that has a tag before it may hold any character, and a bare one only a word's.
        fits = (lambda one: one not in (stop, "\n")) if self._syntax.first else is_word_character
        if key := (yield from scanner.take_while(fits, LONGEST_KEY)).strip():
            for around in self._delimiters:
                if (yield from scanner.match(around.opening)):
                    return key, around
        raise MismatchError

    def _enclosed_value(self, key: str, around: Delimiters) -> Wait[None]:
        closing = around.closing.replace(KEY, key)
        yield from self._scanner.exactly(trailing_space(around.opening))
        types = self._possible_types(key, around)
        if "null" in types and (yield from self._take_null(closing)):
            self._write("null")
            return
        is_string = types - {"null"} == {"string"}
        pieces: list[str] = []
        yield from self._values.string(
            self._write if is_string else pieces.append,
            closing[0] + closing.lstrip()[0],
            lambda: self._take_closing(closing),
            has_escapes=bool(around.quote),
        )
        if not is_string:
            self._write(typed(json.loads("".join(pieces)), types))

    def _possible_types(self, key: str, around: Delimiters) -> set[str]:
        """The types that both the delimiters and the schema allow, or else the schema's."""
        written = {kind for kind in JSON_TYPES if self._syntax.values[kind] == around} or {"string"}
        declared = parameter_types(self._function, key)
        return written & declared or declared | written

    def _take_null(self, closing: str) -> Wait[bool]:
        start = self._scanner.at
        for word in ("null", "None"):
            if (yield from self._scanner.exactly(word)):
                if (yield from self._take_closing(closing)):
                    return True
                self._scanner.at = start
        return False

    def _take_closing(self, closing: str) -> Wait[bool]:
        """A value may hold its own closing marker, so that counts only before a name or the end."""
        scanner, start = self._scanner, self._scanner.at
        yield from scanner.exactly(leading_space(closing))
        if not (yield from scanner.peek()).isspace() and (yield from scanner.match(closing)):
            end = scanner.at
            try:
                if not (yield from self._sees_tail()):
                    yield from self._key(self._syntax.next)
            except MismatchError:
                pass
            else:
                scanner.at = end
                return True
        scanner.at = start
        return False

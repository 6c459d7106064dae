"""Reads a run of tool calls, and reports each call's arguments as they arrive."""

from collections.abc import Callable, Mapping

from polyrail.text.replies.arguments import JsonArguments, KeywordArguments
from polyrail.text.replies.events import Arguments, CallEnd, CallStart, Event
from polyrail.text.replies.format import CallSyntax, Envelope
from polyrail.text.replies.parameters import Schema
from polyrail.text.replies.patterns import NAME
from polyrail.text.replies.scanner import MismatchError, Scanner, Wait, finish, is_word_character
from polyrail.text.replies.values import ValueReader

USUAL_ARGUMENT_KEYS = ("arguments", "parameters")
"""Models mix these up, whichever their template writes."""


class CallReader:
    def __init__(
        self,
        scanner: Scanner,
        functions: Mapping[str, Schema],
        emit: Callable[[Event], None],
        emit_text: Callable[[str], None],
    ) -> None:
        self._scanner, self._functions = scanner, functions
        self._emit, self._emit_text = emit, emit_text
        self._has_started = False

    def read(self, syntax: CallSyntax, lead: str) -> Wait[bool]:
        """Read `lead` and the calls after it. If no call starts here, nothing is taken."""
        outcome = yield from self._attempt(syntax, lead, syntax.is_marked(lead))
        if outcome is None:
            return False
        while outcome:
            outcome = yield from self._next_call(syntax)
        if outcome is None:
            yield from self._scanner.match_start(syntax.closing)
        return True

    def _next_call(self, syntax: CallSyntax) -> Wait[bool | None]:
        envelope = syntax.envelope
        for lead in ("", ",", ";") if envelope else ():  # Several objects may share their markers.
            if (outcome := (yield from self._attempt(syntax, lead, is_bare=True))) is not None:
                return outcome
        yield from self._scanner.match_start(envelope.after if envelope else syntax.tail)
        if syntax.separator is None:
            return None
        return (yield from self._attempt(syntax, syntax.separator))

    def _attempt(
        self, syntax: CallSyntax, lead: str, is_marked: bool = True, is_bare: bool = False
    ) -> Wait[bool | None]:
        """Returns whether the call was complete, or None if there was no call to a known name."""
        scanner, start = self._scanner, self._scanner.at
        self._has_started = False
        try:
            yield from scanner.expect(lead)
            if envelope := syntax.envelope:
                yield from scanner.expect("{" if is_bare else envelope.before + "{")
                yield from self._envelope(envelope)
            else:
                yield from self._head_and_arguments(syntax)
            if not is_marked:
                yield from self._check_no_prose_follows(syntax)
        except MismatchError:
            if not self._has_started:
                scanner.at = start
                return None
            self._emit(CallEnd(is_complete=False))
            self._emit_text(scanner.since(start))
            return False
        # The object is closed only now, so that a call that fails never looks like a valid one.
        self._emit(Arguments("}"))
        self._emit(CallEnd(is_complete=True))
        return True

    def _check_no_prose_follows(self, syntax: CallSyntax) -> Wait[None]:
        """Without a marker, only this tells a call from an answer that starts with an example."""
        scanner, start = self._scanner, self._scanner.at
        yield from scanner.match_start(syntax.envelope.after if syntax.envelope else syntax.tail)
        following = yield from scanner.skip_space()
        scanner.at = start
        if following.isalnum():
            raise MismatchError

    def _head_and_arguments(self, syntax: CallSyntax) -> Wait[None]:
        scanner, name = self._scanner, ""
        before, *others = syntax.head.split(NAME)
        yield from scanner.expect(before)
        for after in others:
            name = yield from self._name()
            yield from scanner.expect(after)
        if not (syntax.keywords or (yield from scanner.sees("{"))):
            raise MismatchError
        function = self._start(name)
        if syntax.keywords:
            keywords, tail = syntax.keywords, syntax.tail + syntax.closing
            yield from KeywordArguments(scanner, function, self._write, keywords, tail).read()
        else:
            yield from JsonArguments(scanner, function, self._write).read()

    def _name(self) -> Wait[str]:
        """Take the longest name of a function that comes next, as a whole word."""
        scanner, longest = self._scanner, None
        yield from scanner.skip_space()
        start, candidates = scanner.at, list(self._functions)
        while candidates:
            text, following = scanner.since(start), (yield from scanner.peek())
            if text in candidates and not (following and is_word_character(following)):
                longest = text
            if not following:
                break
            candidates = [name for name in candidates if name.startswith(text + following)]
            scanner.at += 1
        if longest is None:
            raise MismatchError
        scanner.at = start + len(longest)
        return longest

    def _envelope(self, envelope: Envelope) -> Wait[None]:
        scanner, values = self._scanner, ValueReader(self._scanner)
        function: Schema | None = None
        delayed: str | None = None
        """Arguments that came before the name, or inside a string."""
        has_arguments = False
        name_keys = "name", envelope.name_key
        argument_keys = *USUAL_ARGUMENT_KEYS, envelope.arguments_key

        def read_member(key: str) -> Wait[None]:
            nonlocal function, delayed, has_arguments
            if key in name_keys and function is None:
                function = self._start((yield from values.whole_string()))
            elif key in argument_keys and not has_arguments:
                has_arguments = True
                if (yield from values.sees_string()):
                    delayed = yield from values.whole_string()
                elif function is None:
                    delayed = yield from values.whole_value()
                else:
                    yield from JsonArguments(scanner, function, self._write).read()
            else:
                yield from values.value(_discard)

        # An answer that happens to be JSON is not held back beyond its first key.
        known = {"type", "id", envelope.id_key, *name_keys, *argument_keys}
        yield from values.members(
            _discard, read_member, lambda key: self._has_started or key in known
        )
        if function is None:
            raise MismatchError
        if delayed is not None:
            finish(JsonArguments(rest := Scanner(delayed), function, self._write).read())
            if not finish(rest.sees_end()):
                raise MismatchError

    def _start(self, name: str) -> Schema:
        if name not in self._functions:
            raise MismatchError
        self._has_started = True
        self._emit(CallStart(name))
        self._write("{")
        return self._functions[name]

    def _write(self, text: str) -> None:
        self._emit(Arguments(text))


def _discard(text: str) -> None:
    pass

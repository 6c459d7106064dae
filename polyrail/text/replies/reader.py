"""Splits a reply, whole or as it streams, into its thought, its text and its tool calls."""

from collections.abc import Mapping

from polyrail.text.replies.calls import CallReader
from polyrail.text.replies.events import CallEnd, Event, Text, Thought, merged
from polyrail.text.replies.format import ReplyFormat
from polyrail.text.replies.parameters import Schema
from polyrail.text.replies.scanner import Scanner, Wait


class Trimmer:
    """Holds back whitespace, so that it can be dropped if it turns out to end a text."""

    def __init__(self) -> None:
        self.trims_start = self.has_text = False
        self._space: list[str] = []

    def push(self, text: str) -> str:
        if not (kept := text.rstrip()):
            self._space.append(text)
            return ""
        released, self._space = self.held() + kept, [text[len(kept) :]]
        if self.trims_start and not self.has_text:
            released = released.lstrip()
        self.has_text = True
        return released

    def held(self) -> str:
        return "" if self.trims_start and not self.has_text else "".join(self._space)


class ReplyReader:
    """Text that turns out not to be a call stays text, and an unclosed thought stays a thought."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        functions: Mapping[str, Schema],
        *,
        has_thought: bool,
        is_thinking: bool = False,
        max_calls: int | None = None,
    ) -> None:
        """`is_thinking` says that the prompt has opened the thought."""
        self._format, self._max_calls = reply_format, max_calls
        self._syntaxes = reply_format.calls if functions else ()
        self._scanner, self._text = Scanner(), Trimmer()
        self._text.trims_start = reply_format.has_header and bool(functions)
        self._calls = CallReader(self._scanner, functions, self._emit_call, self._emit_text)
        self._events: list[Event] = []
        self._reading = self._reply(has_thought, is_thinking) if has_thought or functions else None
        self.num_calls = 0
        """The number of complete calls so far."""
        self.is_thinking = has_thought and is_thinking
        """Whether the text so far ends inside the thought."""
        self.is_past_thought = not has_thought

    def push(self, text: str, final: bool = False) -> list[Event]:
        if self._reading is None:
            return [Text(text)] if text else []
        self._scanner.feed(text, final)
        next(self._reading, None)
        events, self._events = self._events, []
        return merged(events)

    def _reply(self, has_thought: bool, is_thinking: bool) -> Wait[None]:
        if has_thought:
            yield from self._thought(is_thinking)
            self.is_thinking, self.is_past_thought = False, True
        for syntax in self._syntaxes:
            if (yield from self._calls.read(syntax, syntax.opening)):
                break
        else:
            opening = self._format.text_opening
            if opening.strip() and (yield from self._scanner.match(opening)):
                self._text.trims_start = True
        yield from self._text_and_calls()
        if not self.num_calls and (space := self._text.held()):
            self._events.append(Text(space))

    def _thought(self, is_open: bool) -> Wait[None]:
        scanner, (opening, closing) = self._scanner, self._format.thought
        if not (
            (yield from scanner.match(opening)) or is_open or (yield from scanner.sees(closing))
        ):
            return
        thought, stop = Trimmer(), closing.lstrip()[0]
        thought.trims_start = self._text.trims_start = self.is_thinking = True
        while character := (yield from scanner.peek()):
            if character == stop and (yield from scanner.match(closing)):
                return
            if text := thought.push(scanner.take_run(stop)):
                self._events.append(Thought(text))

    def _text_and_calls(self) -> Wait[None]:
        leads = [lead + one.head for one in self._syntaxes for lead in one.leads_in_text]
        markers = *leads, *self._format.endings, *self._format.ignored
        stops = {marker.lstrip()[:1] for marker in markers}
        while character := (yield from self._scanner.peek()):
            if character not in stops or not (yield from self._take_markers()):
                self._emit_text(self._scanner.take_run(stops))

    def _take_markers(self) -> Wait[bool]:
        """Take the calls, the ending or the stray marker that comes next, if there is one."""
        scanner, start = self._scanner, self._scanner.at
        for syntax in self._syntaxes:
            for lead in syntax.leads_in_text:
                if (yield from self._calls.read(syntax, lead)):
                    return True
        for ending in self._format.endings:
            if (yield from scanner.match_start(ending)) and (yield from scanner.sees_end()):
                return True
            scanner.at = start
        for marker in self._format.ignored:
            if (yield from scanner.match(marker)):
                return True
        return False

    def _emit_text(self, text: str) -> None:
        if released := self._text.push(text):
            self._events.append(Text(released))

    def _emit_call(self, event: Event) -> None:
        if self.num_calls == self._max_calls:
            return
        if event == CallEnd(is_complete=True):
            self.num_calls += 1
            self._text.trims_start = True
        self._events.append(event)

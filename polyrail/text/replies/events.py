"""What the parser reports as a reply arrives, in the reply's order."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str
    """The next part of the call's JSON object."""


@dataclass(frozen=True)
class CallEnd:
    is_complete: bool
    """If not, the call was cut off or malformed: its JSON stays open, and it follows as `Text`."""


Event = Thought | Text | CallStart | Arguments | CallEnd


def merged(events: list[Event]) -> list[Event]:
    """Join the pieces of text that follow one another."""
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        is_text = kind in (Thought, Text, Arguments) and len(run) > 1
        joined += [kind("".join(one.text for one in run))] if is_text else run
    return joined


def without_broken_calls(events: list[Event]) -> list[Event]:
    """For a whole reply, which need not show the start of a call that was never completed."""
    kept, start = list[Event](), 0
    for event in events:
        start = len(kept) if isinstance(event, CallStart) else start
        kept.append(event)
        if event == CallEnd(is_complete=False):
            del kept[start:]
    return merged(kept)

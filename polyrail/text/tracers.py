"""Finds the parts of a conversation that a template leaves out, by tagging each with a number."""

import re

from polyrail.text.messages import Message

PREFIX = "8302917"
"""Digits pass unchanged through every filter, and are valid in a function's name."""
TRACER = re.compile(rf"{PREFIX}(\d{{7}})")


class Tracers:
    def __init__(self, messages: list[Message]) -> None:
        self._places: list[int] = []
        self.messages = [self._tagged(message, place) for place, message in enumerate(messages)]

    def missing_from(self, text: str) -> list[int]:
        """Return the places of the messages with a tracer that is not in the rendered text."""
        found = set(map(int, TRACER.findall(text)))
        return [place for number, place in enumerate(self._places) if number not in found]

    def _tagged(self, message: Message, place: int) -> Message:
        tagged = dict(message)
        if message["content"]:
            tagged["content"] += self._new(place)
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._tagged_call(call, place) for call in calls]
        return tagged

    def _tagged_call(self, call: Message, place: int) -> Message:
        function = call["function"]
        tagged = {"name": function["name"] + self._new(place), "arguments": {"a": self._new(place)}}
        flat = {key: value for key, value in tagged.items() if key in call}
        return call | flat | {"function": function | tagged}

    def _new(self, place: int) -> str:
        self._places.append(place)
        return f"{PREFIX}{len(self._places) - 1:07}"

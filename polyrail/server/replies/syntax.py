"""Where a call starts and ends in each format, and what it says."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar

from polyrail.server.replies.arguments import as_json, from_json, from_python, json_values
from polyrail.text.calls import NEW_TURN

Call = tuple[str, str]
"""A function's name, and its arguments in JSON."""


class Syntax(ABC):
    """Each method is given the text that follows the opener."""

    opener: ClassVar[str]
    opener_is_text: ClassVar[bool] = False
    """Whether content shows an opener that no call follows."""
    opens_reply: ClassVar[bool] = True
    """Whether a reply may start with a call that has no opener."""
    has_header: ClassVar[bool] = False
    """Whether a reply that calls nothing starts with an empty line."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @abstractmethod
    def may_be_call(self, text: str) -> bool:
        """False only if no more text could make it one."""

    def end(self, text: str) -> int | None:
        """Where the call ends, if that is before the reply does."""
        return None

    @abstractmethod
    def read(self, text: str) -> list[Call]:
        """None at all, unless all of the text is calls of known functions."""

    def _call(self, name: object, arguments: object) -> list[Call]:
        spelled = as_json(arguments)
        return (
            [(name, spelled)] if isinstance(name, str) and name in self._names and spelled else []
        )

    def _from_objects(self, text: str) -> list[Call]:
        calls = []
        for value in json_values(text):
            if not isinstance(value, dict):
                return []
            arguments = value.get("arguments", value.get("parameters", {}))
            arguments = from_json(arguments) if isinstance(arguments, str) else arguments
            if not (call := self._call(value.get("name"), arguments)):
                return []
            calls += call
        return calls


def _up_to(marker: str, quotes: str = '"') -> re.Pattern[str]:
    """Matches all before the first marker that is outside a quoted string."""
    strings = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in quotes)
    ahead = re.escape(marker)
    return re.compile(rf"(?:(?!{ahead})[^{quotes}]|{strings})*+(?={ahead})", re.DOTALL)


class Hermes(Syntax):
    opener, opener_is_text, opens_reply = "<tool_call>", True, False
    CLOSER = "</tool_call>"
    BODY = _up_to(CLOSER)

    def may_be_call(self, text: str) -> bool:
        return text.lstrip()[:1] in ("", "{")

    def end(self, text: str) -> int | None:
        body = self.CLOSER in text and self.BODY.match(text)
        return body.end() + len(self.CLOSER) if body else None

    def read(self, text: str) -> list[Call]:
        return self._from_objects(text.removesuffix(self.CLOSER))


class Llama3(Syntax):
    """Bare JSON that runs to the end. Its first key tells it from an answer that is JSON."""

    opener = "<|python_tag|>"
    STARTS = tuple(f"{{{json.dumps(key)}" for key in ("name", "type", "parameters", "arguments"))

    def may_be_call(self, text: str) -> bool:
        start = "".join(text.split(maxsplit=2)[:2])
        return any(start.startswith(one) or one.startswith(start) for one in self.STARTS)

    def read(self, text: str) -> list[Call]:
        return self._from_objects(text)


class Glm4(Syntax):
    """A turn whose first line is a function's name. Another turn may follow at once."""

    opener, has_header = NEW_TURN, True
    BODY = _up_to(NEW_TURN)

    def may_be_call(self, text: str) -> bool:
        line, is_whole, _ = text.lstrip().partition("\n")
        if is_whole:
            return line.rstrip() in self._names
        return any(name.startswith(line.rstrip()) for name in self._names)

    def end(self, text: str) -> int | None:
        body = NEW_TURN in text and self.BODY.match(text)
        return body.end() if body else None

    def read(self, text: str) -> list[Call]:
        line, _, body = text.lstrip().partition("\n")
        return self._call(line.rstrip(), self._arguments(body))

    def _arguments(self, body: str) -> object:
        return from_json(body)


class ChatGlm3(Glm4):
    BODY = _up_to(NEW_TURN, quotes="\"'")

    def _arguments(self, body: str) -> object:
        code = body.strip()
        if code.startswith("```"):
            code = code.partition("\n")[2].removesuffix("```")
        return from_python(code.strip())


SYNTAXES: dict[str, type[Syntax]] = {
    "hermes": Hermes,
    "llama3": Llama3,
    "glm4": Glm4,
    "chatglm3": ChatGlm3,
}

"""A cursor over text that is still arriving.

Each method that reads ahead is a generator, which yields until it has the text to decide. So the
parsers read like ordinary recursive descent, and cannot depend on how the text is chunked.
"""

from collections.abc import Callable, Container, Generator
from typing import TypeAlias, TypeVar

from polyrail.text.replies.patterns import ID, INDEX, visible_atoms

Result = TypeVar("Result")
Wait: TypeAlias = Generator[None, None, Result]

LONGEST_ID = 64


class MismatchError(Exception):
    """The text is not what the parser was trying to read."""


class Scanner:
    def __init__(self, whole_text: str | None = None) -> None:
        self._characters = list(whole_text or "")  # A string would be copied for each chunk.
        self._is_final = whole_text is not None
        self.at = 0

    def feed(self, text: str, final: bool) -> None:
        self._characters += text
        self._is_final = final

    def since(self, start: int) -> str:
        return "".join(self._characters[start : self.at])

    def peek(self) -> Wait[str]:
        """Return the next character, or an empty string at the end of the reply."""
        while self.at == len(self._characters):
            if self._is_final:
                return ""
            yield
        return self._characters[self.at]

    def take(self) -> Wait[str]:
        if not (character := (yield from self.peek())):
            raise MismatchError
        self.at += 1
        return character

    def take_run(self, stops: Container[str]) -> str:
        """Take the next character, and those after it that have arrived, up to one of `stops`."""
        start, characters = self.at, self._characters
        self.at += 1
        while self.at < len(characters) and characters[self.at] not in stops:
            self.at += 1
        return self.since(start)

    def take_while(self, fits: Callable[[str], bool], longest: int) -> Wait[str]:
        start = self.at
        while self.at - start < longest and (one := (yield from self.peek())) and fits(one):
            self.at += 1
        return self.since(start)

    def skip_space(self) -> Wait[str]:
        """Returns the character after the whitespace, as `peek` does."""
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def exactly(self, text: str) -> Wait[bool]:
        """Take `text` if it comes next."""
        start = self.at
        for character in text:
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def match(self, pattern: str) -> Wait[bool]:
        """Take a pattern if it comes next. Models vary its whitespace, so that is not compared."""
        start = self.at
        if (yield from self.match_start(pattern)) == len(visible_atoms(pattern)):
            return True
        self.at = start
        return False

    def match_start(self, pattern: str) -> Wait[int]:
        """Take as many of a pattern's atoms as come next, and return their number."""
        for count, atom in enumerate(wanted := visible_atoms(pattern)):
            start = self.at
            yield from self.skip_space()
            if atom in (ID, INDEX):
                yield from self.take_while(is_word_character, LONGEST_ID)
            elif not (yield from self.exactly(atom)):
                self.at = start
                return count
        return len(wanted)

    def expect(self, pattern: str) -> Wait[None]:
        if not (yield from self.match(pattern)):
            raise MismatchError

    def sees(self, pattern: str) -> Wait[bool]:
        """Whether a pattern comes next. Nothing is taken."""
        start = self.at
        found = yield from self.match(pattern)
        self.at = start
        return found

    def sees_end(self) -> Wait[bool]:
        """Whether only whitespace is left of the reply."""
        start = self.at
        following = yield from self.skip_space()
        self.at = start
        return not following


def is_word_character(character: str) -> bool:
    return character.isalnum() or character in "_-"


def finish(reading: Wait[Result]) -> Result:
    """Run a parser whose scanner already has the whole text."""
    try:
        next(reading)
    except StopIteration as done:
        result: Result = done.value
        return result
    raise AssertionError("A parser waited for more of a whole text.")

"""Finds stop strings in streamed text with an Aho-Corasick automaton.

A state is built when some text first reaches it, so a request pays nothing in advance for long
stop strings. There is at most one state for each of their characters.
"""

from collections.abc import Sequence
from functools import lru_cache


class StopState:
    """The text so far ends with `string[:depth]`, and with no longer prefix of a stop string."""

    __slots__ = ("children", "depth", "fallback", "match_length", "partial", "skip", "string")

    def __init__(self, strings: Sequence[str], depth: int, fallback: "StopState | None") -> None:
        """`strings` share this prefix. `fallback` is the state of its longest proper suffix."""
        self.string, self.depth, self.fallback = strings[0], depth, fallback
        self.match_length: int = fallback.match_length if fallback else 0
        """The length of the longest stop string that ends here, or 0."""
        self.children: dict[str, StopState | list[str]] = {}
        """For each next character, its state, or the strings from which to build that state."""
        for string in strings:
            if len(string) == depth:
                self.match_length = depth
            elif isinstance(group := self.children.setdefault(string[depth], []), list):
                group.append(string)
        self.partial: StopState = fallback.partial if fallback and not self.children else self
        """The state of the longest suffix that more text could extend to a stop string."""
        # A character that fails here fails in a fallback that accepts no others. Skipping those
        # makes a mismatch after "aaa...a" take one step, in every beam that forks from there.
        self.skip: StopState | None = fallback
        if fallback and fallback.skip and fallback.children.keys() <= self.children.keys():
            self.skip = fallback.skip

    def advance(self, character: str) -> "StopState":
        state, unbuilt = self, []
        while not isinstance(child := state.children.get(character), StopState):
            if child:  # A new state needs its fallback, so keep searching among the suffixes.
                unbuilt.append((state, child))
            if (suffix := state.fallback if child else state.skip) is None:
                child = state
                break
            state = suffix
        while unbuilt:
            parent, strings = unbuilt.pop()
            # Only complete states are stored, so threads can share the automaton without a lock.
            child = parent.children[character] = StopState(strings, parent.depth + 1, child)
        return child


@lru_cache(maxsize=16)
def initial_state(strings: tuple[str, ...]) -> StopState:
    """The cache lets all the outputs and beams of a request share one automaton."""
    return StopState(strings, 0, None)

"""Runs a `TextStream` to its end."""

from typing import NamedTuple

from polyrail.text.stream import TextStream


class Streamed(NamedTuple):
    text: str
    pieces: list[str]
    """One for each token, and one for the finish."""
    stopped: bool


def run(tokenizer, ids, stop=(), prompt=()):
    stream = TextStream(tokenizer, prompt, stop)
    pieces = [*map(stream.push, ids), stream.finish()]
    return Streamed("".join(pieces), pieces, stream.stopped)

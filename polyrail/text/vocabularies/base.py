"""The interface that every vocabulary implements."""

from typing import Protocol

REPLACEMENT = "\ufffd"


class Vocabulary(Protocol):
    byte_level: bool
    """Whether any token may hold part of a character, and not only byte-fallback tokens."""

    def encode(self, text: str) -> list[int]:
        """Special tokens written in the text become their ids, but none are added around it."""

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        """Returns None for a special or unknown id. A text's first token may lose its space."""

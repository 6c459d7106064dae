"""What the rest of the package asks of a vocabulary."""

from typing import Protocol

REPLACEMENT = "\ufffd"


class Vocabulary(Protocol):
    byte_level: bool
    """Any token may hold a part of a character, not only the tokens of a byte fallback."""

    def encode(self, text: str) -> list[int]:
        """A special token that the text spells out becomes its id. None is put around it."""

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        """None for a token that is hidden or unknown. One that opens a text may lose a space."""

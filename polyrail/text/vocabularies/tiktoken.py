"""A tiktoken rank file, run by tiktoken. Each line holds a token's bytes in base64, and its id."""

import base64
import re
import unicodedata
from pathlib import Path

from polyrail.errors import RequestError, first_line
from polyrail.models.files import blaming, read_start, read_text

LINE = re.compile(r"([A-Za-z0-9+/]+=*) (\d+)")


def word_pattern(number: str) -> str:
    """Return GPT-4's pre-tokenization regex. Models differ only in the pattern for a number."""
    contraction, word = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?\p{L}+"
    punctuation, whitespace = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return "|".join([contraction, word, number, punctuation, whitespace])


def is_tiktoken_file(path: Path) -> bool:
    return LINE.match(read_start(path).decode("utf-8-sig", "replace")) is not None


class TiktokenVocabulary:
    byte_level = True

    def __init__(self, path: Path, pattern: str, at_least: int = 0, nfc: bool = False) -> None:
        """A file with fewer than `at_least` tokens is reported as truncated."""
        import tiktoken

        with blaming(path, "is truncated or damaged"):
            self._tokens = _read_tokens(path, at_least)
            ranks = {token: rank for rank, token in enumerate(self._tokens)}
            # tiktoken would panic on a duplicate at once, and on a missing byte in some prompt.
            if len(ranks) < len(self._tokens):
                raise ValueError("it lists a token twice")
            if any(bytes([byte]) not in ranks for byte in range(256)):
                raise ValueError("some bytes have no token")
            self._encoding = tiktoken.Encoding(
                path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
            )
        self._nfc = nfc
        self.size = len(ranks)

    def encode(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(unicodedata.normalize("NFC", text) if self._nfc else text)
        except ValueError as error:
            raise RequestError(
                f"The prompt cannot be split into words ({first_line(error)}). "
                "Shorten its longest run of whitespace."
            ) from error

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        return self._tokens[token] if 0 <= token < self.size else None


def _read_tokens(path: Path, at_least: int) -> list[bytes]:
    read_start(path)  # This gives a clearer error for an empty file.
    tokens = []
    for rank, line in enumerate(filter(None, read_text(path).splitlines())):
        entry = LINE.fullmatch(line.strip())
        if not entry or int(entry[2]) != rank:
            raise ValueError(f"at token {rank}")
        tokens.append(base64.b64decode(entry[1]))
    if len(tokens) < at_least:
        raise ValueError(f"it has {len(tokens)} of {at_least} tokens")
    return tokens

"""Finds a short marker, such as `</think>`, in text that arrives in chunks."""

import re


def split_at(text: str, marker: str, final: bool) -> tuple[str, bool, str]:
    """Return the text before the marker, whether the marker was found, and the text after it.

    If it was not found, the last item is the suffix that more text could extend to the marker.
    """
    before, found, after = text.partition(marker)
    if found or final:
        return before, bool(found), after
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    start = next((at for at in starts if marker.startswith(text[at:])), len(text))
    return text[:start], False, text[start:]


def find_unquoted(text: str, marker: str, quotes: str = '"') -> int | None:
    """Return the position of the first marker that is outside any quoted string."""
    if marker not in text:
        return None
    strings = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in quotes)
    ahead = re.escape(marker)
    before = re.match(rf"(?:(?!{ahead})[^{quotes}]|{strings})*+(?={ahead})", text, re.DOTALL)
    return before.end() if before else None

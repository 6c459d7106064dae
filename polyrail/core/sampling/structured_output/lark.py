"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable
from typing import Any

from polyrail.text.replies.patterns import ID, INDEX, visible_atoms

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Whitespace is bounded, or a model could write nothing else until its tokens run out."""
ANYTHING = "(?s:.*)"
SLOT_REGEXES = {ID: "[A-Za-z0-9_]{1,32}", INDEX: "[0-9]{1,3}"}


class Lark:
    """Each method adds a rule, and returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, lazy: bool = False) -> str:
        """A lazy rule is a regex that ends at its first match."""
        return self._define("rule", "[lazy]" if lazy else "", body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", "", body)

    def one_of(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(bodies))

    def text(self, pattern: str) -> str:
        """A pattern as one terminal, because the lexer never backtracks between two of them."""
        parts = filter(None, re.split(f"([{ID}{INDEX}])", pattern))
        body = " ".join(
            f"/{SLOT_REGEXES[one]}/" if one in SLOT_REGEXES else literal(one) for one in parts
        )
        return self.terminal(body) if body else ""

    def json(self, schema: dict[str, Any]) -> str:
        # Keywords that llguidance cannot enforce become warnings, and the output is validated.
        return self.rule(
            f"%json {json.dumps(schema | {'x-guidance': ONE_LINE | {'lenient': True}})}"
        )

    def source(self, start: str) -> str:
        rules = "".join(f"{name}{flags}: {body}\n" for (flags, body), name in self._names.items())
        # Forcing a text's usual tokens would need a tokenizer that can spell any text exactly.
        return f'%llguidance {{"no_forcing": true}}\nstart: {start}\n{rules}'

    def _define(self, kind: str, flags: str, body: str) -> str:
        key = flags, body if kind == "rule" else f" {body}"
        return self._names.setdefault(key, f"{kind}_{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def escaped(text: str) -> str:
    """Return a regex for exactly this text."""
    return "".join(one if one.isalnum() else f"\\x{{{ord(one):x}}}" for one in text)


def any_spacing(pattern: str) -> str:
    """Return a regex for a pattern as the reply parser matches it, with any whitespace."""
    return r"\s*".join(SLOT_REGEXES.get(atom) or escaped(atom) for atom in visible_atoms(pattern))


def regex(source: str) -> str:
    """Write a user's regex as a Lark literal, which cannot hold a bare slash or a line break."""
    unsafe = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r"}
    return "/" + re.sub(r"(?s)\\.|[/\n\r]", lambda one: unsafe.get(one[0], one[0]), source) + "/"

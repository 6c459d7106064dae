"""Writes the grammar of tool calls, in the model's own format."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from polyrail.core.sampling.structured_output.lark import (
    ANYTHING,
    Lark,
    any_spacing,
    escaped,
    literal,
    regex,
)
from polyrail.core.sampling.structured_output.schema_rewrites import FORMAT_PATTERNS, Schema
from polyrail.text.replies.format import JSON_TYPES, CallSyntax, Delimiters, KeywordSyntax
from polyrail.text.replies.parameters import alternatives, types_of
from polyrail.text.replies.patterns import KEY, NAME, trailing_space

PYTHON_CONSTANTS = {"boolean": '("True" | "False")', "null": '"None"'}
SPACE = r"/[ \n]{0,2}/ "
INNER_ANCHOR = re.compile(r"(?<![\[\\])\^|(?<!\\)\$")


class CallGrammar:
    def __init__(self, lark: Lark, syntax: CallSyntax, schemas: Mapping[str, Schema]) -> None:
        """`schemas` has the parameters of each function whose calls are constrained."""
        self._lark, self._syntax = lark, syntax
        self._arguments = {
            name: KeywordGrammar(lark, syntax.keywords, schema).arguments()
            if syntax.keywords
            else lark.json(schema)
            for name, schema in schemas.items()
        }

    def only_calls(self, several: bool, stop_markers: re.Pattern[str]) -> str:
        """One call or more, up to the marker that would be the stop token."""
        syntax, lark = self._syntax, self._lark
        calls = self._call_after(syntax.opening, is_first=True)
        if several and syntax.separator is not None:
            calls += f" {self._call_after(syntax.tail + syntax.separator)}*"
        return f"{calls} {lark.text(stop_markers.split(syntax.tail + syntax.closing)[0])}"

    def text_and_calls(
        self, others: Collection[str], thought_closing: str, stop_markers: re.Pattern[str]
    ) -> str:
        """Any text, but a call that it begins is valid, unless it is to one of the `others`."""
        syntax, lark = self._syntax, self._lark
        anywhere = [*syntax.leads_in_text, thought_closing + syntax.opening]
        leads = [ANYTHING + any_spacing(lead) for lead in anywhere]
        leads += [rf"\s*{any_spacing(lead)}" for lead in (syntax.opening, syntax.separator or "")]

        def text_until(head: str) -> str:
            return lark.rule(rf"/({'|'.join(dict.fromkeys(leads))})\s*{head}/", lazy=True)

        gap, tail = (
            trailing_space(syntax.head),
            lark.text(stop_markers.split(syntax.tail)[0].rstrip()),
        )
        calls = []
        for name in (*self._arguments, *others):
            head = syntax.head.replace(NAME, name)
            if syntax.head.endswith(NAME):  # Nothing ends the name, and a longer one may go on.
                start = f"{text_until(any_spacing(head.removesuffix(name)))} {lark.text(name)}"
            elif name in others:
                continue
            elif syntax.head.rstrip().endswith(NAME):
                start = text_until(any_spacing(head) + escaped(gap))
            else:
                start = text_until(any_spacing(head)) + (f" {literal(gap)}?" if gap else "")
            calls.append(start if name in others else f"{start} {self._arguments[name]} {tail}")
        return f"{lark.one_of(calls)}* {lark.terminal(f'/{ANYTHING}/')}"

    def _call_after(self, lead: str, is_first: bool = False) -> str:
        calls = []
        for name, arguments in self._arguments.items():
            start = lead + self._syntax.head.replace(NAME, name)
            text = self._lark.text(start.lstrip() if is_first else start)
            # The space before the first call depends on how the prompt or the thought ended.
            calls.append(f"{self._lark.terminal(SPACE + text) if is_first else text} {arguments}")
        return self._lark.one_of(calls)


class KeywordGrammar:
    """Arguments that are written one at a time. They come in the schema's order."""

    def __init__(self, lark: Lark, syntax: KeywordSyntax, schema: Schema) -> None:
        self._lark, self._syntax, self._root = lark, syntax, schema

    def arguments(self) -> str:
        listed: dict[str, Any] = {}
        required: list[str] = []
        for part in alternatives(self._root, self._root):
            if not listed and isinstance(part.get("properties"), dict):
                listed = part["properties"]
            if not required and isinstance(part.get("required"), list):
                required = list(map(str, part["required"]))
        # Working backwards, these match the remaining arguments: at the start, and after another.
        from_start = after_another = ""
        listed = listed | {key: {} for key in required if key not in listed}
        for key, schema in reversed(listed.items()):
            if schema is False:
                continue
            first, later = (
                self._argument(lead, key, schema)
                for lead in (self._syntax.first, self._syntax.next)
            )
            if key in required:
                from_start = self._lark.rule(f"{first} {after_another}")
                after_another = self._lark.rule(f"{later} {after_another}")
            else:
                from_start = self._lark.rule(f"{first} {after_another} | {from_start}")
                after_another = self._lark.rule(f"{later}? {after_another}")
        return from_start

    def _argument(self, lead: str, key: str, schema: object) -> str:
        ways = (
            f"{self._lark.text(lead + key + opening)} {value}"
            for option in alternatives(schema, self._root)
            for opening, value in self._values(key, dict(option))
        )
        return self._lark.one_of(ways)

    def _values(self, key: str, schema: Schema) -> Iterator[tuple[str, str]]:
        """Yield each way to write a value: its opening, and the rule for it and its closing."""
        lark, kinds_by_delimiters = self._lark, dict[Delimiters, list[str]]()
        for kind in filter(types_of(schema).__contains__, JSON_TYPES):
            opening, closing = around = self._syntax.values[kind]
            if kind == "string" and around.quote != '"':
                yield opening, self._raw_string(schema, closing.replace(KEY, key))
                if not around.quote:
                    continue
            if around.quote:  # A JSON string is valid Python too, and can hold any character.
                around = Delimiters(opening.rstrip("\"'"), "")
            kinds_by_delimiters.setdefault(around, []).append(kind)
        for (opening, closing), kinds in kinds_by_delimiters.items():
            values = [lark.json(self._standalone({"allOf": [schema, {"type": kinds}]}))]
            if not {"const", "enum"} & {*schema}:
                values += [PYTHON_CONSTANTS[kind] for kind in kinds if kind in PYTHON_CONSTANTS]
            yield opening, f"{lark.one_of(values)} {lark.text(closing.replace(KEY, key))}"

    def _standalone(self, schema: Schema) -> Schema:
        """A part of the function's schema, with the whole beside it for its references."""
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        text = json.dumps(schema | {"$defs": {"root": self._root}})
        moved: Schema = json.loads(re.sub(r'"\$ref": "#(?=[/"])', '"$ref": "#/$defs/root', text))
        return moved

    def _raw_string(self, schema: Schema, closing: str) -> str:
        """The text and its closing are one terminal, which tells the lexer where the text ends."""
        allowed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(allowed, list):
            texts = [literal(one + closing) for one in allowed if isinstance(one, str)]
            return self._lark.terminal(" | ".join(texts))
        least, most = (schema.get(name, "") for name in ("minLength", "maxLength"))
        lengths = f"{least or 0},{most}" if re.fullmatch(r"\d*", f"{least}{most}") else "0,"
        # In quotation marks, a backslash would start an escape.
        excluded = r"['\\]" if closing == "'" else escaped(closing.strip())
        conditions = [f"/(?s:.){{{lengths}}}/", f"~/{ANYTHING}{excluded}{ANYTHING}/"]
        pattern = schema.get("pattern") or FORMAT_PATTERNS.get(str(schema.get("format")))
        if isinstance(pattern, str) and (whole := _for_whole_text(pattern)):
            conditions.append(regex(whole))
        return self._lark.terminal(f"({' & '.join(conditions)}) {literal(closing)}")


def _for_whole_text(pattern: str) -> str | None:
    """A schema's pattern may match anywhere. One with inner anchors is left to validation."""
    inner = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
    if INNER_ANCHOR.search(inner):
        return None
    before, after = pattern.startswith("^"), len(inner) + pattern.startswith("^") < len(pattern)
    return f"{'' if before else ANYTHING}(?:{inner}){'' if after else ANYTHING}"

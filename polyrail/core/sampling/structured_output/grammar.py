"""Writes the grammar of a structured reply, and checks what the grammar cannot enforce."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from polyrail.core.params import OFF, SamplingParams
from polyrail.core.sampling.structured_output.call_grammar import CallGrammar
from polyrail.core.sampling.structured_output.lark import ANYTHING, Lark, literal, regex
from polyrail.core.sampling.structured_output.schema_rewrites import (
    Enforceable,
    Schema,
    with_closed_objects,
)
from polyrail.core.schemas import plain_schema
from polyrail.errors import RequestError, first_line
from polyrail.text.chat import Chat
from polyrail.text.messages import check_characters
from polyrail.text.replies.reader import ReplyReader
from polyrail.text.replies.reply import ReplyBuilder
from polyrail.text.tokenizer import Tokenizer

SUBJECTS = {"regex": "regex", "choices": "list of choices", "grammar": "grammar"}


def is_structured(params: SamplingParams, chat: Chat | None) -> bool:
    return params.structure is not None or bool(chat and chat.constrains_calls)


def without_conflicting_defaults(params: SamplingParams) -> SamplingParams:
    """Turns off a checkpoint's defaults that a grammar cannot live with, and refuses a user's."""
    clashes = {
        "beam search": (params.num_beams or 1) > 1 or params.diverse,
        "forced_prefix": bool(params.forced_prefix),
        "forced_eos_token_id": params.forced_eos_token_id not in (None, OFF),
    }
    for name, is_asked in clashes.items():
        if is_asked:
            raise RequestError(
                f"Structured output or a constrained tool call cannot be combined with {name}. "
                "Leave one of them out."
            )
    ngram_size = params.no_repeat_ngram_size or 0
    return replace(params, num_beams=1, forced_eos_token_id=OFF, no_repeat_ngram_size=ngram_size)


@dataclass(frozen=True)
class Structure:
    """All that a reply's grammar depends on. It is hashable, so that a grammar is compiled once."""

    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    field: str | None
    """Which of the sampling parameters describes the text, if one does."""
    value: Any
    tools: str
    """As JSON: each function's parameters, or null if its calls are not constrained."""
    must_call: bool
    max_calls: int | None
    tool_format: str | None
    has_thought: bool
    is_thinking: bool | None

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        chat: Chat | None,
        tokenizer: Tokenizer,
        stop_ids: frozenset[int],
        is_thinking: bool | None,
    ) -> Self:
        chat, field = chat or Chat([]), params.structure
        value = getattr(params, field) if field else None
        functions = {
            name: plain_schema(one.get("parameters") or {}, f"The schema of {name}")
            if field or chat.must_call or one.get("strict")
            else None
            for name, one in chat.functions.items()
        }
        return cls(
            tokenizer,
            stop_ids,
            field,
            getattr(value, "text", value),
            json.dumps(functions),
            chat.must_call,
            chat.max_calls,
            chat.tool_format,
            chat.reasoning,
            is_thinking,
        )


class ReplyGrammar:
    """The reply is an optional thought, and then tool calls or the structured text."""

    def __init__(self, structure: Structure) -> None:
        self._structure, self._lark = structure, Lark()
        spec = structure.tokenizer.spec
        self._format = spec.format_for(Chat([], tool_format=structure.tool_format))
        tools = json.loads(structure.tools)
        self._parameters = {name: _closed(one) for name, one in tools.items() if one is not None}
        self._free_functions = [name for name, one in tools.items() if one is None]
        self._document = json.loads(structure.value) if structure.field == "json_schema" else None
        self._is_free = not (structure.field or structure.must_call)
        self._subgrammars: list[dict[str, str]] = []
        self.subject = SUBJECTS.get(structure.field or "", "JSON schema")
        """What to call the user's constraint in an error."""
        self.is_exact = not (self._parameters and (self._is_free or self._format.calls[0].keywords))
        """Whether all that the grammar allows is valid, unless the compiler warns of a keyword."""
        start = self._free_reply() if self._is_free else self._structured_reply()
        main = {"lark_grammar": self._lark.source(start)}
        self.source = json.dumps({"grammars": [main, *self._subgrammars]}, ensure_ascii=False)
        check_characters(self.source)

    def check(self, text: str, is_whole: bool) -> None:
        """Raises if a complete call, or a whole document, is not valid under its schema."""
        from polyrail.core.sampling.structured_output.validation import violation  # 0.1 s to import

        structure = self._structure
        reader = ReplyReader(
            self._format,
            {name: {"parameters": one} for name, one in self._parameters.items()},
            has_thought=structure.has_thought,
            is_thinking=bool(structure.is_thinking),
            max_calls=structure.max_calls,
        )
        reply = ReplyBuilder().add(reader.push(text, final=True))
        written = [
            (f"call to {call.name}", self._parameters[call.name], call.arguments)
            for call in reply.tool_calls
        ]
        if is_whole and not written and self._document is not None:
            written = [("document", self._document, reply.content)]
        for what, schema, value in written:
            if problem := violation(schema, value):
                raise RequestError(
                    f"The model's {what} does not fit its JSON schema: {problem}. That part of the "
                    "schema can only be checked afterwards. Try again, or state it in the prompt."
                )

    def _free_reply(self) -> str:
        closing = self._format.thought.closing
        return self._calls().text_and_calls(self._free_functions, closing, self._stop_markers)

    def _structured_reply(self) -> str:
        structure, lark, spec = self._structure, self._lark, self._structure.tokenizer.spec
        answers = []
        if self._parameters:
            answers.append(self._calls().only_calls(structure.max_calls != 1, self._stop_markers))
        if not structure.must_call:
            is_parsed = structure.has_thought or self._parameters
            opening = self._format.text_opening if is_parsed else ""
            lead = lark.text(opening) if opening.strip() else ""
            if self._parameters and self._document is not None and not lead:
                lead = r"/[ \n]{1,2}/?"  # A call may follow a space, which must not decide for it.
            answers.append(f"{lead} {self._text()}")

        # SentencePiece starts a text with a space, and GLM's replies start with an empty line.
        may_pad = structure.field in (None, "json_schema") and not spec.vocabulary.byte_level
        start = r'" "? ("\n" " "?)?' if may_pad or spec.reply_header else ""
        if structure.has_thought and structure.is_thinking is not False:
            opening, closing = self._format.thought
            rest, space = (
                lark.rule(f"/{ANYTHING}/ {literal(closing.strip())}", lazy=True),
                r'"\n"? "\n"?',
            )
            # Some models mark the lack of a thought with its closing alone.
            whole = f"{lark.text(opening.rstrip())} {rest} | {lark.text(closing.strip())}"
            start = f"{rest} {space}" if structure.is_thinking else f"{start} (({whole}) {space})?"
        return f"{start} {lark.one_of(answers)}"

    def _text(self) -> str:
        match self._structure.field, self._structure.value:
            case "regex", pattern:
                return self._lark.terminal(regex(pattern))
            case "choices", choices:
                return self._lark.terminal(" | ".join(map(literal, choices)))
            case "grammar", source:
                self._subgrammars.append({"name": "given", "lark_grammar": _as_lark(source)})
                return "@given"
        return self._lark.json(self._enforceable(self._document or {}))

    def _calls(self) -> CallGrammar:
        schemas = {name: self._enforceable(one) for name, one in self._parameters.items()}
        return CallGrammar(self._lark, self._format.calls[0], schemas)

    def _enforceable(self, schema: Schema) -> Schema:
        rewritten = Enforceable(schema)
        self.is_exact &= not rewritten.is_looser
        return rewritten.schema

    @cached_property
    def _stop_markers(self) -> re.Pattern[str]:
        added = self._structure.tokenizer.spec.vocabulary.added_tokens
        stops = [text for text, token in added.items() if token.id in self._structure.stop_ids]
        return re.compile("|".join(map(re.escape, stops)) or "(?!)")


def _closed(parameters: Schema) -> Schema:
    return with_closed_objects((parameters or {"properties": {}}) | {"type": "object"})


def _as_lark(source: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(source)
    except Exception as error:  # The converter raises a plain Exception for an unknown rule.
        raise RequestError(
            f"grammar is neither Lark, with a start rule, nor GBNF ({first_line(error):.200})."
        ) from None

"""Writes the grammar of a structured reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyrail.core.params import OFF, SamplingParams
from polyrail.core.schemas import plain_schema
from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.continuation import is_thinking
from polyrail.text.reasoning import END_THINK, THINK
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.tool_formats import FORMATS, ToolFormat

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Whitespace is bounded, or a model could write nothing else until its tokens run out."""
SIGNATURE = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
"""The keywords of a schema that only lists a function's parameters."""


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
                f"A JSON schema or a forced tool call cannot be combined with {name}. "
                "Leave one of them out."
            )
    ngram_size = params.no_repeat_ngram_size or 0
    return replace(params, num_beams=1, forced_eos_token_id=OFF, no_repeat_ngram_size=ngram_size)


def grammar_of(
    schema: object, chat: Chat | None, tokenizer: Tokenizer, prompt: Sequence[int]
) -> str:
    """The reply is an optional reasoning block, and then tool calls or a JSON document."""
    rules: dict[str, str] = {}
    answers = []
    if chat and chat.functions:
        answers.append(_calls(chat, FORMATS[chat.tool_format or tokenizer.tool_format], rules))
    if not (chat and chat.must_call):
        rules["document"] = _json(plain_schema(schema, "json_schema"))
        answers.append("document")

    # SentencePiece starts a text with a space, and GLM's replies start with an empty line.
    padded = tokenizer.spec.reply_header or not tokenizer.spec.vocabulary.byte_level
    opening = r'" "? ("\n" " "?)?' if padded else ""
    thinking = is_thinking(tokenizer, prompt) if chat and chat.reasoning else False
    if thinking is not False:
        rules["thought[lazy]"] = f"/(?s:.*)/ {_text(END_THINK)}"
        after = r'thought "\n"? "\n"?'
        opening = after if thinking else f"{opening} ({_text(THINK)} {after})?"
    rules["start"] = f"{opening} ({' | '.join(answers)})"
    # Forcing a text's usual tokens would need a tokenizer that can spell any text exactly.
    options = '%llguidance {"no_forcing": true}\n'
    return options + "".join(f"{name}: {rule}\n" for name, rule in rules.items())


def _calls(chat: Chat, calls: ToolFormat, rules: dict[str, str]) -> str:
    choices = []
    for index, (name, function) in enumerate(chat.functions.items()):
        rules[f"arguments_{index}"] = _json(_arguments(function))
        choices.append(f"{_text(calls.open(name))} arguments_{index}")
    rules["call"] = f"({' | '.join(choices)}) {_text(calls.closing)}"
    if calls.between and chat.parallel_tool_calls and not isinstance(chat.tool_choice, Mapping):
        return f"call ({_text(calls.between)} call)*"
    return "call"


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """An object. A function takes no argument that it does not list, unless it says so."""
    given = function.get("parameters") or {"properties": {}}
    schema = plain_schema(given, f"The schema of {function['name']}") | {"type": "object"}
    match schema.get("properties"), schema.get("required", []):
        case dict(listed), list(required) if set(schema) <= SIGNATURE:
            if all(str(name) in listed for name in required):
                schema["additionalProperties"] = False
    return schema


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': ONE_LINE})}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""

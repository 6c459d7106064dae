"""A checkpoint's chat templates, rendered in a sandbox."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from polyrail.errors import RequestError, first_line
from polyrail.models.files import blaming, read_text
from polyrail.text.files import read_optional
from polyrail.text.messages import Message, check_characters
from polyrail.text.reasoning import END_THINK, THINK
from polyrail.text.spec import ChatOptions, Encoded, TokenizerSpec, ToolSupport
from polyrail.text.tool_formats import detect_tool_format

END_MARK = "POLYRAIL_END_OF_CONTENT"
RESERVED = ("messages", "add_generation_prompt")
END_OF_TURN_TOKENS = ("<end_of_turn>", "<|eot_id|>", "<|eom_id|>")
"""Gemma and Llama 3 close a turn with these, yet many checkpoints list only another EOS."""
QUESTION = {"role": "user", "content": "Why?"}

Sample = tuple[list[Message], dict[str, Any]]
"""Messages and options that are rendered to find out what a template supports."""


def read_template_files(folder: Path) -> dict[str, str]:
    """Return the sources of the `.jinja` files, by template name."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    return {name: read_text(path) for name, path in files.items()}


def read_stored_templates(folder: Path) -> dict[str, str]:
    """Return the templates in `tokenizer_config.json`, by name. `.jinja` files override them."""
    with blaming(folder / "tokenizer_config.json"):
        entry = read_optional(folder / "tokenizer_config.json").get("chat_template") or {}
        if isinstance(entry, list):
            return {named["name"]: named["template"] for named in entry}
        return {"default": entry} if isinstance(entry, str) else dict(entry)


def check_options(options: object) -> None:
    if not isinstance(options, Mapping) or any(name in options for name in RESERVED):
        raise RequestError(
            f"Template arguments must map names to values, and not set {' or '.join(RESERVED)}."
        )


def with_templates(spec: TokenizerSpec, sources: Mapping[str, str]) -> TokenizerSpec:
    """Makes a checkpoint's templates the chat format, in place of any built-in one."""
    source, encode = "".join(map(str, sources.values())), partial(_encode, spec, sources)
    written = [spec.vocabulary.encode(text) for text in END_OF_TURN_TOKENS if text in source]

    def renders(word: str, sample: Callable[[str], Sample]) -> bool:
        """Tries a sample, because a template may mention tools and yet ignore those we pass."""
        try:
            return word in source and encode(*sample("a")) != encode(*sample("b"))
        except RequestError:
            return True  # The error is reported later, to the request that uses tools.

    return replace(
        spec,
        chat_format=encode,
        end_of_turn_ids=[*spec.end_of_turn_ids, *(ids[0] for ids in written if len(ids) == 1)],
        tool_support=ToolSupport(
            detect_tool_format(source) or spec.tool_support.format,
            takes_tools="tool_use" in sources or renders("tools", _tools_sample),
            takes_calls=renders("tool_calls", _calls_sample),
        ),
        thinks=THINK in source or END_THINK in source,
    )


def _encode(
    spec: TokenizerSpec, sources: Mapping[str, str], messages: list[Message], options: ChatOptions
) -> Encoded:
    name = "tool_use" if options.get("tools") and "tool_use" in sources else "default"
    if name not in sources:
        if spec.chat_format:
            return spec.chat_format(messages, options)
        raise RequestError(
            f"This model has no default chat template, only {', '.join(sources)}. "
            "Give it a plain prompt, or put a chat_template.jinja beside it."
        )
    variables = {"tools": None, "documents": None, **spec.special_tokens_map, **options}
    text = _render_prompt(_compile(sources[name]), variables, messages)
    check_characters(text)
    # The template writes the special tokens itself. Adding them would double the BOS.
    return Encoded(spec.vocabulary.encode(text))


def _tools_sample(name: str) -> Sample:
    function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    return [QUESTION], {"tools": [{"type": "function", "function": function}]}


def _calls_sample(name: str) -> Sample:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [QUESTION, turn, {"role": "tool", "content": "", "tool_call_id": call["id"]}], {}


def _render_prompt(template: jinja2.Template, options: ChatOptions, messages: list[Message]) -> str:
    """Render a prompt that starts an assistant turn, or continues a final assistant message."""
    *earlier, last = messages
    starts_turn = last["role"] != "assistant" or bool(last.get("tool_calls"))
    if not starts_turn:
        # Cut the rendered text at a mark. The space after it shows whether content is trimmed.
        messages = [*earlier, {**last, "content": f"{last['content']}{END_MARK} "}]
    try:
        text = template.render(options, messages=messages, add_generation_prompt=starts_turn)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(
            f"The chat template refused this conversation ({first_line(error)}). "
            "Change the messages to suit it, or give a plain prompt."
        ) from error
    if starts_turn:
        return text
    prompt, mark, closing = text.rpartition(END_MARK)
    if not mark:
        raise RequestError(
            "The chat template leaves out the final assistant message, so it cannot be "
            "continued. End the conversation with a user message."
        )
    trims = not closing.startswith(" ")
    return prompt.rstrip() if trims and last["content"].strip() else prompt


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.expect("name:generation")
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
    try:
        return sandbox.from_string(source, globals=helpers)
    except (jinja2.TemplateError, SyntaxError, TypeError) as error:
        # This is not a ModelError, because plain prompts work without the template.
        raise RequestError(
            f"The model's chat template is not valid Jinja ({first_line(error)}). "
            "Put a corrected chat_template.jinja in its folder, or give a plain prompt."
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

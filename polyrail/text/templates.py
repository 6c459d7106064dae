"""Reads a checkpoint's chat templates, and renders them in a sandbox."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from polyrail.errors import OptionError, RequestError, first_line
from polyrail.models.files import blaming, read_text
from polyrail.text.files import read_optional
from polyrail.text.lines import read_whole
from polyrail.text.messages import map_strings

RESERVED = ("messages", "add_generation_prompt")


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
            return {named["name"]: str(named["template"]) for named in entry}
        named = {"default": entry} if isinstance(entry, str) else dict(entry)
        return {name: str(source) for name, source in named.items()}


def read_processor_template(folder: Path) -> str | None:
    """Return the template that older checkpoints keep for transformers' processor."""
    return read_optional(folder / "chat_template.json").get("chat_template") or None


def read_given_template(given: str) -> str:
    """Return the source of the `chat_template` option, which is Jinja or the path of a file."""
    is_source = "{{" in given or "{%" in given
    if not is_source and not Path(given).is_file():
        raise OptionError(f"chat_template is neither Jinja nor an existing file: {given!r:.200}.")
    source = given if is_source else read_whole(Path(given))
    if not source.strip():
        raise OptionError(f"chat_template names an empty file: {given!r:.200}.")
    try:
        compile_template(source)
    except RequestError as error:
        cause = first_line(error.__cause__ or error)
        raise OptionError(f"chat_template is not valid Jinja ({cause}). Correct it.") from None
    return source


def check_options(options: object) -> None:
    if not isinstance(options, Mapping) or any(name in options for name in RESERVED):
        raise RequestError(
            f"Template arguments must map names to values, and not set {' or '.join(RESERVED)}."
        )


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        # Some templates append to a list, so each gets a copy of what it could change.
        return template.render(map_strings(dict(variables), str))
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(
            f"The chat template refused this conversation ({first_line(error)}). "
            "Change the messages to suit it, or give a plain prompt."
        ) from error


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.expect("name:generation")
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(SandboxedEnvironment):
    def handle_exception(self, source: str | None = None) -> NoReturn:
        # Jinja's rewritten traceback is a reference cycle through every caller's frame. It would
        # keep a model alive after `close`, if a template had refused a probe while that loaded.
        raise


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(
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
            "Give a corrected one as chat_template, or give a plain prompt."
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    listed = list(value) if isinstance(value, Iterator) else value
    return json.dumps(listed, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

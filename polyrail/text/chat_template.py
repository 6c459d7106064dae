"""Turns messages into token ids through a checkpoint's chat template."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyrail.errors import RequestError
from polyrail.text.adaptations import (
    INSTRUCTION_ROLES,
    RESULT_ROLES,
    History,
    adapted,
    developer_as_system,
    fewest_adaptations,
)
from polyrail.text.control_tokens import ControlTokens, Mask
from polyrail.text.image_parts import image_numbers
from polyrail.text.messages import Message, TextParts, check_characters, map_strings
from polyrail.text.probed_template import ANSWERED, CALLED, ProbedTemplate
from polyrail.text.replies.samples import THINKING_OFF, THINKING_ON
from polyrail.text.replies.written import guess_written_format, with_calls_of
from polyrail.text.round_trip import check_round_trip
from polyrail.text.spec import ChatOptions, Encoded, TokenizerSpec
from polyrail.text.tools_as_text import tools_as_text
from polyrail.text.tracers import Tracers

logger = logging.getLogger(__name__)

END_MARK = "POLYRAIL_END_OF_CONTENT"
END_OF_TURN_TOKENS = ("<end_of_turn>", "<|eot_id|>", "<|eom_id|>")
"""Gemma and Llama 3 close a turn with these, yet many checkpoints list only another EOS."""
KNOWN_ROLES = ("user", "assistant", "tool", *INSTRUCTION_ROLES, *RESULT_ROLES)
UNTRUSTED_VARIABLES = ("documents", "tools")


def with_templates(
    spec: TokenizerSpec, sources: Mapping[str, str], parse_control_tokens: bool = False
) -> TokenizerSpec:
    """Makes a checkpoint's templates the chat format, in place of any built-in one."""
    every_source, added = "".join(sources.values()), spec.vocabulary.added_tokens
    ends = [added[text].id for text in END_OF_TURN_TOKENS if text in every_source and text in added]
    spec = replace(spec, end_of_turn_ids=[*spec.end_of_turn_ids, *ends])
    stops = [text for text, token in added.items() if token.id in spec.stop_ids]
    templates = {
        name: ProbedTemplate(source, spec.special_tokens_map, stops)
        for name, source in sources.items()
        if name in ("default", "tool_use", "images")
    }
    chat_format = TemplateFormat(spec, templates, list(sources), parse_control_tokens)
    spec = replace(spec, chat_format=chat_format)
    if (template := templates.get("tool_use") or templates.get("default")) is None:
        return spec

    reply_format, thoughts, _ = template.learnt
    guess = guess_written_format(template.source)
    tool_format = None if reply_format.calls else guess or spec.tool_format
    if tool_format:
        reply_format = with_calls_of(reply_format, tool_format)
    spec = replace(spec, reply_format=reply_format, tool_format=tool_format, thinks=bool(thoughts))
    if tool_format is None:
        problem = check_round_trip(spec, template)
    else:
        is_unknown = template.mentions_calls or (template.takes_tools and not guess)
        problem = (
            f"no format can be learnt from it, so {tool_format} is used" if is_unknown else None
        )
    if problem:
        logger.warning(
            "This model's tool calls or thoughts may come back as plain text. Its chat template "
            "was tried, and %s. Set tool_format, or give another chat_template.",
            problem,
        )
    return spec


class TemplateFormat:
    def __init__(
        self,
        spec: TokenizerSpec,
        templates: Mapping[str, ProbedTemplate],
        names: list[str],
        parse_control_tokens: bool,
    ) -> None:
        self._vocabulary, self._built_in = spec.vocabulary, spec.chat_format
        self._templates, self._names = templates, names
        self._control_tokens = None
        if not parse_control_tokens:
            written = "".join(map(_text_written_by, templates.values()))
            self._control_tokens = ControlTokens(spec.vocabulary, written)

    def __call__(self, messages: list[Message], options: ChatOptions) -> Encoded:
        has_tools = options.tools or options.variables.get("tools")
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        name = "images" if options.images and "images" in self._templates else name
        if name not in self._templates:
            if self._built_in:
                return self._built_in(messages, options)
            raise RequestError(
                f"This model has no default chat template, only {', '.join(self._names)}. "
                "Give it a plain prompt, or give one as chat_template."
            )
        prompt = Prompt(self._templates[name], messages, options)
        # The template writes the special tokens itself. Adding them would double the BOS.
        if self._control_tokens is None:
            ids = self._vocabulary.encode(prompt.render(None))
        else:
            ids = self._control_tokens.encode(prompt.render, prompt.untrusted_text())
        reader = options.image_reader
        return Encoded(ids, images=reader.find_spans(ids, prompt.images) if reader else ())


class Prompt:
    """One conversation, adapted to a template."""

    def __init__(
        self, template: ProbedTemplate, messages: list[Message], options: ChatOptions
    ) -> None:
        self._template, self._options = template, options
        self._history = History(messages, options.tools, options.reply_format)
        if "developer" not in template.source:  # Its model has never seen that role.
            self._history = developer_as_system(self._history)
        self._variables = {**_thinking_variables(options.reasoning_effort), **options.variables}
        # Truncation may have dropped some. No adaptation changes the order of the others.
        numbers = (number for one in messages for number in image_numbers(one["content"]))
        self.images = [options.images[number] for number in numbers]
        tracers = Tracers(self._history.messages)
        traced = replace(self._history, messages=tracers.messages)

        def is_whole(history: History) -> bool:
            try:
                text = self._with_images(self._fill_in(history, self._variables))
            except RequestError:
                return False
            return not tracers.missing_from(text)

        adaptations = fewest_adaptations(traced, is_whole)
        self._adaptations = adaptations or []
        if adaptations is None:
            # If the template refuses the conversation, this raises with the template's reason.
            text = self._with_images(self._fill_in(traced, self._variables))
            self._report_missing(tracers.missing_from(text))

    def _report_missing(self, places: list[int]) -> None:
        """A usual message that is left out in every shape is one that the template skips."""
        for place in places:
            if (role := self._history.messages[place]["role"]) not in KNOWN_ROLES:
                raise RequestError(
                    f"The chat template has no role {role!r:.40}, and would leave out "
                    f"messages[{place}]. Use system, user, assistant or tool."
                )
        logger.warning(
            "The chat template leaves out messages[%d] of a conversation, so the model does not "
            "see it. If that is not meant, give another chat_template.",
            places[0],
        )

    def untrusted_text(self) -> str:
        texts: list[str] = []

        def note(text: str) -> str:
            texts.append(text)
            return text

        self._masked(note)
        return "".join(texts)

    def render(self, mask: Mask | None) -> str:
        history, variables = self._masked(mask) if mask else (self._history, self._variables)
        history = adapted(history, self._adaptations)
        if self._options.continues:
            text = self._left_open(history, variables)
        else:
            text = self._fill_in(history, variables)
            if self._options.starts_turn and self._options.reasoning_effort == "none":
                text += self._closed_thought(text)
        check_characters(text)
        return self._with_images(text)

    def _with_images(self, text: str) -> str:
        reader = self._options.image_reader
        return reader.expand(text, self.images) if reader else text

    def _masked(self, mask: Mask) -> tuple[History, Mapping[str, Any]]:
        """The assistant's own messages keep their markers, such as `<think>`."""

        def mask_markup(text: str) -> str:
            """A plain word, such as a role or a key, must reach the template as it is."""
            return text if text.isidentifier() else mask(text)

        def mask_image_tokens(text: str) -> str:
            if reader := self._options.image_reader:
                for token in (reader.placeholder, reader.image_token):
                    text = text.replace(token, mask(token)) if token in text else text
            return text

        def masked(message: Message) -> Any:
            is_reply = message["role"] == "assistant"
            return map_strings(message, mask_image_tokens if is_reply else mask_markup)

        history, variables = self._history, dict(self._variables)
        for name in set(UNTRUSTED_VARIABLES).intersection(variables):
            variables[name] = map_strings(variables[name], mask_markup)
        tools = map_strings(history.tools, mask_markup)
        return replace(
            history, messages=list(map(masked, history.messages)), tools=tools
        ), variables

    def _fill_in(self, history: History, variables: Mapping[str, Any]) -> str:
        messages, template = history.messages, self._template
        if history.tools and template.takes_tools:
            variables = {**variables, "tools": history.tools}
        elif history.tools:
            messages = tools_as_text(history.reply_format).with_tools(messages, history.tools)
        return template.render(messages, variables, self._options.starts_turn)

    def _left_open(self, history: History, variables: Mapping[str, Any]) -> str:
        """Cut the text at a mark. The space after the mark shows whether content is trimmed."""
        *earlier, last = history.messages
        *texts, final = getattr(last["content"], "parts", [last["content"]])
        marked = last | {"content": TextParts.of([*texts, f"{final}{END_MARK} "])}
        text = self._fill_in(replace(history, messages=[*earlier, marked]), variables)
        prompt, mark, closing = text.rpartition(END_MARK)
        if not mark:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued. "
                "End the conversation with a user message."
            )
        trims = not closing.startswith(" ")
        return prompt.rstrip() if trims and last["content"].strip() else prompt

    def _closed_thought(self, prompt: str) -> str:
        """Return what turns thinking off, if the template has not done so itself."""
        if (thoughts := self._template.learnt.thoughts) is None:
            return ""
        opening, closing = thoughts.markers
        if (is_open := self._template.learnt.format.is_thinking(prompt[-200:])) is not None:
            return closing if is_open else ""
        return "" if self._template.can_switch_thinking else opening + closing


def _thinking_variables(effort: str | None) -> Mapping[str, Any]:
    if effort is None:
        return {}
    return THINKING_OFF if effort == "none" else {**THINKING_ON, "reasoning_effort": effort}


def _text_written_by(template: ProbedTemplate) -> str:
    """Its source, and some output, since a template may put a marker together from pieces."""
    conversations = [{"role": "system", "content": "."}, *ANSWERED], ANSWERED, CALLED
    return template.source + "".join(template.sample(one, {}) or "" for one in conversations)

"""The one request that all three chat protocols become, and the reading of its replies."""

from collections.abc import Mapping, Sequence
from typing import Any

from polyrail import Chat, Delta, SamplingParams
from polyrail.server.bodies import ChatFields, OpenAiChatFields
from polyrail.server.errors import ApiError
from polyrail.server.images import with_image_files
from polyrail.server.options import MAX_MESSAGES
from polyrail.server.service import Service
from polyrail.text.continuation import is_thinking, reply_tokenizer
from polyrail.text.detokenizer import Detokenizer
from polyrail.text.replies.events import Event, Thought, without_broken_calls
from polyrail.text.replies.reader import ReplyReader
from polyrail.text.replies.samples import THINKING_ON
from polyrail.text.reply_parser import reply_reader
from polyrail.text.tokenizer import Tokenizer


def as_chat(
    service: Service, body: ChatFields, messages: Sequence[Mapping[str, Any]], **translated: Any
) -> Chat:
    """`translated` has the arguments of `Chat` that the protocol spells in its own way."""
    if len(messages) > MAX_MESSAGES:
        raise ApiError(400, f"A conversation may have {MAX_MESSAGES:,} messages. Send fewer.")
    options = service.options
    documents = {} if body.documents is None else {"documents": body.documents}
    variables = {**translated.pop("template_kwargs", {}), **documents}
    arguments: dict[str, Any] = {
        "tools": body.tools,
        "tool_format": options.tool_format,
        "reasoning": service.tokenizer.thinks if options.reasoning is None else options.reasoning,
        "reasoning_effort": body.reasoning_effort,
        "reasoning_budget": body.reasoning_budget,
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    } | {name: value for name, value in translated.items() if value is not None}
    # A request that sets its effort overrules the server's default for the same switches.
    defaults = {
        name: value
        for name, value in options.template_variables.items()
        if not (arguments["reasoning_effort"] and name in (*THINKING_ON, "reasoning_effort"))
    }
    return Chat(
        with_image_files(service, messages),
        template_kwargs={**defaults, **variables, **(body.chat_template_kwargs or {})},
        **arguments,
    )


def as_openai_chat(
    service: Service,
    body: OpenAiChatFields,
    messages: Sequence[Mapping[str, Any]],
    **translated: Any,
) -> Chat:
    effort = body.reasoning.get("effort") if isinstance(body.reasoning, dict) else None
    shared = {
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": effort,
    }
    chat = as_chat(service, body, messages, **shared | translated)
    if chat.reasoning_effort not in (None, "none") and not (
        chat.reasoning or service.tokenizer.thinks
    ):
        param = "reasoning.effort" if effort else "reasoning_effort"
        raise ApiError(400, f"This model does not reason. Leave {param} out, or give none.", param)
    return chat


class ChatTurn:
    def __init__(
        self, service: Service, body: ChatFields, chat: Chat, params: SamplingParams
    ) -> None:
        [self.request] = service.prepare([chat], params)
        self._tokenizer, self._chat = service.tokenizer, chat
        self._streamed = bool(vars(body).get("stream"))
        self._shows_thoughts = body.include_reasoning is not False
        self._readers: dict[int, tuple[ReplyReader, ThoughtCounter]] = {}

    @property
    def reasoning_tokens(self) -> int:
        return sum(counter.num_tokens for _, counter in self._readers.values())

    def events(self, delta: Delta, text: str) -> list[Event]:
        if delta.index not in self._readers:
            arguments = self._tokenizer, self._chat, self.request.prompt_token_ids
            self._readers[delta.index] = reply_reader(*arguments), ThoughtCounter(*arguments)
        reader, counter = self._readers[delta.index]
        counter.push(delta.token_ids)
        events = reader.push(text, final=delta.finish_reason is not None)
        if not self._shows_thoughts:
            events = [event for event in events if not isinstance(event, Thought)]
        return events if self._streamed else without_broken_calls(events)

    def finish_reason(self, delta: Delta) -> str | None:
        has_calls = self._readers[delta.index][0].num_calls
        return "tool_calls" if has_calls and delta.finish_reason == "stop" else delta.finish_reason


class ThoughtCounter:
    """Counts a thought's tokens, with its markers. A delta's text does not show where they end."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, prompt: Sequence[int]) -> None:
        is_open = chat.reasoning and bool(is_thinking(tokenizer, prompt))
        reply_format = tokenizer.spec.reply_format
        self._reader = ReplyReader(
            reply_format, {}, has_thought=chat.reasoning, is_thinking=is_open
        )
        self._text = Detokenizer(reply_tokenizer(tokenizer, chat).token_cache, prompt)
        self.num_tokens = self._num_read = 0

    def push(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._reader.is_past_thought:
                return
            was_thinking = self._reader.is_thinking
            self._reader.push(self._text.push(token))
            self._num_read += 1
            if was_thinking or self._reader.is_thinking:
                self.num_tokens = self._num_read

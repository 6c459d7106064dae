"""Tokenises a conversation so that each answer follows the same prompt as in inference."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.continuation import encode_after, is_thinking
from polyrail.text.messages import Message
from polyrail.text.templates import check_options
from polyrail.text.tokenizer import Tokenizer

RESULT = {"role": "tool", "content": "", "tool_call_id": "123456789"}
SAMPLE = [{"role": role, "content": "So."} for role in ("user", "assistant", "user")]


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """The answer, including its stop token."""
    shorten: Callable[[int], list[int]]
    """Returns the prompt, truncated from the left to the given number of tokens."""


class BareTurns:
    """Texts follow one another, with the end token after each answer."""

    def __init__(self, tokenizer: Tokenizer, eos: int) -> None:
        self._tokenizer, self._eos, self._opening = tokenizer, eos, tokenizer.encode("").ids

    def of(self, messages: list[Message], answers: list[int], record: dict[str, Any]) -> list[Turn]:
        roles = [message["role"] for message in messages]
        if roles != ["user", "assistant"] * (len(roles) // 2):
            raise RequestError(
                "Without a chat template, messages must alternate between user and assistant."
            )
        ids, turns = self._opening, {}
        for at in range(1, len(messages), 2):
            if not (question := messages[at - 1]["content"]):
                raise RequestError("A prompt is empty. Fill it in, or remove the line.")
            prompt = [*ids, *self._tokenizer.encode_plain(question)]
            turns[at] = turn = self._turn(prompt, messages[at]["content"])
            ids = [*prompt, *turn.answer]
        return [turns[at] for at in answers]

    def _turn(self, prompt: list[int], text: str) -> Turn:
        def shorten(room: int) -> list[int]:
            return [*self._opening, *prompt[len(prompt) - room + len(self._opening) :]]

        return Turn(prompt, [*encode_after(self._tokenizer, prompt, text), self._eos], shorten)


class ChatTurns:
    def __init__(
        self, tokenizer: Tokenizer, eos: int, stops: Collection[int], now: datetime
    ) -> None:
        """Some templates write the date, which must not change while a run lasts."""
        self._tokenizer, self._eos, self._stops = tokenizer, eos, stops
        self._clock = {"strftime_now": now.strftime}

    def of(self, messages: list[Message], answers: list[int], record: dict[str, Any]) -> list[Turn]:
        check_options(options := record.get("chat_template_kwargs") or {})
        chat = Chat([], tools=record.get("tools"), template_kwargs={**self._clock, **options})
        return [self._turn(replace(chat, messages=messages[:at]), messages[at]) for at in answers]

    def _turn(self, question: Chat, reply: Message) -> Turn:
        prompt = self._encode(question)
        if "tool_calls" in reply:
            prompt, answer = self._calls(question, prompt, reply)
        elif (whole := self._encode(question, reply))[: len(prompt)] == prompt:
            answer = whole[len(prompt) :]
        else:  # The template drops thoughts, say, or writes a past answer under another header.
            answer = encode_after(
                self._tokenizer, prompt, self._continuing(prompt, reply["content"])
            )
        if not answer or answer[-1] not in self._stops:
            answer.append(self._closing if self._closing in self._stops else self._eos)

        def shorten(room: int) -> list[int]:
            try:
                return self._tokenizer.encode_chat(question, room, "left").ids
            except RequestError:
                raise RequestError(
                    f"The chat template alone overfills the {room} tokens that the prompt may "
                    "take. Raise max_length."
                ) from None

        return Turn(prompt, answer, shorten)

    def _calls(
        self, question: Chat, prompt: list[int], reply: Message
    ) -> tuple[list[int], list[int]]:
        """Returns the prompt and the answer for a reply that calls tools.

        A template can leave only a text reply unfinished. So the calls are rendered with a dummy
        tool result after them, and cut at the token that ends their turn.
        """
        whole = self._encode(question, reply, RESULT)
        start, ends = _common_length(prompt, whole), {self._closing, *self._stops}
        answer = list(takewhile(lambda token: token not in ends, whole[start:]))
        if start + len(answer) == len(whole):
            raise RequestError("The chat template has no token that closes a turn of tool calls.")
        written = self._tokenizer.decode(answer)
        names = [call["function"]["name"] for call in reply["tool_calls"]]
        has_every_call = all(written.count(name) >= names.count(name) for name in names)
        if not has_every_call:
            raise RequestError(
                "The chat template cannot hold this reply's text and calls in one turn. "
                "Give each call a message of its own, with no text."
            )
        return whole[:start], answer

    def _continuing(self, prompt: list[int], text: str) -> str:
        if not is_thinking(self._tokenizer, prompt):
            return text
        opening, closing = map(str.strip, self._tokenizer.spec.reply_format.thought)
        if closing in text:
            return text.lstrip().removeprefix(opening).lstrip()
        return f"\n{closing}\n\n{text}"

    def _encode(self, question: Chat, *more: Message) -> list[int]:
        return self._tokenizer.encode_chat(
            replace(question, messages=[*question.messages, *more])
        ).ids

    @cached_property
    def _closing(self) -> int:
        """The end-of-turn token: the first stop token, or else special token, after a reply."""
        opened, closed = (
            self._encode(Chat(SAMPLE[:count], template_kwargs=self._clock)) for count in (2, 3)
        )
        after = closed[_common_length(opened, closed) :]
        stops = (token for token in after if token in self._stops)
        special = (token for token in after if not self._tokenizer.decode([token], opened))
        return next(stops, next(special, self._eos))


def _common_length(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))

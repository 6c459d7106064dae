"""Tokenises a conversation so that each answer follows the same prompt as in inference."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from itertools import takewhile
from typing import NamedTuple

from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.continuation import encode_after, is_thinking
from polyrail.text.messages import Message
from polyrail.text.tokenizer import Tokenizer
from polyrail.train.data.layouts import Conversation

STRUCTURE = {"tool_calls", "reasoning_content"}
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

    restored = False

    def __init__(self, tokenizer: Tokenizer, eos: int) -> None:
        self._tokenizer, self._eos, self._opening = tokenizer, eos, tokenizer.encode("").ids

    def of(self, conversation: Conversation, answers: list[int]) -> list[Turn]:
        messages = conversation.messages
        if conversation.tools or any(STRUCTURE & message.keys() for message in messages):
            raise RequestError("Tools, calls and reasoning_content need a chat template.")
        roles = [message["role"] for message in messages]
        if roles != ["user", "assistant"] * (len(roles) // 2):
            raise RequestError(
                "Without a chat template, messages must alternate between user and assistant."
            )
        ids, turns = self._opening, {}
        for at in range(1, len(messages), 2):
            if not (question := messages[at - 1]["content"]):
                raise RequestError("A prompt is empty. Fill it in, or remove the row.")
            prompt = [*ids, *self._tokenizer.encode_plain(question)]
            turns[at] = turn = self._turn(prompt, messages[at]["content"])
            ids = [*prompt, *turn.answer]
        return [turns[at] for at in answers]

    def unanswered(self, conversation: Conversation) -> Turn:
        messages = [*conversation.messages, {"role": "assistant", "content": ""}]
        return self.of(conversation._replace(messages=messages), [len(messages) - 1])[0]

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
        self.restored = False
        """Whether the template has dropped a thought, which was then put back."""

    def of(self, conversation: Conversation, answers: list[int]) -> list[Turn]:
        chat, messages = self._chat(conversation), conversation.messages
        return [self._turn(replace(chat, messages=messages[:at]), messages[at]) for at in answers]

    def unanswered(self, conversation: Conversation) -> Turn:
        question = self._chat(conversation)
        return Turn(self._encode(question), [], partial(self._shortened, question))

    def _chat(self, conversation: Conversation) -> Chat:
        messages, tools, options = conversation
        return Chat(messages, tools=tools, template_kwargs={**self._clock, **options})

    def _turn(self, question: Chat, reply: Message) -> Turn:
        prompt, answer = self._answered(question, reply)
        if lost := self._lost_part(answer, reply):
            raise RequestError(
                f"The chat template drops a part of the answer, which would not be trained: "
                f"{lost!r:.60}. Give that part a message of its own, or remove it."
            )
        if not answer or answer[-1] not in self._stops:
            answer.append(self._closing if self._closing in self._stops else self._eos)
        return Turn(prompt, answer, partial(self._shortened, question))

    def _shortened(self, question: Chat, room: int) -> list[int]:
        try:
            return self._tokenizer.encode_chat(question, room, "left").ids
        except RequestError:
            raise RequestError(
                f"The chat template alone overfills the {room} tokens that the prompt may take. "
                "Raise max_length."
            ) from None

    def _answered(self, question: Chat, reply: Message) -> tuple[list[int], list[int]]:
        """The prompt and the answer, in the template's own words wherever it keeps them all."""
        prompt, (thought, text) = self._encode(question), self._thought_and_text(reply)
        if "tool_calls" in reply:
            header, answer = self._calls(question, prompt, reply)
            if not thought or self._holds(answer, thought):
                return header, answer
            self.restored = True
            return prompt, [*self._written(prompt, self._with_thought(thought, "")), *answer]
        whole = self._encode(question, reply)
        if whole[: len(prompt)] == prompt:
            if not self._lost_part(answer := whole[len(prompt) :], reply):
                return prompt, answer
            self.restored = True
        # The template drops thoughts, say, or writes a past answer under another header.
        if reply.get("reasoning_content"):
            self.restored = True
            return prompt, self._written(prompt, self._with_thought(thought, text))
        return prompt, self._written(prompt, reply["content"])

    def _thought_and_text(self, reply: Message) -> tuple[str, str]:
        opening, closing = map(str.strip, self._tokenizer.spec.reply_format.thought)
        inline, _, text = reply["content"].rpartition(closing)
        thoughts = (reply.get("reasoning_content") or "", inline.strip().removeprefix(opening))
        return "\n".join(filter(None, (str(one).strip() for one in thoughts))), text.lstrip()

    def _with_thought(self, thought: str, text: str) -> str:
        opening, closing = self._tokenizer.spec.reply_format.thought
        if self._tokenizer.spec.reply_format.header_closes_thought:
            return f"{opening}{thought}{closing}{text}"
        return f"{opening.strip()}\n{thought}\n{closing.strip()}\n\n{text}"

    def _lost_part(self, answer: list[int], reply: Message) -> str | None:
        parts = filter(None, self._thought_and_text(reply))
        return next((part for part in parts if not self._holds(answer, part)), None)

    def _holds(self, answer: list[int], text: str) -> bool:
        return self._squeezed(self._tokenizer.encode_plain(text)) in self._squeezed(answer)

    def _squeezed(self, ids: list[int]) -> str:
        """The text without its spaces, which templates trim, and as the tokenizer normalises it."""
        return "".join(self._tokenizer.decode(ids).split())

    def _written(self, prompt: list[int], text: str) -> list[int]:
        return encode_after(self._tokenizer, prompt, self._continuing(prompt, text))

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

"""A reply as a list of blocks, which is how the Responses API and Anthropic's API both give it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from polyrail import Chat, Delta, SamplingParams
from polyrail.server.answer import Answer, Deltas
from polyrail.server.bodies import ChatFields, GenerationBody
from polyrail.server.chat_turn import ChatTurn
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, as_json
from polyrail.server.service import Service
from polyrail.text.replies.events import Arguments, CallEnd, CallStart, Event, Text, Thought

Kind = Literal["thought", "text", "call"]


class BlocksBody(GenerationBody, ChatFields):
    def params(self, **translated: object) -> SamplingParams:
        for name, unset in (("n", 1), ("logprobs", None)):
            if getattr(self, name) not in (None, unset):
                raise ApiError(400, f"{name} is only for /v1/chat/completions.", name)
        return super().params(**translated)


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    """The function's, for a call."""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksAnswer(Answer):
    """A subclass writes the events of one block, and the finished answer."""

    def __init__(
        self, service: Service, body: BlocksBody, chat: Chat, params: SamplingParams
    ) -> None:
        self.turn = ChatTurn(service, body, chat, params)
        super().__init__(body, [self.turn.request])
        self.blocks: list[Block] = []
        self.last_delta: Delta | None = None
        self._open: Block | None = None

    @abstractmethod
    def block_start(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def block_stop(self, block: Block) -> bytes: ...

    @abstractmethod
    def finished(self) -> Json: ...

    @property
    def finish_reason(self) -> str | None:
        return self.turn.finish_reason(self.last_delta) if self.last_delta else None

    def whole(self, deltas: Deltas) -> bytes:
        self.chunks(deltas)
        return as_json(self.finished())

    def chunks(self, deltas: Deltas) -> bytes:
        written: list[bytes] = []
        for _, delta in deltas:
            self.last_delta = delta
            written += map(self._write, self.turn.events(delta, self.take_text(delta)))
            if delta.finish_reason:
                written.append(self._close(delta.finish_reason == "stop"))
        return b"".join(written)

    def _write(self, event: Event) -> bytes:
        match event:
            case CallStart(name):
                return self._start("call", name)
            case CallEnd(is_complete):
                return self._close(is_complete)
            case Arguments(text):
                return self._extend("call", text)
            case Thought(text):
                return self._extend("thought", text)
            case Text(text):
                return self._extend("text", text)

    def _start(self, kind: Kind, name: str = "") -> bytes:
        closing, self._open = self._close(True), Block(kind, len(self.blocks), name)
        self.blocks.append(self._open)
        return closing + self.block_start(self._open)

    def _extend(self, kind: Kind, text: str) -> bytes:
        start = b"" if self._open and self._open.kind == kind else self._start(kind)
        self.blocks[-1].pieces.append(text)
        return start + self.block_delta(self.blocks[-1], text)

    def _close(self, is_complete: bool) -> bytes:
        if (block := self._open) is None:
            return b""
        block.is_complete, self._open = is_complete, None
        return self.block_stop(block)

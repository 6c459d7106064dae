"""Turns a row in any of the usual layouts into messages: OpenAI's, ShareGPT's, Alpaca's, TRL's."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from polyrail.errors import RequestError
from polyrail.rows import describe, structured
from polyrail.text.messages import Message, plain_messages, with_system
from polyrail.text.templates import check_options
from polyrail.train.data import sharegpt

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("src", "prompt", "instruction", "question", "query", "problem", "input")
ANSWER_KEYS = ("tgt", "completion", "output", "response", "answer")
"""Of each of these lists, a row is read by the first key that it has."""
QUESTION_KEYS = (*PROMPT_KEYS[:-1], *CONVERSATION_KEYS, "input")
CONTEXT_KEYS = ("input", "context")
"""Their text follows the prompt, after a blank line."""
SYSTEM_KEYS = ("system", "system_prompt")
THOUGHT_KEYS = ("reasoning_content", "thinking")
CHOSEN_KEYS, REJECTED_KEYS = ("chosen", "preferred_output"), ("rejected", "non_preferred_output")
LABEL_KEYS = ("label", "kto_tag")
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
COLUMNS = (
    "prompt",  # A line of plain text goes to the first.
    *CONVERSATION_KEYS,
    *PROMPT_KEYS,
    *ANSWER_KEYS,
    *SYSTEM_KEYS,
    *THOUGHT_KEYS,
    *CHOSEN_KEYS,
    *REJECTED_KEYS,
    *LABEL_KEYS,
    *MEDIA_KEYS,
    *("context", "history", "sort", "weight", "tools", "functions", "chat_template_kwargs"),
)
MESSAGE_KEYS = {
    "role",
    "content",
    "name",
    "weight",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
}
EMPTY: tuple[object, ...] = (None, "", [])
SHAPES = {
    "sft": '{"prompt": "Hello", "completion": "Hi"} or {"messages": [...]}',
    "dpo": '{"prompt": "Hello", "chosen": "Hi", "rejected": "No"}',
    "grpo": '{"prompt": "Hello"}',
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any
    template_kwargs: Mapping[str, Any]


class Layout:
    """Reads one row, and notes the columns that it has used."""

    def __init__(self, cells: Mapping[str, Any], named_by_user: Collection[str]) -> None:
        self._cells, self._named_by_user = dict(cells), named_by_user
        self.used: set[str] = set()
        self.unknown_in_messages: set[str] = set()
        if isinstance(nested := structured(cells.get("input")), dict) and "messages" in nested:
            self._cells |= {**nested, "input": None}  # OpenAI's preference pairs
            self.used.add("input")
        if isinstance(context := cells.get("context"), dict) and context.keys() == {"system"}:
            self._cells |= {**context, "context": None}  # PaddleNLP
            self.used.add("context")
        if key := self._first(MEDIA_KEYS):
            raise RequestError(
                f"The row has {key}, and only text is trained. To train without it, give "
                f"--columns {key}=."
            )

    def is_excluded(self) -> bool:
        """Whether the row is marked as a bad example, as in KTO's data, or has no weight."""
        key = self._first(LABEL_KEYS)
        if (
            key
            and isinstance(structured(self._cells[key]), bool)
            and not structured(self._take([key]))
        ):
            return True
        if (weight := structured(self._take(["weight"]))) not in (None, 0, 1):
            raise RequestError("A row's weight can only be 0 or 1. --columns weight= ignores it.")
        return bool(weight == 0)

    @property
    def has_label_zero(self) -> bool:
        """It may mark a bad example, or be the first class of a classification."""
        return any(self._cells.get(key) in (0, "0") for key in LABEL_KEYS)

    def conversation(self) -> Conversation:
        key = self._first(("messages", "src", *CONVERSATION_KEYS, *PROMPT_KEYS, *ANSWER_KEYS))
        if key in CONVERSATION_KEYS:
            messages = sharegpt.as_messages(structured(self._take([key])))
        elif isinstance(self._cells.get("src"), list):
            messages = _exchanges(self._take(["src"]), self._take(["tgt"]))
        else:
            messages = self._prompt("sft")
            first = next((key for key in ANSWER_KEYS if self._cells.get(key) is not None), "")
            if self._cells.get(first) == "" and self._first(ANSWER_KEYS) not in self._named_by_user:
                raise RequestError(f"The row's {first} is empty. Fill it in, or remove the row.")
            messages += _as_messages(self._required(ANSWER_KEYS, "sft"), "assistant")
        if thought := self._take(THOUGHT_KEYS):
            if messages[-1]["role"] != "assistant" or "reasoning_content" in messages[-1]:
                raise RequestError("The row's thought needs a last answer that has none yet.")
            messages[-1]["reasoning_content"] = _text(thought)
        return self._with_context(messages)

    def pair(self) -> list[Conversation]:
        """The conversations that end in the better answer and in the worse one."""
        if self._first((*CHOSEN_KEYS, "sort")) == "sort":
            return list(map(self._with_context, self._ranked_responses()))
        answers = (self._required(keys, "dpo") for keys in (CHOSEN_KEYS, REJECTED_KEYS))
        return [self._with_context(self._ending_in(answer)) for answer in answers]

    def question(self) -> tuple[Conversation, Any, dict[str, Any]]:
        """A conversation that awaits its answer, the prompt as written, and the other cells."""
        key = self._first(QUESTION_KEYS)
        conversation = self._with_context(messages := self._prompt("grpo"))
        is_text = key in PROMPT_KEYS and not isinstance(self._cells[key], list | dict)
        others = {name: cell for name, cell in self._cells.items() if name != key}
        return conversation, messages[-1]["content"] if is_text else conversation.messages, others

    def _prompt(self, kind: str) -> list[Message]:
        key, given = self._first(QUESTION_KEYS), self._required(QUESTION_KEYS, kind)
        if key in CONVERSATION_KEYS:
            return sharegpt.as_messages(structured(given))
        if isinstance(given, list | dict):  # As in TRL, only the completion is trained.
            past = _as_messages(given, "user")
            return [one | {"weight": 0} if one["role"] == "assistant" else one for one in past]
        more = [one for one in CONTEXT_KEYS if one != key and self._first([one])]
        text = "\n\n".join([_text(given), *(_text(self._take([one]), one) for one in more)])
        if not text.strip():
            raise RequestError("A prompt is empty. Fill it in, or remove the row.")
        return [*self._history(), {"role": "user", "content": text}]

    def _history(self) -> list[Message]:
        pairs = structured(self._take(["history"])) or []
        if not isinstance(pairs, list) or any(type(x) is not list or len(x) != 2 for x in pairs):
            raise RequestError('history must be a list of pairs, such as [["Hello", "Hi"]].')
        return [message for pair in pairs for message in _exchanges([pair[0]], [pair[1]])]

    def _ending_in(self, answer: object) -> list[Message]:
        messages = _as_messages(answer, "assistant")
        if messages[0]["role"] == "assistant":
            messages = [*self._prompt("dpo"), *messages]
        elif isinstance(prompt := self._take(["prompt"]), list):
            opening = sharegpt.as_messages(prompt)
            if opening != messages[: len(opening)]:
                raise RequestError(
                    "An answer is a conversation that does not start with the prompt."
                )
        if [message["role"] == "assistant" for message in messages[-2:]] != [False, True]:
            raise RequestError("Each answer must end with one assistant message after the prompt.")
        return messages

    def _ranked_responses(self) -> list[list[Message]]:
        """PaddleNLP's pairs: `tgt` answers every `src` but the last, and the higher `sort` wins."""
        sources, targets, responses, ranks = (
            structured(self._take([key])) for key in ("src", "tgt", "response", "sort")
        )
        sources = sources if isinstance(sources, list) else [self._cells.get("src")]
        match targets or [], responses, ranks:
            case list(past), [one, other], [int() | float() as a, int() | float() as b] if a != b:
                ordered = (one, other) if a > b else (other, one)
                return [_exchanges(sources, [*past, _only(x)]) for x in ordered]
        raise RequestError(
            "A row with sort needs a list as tgt, two responses and two unequal ranks."
        )

    def _with_context(self, messages: list[Message]) -> Conversation:
        check_options(options := structured(self._take(["chat_template_kwargs"])) or {})
        tools = structured(self._take(["tools", "functions"])) or None
        if isinstance(tools, list):  # Many data sets list bare functions.
            tools = [sharegpt.wrapped_function(tool) for tool in tools]
        messages = plain_messages(with_system(messages, self._take(SYSTEM_KEYS)))
        self.unknown_in_messages |= {key for one in messages for key in one.keys() - MESSAGE_KEYS}
        return Conversation(messages, tools, options)

    def _first(self, keys: Collection[str]) -> str | None:
        """The first of `keys` that has a value. One that `--columns` names comes before all."""
        present = [key for key in keys if self._cells.get(key) not in EMPTY]
        return min(present, key=lambda key: key not in self._named_by_user, default=None)

    def _take(self, keys: Collection[str]) -> Any:
        if (key := self._first(keys)) is None:
            return None
        self.used.add(key)
        return self._cells[key]

    def _required(self, keys: Collection[str], kind: str) -> Any:
        if (value := self._take(keys)) is not None:
            return value
        if empty := next((key for key in keys if key in self._cells), None):
            raise RequestError(f"The row's {empty} is empty. Fill it in, or remove the row.")
        raise RequestError(
            f"A row for {kind} must look like {SHAPES[kind]}. This has {describe(self._cells)}. "
            "Name its columns, as in --columns prompt=NAME."
        )


def _exchanges(sources: object, targets: object) -> list[Message]:
    if not (isinstance(sources, list) and isinstance(targets, list)) or len(sources) != len(
        targets
    ):
        raise RequestError("src and tgt must be two strings, or two equally long lists of strings.")
    if not all(_text(source).strip() for source in sources):
        raise RequestError("A prompt is empty. Fill it in, or remove the row.")
    return [
        {"role": role, "content": _text(text)}
        for pair in zip(sources, targets, strict=True)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _as_messages(given: object, role: str) -> list[Message]:
    if isinstance(given, list | dict):
        return sharegpt.as_messages(given if isinstance(given, list) else [given])
    return [{"role": role, "content": _text(given)}]


def _only(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _text(value: object, name: str = "A prompt or an answer") -> str:
    """A spreadsheet saves the answer 42 as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RequestError(f"{name} must be text, not {value!r:.60}.")
    return str(value)

"""Prompts with answers, for fine-tuning, or with a better and a worse answer, for DPO."""

import logging
import zlib
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from polyrail.checks import Checks
from polyrail.errors import OptionError, RequestError
from polyrail.text.lines import is_json_lines, open_text, parsed, read_lines
from polyrail.text.messages import Message, plain_messages
from polyrail.train.data.examples import Example, Row, at_line, check_ids
from polyrail.train.data.turns import BareTurns, ChatTurns, Turn
from polyrail.train.settings import Kind

logger = logging.getLogger(__name__)
check = Checks(RequestError)

SHAPES = {
    "sft": '{"src": "Hello", "tgt": "Hi"} or {"messages": [...]}',
    "dpo": '{"prompt": "Hello", "chosen": "Hi", "rejected": "No"}',
}


ROLES = ("system", "developer", "user", "assistant", "tool", "function", "observation", "ipython")


class Encoder:
    def __init__(self, turns: BareTurns | ChatTurns, max_length: int) -> None:
        self._format, self._max_length = turns, max_length
        self.warnings = Counter[str]()

    def conversation(self, record: dict[str, Any]) -> Example:
        has = [key for key in ("messages", "src", "tgt") if record.get(key) is not None]
        if has == ["messages"]:
            messages = plain_messages(record["messages"])
        elif has == ["src", "tgt"]:
            messages = _exchanges(record["src"], record["tgt"])
        else:
            raise _format_error(record, "sft")
        rows: list[Row] = []
        for turn in self._format.of(messages, _answers(messages), record):
            (row,) = self._fitted([turn])
            # Turns share a row, unless truncation or the template has changed the earlier tokens.
            if rows and np.array_equal(rows[-1].ids, row.ids[: len(rows[-1].ids)]):
                earlier = rows.pop().scored
                row.scored[: len(earlier)] = earlier
            rows.append(row)
        return Example(rows)

    def pair(self, record: dict[str, Any]) -> Example:
        if record.get("chosen") is None or record.get("rejected") is None:
            raise _format_error(record, "dpo")
        better, worse = (_answered(record, key) for key in ("chosen", "rejected"))
        if better[:-1] != worse[:-1]:
            raise RequestError("chosen and rejected may differ only in their last message.")
        turns = (self._format.of(one, _answers(one)[-1:], record)[0] for one in (better, worse))
        rows = self._fitted(list(turns))
        self.warnings["pairs with equal answers, which teach nothing"] += np.array_equal(
            rows[0].ids, rows[1].ids
        )
        return Example(rows)

    def _fitted(self, turns: list[Turn]) -> list[Row]:
        """Truncates turns to max_length.

        Each prompt may take what the longest answer leaves, and always at least half.
        """
        longest = max(len(turn.answer) for turn in turns)
        room, rows = max(self._max_length - longest, self._max_length // 2), []
        for prompt, answer, shorten in turns:
            if len(prompt) > room:
                prompt = shorten(room)
                self.warnings["prompts that lose their start to fit max_length"] += 1
            ids = np.array([*prompt, *answer][: self._max_length], np.int32)
            is_cut = len(ids) < len(prompt) + len(answer)
            self.warnings["answers that lose their end to fit max_length"] += is_cut
            rows.append(Row(ids, np.arange(1, len(ids)) >= len(prompt)))
        return rows


class Answers(list[Example]):
    checksum = 0


def read_answers(path: Path, encoder: Encoder, kind: Kind, vocab_size: int) -> Answers:
    examples, encode = Answers(), encoder.pair if kind == "dpo" else encoder.conversation
    with open_text(path) as file:
        for number, text in read_lines(file):
            if not examples:
                is_json_lines(path, text.strip())  # refuses one JSON document
            with at_line(path, number, text):
                examples.append(encode(parsed(text, SHAPES[kind])))
            for row in examples[-1].rows:
                check_ids(path, row.ids, vocab_size)
                examples.checksum = zlib.crc32(row.ids.data, examples.checksum)
                examples.checksum = zlib.crc32(row.scored.data, examples.checksum)
    if not examples:
        raise OptionError(f"{path} has no examples. Give it lines such as {SHAPES[kind]}.")
    for what, count in (+encoder.warnings).items():
        logger.warning("%s has %s: %d.", path, what, count)
    return examples


def _answers(messages: list[Message]) -> list[int]:
    """The indices of the answers to train on. As in OpenAI's files, weight 0 excludes one."""
    roles = [message["role"] for message in messages]
    for role in roles:
        check.choice("role", role, ROLES)
    if ("assistant", "assistant") in pairwise(roles):
        raise RequestError("Two assistant messages follow one another. Join them.")
    if any(message.get("weight", 1) not in (0, 1) for message in messages):
        raise RequestError("A message's weight can only be 0 or 1.")
    replies = (at for at in range(1, len(roles)) if roles[at] == "assistant")
    if not (answers := [at for at in replies if messages[at].get("weight", 1)]):
        raise RequestError("The messages need an assistant's answer after a question.")
    if not all(messages[at]["content"].strip() or "tool_calls" in messages[at] for at in answers):
        raise RequestError("An answer is empty. Fill it in, or remove the line.")
    return answers


def _exchanges(sources: object, targets: object) -> list[Message]:
    match sources, targets:
        case str(source), str(target):
            return [{"role": "user", "content": source}, {"role": "assistant", "content": target}]
        case list(many), list(alike) if len(many) == len(alike) > 0:
            if all(isinstance(text, str) for text in (*many, *alike)):
                return [one for pair in zip(many, alike, strict=True) for one in _exchanges(*pair)]
    raise RequestError("src and tgt must be two strings, or two equally long lists of strings.")


def _answered(record: dict[str, Any], key: str) -> list[Message]:
    """The conversation that ends in one of a pair's answers."""
    messages = _as_messages(record[key], "assistant")
    if messages[0]["role"] == "assistant":  # Otherwise the messages include the prompt.
        if not record.get("prompt"):
            raise _format_error(record, "dpo")
        messages = [*_as_messages(record["prompt"], "user"), *messages]
    elif (
        isinstance(prompt := record.get("prompt"), list)
        and prompt
        and (plain_messages(prompt) != messages[: len(prompt)])
    ):
        raise RequestError(f"{key} holds a conversation that does not start with the prompt.")
    if [message["role"] == "assistant" for message in messages[-2:]] != [False, True]:
        raise RequestError(f"{key} must end with one assistant message after the prompt.")
    return messages


def _as_messages(given: object, role: str) -> list[Message]:
    return plain_messages([{"role": role, "content": given}] if isinstance(given, str) else given)


def _format_error(record: dict[str, Any], kind: Kind) -> RequestError:
    has = ", ".join(key for key, value in record.items() if value not in (None, "")) or "nothing"
    return RequestError(f"A line for {kind} must look like {SHAPES[kind]}. This has {has:.200}.")

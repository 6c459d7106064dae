"""Prompts with answers, for fine-tuning, or with a better and a worse answer, for DPO."""

import logging
import zlib
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from polyrail.checks import Checks
from polyrail.errors import OptionError, RequestError
from polyrail.rows import Columns, open_rows
from polyrail.text.messages import Message
from polyrail.train.data.examples import Example, Row, check_ids
from polyrail.train.data.layouts import (
    COLUMNS,
    CONTEXT_KEYS,
    EMPTY,
    SHAPES,
    SYSTEM_KEYS,
    THOUGHT_KEYS,
    Layout,
)
from polyrail.train.data.turns import BareTurns, ChatTurns, Turn
from polyrail.train.settings import Kind

logger = logging.getLogger(__name__)
check = Checks(RequestError)

READ_SINCE_THE_FIRST_RELEASE = {*SYSTEM_KEYS, *THOUGHT_KEYS, *CONTEXT_KEYS, "history", "functions"}
EXCLUDED = "rows with a false label or no weight, which are not trained (see --columns)"
LABEL_ZERO = "rows with the label 0, which are trained (write false to leave one out)"
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "observation", "ipython")


class Encoder:
    def __init__(self, turns: BareTurns | ChatTurns, max_length: int) -> None:
        self.format, self._max_length = turns, max_length
        self.warnings = Counter[str]()

    def conversation(self, layout: Layout) -> Example:
        conversation = layout.conversation()
        rows: list[Row] = []
        for turn in self.format.of(conversation, _answers(conversation.messages)):
            (row,) = self._fitted([turn])
            # Turns share a row, unless truncation or the template has changed the earlier tokens.
            if rows and np.array_equal(rows[-1].ids, row.ids[: len(rows[-1].ids)]):
                earlier = rows.pop().scored
                row.scored[: len(earlier)] = earlier
            rows.append(row)
        return Example(rows)

    def pair(self, layout: Layout) -> Example:
        better, worse = layout.pair()
        if better.messages[:-1] != worse.messages[:-1]:
            raise RequestError("chosen and rejected may differ only in their last message.")
        turns = (self.format.of(one, _answers(one.messages)[-1:])[0] for one in (better, worse))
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
    checksum, was_misread = 0, False


def read_answers(
    path: Path, encoder: Encoder, kind: Kind, vocab_size: int, columns: str | None
) -> Answers:
    examples, encode = Answers(), encoder.pair if kind == "dpo" else encoder.conversation
    named, used, unused = Columns(COLUMNS, columns), set[str](), set[str]()
    with open_rows(path, named, may_be_plain=False) as file:
        for found in file:
            with found.checked() as cells:
                if (layout := Layout(cells, named.renamed)).is_excluded():
                    encoder.warnings[EXCLUDED] += 1
                    continue
                examples.append(encode(layout))
            encoder.warnings[LABEL_ZERO] += layout.has_label_zero
            used |= layout.used
            unused |= {f"{key} in a message" for key in layout.unknown_in_messages}
            unused |= {name for name in cells.keys() - layout.used if cells[name] not in EMPTY}
            for row in examples[-1].rows:
                check_ids(path, row.ids, vocab_size)
                examples.checksum = zlib.crc32(row.ids.data, examples.checksum)
                examples.checksum = zlib.crc32(row.scored.data, examples.checksum)
    for what, count in (+encoder.warnings).items():
        logger.warning("%s has %s: %d.", path, what, count)
    if not examples:
        raise OptionError(f"{path} has no examples. Give it lines such as {SHAPES[kind]}.")
    if names := sorted(unused - {"id"}):
        logger.warning("These columns of %s are not used: %.300s.", path, str(names)[1:-1])
    examples.was_misread = bool(
        used & READ_SINCE_THE_FIRST_RELEASE or encoder.warnings[EXCLUDED] or encoder.format.restored
    )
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
        raise RequestError("An answer is empty. Fill it in, or remove the row.")
    return answers

"""Prompts for GRPO, each with the other columns of its row."""

import json
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polyrail.errors import OptionError, RequestError
from polyrail.rows import Columns, open_rows
from polyrail.train.data.examples import Example, Row, check_ids
from polyrail.train.data.layouts import COLUMNS, SHAPES, Layout
from polyrail.train.data.turns import BareTurns, ChatTurns

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Prompt(Example):
    """Its one row is the prompt, in which nothing is scored."""

    place: str
    written: str | list[dict[str, Any]]
    """As a reward function gets it: the row's text, or its messages."""
    columns: dict[str, Any]


class Prompts(list[Example]):
    checksum, was_misread = 0, False


def read_prompts(
    path: Path, turns: BareTurns | ChatTurns, room: int, vocab_size: int, columns: str | None
) -> Prompts:
    """`room` is the most tokens in a prompt."""
    prompts, named, num_cut = list[Prompt](), Columns(COLUMNS, columns), 0
    for_rewards: set[str] = set()
    with open_rows(path, named) as file:
        for found in file:
            with found.checked() as cells:
                layout = Layout(cells, named.renamed)
                question, written, others = layout.question()
                for_rewards |= cells.keys() - layout.used
                if question.messages[-1]["role"] == "assistant":
                    raise RequestError("The messages end in an answer. For grpo, remove it.")
                ids, _, shorten = turns.unanswered(question)
                num_cut += len(ids) > room
                tokens = np.array(shorten(room) if len(ids) > room else ids, np.int32)
            check_ids(path, tokens, vocab_size)
            row = Row(tokens, np.zeros(len(tokens) - 1, bool))
            prompts.append(Prompt([row], place=found.place, written=written, columns=others))
    if not prompts:
        raise OptionError(f"{path} has no prompts. Give it lines such as {SHAPES['grpo']}.")
    if num_cut:
        logger.warning("%s has prompts that lose their start to fit max_length: %d.", path, num_cut)
    if for_rewards:
        names = str(sorted(for_rewards))[1:-1]
        logger.info("These columns of %s go only to the rewards: %.300s.", path, names)
    data = Prompts(prompts)
    # As in a table, every row has every column, so that a reward function can name its arguments.
    empty = {name: None for prompt in prompts for name in prompt.columns}
    for prompt in prompts:
        prompt.columns = empty | prompt.columns
        described = json.dumps(prompt.columns, default=str).encode()
        data.checksum = zlib.crc32(prompt.rows[0].ids.tobytes() + described, data.checksum)
    return data

"""The two ways to get a model's letter for a question."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from polyrail.evaluate.dataset import Task
from polyrail.evaluate.likelihood import GREEDY, Texts, log_likelihoods, reply_log_likelihoods
from polyrail.evaluate.prompts import Prompter
from polyrail.evaluate.questions import LETTERS

if TYPE_CHECKING:
    from polyrail import Engine

# \b would not work, because Chinese puts no space beside a letter. A lowercase letter counts only
# if it stands alone, because "a" is also a word.
LETTER = re.compile(r"^\W*([a-d])(?:[.):]\s|\W*$)|(?<![A-Za-z0-9])([A-D])(?![A-Za-z0-9])")


class Method(Protocol):
    @property
    def output_tokens(self) -> int:
        """The number of tokens to reserve in the context for the output."""

    def encode(self, task: Task) -> Texts: ...

    def letters(self, encoded: Sequence[Texts]) -> list[str | None]:
        """The model's letter for each task, or None where it names none."""


@dataclass(frozen=True)
class Generation:
    engine: "Engine"
    prompter: Prompter
    chat: bool
    output_tokens: int

    def encode(self, task: Task) -> Texts:
        return [self.prompter.chat(task) if self.chat else self.prompter.plain(task)]

    def letters(self, encoded: Sequence[Texts]) -> list[str | None]:
        params = replace(GREEDY, max_tokens=self.output_tokens)
        results = self.engine.generate([ids for (ids,) in encoded], params)
        replies = [result.outputs[0].text.strip() for result in results]
        # Without a chat template, the model goes on to invent another question. Read only one line.
        return [letter_in(reply if self.chat else reply.partition("\n")[0]) for reply in replies]


@dataclass(frozen=True)
class Likelihood:
    engine: "Engine"
    prompter: Prompter
    output_tokens = 0

    def encode(self, task: Task) -> Texts:
        return [self.prompter.plain(task, letter) for letter in LETTERS]

    def letters(self, encoded: Sequence[Texts]) -> list[str | None]:
        return list(map(_likeliest, log_likelihoods(self.engine, encoded)))


@dataclass(frozen=True)
class ReplyLikelihood:
    """Scores each letter as the start of the output, for models such as encoder-decoders.

    Such a model ends its prompt with a special token, so a letter cannot be appended to it.
    """

    engine: "Engine"
    prompter: Prompter
    output_tokens = 1

    def encode(self, task: Task) -> Texts:
        """Appends the longest letter to the prompt, so that the length check leaves room for it."""
        return [self.prompter.plain(task) + max(self.prompter.letters, key=len)]

    def letters(self, encoded: Sequence[Texts]) -> list[str | None]:
        replies = self.prompter.letters
        prompts = [ids[: -max(map(len, replies))] for (ids,) in encoded]
        return list(map(_likeliest, reply_log_likelihoods(self.engine, prompts, replies)))


def _likeliest(scores: list[float]) -> str:
    return LETTERS[scores.index(max(scores))]


def letter_in(reply: str) -> str | None:
    found = LETTER.search(unicodedata.normalize("NFKC", reply))
    return (found[1] or found[2]).upper() if found else None

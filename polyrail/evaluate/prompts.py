"""Encodes a task as token ids, either as plain text or as a chat with a prefilled reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from polyrail.errors import ModelError, RequestError
from polyrail.evaluate.benchmarks import Benchmark
from polyrail.evaluate.dataset import Task
from polyrail.evaluate.questions import LETTERS, Question

if TYPE_CHECKING:
    from polyrail import Engine


class Prompter:
    def __init__(self, engine: "Engine", benchmark: Benchmark) -> None:
        if engine.tokenizer is None:
            raise ModelError("The model has no tokenizer files, so it cannot read a question.")
        self._tokenizer, self._benchmark = engine.tokenizer, benchmark
        self.has_chat_template = engine.tokenizer.has_chat_template
        self.closes_prompts = engine.tokenizer.closes_prompts
        self.letters = [engine.tokenizer.encode_plain(letter) for letter in LETTERS]

    def plain(self, task: Task, letter: str | None = None) -> list[int]:
        """Encodes the prompt and any `letter` together, because they may share a token."""
        benchmark = self._benchmark
        parts = [benchmark.heading.format(benchmark.topic(task.question.subject))]
        parts += [self._with_answer_prefix(shot, shot.answer) for shot in task.shots]
        return self._tokenizer.encode(
            "\n\n".join([*parts, self._with_answer_prefix(task.question, letter)])
        ).ids

    def chat(self, task: Task) -> list[int]:
        instruction, reply_prefix = self._benchmark.instruction, self._benchmark.reply_prefix
        turns = []
        for shot in task.shots:
            reply = f"{reply_prefix}{self._benchmark.letter_separator}{shot.answer}"
            turns += [("user", _with_choices(shot)), ("assistant", reply)]
        turns += [("user", _with_choices(task.question)), ("assistant", reply_prefix)]
        try:
            return self._encode_chat([("system", instruction), *turns])
        except RequestError:  # Some templates refuse a system message.
            return self._encode_chat([("user", f"{instruction}\n\n{turns[0][1]}"), *turns[1:]])

    def _with_answer_prefix(self, question: Question, letter: str | None) -> str:
        answer = self._benchmark.letter_separator + letter if letter else ""
        return f"{_with_choices(question)}\n{self._benchmark.answer_prefix}{answer}"

    def _encode_chat(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._tokenizer.encode_chat(messages).ids


def _with_choices(question: Question) -> str:
    pairs = zip(LETTERS, question.choices, strict=True)
    return "\n".join([question.text, *(f"{letter}. {choice}" for letter, choice in pairs)])

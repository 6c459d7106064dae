"""Asks a model the questions in batches, and grades its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polyrail.evaluate.dataset import Task
from polyrail.evaluate.likelihood import Texts
from polyrail.evaluate.methods import Method
from polyrail.evaluate.questions import Question


@dataclass(frozen=True)
class Answer:
    question: Question
    letter: str | None
    shots_dropped: int = 0
    too_long: bool = False
    """The question alone overflows the context, and was not asked."""

    @property
    def correct(self) -> bool:
        return self.letter is not None and self.letter == self.question.answer


def answer_tasks(
    method: Method, tasks: Sequence[Task], max_length: int, batch_size: int
) -> Iterator[Answer]:
    """An answer for each task, in order."""
    for start in range(0, len(tasks), batch_size):
        batch = tasks[start : start + batch_size]
        fitted = [_fit_to_context(method, task, max_length) for task in batch]
        letters = iter(method.letters([texts for texts, _ in fitted if texts]))
        for task, (texts, dropped) in zip(batch, fitted, strict=True):
            yield Answer(task.question, next(letters) if texts else None, dropped, not texts)


def _fit_to_context(method: Method, task: Task, max_length: int) -> tuple[Texts, int]:
    """Drops the earliest shots until the task fits. Returns its texts and the number dropped."""
    for dropped in range(len(task.shots) + 1):
        shots = task.shots[dropped:]
        texts = method.encode(Task(task.question, shots))
        # Once every shot is dropped, ask the question if there is room for even one output token.
        room = method.output_tokens if shots else min(method.output_tokens, 1)
        if max(map(len, texts)) + room <= max_length:
            return texts, dropped
    return [], 0

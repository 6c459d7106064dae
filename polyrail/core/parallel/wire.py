"""What a replica's first rank tells the others. Each message is one flat tensor of 32-bit words."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import torch

from polyrail.core.sequence import Chunk, Group, Sequence, Step
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature

START, FINISH, LOGITS = range(3)
"""A message's first word."""


def pack(kind: int, numbers: list[int]) -> bytes:
    return array("i", [kind, *numbers]).tobytes()


def unpack(message: bytes) -> tuple[int, list[int]]:
    numbers = array("i", message).tolist()
    return numbers.pop(0), numbers


def step_as_numbers(step: Step) -> list[int]:
    """All that staging reads of it. A list goes with its length before it."""
    numbers = [step.recurs, len(step.copies), len(step.to_encode), len(step.chunks)]
    numbers += chain.from_iterable(step.copies)
    for group in step.to_encode:
        numbers += _counted(group.layout.source) + _counted(group.cross_blocks)
    for group, sequence, start, end in step.chunks:
        numbers += start, group.layout.bidirectional, len(group.layout.source)
        numbers += _counted(sequence.tokens[start:end])
        numbers += _counted(sequence.blocks) + _counted(group.cross_blocks)
        for mark in group.layout.marks.values():
            values: Any = array(_type_code(mark), map(mark.at, range(start, end)))
            numbers += array("i", values.tobytes())
    return numbers


def step_from_numbers(numbers: list[int], marks: Mapping[str, TokenFeature]) -> Step:
    """`marks` are those of any prompt of the model, for their names and types."""
    words = iter(numbers)
    recurs, copies, sources, chunks = islice(words, 4)
    step = Step(copies=[(next(words), next(words)) for _ in range(copies)], recurs=bool(recurs))
    for _ in range(sources):
        step.to_encode.append(_Group([], PromptInputs([], _list(words)), cross_blocks=_list(words)))
    for _ in range(chunks):
        start, bidirectional, source_length = islice(words, 3)
        ids, blocks, cross_blocks = _list(words), _list(words), _list(words)
        its_marks = {}
        for name, mark in marks.items():
            values = array(_type_code(mark), array("i", islice(words, len(ids))).tobytes())
            its_marks[name] = TokenFeature(mark.dtype, _Tail(start, values.tolist()).__getitem__)
        layout = PromptInputs([], [0] * source_length, bidirectional, its_marks)
        group = _Group([], layout, cross_blocks=cross_blocks)
        sequence = Sequence(cast(list[int], _Tail(start, ids)), start, blocks)
        step.chunks.append(Chunk(group, sequence, start, start + len(ids)))
        step.tokens += len(ids)
    return step


class _Group(Group):
    def __post_init__(self) -> None:
        """Its blocks need no keys: only the first rank has a prefix cache."""


@dataclass
class _Tail:
    """The end of a list, whose earlier values were not sent."""

    start: int
    values: list[Any]

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return self.values[at.start - self.start : at.stop - self.start]
        return self.values[at - self.start]


def _counted(values: list[int]) -> list[int]:
    return [len(values), *values]


def _list(words: Iterator[int]) -> list[int]:
    return list(islice(words, next(words)))


def _type_code(mark: TokenFeature) -> str:
    return "f" if mark.dtype == torch.float32 else "i"

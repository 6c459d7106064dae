"""Documents for pretraining, concatenated and read in windows of a fixed length."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import TextIO

import numpy as np

from polyrail.errors import OptionError, RequestError
from polyrail.text.lines import UNDECODABLE, is_json_lines, open_text, parsed, read_lines
from polyrail.text.messages import check_characters
from polyrail.text.tokenizer import Tokenizer
from polyrail.train.data.examples import Example, Ids, Row, at_line, check_ids

CHUNK_SIZE = 1 << 20
"""The number of tokens to check, or of characters to encode, at a time."""
SHAPE = '{"text": "Hello"}'


class Corpus:
    """A window starts on the last token of the one before, so that every token is predicted."""

    def __init__(self, path: Path, ids: Ids, starts: Ids, length: int, vocab_size: int) -> None:
        """`starts` has the offset of each document in `ids`."""
        if len(ids) < 2:
            raise OptionError(f"{path} has no text to train on.")
        self._ids, self._starts, self._stride = ids, starts.astype(np.int64), length - 1
        self.checksum = zlib.crc32(np.append(self._starts, length).data)
        for start in range(0, len(ids), CHUNK_SIZE):
            check_ids(path, piece := ids[start : start + CHUNK_SIZE], vocab_size)
            self.checksum = zlib.crc32(piece.astype(np.int32).data, self.checksum)

    def __len__(self) -> int:
        return -((1 - len(self._ids)) // self._stride)

    def __getitem__(self, number: int) -> Example:
        start = number * self._stride
        stop = min(start + self._stride + 1, len(self._ids))
        first, last = self._starts.searchsorted([start, stop])
        documents = (self._ids[a:b] for a, b in pairwise([start, *self._starts[first:last], stop]))
        rows = (ids.astype(np.int32) for ids in documents if len(ids) > 1)
        return Example([Row(ids, np.ones(len(ids) - 1, bool)) for ids in rows])


def read_texts(path: Path, tokenizer: Tokenizer) -> tuple[Ids, Ids]:
    """Returns token ids and document offsets. A document is a JSON line or a whole text file."""
    ids, starts, opening = array("i"), [], tokenizer.encode("").ids
    assert tokenizer.eos_token_id is not None
    with open_text(path) as file:
        for pieces in _documents(path, file):
            starts.append(len(ids))
            ids.extend(opening)
            for piece in pieces:
                ids.extend(tokenizer.encode_plain(piece))
            ids.append(tokenizer.eos_token_id)
    return np.asarray(ids), np.array(starts)


def _documents(path: Path, file: TextIO) -> Iterator[Iterable[str]]:
    lines = read_lines(file)
    if (first := next(lines, None)) is None:
        return
    if not is_json_lines(path, first[1].strip()):
        yield chain([_checked(path, first[0], first[1] + "\n")], _pieces(path, file, first[0] + 1))
        return
    for number, line in chain([first], lines):
        with at_line(path, number, line):
            if not isinstance(text := parsed(line, SHAPE).get("text"), str):
                raise RequestError(f"A line for pretrain must look like {SHAPE}.")
            check_characters(text)
        if text.strip():
            yield [text]


def _pieces(path: Path, file: TextIO, number: int) -> Iterator[str]:
    while piece := file.read(CHUNK_SIZE) + file.readline(CHUNK_SIZE):
        yield _checked(path, number, piece)
        number += piece.count("\n")


def _checked(path: Path, number: int, lines: str) -> str:
    before, bad, _ = lines.partition(UNDECODABLE)
    with at_line(path, number + before.count("\n"), bad):
        return lines

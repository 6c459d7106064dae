"""Documents for pretraining, concatenated and read in windows of a fixed length."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from polyrail.errors import OptionError, RequestError
from polyrail.rows import Columns, PlainText, RowFile, describe, open_rows
from polyrail.text.messages import check_characters
from polyrail.text.tokenizer import Tokenizer
from polyrail.train.data.examples import Example, Ids, Row, check_ids

CHUNK_SIZE = 1 << 20
"""The number of tokens to check at a time."""
SHAPE = '{"text": "Hello"}'


class Corpus:
    """A window starts on the last token of the one before, so that every token is predicted."""

    was_misread = False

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


def read_texts(path: Path, tokenizer: Tokenizer, columns: str | None) -> tuple[Ids, Ids]:
    """Returns token ids and document offsets. A document is a row, or a whole text file."""
    ids, starts, opening = array("i"), [], tokenizer.encode("").ids
    assert tokenizer.eos_token_id is not None
    with open_rows(path, Columns(["text"], columns)) as file:
        for pieces in _documents(file):
            starts.append(len(ids))
            ids.extend(opening)
            for piece in pieces:
                ids.extend(tokenizer.encode_plain(piece))
            ids.append(tokenizer.eos_token_id)
    return np.asarray(ids), np.array(starts)


def _documents(file: RowFile) -> Iterator[Iterable[str]]:
    if isinstance(file, PlainText):
        yield (piece for _, piece in file.pieces())
        return
    for row in file:
        with row.checked() as cells:
            if "text" not in cells or not isinstance(text := cells["text"] or "", str):
                raise RequestError(
                    f"A row for pretrain must look like {SHAPE}. This has {describe(cells)}. "
                    "Name its column, as in --columns text=NAME."
                )
            check_characters(text)
        if text.strip():
            yield [text]

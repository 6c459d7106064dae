import gzip
import os
from collections import namedtuple
from pathlib import Path

import pytest

from polyrail.cli.jobs.rows import PROMPT_KEYS, job_rows, prompt_of
from polyrail.errors import OptionError, RequestError
from polyrail.rows import Columns, files, formats, open_rows
from polyrail.text import lines

COLUMNS = Columns([*PROMPT_KEYS, "id"])
Found = namedtuple("Found", "id line prompt")
SAMPLES = {
    "in.txt": "Why, 1?\n  鲸鱼 🐳\u2028\ufffd\n42\n",
    "in.jsonl": '{"prompt": "Why, 1?"}\n{"src": "  鲸鱼 🐳\u2028\ufffd"}\n{"prompt": "42"}\n',
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16 crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
}


def found_in(file):
    for one in job_rows(file, COLUMNS.known):
        try:
            prompt = one.row.fault or prompt_of(one.row.cells, PROMPT_KEYS)
        except RequestError as error:
            prompt = error
        yield Found(one.label["id"], one.label["line"], prompt)


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.jsonl"):
        path = tmp_path / name
        path.write_bytes(content)
        with open_rows(path, COLUMNS) as file:
            return list(found_in(file))

    return read


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("way", SAVED_AS)
def test_any_way_of_saving_reads_like_a_clean_file(read, name, way):
    found = [(row.id, row.prompt) for row in read(SAVED_AS[way](SAMPLES[name]), name)]
    assert found == [(1, "Why, 1?"), (2, "  鲸鱼 🐳\u2028\ufffd"), (3, "42")]


def test_rows_keep_their_ids_and_line_numbers(read):
    found = read(
        b'{"id": "a", "src": "x", "tgt": "y"}\n\n'
        b'{"id": 0, "prompt": [5, 6], "messages": null}\n'
        b'{"id": NaN, "messages": [{"role": "user", "content": "z"}]}\n'
    )
    assert [(row.id, row.line, row.prompt) for row in found] == [
        ("a", 1, "x"),
        (0, 3, [5, 6]),
        (3, 4, [{"role": "user", "content": "z"}]),
    ]


@pytest.mark.parametrize(
    ("name", "prompt"), [("in.txt", '{"prompt": "x"}'), ("in.JSON", "x"), ("rows", "x")]
)
def test_the_suffix_decides_the_format_or_else_the_first_line(read, name, prompt):
    assert read(b'{"prompt": "x"}', name)[0].prompt == prompt


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b'"text"', "JSON object"),
        (b"[" * 100_000, "nested"),
        (b'{"prompt": "caf\xe9"}', "invalid bytes"),
        (b'{"prompt": 7}', "string or a list"),
        (b'{"prompt": [1, true]}', "string or a list"),
        (b'{"prompt": ""}', "empty"),
        (b'{"messages": "[]"}', "empty"),
        (b'{"messages": "hi"}', "list of objects"),
        (b'{"messages": [1, 2]}', "list of objects"),
        (b'{"text": "hi"}', "has none"),
        (b'{"prompt": "a", "src": "b"}', "has prompt and src"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_spoils_only_itself(read, line, complaint):
    bad, good = read(line + b'\n{"prompt": "fine"}\n')
    assert isinstance(bad.prompt, RequestError)
    assert complaint in str(bad.prompt)
    assert (bad.line, good.line, good.prompt) == (1, 2, "fine")


def test_a_bad_row_keeps_its_id(read):
    assert read(b'{"id": "q", "prompt": "caf\xe9"}')[0].id == "q"


def test_utf16_cut_inside_a_character_spoils_only_its_last_row(read):
    first, last = read("one\ntwo".encode("utf-16")[:-1], "in.txt")
    assert first.prompt == "one"
    assert "invalid bytes" in str(last.prompt)


@pytest.mark.parametrize("length", [11, 12, 21, 22, 100])
def test_an_endless_line_is_refused_without_being_held(read, monkeypatch, length):
    for module in (lines, files, formats):
        monkeypatch.setattr(module, "LONGEST", 10)
    long, fitting = read(b"x" * length + b"\n0123456789\n", "in.txt")
    assert "more than 10 characters" in str(long.prompt)
    assert (fitting.line, fitting.prompt) == (2, "0123456789")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("in.txt", b"", "no rows"),
        ("in.txt", b"\xef\xbb\xbf\r\n", "no rows"),
        ("in.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip"),
        ("in.json", b"[]", "no rows"),
        ("in.csv", b"id,prompt\n", "no rows"),
    ],
)
def test_a_file_that_has_no_rows_to_give_is_refused_whole(read, name, content, complaint):
    with pytest.raises(OptionError, match=complaint):
        read(content, name)


def test_rows_come_before_the_input_has_ended():
    reading, writing = os.pipe()
    path = Path(f"/dev/fd/{reading}")
    os.write(writing, b"first\n")
    with open_rows(path, COLUMNS) as file:
        found = found_in(file)
        assert next(found).prompt == "first"
        os.write(writing, b"second\n")
        assert next(found).prompt == "second"
    os.close(reading)
    os.close(writing)

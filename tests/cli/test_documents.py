import gzip
import json

import pytest

from polyrail.cli.documents import PASSAGE, sample_documents
from polyrail.errors import OptionError

TURNS = [{"role": "user", "content": "Où?"}]
ROWS = [{"text": "Été\nchaud"}, {"text": " "}, {"text": None}, {"messages": TURNS, "id": 3}]


def contents(path, most=100):
    return [document.content for document in sample_documents(path, most)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows"])
def test_json_lines_give_texts_and_conversations_once_each(tmp_path, name, encoding):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS * 2]
    (path := tmp_path / name).write_bytes("\r\n\r\n".join(["", *lines]).encode(encoding))
    assert sorted(contents(path), key=str) == [TURNS, "Été\nchaud\n"]


def test_plain_text_is_cut_between_lines_and_sampled_from_all_over(tmp_path):
    lines = [f"{n:05} {'word ' * 18}end\n" for n in range(4000)]
    (path := tmp_path / "book.txt").write_text("".join(lines))
    everything = contents(path, most=1000)
    assert "".join(sorted(everything)) == "".join(lines)
    assert contents(path, most=10) == everything[:10]
    starts = [int(passage[:5]) for passage in everything[:10]]
    assert min(starts) < 1500 < 2500 < max(starts)


def test_a_text_without_line_breaks_is_cut_too(tmp_path):
    (path := tmp_path / "text8").write_text("".join(map(str, range(5000))))
    assert sum(len(passage) - 1 for passage in contents(path)) == path.stat().st_size
    assert max(map(len, contents(path))) == PASSAGE + 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3: The line is not JSON"),
        (b'{"text": "a"}\n"b"', 'line 2: .* such as {"text"'),
        (b'{"body": "a"}', "line 1: A row needs .*body: str"),
        (b'{"text": ["a"]}', "text: list"),
        (b'{"text": "\\ud800"}', "line 1: .* surrogate"),
        (b'{"messages": [{"content": "a"}]}', "line 1: .* needs a role"),
        (b'[{"text": "a"}, {"body": "b"}]', "row 2: A row needs"),
        (b"fine\ncaf\xe9 au lait", "line 2: not UTF-8"),
        (b"ELF\x02\x01\x00", "line 1: a NUL byte"),
        (gzip.compress(b"text", mtime=0), "gzip"),
    ],
)
def test_a_bad_file_is_refused_with_the_line(tmp_path, content, message):
    (path := tmp_path / "data.json").write_bytes(content)
    if not content.startswith((b"{", b"[")):
        path = path.rename(tmp_path / "data.txt")
    with pytest.raises(OptionError, match=message):
        sample_documents(path, 10)

"""Files that libraries and spreadsheets write give the rows that went into them."""

import csv
import io
import json
import random
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from polyrail.errors import OptionError
from polyrail.rows import Columns, formats, open_rows, tables

RECORDS = [
    {"id": "1", "prompt": 'Name a "river", please; now'},
    {"id": "2", "prompt": "Two lines:\n\n鲸\t|"},
]


def as_csv(records=RECORDS, header=("id", "prompt"), **dialect):
    rows = [header, *(record.values() for record in records)]
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(records=RECORDS):
    parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


SAVED = {
    "clean.csv": as_csv(),
    "semicolons.csv": as_csv(delimiter=";"),
    "stated.csv": "sep=;\n" + as_csv(delimiter=";"),
    "tabs.CSV": as_csv(delimiter="\t").encode("utf-16"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "excel.csv": as_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": as_csv().replace("\n", "\r"),
    "capitals.csv": as_csv(header=(" ID", "Prompt ")),
    "titled.csv": f"\nOur prompts; 2026,\n,\n{as_csv()},\n\n",
    "exported.csv": f"Prompt,exported in May\n{as_csv()}",
    "spaced.csv": as_csv().replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, "),
    "joined.csv": as_csv(RECORDS[:1]) + "\ufeff" + as_csv(RECORDS[1:]),
    "padded.csv": as_csv([one | {"": ""} for one in RECORDS], ("id", "prompt", "")),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array": json.dumps(RECORDS),
    "objects.json": "\n".join(json.dumps(one, indent=2) for one in RECORDS),
    "capitals.jsonl": "\n".join(json.dumps(one).replace("prompt", "PROMPT") for one in RECORDS),
    "rows.parquet": as_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, flag=None):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        found = []
        with open_rows(path, Columns(["prompt", "id"], flag)) as rows:
            for row in rows:
                with row.checked() as cells:
                    found.append(cells)
        return found

    return read


@pytest.mark.parametrize("name", SAVED)
def test_any_way_of_saving_gives_the_same_rows(read, name, caplog):
    assert read(name, SAVED[name]) == RECORDS
    assert ("Our prompts" in caplog.text) == (name == "titled.csv")


def test_columns_are_renamed_or_hidden(read):
    content = "Frage;prompt;id;Rest, netto\nWarum?;old;1;x\n"
    assert read("a.csv", content, "prompt=frage, id=") == [{"prompt": "Warum?", "Rest, netto": "x"}]


def test_parquets_padding_is_no_part_of_a_row(read):
    records = [{"prompt": [{"a": 1}], "id": 0.5}, {"prompt": [{"b": "x"}], "id": float("nan")}]
    assert read("a.parquet", as_parquet(records)) == [records[0], records[1] | {"id": None}]


@pytest.mark.parametrize(
    ("name", "content", "flag", "complaint"),
    [
        ("a.csv", "Name a river.\nWhy?\n", None, "no header with a column such as 'prompt'"),
        ("a.csv", "prompt\nWell, why?\n", None, "line 2: Expected 1 cells .* found 2"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', None, "line 3: not CSV"),
        ("a.csv", b"id,prompt\n1,caf\xe9\n", None, "line 2: .*invalid bytes"),
        ("a.csv", "Prompt,prompt\na,b\n", None, "Two columns are named 'prompt'"),
        ("a.csv", as_csv(), "id=key", "no column 'key'"),
        ("a.csv", as_csv(), "question=prompt", "name on the left"),
        ("a.csv", as_csv(), "prompt", "takes pairs"),
        ("a.csv", as_csv(), "prompt=a,id=A", "twice"),
        ("a.json", json.dumps(RECORDS)[:-9], None, "row 2: not JSON"),
        ("a.json", b'[{"id": 1}, {"prompt": "caf\xe9"}]', None, "row 2: not UTF-8"),
        ("a.json", '[{"id": 1}, 7]', None, "row 2: A row must be a JSON object"),
        ("a.json", "[" * 50_000 + "]" * 50_000, None, "nested"),
        ("a.jsonl", as_parquet(), None, "ends in .parquet"),
        ("a.csv", b"PK\x03\x04", None, "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 22 else "",
)
def test_a_refusal_names_the_cause(read, name, content, flag, complaint):
    with pytest.raises(OptionError, match=complaint):
        read(name, content, flag)


@pytest.mark.parametrize(("name", "start"), [("a.json", '[{"prompt": "'), ("a.csv", 'prompt\n"')])
def test_an_endless_row_is_refused(read, monkeypatch, name, start):
    for module in (formats, tables):
        monkeypatch.setattr(module, "LONGEST", 100_000)
    with pytest.raises(OptionError, match="100,000 characters"):
        read(name, start + ("x" * 99 + "\n" * name.endswith("csv")) * 3000)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.csv", as_csv),
        ("a.json", lambda rows: json.dumps(rows, indent=0)),
        ("a.parquet", as_parquet),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, form):
    def peak(count):
        content = form([{"id": str(at), "prompt": "word " * 50} for at in range(count)])
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        tracemalloc.start()
        try:
            with open_rows(path, Columns(["prompt", "id"])) as rows:
                assert sum(1 for _ in rows) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(600)
    assert peak(6000) < 1.5 * small


@pytest.mark.parametrize("name", SAVED)
def test_a_damaged_file_is_read_or_refused(read, name):
    draw, refused = random.Random(0), 0
    clean = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    for _ in range(60):
        content = bytearray(clean)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.randint(0, 2)] = bytes([draw.choice(b'\0\n\r",;[]{}\\\xff1')])
        try:
            read(name, bytes(content))
        except OptionError:
            refused += 1
    assert refused

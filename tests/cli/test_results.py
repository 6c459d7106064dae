import json
from pathlib import Path

import pytest

from polyrail.cli.jobs.results import open_results
from polyrail.cli.jobs.rows import job_rows
from polyrail.errors import OptionError
from polyrail.rows import Columns, open_rows

KNOWN = ("prompt", "id")
ROWS = '{"id": "鲸", "prompt": "a"}\n\nbroken\n{"id": "\\ud800", "prompt": "c"}\n'


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(ROWS, encoding="utf-8")
    return path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def echo(source, output, if_present="refuse"):
    """A job with no model. Returns its results and the lines that it worked on."""
    worked = []
    with (
        open_rows(source, Columns(KNOWN)) as file,
        open_results(output, source, if_present, {}) as results,
    ):
        rows = job_rows(file, KNOWN)
        for row in results.skip_done(rows) if if_present == "resume" else rows:
            results.write(row, {"error" if row.row.fault else "text": "🐳\n"})
            worked.append(row.row.number)
    return results, worked


def test_records_carry_the_rows_id_and_line(source, output):
    echo(source, output)
    records = map(json.loads, output.read_bytes().splitlines())
    assert [(one["id"], one["line"]) for one in records] == [("鲸", 1), (2, 3), ("\ud800", 4)]


@pytest.mark.parametrize("padding", [b"", b"\0" * 9])
def test_resuming_from_a_cut_at_any_byte_completes_each_row_once(source, output, padding):
    echo(source, output)
    whole = output.read_bytes()
    for cut in range(len(whole)):
        output.write_bytes(whole[:cut] + padding)
        results, worked = echo(source, output, "resume")
        assert output.read_bytes() == whole
        assert worked == [1, 3, 4][whole[:cut].count(b"\n") :]
        assert (results.rows, results.failed) == (3, 1)


def test_resuming_starts_a_new_file_and_then_takes_rows_added_to_the_input(source, output):
    assert echo(source, output, "resume")[1] == [1, 3, 4]
    assert echo(source, output, "resume")[1] == []
    source.write_text(ROWS + '{"prompt": "d"}', encoding="utf-16")
    assert echo(source, output, "resume")[1] == [5]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [(ROWS.replace('"c"', '"C"'), "line 3 of .* line 4 of"), (ROWS.split("\n")[0], "no row")],
)
def test_resuming_with_another_input_is_refused(source, output, rows, complaint):
    echo(source, output)
    before = output.read_bytes()
    source.write_text(rows, encoding="utf-8")
    with pytest.raises(OptionError, match=complaint):
        echo(source, output, "resume")
    assert output.read_bytes() == before


def test_resuming_past_a_damaged_record_is_refused(source, output):
    echo(source, output)
    output.write_bytes(output.read_bytes().replace(b"}\n", b"\n", 1))
    with pytest.raises(OptionError, match="damaged"):
        echo(source, output, "resume")


@pytest.mark.parametrize("if_present", ["refuse", "resume"])
@pytest.mark.parametrize("content", ["notes with no newline", '{"id": 1, "theirs": 2}\n'])
def test_somebodys_file_is_left_alone(source, output, if_present, content):
    output.write_text(content)
    with pytest.raises(OptionError, match="--overwrite"):
        echo(source, output, if_present)
    assert output.read_text() == content


def test_overwriting_waits_for_the_first_result(source, output):
    output.write_text("old\n" * 999)
    with open_results(output, source, "overwrite", {}):
        pass
    assert output.read_text() == "old\n" * 999
    echo(source, output, "overwrite")
    assert len(output.read_bytes().splitlines()) == 3


def test_the_input_is_never_the_output(source, output):
    output.symlink_to(source)
    with pytest.raises(OptionError, match="is the input file"):
        echo(source, output, "overwrite")
    assert source.read_text(encoding="utf-8") == ROWS


def test_two_jobs_cannot_share_a_file(source, output):
    with (
        open_results(output, source, "resume", {}),
        pytest.raises(OptionError, match="Another job"),
    ):
        echo(source, output, "overwrite")
    assert echo(source, output, "resume")[1] == [1, 3, 4]


def test_a_device_takes_results_but_cannot_be_resumed(source):
    assert echo(source, Path("/dev/null"))[1] == [1, 3, 4]
    with pytest.raises(OptionError, match="regular file"):
        echo(source, Path("/dev/null"), "resume")

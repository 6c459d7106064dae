import json
import os
import sys

import pytest

from polyrail.errors import OptionError
from polyrail.evaluate.benchmarks import CEVAL, MMLU
from polyrail.evaluate.dataset import load_tasks
from tests.evaluate.samples import (
    ROWS,
    as_arrow_file,
    as_arrow_stream,
    as_csv,
    as_headerless_csv,
    as_jsonl,
    as_parquet,
    ceval_records,
    laid_out,
    mmlu_records,
    plainly,
    write,
)

HASH = "c30699e8" * 5
FARM, LOGIC = ROWS["farm_animals", "test"], ROWS["logic", "test"]
HEADER = "question,A,B,C,D,answer\n"


def questions(root, benchmark=MMLU, split="test", **options):
    return [task.question for task in load_tasks(benchmark, [split], data_dir=root, **options)]


@pytest.mark.parametrize(
    ("benchmark", "pattern", "form"),
    [
        (MMLU, "data/{split}/{subject}_{split}.csv", as_headerless_csv),
        (MMLU, "{subject}/{long}-00000-of-00001.parquet", as_parquet),
        (MMLU, f"cais___mmlu/{{subject}}/0.0.0/{HASH}/mmlu-{{long}}.arrow", as_arrow_stream),
        (MMLU, f"datasets--cais--mmlu/snapshots/{HASH}/{{subject}}/{{long}}.parquet", as_parquet),
        (MMLU, "{subject}/{long}.jsonl", as_jsonl),
        (MMLU, "{subject}_{split}.csv", as_csv),
        (CEVAL, "{split}/{subject}_{split}.csv", as_csv),
        (CEVAL, "{subject}/{split}-00000-of-00001.parquet", as_parquet),
        (CEVAL, "{subject}/{split}/0000.parquet", as_parquet),
        (
            CEVAL,
            f"ceval___ceval-exam/{{subject}}/0.0.0/{HASH}/ceval-exam-{{split}}.arrow",
            as_arrow_stream,
        ),
        (CEVAL, "{subject}/{split}/data-00000-of-00001.arrow", as_arrow_file),
        (CEVAL, "{split}/{subject}.jsonl", as_jsonl),
    ],
)
def test_every_layout_gives_the_same_questions(tmp_path, benchmark, pattern, form):
    columns = mmlu_records if benchmark is MMLU else ceval_records
    clutter = ["test/state.json", "test/._logic_test.csv", "a___b/test.csv", "test/cache-1f.arrow"]
    write(tmp_path, laid_out(pattern, columns, form) | dict.fromkeys(clutter, "?"))
    for split in ("test", "val"):
        tasks = load_tasks(benchmark, [split], shots=2, data_dir=tmp_path)
        assert plainly(task.question for task in tasks) == (
            ROWS["farm_animals", split] + ROWS["logic", split]
        )
        assert (tasks[0].question.subject, tasks[-1].question.subject) == ("farm_animals", "logic")
        assert plainly(tasks[0].shots) == ROWS["farm_animals", "dev"]
        assert plainly(tasks[-1].shots) == ROWS["logic", "dev"]


def test_a_pool_of_subjects_serves_but_never_counts_twice(tmp_path, caplog):
    pool = mmlu_records("logic", LOGIC) + mmlu_records("farm_animals", FARM)
    shards = {
        "all/test-00000-of-00002.parquet": pool[:3],
        "all/test-00001-of-00002.parquet": pool[3:],
    }
    write(tmp_path, {name: as_parquet(records) for name, records in shards.items()})
    assert plainly(questions(tmp_path, subjects=["farm_animals"])) == FARM
    write(tmp_path, laid_out())
    assert plainly(questions(tmp_path)) == FARM + LOGIC
    assert "differ" not in caplog.text


def test_of_two_versions_the_newer_is_used_and_named(tmp_path, caplog):
    old, new = "logic/1.0.0/mmlu-test.arrow", "logic/0.0.0/mmlu-test.arrow"
    versions = {old: LOGIC[:1], new: LOGIC}
    write(tmp_path, {k: as_arrow_stream(mmlu_records("logic", v)) for k, v in versions.items()})
    os.utime(tmp_path / old, (0, 0))
    assert plainly(questions(tmp_path)) == LOGIC
    assert f"Using the one from {tmp_path / new}" in caplog.text


def test_samples_are_counted_for_each_subject_in_the_order_asked(tmp_path):
    write(tmp_path, laid_out())
    chosen = questions(tmp_path, subjects=["logic", "farm_animals"], num_samples=1)
    assert plainly(chosen) == [LOGIC[0], FARM[0]]


def test_a_dev_question_is_not_its_own_shot(tmp_path, caplog):
    write(tmp_path, laid_out())
    first, second = load_tasks(MMLU, ["dev"], subjects=["logic"], shots=2, data_dir=tmp_path)
    assert (first.shots, second.shots) == ([second.question], [first.question])
    assert "only 1 of 2 shots" in caplog.text


RECORDS = ceval_records("logic", FARM)
TEXT = as_csv(RECORDS).decode()
SAVED = {
    "mark.csv": TEXT.encode("utf-8-sig"),
    "utf16.csv": TEXT.encode("utf-16"),
    "gbk.csv": TEXT.encode("gbk"),
    "tabs.tsv": as_csv(RECORDS, delimiter="\t"),
    "semicolons.csv": b"sep=;\n" + as_csv(RECORDS, delimiter=";"),
    "titled.csv": f"My questions\n\n{TEXT.replace('question', ' Question ')},,,,,,\n",
    "array.json": json.dumps(RECORDS, indent=1),
    "windows.jsonl": as_jsonl(RECORDS).decode().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_may_be_saved_in_other_ways(tmp_path, name):
    write(tmp_path, {name: SAVED[name]})
    assert plainly(questions(tmp_path / name, CEVAL)) == FARM


def test_a_question_is_not_taken_for_a_header(tmp_path):
    write(tmp_path, {"a.csv": "Which?,A,B,C,D,A\nWhich ends in ?,question,answer,x,y,A\n"})
    assert [one.choices[0] for one in questions(tmp_path / "a.csv")] == ["A", "question"]


def test_spellings_of_a_subject_are_one_subject(tmp_path):
    names = ["farm_animals", "Farm Animals.", "\uff46arm-animals"]
    write(tmp_path, {"test.jsonl": as_jsonl(mmlu_records(name, FARM)[0] for name in names)})
    assert [one.subject for one in questions(tmp_path)] == ["farm_animals"] * 3


GOOD = '{"question": "q", "choices": ["w", "x", "y", "z"], "answer": 0}\n'


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", '"two\nlines",w,x,y,z,A\nq,w,x,y,A\n', r"a.csv, line 3: Expected 6 cells"),
        ("a.csv", "q,w,x,y,z,A\nq, too,w,x,y,z,A\n", r"line 2: Expected 6 cells .* found 7"),
        ("a.csv", 'q,w,x,y,z,A\n"q,w,x,y,z,A\nq,w,x,y,z,A\n', r"line 2: not CSV"),
        ("a.csv", HEADER + "\nq,w,x,y,z,E\n", r"line 3: the answer must be .*'E'"),
        ("a.csv", HEADER + "q,w,x,y,z,A\nq,w,x,y,z,\n", r"line 3: the answer is missing"),
        ("a.csv", HEADER + ",w,x,y,z,A\n", r"line 2: the question is empty"),
        ("a.csv", "question,A,B,C,answer\nq,w,x,y,A\n", r"line 2: there is no 'D'"),
        ("a.csv", "id,A,B,C,D,answer\n0,w,x,y,z,A\n", r"line 2: there is no 'question'"),
        ("a.csv", "question,A,B,C,D,E,answer\nq,v,w,x,y,z,A\n", r"line 2: there is a choice E"),
        ("a.csv", "answer," + HEADER + "A,q,w,x,y,z,B\n", r"Two columns are named 'answer'"),
        ("a.csv", "猪马,w,x,y,z,A\n".encode() + b"\xe9,w,x,y,z,A\n", r"line 2: .*invalid bytes"),
        ("a.csv", HEADER, r"a.csv holds no questions"),
        ("a.jsonl", GOOD + "\n" + GOOD[:20], r"a.jsonl, line 3: .* not JSON"),
        ("a.jsonl", GOOD + "7", r"line 2: .* must be a JSON object"),
        ("a.jsonl", GOOD.replace("0", "4"), r"line 1: the answer must be"),
        ("a.jsonl", GOOD.replace("0", "true"), r"line 1: the answer must be"),
        ("a.jsonl", GOOD.replace('"w", ', ""), r"line 1: choices must be a list of four"),
        ("a.jsonl", GOOD.replace('"w"', r'"\ud800"'), r"line 1: a choice holds a lone surrogate"),
        ("a.parquet", as_parquet([*RECORDS, RECORDS[0] | {"answer": "?"}]), r"row 4: the answer"),
        ("a.parquet", as_parquet(RECORDS)[:-9], r"a.parquet is damaged"),
        ("a.arrow", as_arrow_stream(RECORDS)[:-30], r"a.arrow is damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", r"git lfs pull"),
        ("a.xlsx", "PK", r"not a file of questions"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_bad_row_is_named(tmp_path, name, content, complaint):
    with pytest.raises(OptionError, match=complaint):
        questions(write(tmp_path, {name: content}) / name)


def test_a_number_is_no_answer_where_letters_are_published(tmp_path):
    write(tmp_path, {"logic_test.csv": HEADER + "q,w,x,y,z,1\n"})
    with pytest.raises(OptionError, match="must be A, B, C or D, not '1'"):
        questions(tmp_path, CEVAL)


@pytest.mark.parametrize("withheld", [{}, {"answer": ""}, {"answer": None}])
def test_withheld_answers_are_an_error_and_not_a_score(tmp_path, withheld):
    records = [{k: v for k, v in one.items() if k != "answer"} | withheld for one in RECORDS]
    write(tmp_path, {"logic/test-00000-of-00001.parquet": as_parquet(records)})
    with pytest.raises(OptionError, match=r"test split of logic has no answers.*--split val"):
        questions(tmp_path, CEVAL)


def test_what_is_absent_is_named(tmp_path):
    with pytest.raises(OptionError, match="does not exist"):
        questions(tmp_path / "nowhere")
    with pytest.raises(OptionError, match="holds no MMLU files"):
        questions(tmp_path)
    write(tmp_path, {"test/logic_test.csv": "q,w,x,y,z,A\n"})
    with pytest.raises(OptionError, match="no val split, only test"):
        questions(tmp_path, split="val")
    with pytest.raises(OptionError, match=r"no dev split.*--shots"):
        questions(tmp_path, shots=1)
    with pytest.raises(OptionError, match=r"no subject 'logik'.*Did you mean 'logic'"):
        questions(tmp_path, subjects=["logik"])


def test_only_columnar_files_need_pyarrow(tmp_path, monkeypatch):
    write(tmp_path, {"a.parquet": as_parquet(RECORDS), "a.csv": TEXT})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert plainly(questions(tmp_path / "a.csv")) == FARM
    with pytest.raises(OptionError, match=r"pip install 'polyrail\[eval\]'"):
        questions(tmp_path / "a.parquet")

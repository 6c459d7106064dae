"""What lines become, and how bad ones are refused."""

import json
import re
import struct
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail.errors import OptionError
from polyrail.models.loading.loader import ModelSource
from polyrail.rows import files
from polyrail.train.batches import BatchSampler, pack_micro_batches
from polyrail.train.data import open_data
from tests.support import edit_json
from tests.tiny import CHAT_TEMPLATE, EOS, SMOL, write_tiny
from tests.train import support
from tests.train.support import write_data, write_lines

SIGNS = {256: "^", 257: "<", EOS: ">"}


def write_indexed(prefix, documents, dtype="<u2", code=8):
    """Megatron's pair of files, from documents that are lists of sequences."""
    sequences = [np.array(ids, dtype) for document in documents for ids in document]
    sizes = [len(ids) for ids in sequences]
    offsets = np.cumsum([0, *sizes[:-1]]) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)])
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(bounds))
    tables = struct.pack(f"<{len(sizes)}i{len(sizes)}q{len(bounds)}q", *sizes, *offsets, *bounds)
    prefix.with_suffix(".idx").write_bytes(head + tables)
    prefix.with_suffix(".bin").write_bytes(b"".join(ids.tobytes() for ids in sequences))
    return prefix


def read(model, path, kind="sft", **options):
    given = support.settings(model, path, "unused", **options)
    return open_data(kind, given, ModelSource(str(model), "huggingface"), datetime.now())[0]


def shown(example):
    """Each row as text, with brackets round what is scored."""
    texts = []
    for ids, scored in example.rows:
        signs = [SIGNS.get(token) or chr(token) for token in ids]
        marked = (f"[{x}]" if on else x for x, on in zip(signs, [False, *scored], strict=True))
        texts.append("".join(marked).replace("][", ""))
    return texts


def said(*texts, first="user"):
    roles = ["user", "assistant"][:: 1 if first == "user" else -1]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


CHAT = "<user\nq>\n<assistant\n"


@pytest.mark.parametrize(
    ("record", "options", "rows"),
    [
        ({"src": "q", "tgt": "a", "id": 1}, {}, [f"{CHAT}[a>]"]),
        ({"messages": said("q", "a", "q", "b", "unanswered")}, {}, [f"{CHAT}[a>]\n{CHAT}[b>]"]),
        ({"src": "q", "tgt": "a<|im_end|>b"}, {}, [f"{CHAT}[a>b>]"]),
        (
            {
                "messages": [
                    *said("q"),
                    {"role": "assistant", "content": "a", "weight": 0},
                    *said("q", "b"),
                ]
            },
            {},
            [f"{CHAT}a>\n{CHAT}[b>]"],
        ),
        ({"src": "q", "tgt": "a"}, {"chat_template": False}, ["q[a>]"]),
        ({"src": ["q", "r"], "tgt": ["a", "b"]}, {"chat_template": False}, ["q[a>]r[b>]"]),
        (
            {"src": "123456789", "tgt": "a"},
            {"chat_template": False, "max_length": 8},
            ["456789[a>]"],
        ),
        (
            {"src": "12345", "tgt": "abcd"},
            {"chat_template": False, "max_length": 8},
            ["2345[abcd]"],
        ),
        ({"src": "123456q", "tgt": "a"}, {"max_length": 22}, [f"{CHAT}[a>]"]),
    ],
)
def test_only_answers_are_scored(tiny, tmp_path, record, options, rows, caplog):
    (example,) = read(tiny, write_lines(tmp_path / "data.jsonl", [record]), **options)
    assert shown(example) == rows
    assert ("to fit max_length" in caplog.text) == ("max_length" in options)


def test_a_template_that_rewrites_history_gives_each_answer_a_row(tmp_path):
    folder = write_tiny(tmp_path / "model")
    forgetful = "(message['content'] if loop.last else message['content'].split('|')[-1])"
    template = CHAT_TEMPLATE.replace("message['content']", forgetful)
    (folder / "chat_template.jinja").write_text(template)
    path = write_lines(tmp_path / "data.jsonl", [{"messages": said("q", "hm|a", "q", "b")}])
    assert shown(read(folder, path)[0]) == [f"{CHAT}[hm|a>]", f"{CHAT}a>\n{CHAT}[b>]"]


@pytest.mark.parametrize(
    ("answer", "scored"),
    [("<think>\nhm</think>a", "hm</think>a>"), ("a", "\n</think>\n\na>")],
)
def test_a_template_that_opens_thoughts_and_drops_them(tmp_path, answer, scored):
    folder = write_tiny(tmp_path / "model")
    template = CHAT_TEMPLATE.replace("['content']", "['content'].split('</think>')[-1]")
    (folder / "chat_template.jinja").write_text(
        template.replace("assistant\\n", "assistant\\n<think>\\n")
    )
    path = write_lines(tmp_path / "data.jsonl", [{"src": "q", "tgt": answer}])
    assert shown(read(folder, path)[0]) == [f"{CHAT}<think>\n[{scored}]"]


def test_a_real_template_gives_transformers_ids(tmp_path):
    from transformers import AutoTokenizer

    messages = said("Why is the sky blue?", "Air scatters light.", "And the sea?", "So does water.")
    (example,) = read(SMOL, write_lines(tmp_path / "data.jsonl", [{"messages": messages}]))
    ((ids, scored),) = example.rows
    theirs = AutoTokenizer.from_pretrained(ModelSource(SMOL, "huggingface").folder)
    assert theirs.decode(ids) + "\n" == theirs.apply_chat_template(messages, tokenize=False)
    assert theirs.decode(ids[1:][scored]) == "Air scatters light.<|im_end|>So does water.<|im_end|>"


@pytest.mark.parametrize(("eos", "sign"), [("<|im_end|>", ">"), ("<|endoftext|>", r"\^")])
def test_a_call_is_scored_up_to_a_token_that_stops_the_engine(tmp_path, eos, sign):
    folder = write_tiny(tmp_path / "model", eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token=eos)
    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [*said("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    (row,) = shown(read(folder, write_lines(tmp_path / "data.jsonl", [{"messages": messages}]))[0])
    assert re.fullmatch(
        rf'{CHAT}\[<tool_call>\s*{{"name": "f".*</tool_call>{sign}\]', row, re.DOTALL
    )


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": said("q"), "chosen": said("a", first=""), "rejected": said("b", first="")},
        {"prompt": "q", "chosen": said("q", "a"), "rejected": said("q", "b")},
    ],
)
def test_pairs(tiny, tmp_path, record):
    (example,) = read(tiny, write_lines(tmp_path / "data.jsonl", [record]), "dpo")
    assert shown(example) == [f"{CHAT}[a>]", f"{CHAT}[b>]"]


def test_windows_predict_each_token_once_and_stop_at_documents(tiny, tmp_path):
    texts = write_lines(tmp_path / "data.jsonl", [{"text": "abcdef"}, {"text": ""}, {"text": "gh"}])
    indexed = write_indexed(tmp_path / "ids", [[[*b"abc"], [*b"def", EOS]], [[*b"gh", EOS]]])
    for path in (texts, indexed, indexed.with_suffix(".bin"), indexed.with_suffix(".idx")):
        data = read(tiny, path, "pretrain", max_length=5)
        windows = [shown(data[number]) for number in range(len(data))]
        assert windows == [["a[bcde]"], ["e[f>]", "g[h]"], ["h[>]"]]


def test_a_plain_file_is_one_document(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE", 3)
    (path := tmp_path / "book.txt").write_text("One.\r\n\r\nTwo, three.\nFour", "utf-16")
    assert shown(read(tiny, path, "pretrain")[0]) == ["O[ne.\n\nTwo, three.\nFour>]"]


def test_a_folder_has_its_own_held_out_file(tiny, tmp_path):
    write_data(tmp_path / "train.json", count=3)
    write_data(tmp_path / "dev.json", count=2)
    given = support.settings(tiny, tmp_path, "unused")
    assert list(
        map(len, open_data("sft", given, ModelSource(str(tiny), "huggingface"), datetime.now()))
    ) == [3, 2]


@pytest.mark.parametrize(
    ("kind", "line", "complaint"),
    [
        ("sft", b'{"src": "q", "tgt": "a"', "not JSON"),
        ("sft", b'["q", "a"]', "must be a JSON object"),
        ("sft", b'{"src": "q", "reply": "a"}', "This has src, reply"),
        ("sft", b'{"src": ["q"], "tgt": ["a", "b"]}', "equally long"),
        ("sft", b'{"src": "q", "tgt": true}', "must be text"),
        ("sft", b'{"instruction": "q", "output": "", "answer": "B"}', "output is empty"),
        ("sft", b'{"src": "", "tgt": "a"}', "src is empty"),
        ("sft", b'{"src": [" "], "tgt": ["a"]}', "prompt is empty"),
        ("sft", b'{"src": "q", "tgt": "a", "images": ["a.png"]}', "only text is trained"),
        ("sft", b'{"src": "q", "tgt": "a", "weight": 0.5}', "0 or 1"),
        ("sft", b'{"src": "q", "tgt": "a", "history": ["q"]}', "list of pairs"),
        ("dpo", b'{"src": ["q"], "response": ["a", "b"], "sort": [1, 1]}', "unequal ranks"),
        ("sft", b'{"src": "q", "tgt": " "}', "empty"),
        ("sft", b'{"src": "\xff", "tgt": "a"}', "invalid bytes"),
        ("sft", b'{"src": "\\ud800", "tgt": "a"}', "surrogate"),
        ("sft", json.dumps({"messages": said("q")}).encode(), "assistant's answer"),
        ("sft", b'{"messages": [{"from": "human"}]}', "needs a role"),
        ("sft", b'{"messages": [{"role": "gpt", "content": "a"}]}', "Unknown role 'gpt'"),
        ("dpo", b'{"prompt": "q", "chosen": "a"}', "must look like"),
        ("dpo", b'{"chosen": "a", "rejected": "b"}', "must look like"),
        ("pretrain", b'{"content": "a"}', "must look like"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_written(tiny, tmp_path, out, kind, line, complaint):
    path = write_data(tmp_path / "data.jsonl", kind, count=2)
    path.write_bytes(path.read_bytes() + b"\n" + line)
    with pytest.raises(OptionError, match=f"{path}, line 4: .*{complaint}"):
        support.train(tiny, path, out, kind)
    assert not out.exists()


@pytest.mark.parametrize(
    ("suffix", "spoil", "complaint"),
    [
        (".idx", lambda x: b"TNTIDX\0\0" + x[8:], "does not start as"),
        (".idx", lambda x: x[:9] + b"\2" + x[10:], "unknown version 2"),
        (".idx", lambda x: x[:-1], "truncated"),
        (".idx", lambda x: x[:34] + b"\1" + x[35:], "end to end"),
        (".bin", lambda x: x[:-2], "has 8 bytes"),
        (".bin", lambda x: x[:-2] + b"\0\2", "token id 512"),
    ],
)
def test_a_bad_index_is_refused(tiny, tmp_path, suffix, spoil, complaint):
    path = write_indexed(tmp_path / "ids", [[[1, 2, 3]], [[4, 5]]]).with_suffix(suffix)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(OptionError, match=complaint):
        read(tiny, path, "pretrain")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1), *[st.integers(1, 4)] * 2, st.integers(1, 60))
def test_bins_hold_each_example_once_and_fit(sizes, ranks, least, room):
    bins = pack_micro_batches(sizes, ranks, least, room)
    assert sorted(at for one in bins for at in one) == list(range(len(sizes)))
    assert len(bins) % ranks == 0
    assert len(bins) >= ranks * least
    assert all(sum(sizes[at] for at in one) <= max(room, *sizes) for one in bins)


def test_each_epoch_takes_every_example_in_a_new_order():
    order = BatchSampler(list(range(10)), 4, seed=0)
    first, second = (
        [x for step in range(at, at + 3) for x in order.examples(step)] for at in (1, 4)
    )
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert BatchSampler(list(range(10)), 4, seed=1).examples(1) != first[:4]

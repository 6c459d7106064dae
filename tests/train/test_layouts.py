"""Each layout of training data is trained as transformers would score its conversation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from polyrail.errors import OptionError
from tests.tiny import CHAT_TEMPLATE, write_tiny
from tests.train.support import train, write_lines
from tests.train.test_data import CHAT, read, said, shown

SYSTEM = {"role": "system", "content": "s"}
SHARED = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
TOOL = {"name": "tide", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"port": "Cork"}}
LAYOUTS = {
    "alpaca": ({"instruction": "q", "input": "", "output": "a"}, said("q", "a")),
    "alpaca's input": ({"instruction": "q", "input": "i", "output": "a"}, said("q\n\ni", "a")),
    "dolly": ({"instruction": "q", "context": "c", "response": "a"}, said("q\n\nc", "a")),
    "sharegpt": (
        {"conversations": [{"from": "system", "value": "s"}, *SHARED]},
        [SYSTEM, *said("q", "a")],
    ),
    "completion": ({"prompt": "q", "completion": "a"}, said("q", "a")),
    "trl": (
        {"prompt": said("q", "x", "r"), "completion": said("a", first="")},
        said("q", "x", "r", "a"),
    ),
    "system": ({"system": "s", "messages": said("q", "a")}, [SYSTEM, *said("q", "a")]),
    "paddlenlp": (
        {"context": {"system": "s"}, "src": ["q"], "tgt": ["a"]},
        [SYSTEM, *said("q", "a")],
    ),
    "number": ({"Question": "q", "Answer": 42}, said("q", "42")),
    "as text": ({"messages": json.dumps(said("q", "a"))}, said("q", "a")),
}
PAIRS = {
    "openai": {
        "input": {"messages": [SYSTEM, *said("q")]},
        "preferred_output": said("a", first=""),
        "non_preferred_output": said("b", first=""),
    },
    "paddlenlp": {"system": "s", "src": ["q"], "tgt": [], "response": ["b", "a"], "sort": [0, 1]},
    "orca": {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
    "sharegpt": {
        "system": "s",
        "conversations": SHARED[:1],
        "chosen": SHARED[1],
        "rejected": {"from": "gpt", "value": "b"},
    },
}


def rows_of(model, tmp_path, *records, **options):
    return [
        shown(one) for one in read(model, write_lines(tmp_path / "data.jsonl", records), **options)
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_first_loss_is_transformers(tiny, tmp_path, out, name, caplog):
    record, messages = LAYOUTS[name]
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(messages[-1]["content"] + "<|im_end|>", add_special_tokens=False)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    expected = AutoModelForCausalLM.from_pretrained(tiny)(ids, labels=labels).loss.item()
    (first,) = train(tiny, write_lines(tmp_path / "data.jsonl", [record]), out)
    assert first["loss"] == pytest.approx(expected, abs=1e-4)
    assert "not used" not in caplog.text


@pytest.mark.parametrize("name", PAIRS)
def test_preference_pairs_have_the_better_answer_first(tiny, tmp_path, name):
    opening = f"<system\ns>\n{CHAT}"
    assert rows_of(tiny, tmp_path, PAIRS[name], kind="dpo") == [
        [f"{opening}[a>]", f"{opening}[b>]"]
    ]


def test_a_history_is_trained_too(tiny, tmp_path):
    record = {"instruction": "q", "output": "b", "history": [["q", "a"]]}
    assert rows_of(tiny, tmp_path, record) == [[f"{CHAT}[a>]\n{CHAT}[b>]"]]


def test_tools_as_a_string_and_sharegpts_calls_equal_openais(tiny, tmp_path):
    calls = [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "4"},
    ]
    theirs = {"conversations": [SHARED[0], *calls, SHARED[1]], "tools": json.dumps([TOOL])}
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
    openais = {
        "messages": [*said("q"), calling, {"role": "tool", "content": "4"}, *said("a", first="")],
        "tools": [{"type": "function", "function": TOOL}],
    }
    one, other = rows_of(tiny, tmp_path, theirs, openais)
    assert one == other
    assert "Cork" in one[0]


def test_rows_marked_as_bad_are_counted_and_other_columns_are_listed_once(tiny, tmp_path, caplog):
    marks = [{"label": True}, {"label": False}, {"label": "FALSE"}, {"weight": 0}, {"label": 0}]
    records = ({"src": "q", "tgt": str(at), "topic": "x", **one} for at, one in enumerate(marks))
    assert rows_of(tiny, tmp_path, *records) == [[f"{CHAT}[0>]"], [f"{CHAT}[4>]"]]
    assert "which are not trained (see --columns): 3" in caplog.text
    assert "write false to leave one out): 1" in caplog.text
    assert caplog.text.count("not used: 'label', 'topic'") == 1


THOUGHT = "<think>\nhm\n</think>\n\n"


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize(
    ("reply", "scored"),
    [
        ({"content": f"{THOUGHT}a"}, f"[{THOUGHT}a>]"),
        ({"content": "a", "reasoning_content": "hm"}, f"[{THOUGHT}a>]"),
        ({"content": "a", "thinking": "hm"}, f"[{THOUGHT}a>]"),
        ({"reasoning_content": "hm", "tool_calls": [CALL]}, f"[{THOUGHT}<tool_call>"),
    ],
)
def test_a_thought_reaches_the_loss(tmp_path, forgets, reply, scored):
    folder = write_tiny(tmp_path / "model")
    kept = "['content'].split('</think>')[-1]" if forgets else "['content']"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("['content']", kept))
    record = {"messages": [*said("q"), {"role": "assistant", **reply}]}
    ((row,),) = rows_of(folder, tmp_path, record)
    assert row.startswith(CHAT + scored)


def test_text_that_the_template_drops_beside_a_call_is_not_lost(tmp_path):
    folder = write_tiny(tmp_path / "model")
    calls = "<tool_call>{{ message.tool_calls[0].function|tojson }}</tool_call>"
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.tool_calls %}" + calls + "{% else %}{{ message.content }}{% endif %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    reply = {"role": "assistant", "content": "Let me look.", "tool_calls": [CALL]}
    with pytest.raises(OptionError, match=r"line 1: The chat template (drops|cannot hold)"):
        rows_of(folder, tmp_path, {"messages": [*said("q"), reply]})


def test_two_system_prompts_are_refused(tiny, tmp_path):
    with pytest.raises(OptionError, match="two system prompts"):
        rows_of(tiny, tmp_path, {"system": "t", "messages": [SYSTEM, *said("q", "a")]})


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("sft", {"src": "q", "tgt": "a", "conversation": "c-17"}),
        ("sft", {"messages": said("q", "a"), "prompt": "r", "completion": "b"}),
        (
            "dpo",
            {"prompt": "q", "chosen": "a", "rejected": "b", "messages": said("r", "c"), "sort": 3},
        ),
    ],
)
def test_a_file_that_the_first_release_read_means_the_same(tiny, tmp_path, kind, record):
    (example,) = read(tiny, write_lines(tmp_path / "train.txt", [record]), kind)
    assert shown(example)[0] == f"{CHAT}[a>]"


def test_messages_in_a_tables_cells_are_messages(tiny, tmp_path, caplog):
    answer = [{"role": "assistant", "content": "a", "mask": True}]
    (path := tmp_path / "data.tsv").write_text(f"prompt\tcompletion\n{said('q')}\t{answer}\n")
    assert shown(read(tiny, path)[0]) == [f"{CHAT}[a>]"]
    assert "'mask in a message'" in caplog.text

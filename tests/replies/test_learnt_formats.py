"""A template's way of writing calls and thoughts is learnt from the template alone."""

import json
from functools import cache

import pytest

from polyrail import Chat
from polyrail.text.replies.events import Arguments, CallEnd, CallStart, Text
from polyrail.text.reply_parser import reply_reader
from tests.replies import checks
from tests.replies.checks import QUESTION, TOOLS, calls_in_a_turn, read_back, replying
from tests.templates import CALLING, THINK, each_argument, template

TAGS = "tags, with Python's values"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(
        lambda name: checks.tokenizer_for(tmp_path_factory.mktemp("learnt"), CALLING[name])
    )


@pytest.fixture(params=CALLING)
def tokenizer(request, load, caplog):
    loaded = load(request.param)
    assert not caplog.text
    return loaded


def test_its_own_calls_are_read_back(tokenizer):
    calls = calls_in_a_turn(tokenizer)
    assert tokenizer.tool_format is None
    assert read_back(tokenizer, replying(calls)) == ("", "", calls)
    assert read_back(tokenizer, replying(text="It is dry.")) == ("", "It is dry.", [])
    if len(calls) > 1:
        assert read_back(tokenizer, replying(calls, "Wait.")) == ("", "Wait.", calls)
        assert read_back(tokenizer, replying(calls), parallel_tool_calls=False)[2] == calls[:1]


@pytest.mark.parametrize("name", ["JSON in tags", "a JSON array with ids", "channels"])
def test_a_thought_is_split_off_whatever_its_markers(load, name):
    reply = replying(text="Dry.", reasoning="A < b,\nso.")
    assert read_back(load(name), reply) == ("A < b,\nso.", "Dry.", [])
    reply = replying(checks.CALLS, reasoning_content="Ask.")
    assert read_back(load(name), reply) == ("Ask.", "", checks.CALLS)


def test_forced_and_strict_calls_are_enforced_in_its_own_format(tokenizer):
    checks.assert_forced_calls_are_valid(tokenizer, draws=2)
    checks.assert_its_own_calls_fit_the_grammars(tokenizer)


def test_any_history_reaches_the_model_as_text(tokenizer):
    for messages in checks.histories().values():
        checks.assert_nothing_is_lost(tokenizer, messages)
    checks.assert_text_stays_text(tokenizer)


def test_arguments_stream_as_they_come_and_close_only_when_complete(tokenizer):
    chat, city = Chat([QUESTION], tools=TOOLS), "abcdefghij" * 3
    reply = replying([("get_forecast", {"city": city, "days": 1})])
    prompt, ids = checks.written_by_template(tokenizer, chat, reply)
    text = checks.reply_tokenizer(tokenizer, chat).decode(ids)
    reader = reply_reader(tokenizer, chat, prompt)
    cut = text[: text.index(city) + 10]
    assert reader.push(cut) == [CallStart("get_forecast"), Arguments('{"city": "abcdefghij')]
    assert reader.push("", final=True) == [CallEnd(is_complete=False), Text(cut)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, " two\nlines ", " two\nlines "),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "string"}, "None", "None"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullable", "nullable"),
        ({"$ref": "#/$defs/count"}, "42", 42),
        ({"type": "integer"}, "many", "many"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, "['a', True, {'b': None}]", ["a", True, {"b": None}]),
        ({}, "1.5", 1.5),
    ],
)
def test_a_value_in_tags_takes_its_type_from_the_schema(load, schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}
    chat = Chat([QUESTION], tools=[{"function": {"name": "f", "parameters": parameters}}])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    assert checks.parsed(load(TAGS), chat, [], list(text.encode()))[2] == [("f", {"a": value})]


def test_json_arguments_are_typed_too_and_may_come_before_the_name(load):
    given = {"arguments": {"days": "3", "zip": 150, "metric": "true"}, "name": "get_forecast"}
    ids = list(f"<tool_call>{json.dumps(given)}</tool_call>".encode())
    [(_, arguments)] = checks.parsed(load(TAGS), Chat([QUESTION], tools=TOOLS), [], ids)[2]
    assert arguments == {"days": 3, "zip": "150", "metric": True}


def test_harmony_is_also_read_as_its_models_write_it(tmp_path):
    source = template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments|tojson }}",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text="<|channel|>final<|message|>",
    )
    text = (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}"
    )
    tokenizer, chat = checks.tokenizer_for(tmp_path, source), Chat([], tools=TOOLS, reasoning=True)
    assert checks.parsed(tokenizer, chat, [], list(text.encode())) == (
        "Ask.",
        "Wait.",
        [("get", {})],
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("<call>{{ f.name }}</call>", "no format can be learnt"),
        (
            "<call={{ f.name }}>"
            + each_argument("<arg={{ k }}>{{ (v|string)[:8] }}</arg>")
            + "</call>",
            "a call that it wrote was not read back",
        ),
    ],
)
def test_a_format_that_cannot_be_read_back_warns_at_load(tmp_path, caplog, call, words):
    checks.tokenizer_for(tmp_path, template(call, thought=THINK))
    assert words in caplog.text

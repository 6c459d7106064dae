import json
import random
from itertools import pairwise

import pytest

from polyrail import RequestError
from polyrail.server.replies import ReplyParser, schema_of
from polyrail.text.chat import Chat
from polyrail.text.continuation import reply_tokenizer
from polyrail.text.stream import TextStream
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.legacy_tokenizers import WRITERS
from tests.text.tokenizers_for_tests import write_sentencepiece_style
from tests.tools import QUESTION, TOOLS

OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})
OBJECT = '{"name": "weather", "arguments": {"city": "Oslo"}}'
BARE = '{ "type": "function", "name": "clock"}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
LLAMA = '{"name": "weather", "parameters": {"city": "Oslo"}}'
GLM4 = 'weather\n{"city": "Oslo"}'


def python(arguments):
    return f" weather\n ```python\ntool_call({arguments})\n```"


CALLING = [
    ("hermes", HERMES, "", [OSLO]),
    ("hermes", f"Wait.\n{HERMES}\n<tool_call>{BARE}</tool_call>\n", "Wait.", [OSLO, CLOCK]),
    ("hermes", f"a {HERMES}b", "a b", [OSLO]),
    ("hermes", f"<tool_call>{OBJECT}", "", [OSLO]),
    ("hermes", f"<tool_call>{{,}}</tool_call>{HERMES}", "<tool_call>{,}</tool_call>", [OSLO]),
    ("hermes", HERMES.replace("Oslo", "</tool_call>"), "", [("weather", {"city": "</tool_call>"})]),
    ("hermes", '<tool_call>{"name": "clock", "arguments": "{}"}</tool_call>', "", [CLOCK]),
    ("hermes", HERMES.replace("Oslo", r"\ud83d"), "", [("weather", {"city": "\ud83d"})]),
    ("llama3", LLAMA, "", [OSLO]),
    ("llama3", f"Wait.<|python_tag|>{LLAMA}; {BARE}", "Wait.", [OSLO, CLOCK]),
    ("glm4", GLM4, "", [OSLO]),
    ("glm4", f"\nWait.<|assistant|>{GLM4}<|assistant|>clock\n{{}}", "Wait.", [OSLO, CLOCK]),
    ("glm4", "\nweather\nis fine", "weather\nis fine", []),
    ("chatglm3", " \n Wait.<|assistant|>" + python("city='Oslo'"), "Wait.", [OSLO]),
    ("chatglm3", python('**{"city": "Oslo"}'), "", [OSLO]),
    ("chatglm3", python("a=[-1, None, true]"), "", [("weather", {"a": [-1, None, True]})]),
]
NOT_CALLING = [
    ("hermes", " a < b, and <tool_call> is a tag <tool_ "),
    ("hermes", HERMES[:-20]),
    ("hermes", HERMES.replace("weather", "other")),
    ("hermes", HERMES.replace('"Oslo"', "NaN")),
    ("hermes", HERMES.replace('{"city": "Oslo"}', "[]")),
    ("hermes", '<tool_call>{"a": ' + "[" * 1500 + "</tool_call>"),
    ("llama3", '{"name": "Ada", "age": 36}'),
    ("llama3", LLAMA[:-1]),
    ("llama3", f"{LLAMA} is how to ask"),
    ("glm4", GLM4[:-1]),
    ("glm4", "weather"),
    ("chatglm3", python("city=1 + 1").strip()),
    ("chatglm3", python("city=print('run')").strip()),
    ("chatglm3", python("'Oslo'").strip()),
    ("chatglm3", python("a=1, **{'b': 2}").strip()),
    ("chatglm3", python("city={1}").strip()),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Every marker is a special token of its."""
    write_sentencepiece_style(folder := tmp_path_factory.mktemp("markers"))
    markers = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=markers)
    return Tokenizer.load(folder)


def chat_in(tool_format, **fields):
    return Chat([QUESTION], tools=TOOLS, tool_format=tool_format, **fields)


def read(tokenizer, chat, pieces, prompt=()):
    parser = ReplyParser(tokenizer, chat, prompt)
    replies = [*map(parser.push, pieces[:-1]), parser.push(pieces[-1], final=True)]
    calls = [call for reply in replies for call in reply.tool_calls]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    assert parser.finish_reason("stop") == ("tool_calls" if calls else "stop")
    return (
        "".join(reply.reasoning for reply in replies),
        "".join(reply.content for reply in replies),
        [(call.name, json.loads(call.arguments.encode())) for call in calls],
    )


def read_both_ways(tokenizer, chat, text, prompt=()):
    whole = read(tokenizer, chat, [text], prompt)
    assert read(tokenizer, chat, [*text, ""], prompt) == whole
    return whole


@pytest.mark.parametrize(("tool_format", "text", "content", "calls"), CALLING)
def test_calls_are_taken_out_of_the_content(tokenizer, tool_format, text, content, calls):
    assert read_both_ways(tokenizer, chat_in(tool_format), text) == ("", content, calls)


@pytest.mark.parametrize(("tool_format", "text"), NOT_CALLING, ids=lambda text: text[:40])
def test_what_is_not_a_whole_call_stays_content(tokenizer, capsys, tool_format, text):
    assert read_both_ways(tokenizer, chat_in(tool_format), text) == ("", text, [])
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\nHm,\n\nso.\n</think>\n\nBlue. ", ("Hm,\n\nso.", "Blue. ", [])),
        ("", f"<think>{HERMES}</think>{HERMES}", (HERMES, "", [OSLO])),
        ("", "<think>Hm </thi", ("Hm </thi", "", [])),
        ("", " Say <think>a</think>", ("", " Say <think>a</think>", [])),
        ("", "<thi", ("", "<thi", [])),
        ("assistant:<think>\n", "Hm</think>Blue", ("Hm", "Blue", [])),
        ("assistant:<think>\n", "<think>Hm</think>Blue", ("Hm", "Blue", [])),
        ("assistant:<think>\n\n</think>\n\n", "Blue", ("", "Blue", [])),
    ],
)
def test_a_think_block_is_reasoning(tokenizer, prompt, text, expected):
    chat = chat_in("hermes", reasoning=True)
    assert read_both_ways(tokenizer, chat, text, tokenizer.encode(prompt).ids) == expected


def test_text_passes_untouched_with_no_tools_and_no_reasoning(tokenizer):
    text = f" <think>a</think>{HERMES} "
    assert ReplyParser(tokenizer, chat_in(None, tool_choice="none"), []).push(text).content == text


@pytest.mark.parametrize("tool_format", ["hermes", "llama3", "glm4", "chatglm3"])
def test_an_answer_is_not_held_back(tokenizer, tool_format):
    for text in "The sky", '{"sky"':
        parser = ReplyParser(tokenizer, chat_in(tool_format, reasoning=True), [])
        assert parser.push(text).content == text


@pytest.mark.parametrize("tool_format", ["hermes", "llama3", "glm4", "chatglm3"])
def test_any_text_reads_the_same_however_it_is_cut(tokenizer, tool_format):
    draw, called = random.Random(0), 0
    samples = [text for its_format, text, *_ in CALLING if its_format == tool_format]
    scraps = ["<think>", "</think>", "<|assistant|>", "<|python_tag|>", "<tool_call>", *"\n \"'a\\"]
    chat = chat_in(tool_format, reasoning=True)
    for _ in range(500):
        parts = draw.choices(samples + scraps, k=draw.randint(1, 5))
        text = "".join(
            part[: draw.choice([None, None, draw.randrange(len(part))])] for part in parts
        )
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(1, len(text) + 1)))
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        prompt = tokenizer.encode(draw.choice(["a", "a", "<think>"])).ids
        whole = read(tokenizer, chat, [text], prompt)
        assert read(tokenizer, chat, pieces, prompt) == whole, pieces
        called += bool(whole[2])
    assert called > 10


def streamed(tokenizer, chat, ids):
    prompt = tokenizer.encode_chat(chat).ids
    stream = TextStream(reply_tokenizer(tokenizer, chat), prompt, ())
    return read(tokenizer, chat, [*map(stream.push, ids), stream.finish()], prompt)


def test_markers_that_are_special_tokens_reach_the_parser(tokenizer):
    ids = tokenizer.encode_plain(f"<think>a</think>{HERMES}")
    assert "<" not in tokenizer.decode(ids)
    assert streamed(tokenizer, chat_in("hermes", reasoning=True), ids) == ("a", "", [OSLO])


@pytest.mark.parametrize(("family", "text"), [("glm4", GLM4), ("chatglm3", python("city='Oslo'"))])
def test_glm_replies_keep_their_header_and_their_turns(tmp_path, family, text):
    WRITERS[family](tmp_path)
    glm, chat = Tokenizer.load(tmp_path), chat_in(None)
    assert streamed(glm, chat, glm.encode_plain(text)) == ("", "", [OSLO])
    assert streamed(glm, chat, glm.encode_plain(f"\nSo<|assistant|>{text}")) == ("", "So", [OSLO])


def test_a_response_format_gives_its_schema():
    assert schema_of(None) is schema_of({"type": "text"}) is None
    assert schema_of({"type": "json_object"}) == {"type": "object"}
    assert schema_of({"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}) == {}
    with pytest.raises(RequestError, match="response_format must be"):
        schema_of({"type": "json_schema", "json_schema": {"type": "object"}})

import copy
import json

import pytest
from transformers import AutoTokenizer

from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.tokenizer import Tokenizer
from tests.text.legacy_tokenizers import WRITERS
from tests.text.test_chat import reference_ids, with_template
from tests.tools import CLOCK, QUESTION, TOOLS, USED, WEATHER, allowing, call, naming

KNOWS_TOOLS = """
{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}
{% for message in messages %}
    {{ message.role + ': ' + message.content }}
    {% if 'tool_calls' in message %}
        {% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}
    {% endif %}
{% endfor %}
"""
GLM_CHAT = [
    ("user", "", QUESTION["content"]),
    ("assistant", "weather", '{"city": "Oslo", "metric": true}'),
    ("assistant", "clock", "{}"),
    ("observation", "", "blue"),
    ("observation", "", "12"),
]


def as_messages(turns):
    return [dict(zip(("role", "metadata", "content"), turn, strict=True)) for turn in turns]


def built_in(family, folder):
    WRITERS[family](folder)
    return Tokenizer.load(folder)


def test_a_template_gets_what_transformers_would_be_given(folder):
    ours, before = with_template(folder, KNOWS_TOOLS), copy.deepcopy(USED)
    calls = [call("weather", {"city": "Oslo", "metric": True}), call("clock", {})]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    messages = [QUESTION, turn, USED[2] | {"content": "blue"}, USED[3]]
    reference = AutoTokenizer.from_pretrained(folder)
    expected = reference_ids(reference, messages, tools=TOOLS, mood="calm")
    assert (
        ours.encode_chat(Chat(USED, tools=TOOLS, template_kwargs={"mood": "calm"})).ids == expected
    )
    assert before == USED

    plain = ours.encode_chat([QUESTION])
    assert ours.encode_chat(Chat([QUESTION], tools=TOOLS, tool_choice="none")) == plain
    assert ours.encode_chat([QUESTION | {"tool_calls": []}]) == plain


def test_a_template_that_knows_no_tools_gets_them_as_text(load_pair):
    smol = load_pair("smol")[0]
    text = smol.decode(smol.encode_chat(Chat(USED, tools=TOOLS)).ids)
    assert f"{json.dumps(WEATHER, ensure_ascii=False)}\n{json.dumps(CLOCK)}\n" in text
    assert text.endswith(
        f"{QUESTION['content']}\nassistant\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "metric": true}}\n'
        '</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\nuser\n'
        "<tool_response>\nblue\n</tool_response>\n<tool_response>\n12\n</tool_response>\n"
        "assistant\n"
    )


def test_calls_that_a_template_would_drop_are_written_as_text(folder):
    turn = "{{ turn.content }}{# and not turn.tool_calls #}"
    ours = with_template(folder, "{% for turn in messages %}" + turn + "{% endfor %}")
    assert '"metric": true' in ours.decode(ours.encode_chat(USED).ids)


def test_a_cut_chat_keeps_its_tools(load_pair):
    smol = load_pair("smol")[0]
    expected = smol.encode_chat(Chat([QUESTION], tools=TOOLS)).ids
    long = Chat([*USED, *USED, QUESTION], tools=TOOLS)
    assert smol.encode_chat(long, len(expected), "left").ids == expected


def test_glm4_lists_tools_in_a_system_turn_and_gives_each_call_a_turn(tmp_path):
    ours = built_in("glm4", tmp_path)
    ids = ours.encode_chat(Chat(USED, tools=TOOLS)).ids
    turns = ours.encode_chat(as_messages(GLM_CHAT)).ids[2:]
    assert ids[-len(turns) :] == turns
    offer = ours.decode(ids[: -len(turns)])
    assert (
        f"# 可用工具\n\n## weather\n\n{json.dumps(WEATHER, indent=4, ensure_ascii=False)}\n"
        in offer
    )


def test_chatglm3_writes_calls_in_python(tmp_path):
    ours = built_in("chatglm3", tmp_path)
    offer = (
        "Answer the following questions as best as you can. You have access to the following "
        f"tools:\n{json.dumps([WEATHER, CLOCK], indent=4, ensure_ascii=False)}"
    )
    turns = [("system", "", offer), *GLM_CHAT]
    turns[2] = ("assistant", "weather", "```python\ntool_call(city='Oslo', metric=True)\n```")
    turns[3] = ("assistant", "clock", "```python\ntool_call()\n```")
    assert ours.encode_chat(Chat(USED, tools=TOOLS)) == ours.encode_chat(as_messages(turns))


@pytest.mark.parametrize(
    ("source", "tool_format", "thinks"),
    [
        ("<tool_call></think>", "hermes", True),
        ("<|start_header_id|>ipython", "llama3", False),
        ("[gMASK]<sop>{% if messages[0].tools %}{% endif %}", "glm4", False),
        ("[gMASK]sop", "chatglm3", False),
    ],
)
def test_a_template_gives_its_formats_away(folder, source, tool_format, thinks):
    ours = with_template(folder, source + "{{ messages[0].content }}")
    assert (ours.tool_format, ours.thinks) == (tool_format, thinks)
    assert "clock" in ours.decode(ours.encode_chat(Chat([QUESTION], tools=TOOLS)).ids)


def calling(*calls):
    return [QUESTION, {"role": "assistant", "tool_calls": list(calls)}, USED[-1]]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [WEATHER]}, r"tools\[0\] must look like"),
        ({"tools": [naming('a"b')]}, "letters, digits"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"function": CLOCK | {"parameters": []}}]}, "must be a JSON schema"),
        ({"tools": [{"function": CLOCK | {"description": {1}}}]}, "must be JSON"),
        ({"tools": [{"function": CLOCK | {"description": "\ud83d"}}]}, "lone surrogate"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "Unknown tool_choice"),
        ({"tools": TOOLS, "tool_choice": naming("clok")}, "Did you mean 'clock'"),
        ({"tool_format": "llama"}, "Did you mean 'llama3'"),
        ({"tools": TOOLS, "tool_choice": allowing("clok")}, "Did you mean 'clock'"),
        ({"reasoning_effort": "much"}, "Unknown reasoning_effort"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "only one"),
        ({"messages": calling({})}, "Each of tool_calls"),
    ],
)
def test_bad_tools_are_refused(pieces, tmp_path, fields, complaint):
    for ours in pieces, built_in("chatglm3", tmp_path):
        with pytest.raises(RequestError, match=complaint):
            ours.encode_chat(Chat(**{"messages": [QUESTION]} | fields))

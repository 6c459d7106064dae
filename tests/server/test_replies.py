"""Tool calls and reasoning, as the official client sees them. The model's words are scripted."""

import json

import openai
import pytest

from tests.server.servers import HELLO, NAME, on_a_thread
from tests.support import scripted
from tests.tiny import EOS, write_tiny

TEMPLATE = """
{%- if escape %}{{ cycler.__init__.__globals__.os.getcwd() }}{% endif %}
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}[{{ message.role }}]{{ message.content or '' }}
{%- for call in message.tool_calls or [] -%}
<tool_call>{{ call.function.name }}{{ call.function.arguments | tojson }}</tool_call>
{%- endfor %}{% endfor %}[assistant]
{%- if enable_thinking is false %}<think></think>{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("caller"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with on_a_thread(folder) as served:
        yield served


def answered(served, words, stream, **options):
    chats, options = served.openai.chat.completions, {"model": NAME, "messages": HELLO} | options
    with scripted([*words.encode(), EOS]):
        if not stream:
            return chats.create(**options).choices[0]
        with chats.stream(**options) as events:  # the client puts the pieces together itself
            return events.get_final_completion().choices[0]


def prompt_of(served, **body):
    return bytes(served.http.post("/tokenize", json=body).json()["tokens"]).decode()


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_as_json_strings_and_can_be_sent_back(served, stream):
    words = (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    )
    choice = answered(served, words, stream, tools=TOOLS)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("time", {}),
    ]
    assert calls[0].id != calls[1].id

    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain"}
    messages = [*HELLO, choice.message.model_dump(), result]
    assert prompt_of(served, messages=messages, tools=TOOLS) == (
        'weather time [user]Hello[assistant]<tool_call>weather{"city": "Oslo"}</tool_call>'
        "<tool_call>time{}</tool_call>[tool]Rain[assistant]"
    )
    after = answered(served, "It rains.", stream, messages=messages, tools=TOOLS)
    assert (after.finish_reason, after.message.content) == ("stop", "It rains.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_is_kept_apart(served, stream):
    message = answered(served, "<think>Hm.</think>Good day.", stream).message
    assert (message.reasoning_content, message.content) == ("Hm.", "Good day.")


def test_template_arguments_reach_a_template_that_cannot_leave_its_sandbox(served):
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(served, **body).endswith("<think></think>")
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        answered(served, "", False, extra_body={"chat_template_kwargs": {"escape": True}})

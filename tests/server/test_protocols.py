"""The three chat protocols, through their makers' clients and against their makers' types."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from polyrail.ops import NO_TOKEN
from polyrail.server.response_store import ResponseStore
from tests.server import agent
from tests.server.agent import ANSWER, ARGUMENTS, PARAMETERS, QUESTION, RESULT, THOUGHT, Verdict
from tests.server.servers import NAME, error_of, named_events_of
from tests.support import scripted

ASKED = [{"role": "user", "content": QUESTION}]
FUNCTION = {"name": "weather", "description": "Asks.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Asks.", "input_schema": PARAMETERS}]
BODIES = {
    "/v1/chat/completions": {"messages": ASKED, "tools": CHAT_TOOLS},
    "/v1/responses": {"input": ASKED, "tools": RESPONSES_TOOLS},
    "/v1/messages": {"messages": ASKED, "tools": ANTHROPIC_TOOLS},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with agent.serving_an_agent(tmp_path_factory.mktemp("agent")) as served:
        yield served


def chat_loop(served, stream):
    def ask(messages):
        chats, options = served.openai.chat.completions, {"model": NAME, "tools": CHAT_TOOLS}
        if not stream:
            return chats.create(messages=messages, **options)
        with chats.stream(
            messages=messages, stream_options={"include_usage": True}, **options
        ) as events:
            return events.get_final_completion()

    messages = [{"role": "system", "content": "Be brief."}, *ASKED]
    first = ask(messages)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
    assert (json.loads(call.function.arguments), first.choices[0].finish_reason) == (
        ARGUMENTS,
        "tool_calls",
    )
    assert first.usage.completion_tokens_details.reasoning_tokens == len(
        f"<think>\n{THOUGHT}\n</think>"
    )
    last = ask(
        [
            *messages,
            message.model_dump(),
            {"role": "tool", "tool_call_id": call.id, "content": RESULT},
        ]
    )
    usage = last.usage
    return (
        last.choices[0].message.content,
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
    )


def responses_loop(served, stream, stored=False):
    def ask(**fields):
        options = {"model": NAME, "tools": RESPONSES_TOOLS, "instructions": "Be brief.", **fields}
        if not stream:
            return served.openai.responses.create(**options)
        with served.openai.responses.stream(**options) as events:
            return events.get_final_response()

    first = ask(input=QUESTION)
    thought, call = first.output
    assert (thought.content[0].text, json.loads(call.arguments)) == (THOUGHT, ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    if stored == "items":
        last = ask(
            input=[
                *ASKED,
                *({"type": "item_reference", "id": one.id} for one in first.output),
                result,
            ]
        )
    elif stored:
        last = ask(previous_response_id=first.id, input=[result])
    else:
        last = ask(input=[*ASKED, *first.output, result])
    return last.output_text, last.usage.input_tokens, last.usage.input_tokens_details.cached_tokens


def anthropic_loop(served, stream):
    options = {"model": NAME, "system": "Be brief.", "tools": ANTHROPIC_TOOLS}

    def ask(messages):
        if not stream:
            return served.anthropic.messages.create(messages=messages, max_tokens=500, **options)
        with served.anthropic.messages.stream(
            messages=messages, max_tokens=500, **options
        ) as events:
            return events.get_final_message()

    first = ask(ASKED)
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (THOUGHT, ARGUMENTS, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [
        *ASKED,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    last = ask(messages)
    cached = last.usage.cache_read_input_tokens
    counted = served.anthropic.messages.count_tokens(messages=messages, **options).input_tokens
    assert (last.stop_reason, last.usage.input_tokens + cached) == ("end_turn", counted)
    return last.content[0].text, counted, cached


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_is_the_same_two_prompts_in_every_protocol(served, stream):
    with agent.in_a_tool_loop() as prompts:
        ends = [loop(served, stream) for loop in (chat_loop, responses_loop, anthropic_loop)]
        ends += [responses_loop(served, stream, stored) for stored in (True, "items")]
    first, second = prompts
    assert second.startswith(f"{first}<think>\n{THOUGHT}\n</think>\n\n{agent.CALL}")
    assert len({(text, length) for text, length, _ in ends}) == 1
    assert all(text == ANSWER and len(first) < cached < length for text, length, cached in ends)


def test_every_protocol_samples_the_same_tokens(served):
    drawn = {"model": NAME, "extra_body": {"seed": 7, "temperature": 1, "ignore_eos": True}}
    chat = served.openai.chat.completions.create(messages=ASKED, max_tokens=30, **drawn).choices[0]
    response = served.openai.responses.create(input=QUESTION, max_output_tokens=30, **drawn)
    message = served.anthropic.messages.create(messages=ASKED, max_tokens=30, **drawn)
    assert len(chat.message.content) > 10
    assert chat.message.content == response.output_text == message.content[0].text
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (chat.finish_reason, message.stop_reason) == ("length", "max_tokens")


def test_each_client_parses_a_structured_answer(served):
    bias = {"model": NAME, "extra_body": {"logit_bias": {ord("<"): -100}, "seed": 0}}
    chat = served.openai.chat.completions.parse(messages=ASKED, response_format=Verdict, **bias)
    response = served.openai.responses.parse(input=QUESTION, text_format=Verdict, **bias)
    assert isinstance(response.output_parsed, Verdict)
    assert chat.choices[0].message.parsed == response.output_parsed
    flag = pydantic.create_model("Flag", rains=(bool, ...))  # This client drops a number's range.
    message = served.anthropic.messages.parse(
        messages=ASKED, output_format=flag, max_tokens=99, **bias
    )
    assert isinstance(message.parsed_output, flag)


@pytest.mark.parametrize(
    ("path", "whole", "event"),
    [
        ("/v1/responses", Response, ResponseStreamEvent),
        ("/v1/messages", Message, RawMessageStreamEvent),
    ],
)
def test_bodies_and_events_fit_the_makers_types(served, path, whole, event):
    with agent.saying(f"<think>{THOUGHT}</think>Wait.{agent.CALL}"):
        whole.model_validate(served.http.post(path, json=BODIES[path]).json(), strict=False)
        events = named_events_of(served.http.post(path, json=BODIES[path] | {"stream": True}))
    for one in events:
        pydantic.TypeAdapter(event).validate_python(one)
    pieces = [
        one for one in events if "arguments.delta" in one["type"] or "partial_json" in str(one)
    ]
    assert len(pieces) > len("Oslo")
    if path == "/v1/responses":
        assert [one["sequence_number"] for one in events] == list(range(len(events)))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_comes_back_as_text(served, path, stream):
    cut = agent.CALL.index("Oslo") + 2
    with agent.saying(agent.CALL):
        response = served.http.post(path, json=BODIES[path] | {"max_tokens": cut, "stream": stream})
    assert json.dumps(agent.CALL[:cut]) in response.text
    assert not any(
        reason in response.text for reason in ('reason":"tool_calls', 'reason":"tool_use')
    )
    assert stream or not any(
        f'"{kind}"' in response.text for kind in ("function_call", "tool_calls", "tool_use")
    )


def test_a_stream_that_fails_says_so_in_its_own_protocol(served):
    with scripted([65, NO_TOKEN]):
        *_, failed = served.openai.responses.create(model=NAME, input="a", stream=True)
        with pytest.raises(anthropic.APIStatusError, match="No token can be chosen"):
            list(
                served.anthropic.messages.create(
                    model=NAME, messages=ASKED, max_tokens=9, stream=True
                )
            )
    assert failed.type == "response.failed"
    assert "No token can be chosen" in failed.response.error.message


def test_anthropics_own_fields(served):
    def ask(text, messages=ASKED, **fields):
        with agent.saying(text):
            return served.anthropic.messages.create(
                model=NAME, messages=messages, max_tokens=500, **fields
            )

    stopped = ask("One. Two", stop_sequences=["!", ". "])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One",
        "stop_sequence",
        ". ",
    )
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(agent.CALL * 2, tools=ANTHROPIC_TOOLS).content) == 2
    assert len(ask(agent.CALL * 2, tools=ANTHROPIC_TOOLS, tool_choice=single).content) == 1
    hidden = ask("<think>a</think>b", thinking={"type": "adaptive", "display": "omitted"})
    assert [block.type for block in hidden.content] == ["text"]
    with agent.in_a_tool_loop() as prompts:
        options = {"model": NAME, "max_tokens": 1}
        served.anthropic.messages.create(messages=ASKED, thinking={"type": "disabled"}, **options)
        served.anthropic.messages.create(
            messages=[*ASKED, {"role": "assistant", "content": "It"}], **options
        )
    assert [text.rpartition("assistant\n")[2].split() for text in prompts] == [
        ["<think>", "</think>"],
        ["It"],
    ]


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        ("/v1/messages", {"type": "tool", "name": "weather"}),
        ("/v1/messages", {"type": "any"}),
        ("/v1/responses", {"type": "function", "name": "weather"}),
        (
            "/v1/responses",
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "weather"}],
            },
        ),
    ],
)
def test_a_call_can_be_forced(served, path, choice):
    body = BODIES[path] | {
        "tool_choice": choice,
        "max_tokens": 45,
        "reasoning_effort": "none",
        "stream": True,
    }
    assert any(
        "weather" in str(one.get("item") or one.get("content_block"))
        for one in named_events_of(served.http.post(path, json=body))
    )


def test_custom_tools_and_namespaces_go_both_ways(served):
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    written = (
        '<tool_call>\n<function=files.patch>\n<parameter=input>\n- "a"\n+ b\n</parameter>\n'
        "</function>\n</tool_call>"
    )
    with (
        agent.saying(written),
        served.openai.responses.stream(model=NAME, input="a", tools=tools) as events,
    ):
        response = events.get_final_response()
    [call] = response.output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        '- "a"\n+ b',
    )
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": RESULT}
    with agent.in_a_tool_loop() as prompts:
        served.openai.responses.create(model=NAME, previous_response_id=response.id, input=[result])
    assert written in next(iter(prompts))


def test_the_search_tool_that_codex_always_sends_is_not_offered(served):
    offline = [{"type": "web_search", "external_web_access": False}]
    count = served.openai.responses.input_tokens.count
    assert count(input="a", tools=offline) == count(input="a")


def test_a_response_is_stored_until_it_is_deleted_unless_the_client_declines(served):
    responses, short = (
        served.openai.responses,
        {"model": NAME, "input": "a", "max_output_tokens": 2},
    )
    kept, declined = responses.create(**short), responses.create(**short, store=False)
    assert responses.retrieve(kept.id) == kept
    assert (
        responses.input_tokens.count(model=NAME, input="a").input_tokens == kept.usage.input_tokens
    )
    responses.delete(kept.id)
    for gone in (kept, declined):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(**short, previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


def test_the_store_drops_what_was_used_least_recently():
    store = ResponseStore(max_bytes=5000)
    for name, length in (("a", 1000), ("b", 1000), ("huge", 5000), ("c", 1000)):
        store.add(
            {"id": name, "output": [{"id": f"item_{name}"}]}, json.dumps(["." * length]).encode()
        )
        store.get("a")
        assert store.num_bytes <= 5000
    assert [store.item(f"item_{name}") for name in "ac"] == [{"id": "item_a"}, {"id": "item_c"}]
    for name in ("b", "huge"):
        with pytest.raises(Exception, match="is not stored here"):
            store.item(f"item_{name}")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": [{"type": "computer_call"}]}, "input"),
        ({"input": None}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"prompt": {"id": "a"}}, "prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"n": 2}, "n"),
    ],
)
def test_what_responses_cannot_obey_is_refused_by_name(served, body, param):
    assert (
        error_of(served.http.post("/v1/responses", json={"input": "a"} | body), 400)["param"]
        == param
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document'"),
        ({"container": "a"}, "container"),
        (
            {"extra_body": {"context_management": {"edits": [{"type": "compact"}]}}},
            "context_management",
        ),
        ({"messages": [{"role": "user", "content": "a" * 33000}]}, "prompt is too long"),
    ],
)
def test_what_messages_cannot_obey_is_refused_in_anthropics_shape(served, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as caught:
        served.anthropic.messages.create(
            **{"model": NAME, "messages": ASKED, "max_tokens": 1} | fields
        )
    anthropic.types.ErrorResponse.model_validate(caught.value.body)
    assert caught.value.request_id.startswith("req_")

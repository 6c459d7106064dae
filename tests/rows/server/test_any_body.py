"""A request that is valid but for a field or two, which gets further than a random one."""

import json
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyrail.server.anthropic.request import MessagesBody
from polyrail.server.bodies import ChatBody, CompletionBody
from polyrail.server.foreign_fields import REFUSED, SYNONYMS
from polyrail.server.responses.request import ResponsesBody
from tests.server.servers import HELLO, error_of, on_a_thread
from tests.templates import CALLING
from tests.tiny import write_tiny
from tests.tools import PERSON, USED, allowing

EDGES = [-1, 0, 1, 2, 3, 319, 320, 2**31, 2**64, 10**400, 1e-320, 0.5, 1e6, float("inf"), True]
WORDS = ["", "a", "7", "left", "never", "gnmt", "required", "type", "function", "\ud800", "\0"]
VALUES = st.recursive(
    st.sampled_from(EDGES + WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=3,
)
FIELDS = sorted(
    {
        name
        for body in (ChatBody, CompletionBody, MessagesBody, ResponsesBody)
        for name in body.model_fields
    }.union(REFUSED, SYNONYMS, ["structured_outputs"])
    - {"max_completion_tokens"}
)
PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def small(tiny):
    with on_a_thread(tiny, {"max_model_len": 64}) as served:
        yield served


@settings(max_examples=6000, derandomize=True, deadline=None, database=None)
@given(
    path=st.sampled_from(PATHS),
    changes=st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2),
    beams=st.sampled_from([None, 2]),
)
def test_it_is_answered_or_refused(small, path, changes, beams):
    body = {
        "prompt": "Hello",
        "messages": HELLO,
        "input": "Hello",
        "max_tokens": 3,
        "num_beams": beams,
    }
    if path != "/v1/completions":
        del body["prompt"]
    body |= changes
    assert_answered_or_refused(small, path, body)


def assert_answered_or_refused(served, path, body):
    headers = {"content-type": "application/json"}
    response = served.http.post(path, content=json.dumps(body), headers=headers)
    assert response.status_code in (200, 400, 404), response.text
    if response.status_code != 200 and path != "/v1/messages":
        error_of(response, response.status_code)


FUNCTION = {"name": "f", "description": "", "strict": True, "parameters": PERSON}
TEXT = {"type": "text", "text": "a"}
CONVERSATIONS = {
    "/v1/chat/completions": {
        "messages": [*USED, {"role": "assistant", "content": [TEXT], "reasoning": "a"}],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": allowing("f"),
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": PERSON, "strict": True},
        },
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
            {"type": "function_call", "name": "f", "call_id": "a", "arguments": "{}"},
            {"type": "message", "role": "assistant", "content": [TEXT]},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}},
        ],
        "tool_choice": {"type": "custom", "name": "c"},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [TEXT]}
                ],
            },
        ],
        "tools": [{"name": "f", "strict": True, "input_schema": PERSON}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}


def places(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, item in inner:
        yield *path, key
        yield from places(item, (*path, key))


@pytest.mark.parametrize("name", ["a JSON array with ids", "tags, with Python's values"])
def test_so_is_a_conversation_with_any_one_part_replaced(tmp_path, name):
    folder = write_tiny(tmp_path, max_position_embeddings=4096)
    with on_a_thread(folder, {"chat_template": CALLING[name]}) as served:
        for path, whole in CONVERSATIONS.items():
            assert served.http.post(path, json=whole | {"max_tokens": 2}).status_code == 200
            for *parents, last in places(whole):
                for value in (None, 7, True, "", "\ud800", [], [[]], {}, {"type": []}):
                    body = json.loads(json.dumps(whole)) | {"max_tokens": 2}
                    reduce(getitem, parents, body)[last] = value
                    assert_answered_or_refused(served, path, body)

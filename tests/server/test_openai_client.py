"""The official client, sync and async, against `polyrail serve` with SmolLM2."""

import json
import re

import jsonschema
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from polyrail import SamplingParams
from tests.server.servers import NAME, error_of, events_of, until
from tests.server.soak import Soak

CHAT, COMPLETE = "chat.completions.create", "completions.create"
QUESTION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]
DRAWS = {"max_tokens": 4, "temperature": 1.5, "seed": 7, "n": 2}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def of_choice(chunks, index):
    return [one for chunk in chunks for one in chunk.choices if one.index == index]


@pytest.fixture(scope="module")
def offline(smol):
    return smol.chat(QUESTION, SamplingParams(**DRAWS, logprobs=2))[0]


def test_the_model_is_listed_under_its_served_name(call):
    [model] = call("models.list").data
    assert (model.id, model.object, model.max_model_len) == (NAME, "model", 320)
    assert call("models.retrieve", model=NAME) == model


def test_a_chat_is_what_the_engine_gives_offline(call, offline):
    reply = call(CHAT, model=NAME, messages=QUESTION, logprobs=True, top_logprobs=2, **DRAWS)
    ChatCompletion.model_validate(reply.to_dict())  # the client itself checks nothing
    assert reply.usage.prompt_tokens == len(offline.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(one.token_ids) for one in offline.outputs)
    assert reply.choices[0].message.content != reply.choices[1].message.content
    for choice, output in zip(reply.choices, offline.outputs, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", output.text)
        assert choice.finish_reason == output.finish_reason
        tokens = choice.logprobs.content
        assert bytes(byte for token in tokens for byte in token.bytes).decode() == output.text
        assert [token.logprob for token in tokens] == output.token_logprobs
        assert [[one.logprob for one in token.top_logprobs] for token in tokens] == [
            list(best.values()) for best in output.top_logprobs
        ]


def test_a_streamed_chat_joins_to_the_same_and_ends_with_usage(call, offline):
    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, last = call(CHAT, model=NAME, messages=QUESTION, **options, **DRAWS)
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert last.choices == []
    generated = sum(len(output.token_ids) for output in offline.outputs)
    assert last.usage.total_tokens == len(offline.prompt_token_ids) + generated
    for index, output in enumerate(offline.outputs):
        opening, *parts = of_choice(chunks, index)
        others = [None] * (len(output.token_ids) - 1)
        assert "".join(part.delta.content or "" for part in parts) == output.text
        assert (opening.delta.role, opening.delta.content, opening.logprobs) == (
            "assistant",
            "",
            None,
        )
        assert {part.delta.role for part in parts} == {None}
        assert [part.finish_reason for part in parts] == [*others, output.finish_reason]
        assert [part.logprobs.content[0].logprob for part in parts] == output.token_logprobs


def test_a_stream_has_no_usage_unless_it_is_asked_for(real):
    body = {"prompt": "Hello", "max_tokens": 1, "n": 2, "stream": True}
    response = real.http.post("/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, last = events_of(response)
    assert last == "[DONE]"
    assert [(len(chunk["choices"]), "usage" in chunk) for chunk in chunks] == [(1, False)] * 2


def test_batched_prompts_of_text_or_ids_are_numbered_in_order(call, smol):
    texts = ["The sky is", "1, 2,"]
    ids = [smol.tokenizer.encode(text).ids for text in texts]
    draws = DRAWS | {"max_tokens": 2}
    results = smol.generate(texts, SamplingParams(**draws))
    expected = [output.text for result in results for output in result.outputs]
    reply = call(COMPLETE, model=NAME, prompt=texts, **draws)
    Completion.model_validate(reply.to_dict())
    assert [(one.index, one.text) for one in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    chunks = call(COMPLETE, model=NAME, prompt=ids, stream=True, **draws)
    assert ["".join(one.text for one in of_choice(chunks, at)) for at in range(4)] == expected


def test_a_stop_string_ends_the_text_and_is_left_out(call):
    [choice] = call(COMPLETE, model=NAME, prompt="1, 2, 3,", temperature=0, stop=", 5").choices
    assert (choice.text, choice.finish_reason) == (" 4", "stop")


def test_echo_scores_the_prompt(call, smol):
    prompt = "The sky is"
    [result] = smol.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=True, logprobs=1))
    [output] = result.outputs
    options = {"model": NAME, "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    [choice] = call(COMPLETE, max_tokens=1, **options).choices
    assert choice.text == prompt + output.text
    assert choice.logprobs.tokens == ["The", " sky", " is", output.text]
    assert choice.logprobs.text_offset == [0, 3, 7, 10]
    assert choice.logprobs.token_logprobs == result.prompt_logprobs + output.token_logprobs
    first, *best = choice.logprobs.top_logprobs
    assert first is None
    assert [max(one.values()) for one in best] == [
        max(one.values()) for one in result.prompt_top_logprobs[1:] + output.top_logprobs
    ]
    [chunk] = call(COMPLETE, max_tokens=0, stream=True, **options)
    assert chunk.choices[0].text == prompt
    assert chunk.choices[0].logprobs.token_logprobs == result.prompt_logprobs


def test_beams_are_extra_fields(call, smol):
    search = {"num_beams": 2, "length_penalty": 0.5, "no_repeat_ngram_size": 2}
    [result] = smol.generate("The sky is", SamplingParams(max_tokens=3, n=2, **search))
    reply = call(COMPLETE, model=NAME, prompt="The sky is", max_tokens=3, n=2, extra_body=search)
    assert [(one.text, one.score) for one in reply.choices] == [
        (one.text, one.score) for one in result.outputs
    ]


def test_a_response_format_is_enforced(call):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CITY}}
    reply = call(CHAT, model=NAME, messages=QUESTION, response_format=wanted, seed=1)
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)


def test_a_forced_tool_is_called(call):
    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY}}
    reply = call(CHAT, model=NAME, messages=QUESTION, tools=[tool], tool_choice=tool, seed=1)
    [choice] = ChatCompletion.model_validate(reply.to_dict()).choices
    [made] = choice.message.tool_calls
    assert (choice.finish_reason, made.function.name) == ("tool_calls", "visit")
    jsonschema.validate(json.loads(made.function.arguments), CITY)


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_clients_own_and_come_before_any_stream(call, real, stream):
    def refused(kind, **changes):
        with pytest.raises(kind) as caught:
            call(CHAT, **{"model": NAME, "messages": QUESTION, "stream": stream} | changes)
        return error_of(caught.value.response, kind.status_code)

    overlong = refused(openai.BadRequestError, messages=[{"role": "user", "content": "a " * 400}])
    assert overlong["code"] == "context_length_exceeded"
    unknown = refused(openai.NotFoundError, model="gpt-4")
    assert (unknown["param"], unknown["code"]) == ("model", "model_not_found")
    assert NAME in unknown["message"]
    assert refused(openai.BadRequestError, max_tokens="5")["param"] == "max_tokens"
    assert refused(openai.BadRequestError, top_p=1.5)["param"] == "top_p"
    wrong = refused(openai.AuthenticationError, extra_headers={"Authorization": "Bearer no"})
    assert wrong["code"] == "invalid_api_key"


def test_a_short_soak(real):
    before = real.metrics()
    after = Soak(real, kinds=8).run(requests=30, clients=16)
    assert after["preemptions_total"] > before["preemptions_total"]


def test_the_clients_stream_helper_counts_each_log_probability_once(real):
    options = {"messages": QUESTION, "n": 3, "max_tokens": 4, "logprobs": True, "seed": 0}
    with real.openai.chat.completions.stream(model=NAME, **options) as events:
        list(events)
        choices = events.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [4, 4, 4]


def test_each_request_has_a_line_in_the_log_and_its_text_has_none(real):
    for number, prompt in enumerate(["A secret", ["A secret", 1]]):
        body, headers = {"prompt": prompt, "max_tokens": 1}, {"X-Request-Id": f"mine-{number}"}
        real.http.post("/v1/completions", json=body, headers=headers)
    real.http.get("/a/secret", headers={"X-Request-Id": "mine-2"})
    until(lambda: "mine-2" in real.log())
    answered, refused, unknown = re.findall(r"(?m)^\S+ request id=mine-\d (.*)$", real.log())
    assert re.fullmatch(
        "method=POST route=/v1/completions status=200 prompt_tokens=2 cached_tokens=0 "
        r"completion_tokens=1 queue_ms=[\d.]+ latency_ms=[\d.]+",
        answered,
    )
    assert re.fullmatch(r"method=POST \S+ status=400 latency_ms=\S+ error=bad_request", refused)
    assert "route=other status=404" in unknown
    assert "secret" not in real.log()

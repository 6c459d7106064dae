"""What a body may hold, and what it means."""

import json
from dataclasses import fields
from itertools import pairwise
from unittest import mock

import pytest

from polyrail import Engine, SamplingParams
from tests.internals import loop_of
from tests.searching import write_encoder_decoder
from tests.server.servers import HELLO, NAME, error_of, events_of, on_a_thread
from tests.support import edit_json, scripted
from tests.text.tokenizers_for_tests import write_sentencepiece_style
from tests.tiny import BOS, CHAT_TEMPLATE, EOS, _write_tokenizer, write_tiny

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
JSON = {"content-type": "application/json"}
SCORING = {"echo": True, "logprobs": 20, "max_tokens": 1}


def settled(served, path=COMPLETE, **body):
    """The request that the engine is given."""
    loop = loop_of(served.engine)
    usual = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    with mock.patch.object(loop, "submit", wraps=loop.submit) as submit:
        response = served.http.post(path, json=usual | {"max_tokens": 1} | body)
    assert response.status_code == 200, response.text
    return submit.call_args.args[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (COMPLETE, {"prompt": ""}, None, "empty"),
        (COMPLETE, {"prompt": []}, "prompt", "not empty"),
        (COMPLETE, {"prompt": ["Hello", ""]}, None, "Prompt 1"),
        (COMPLETE, {"prompt": ["Hello", 1]}, "prompt", "a list of token ids"),
        (COMPLETE, {"prompt": [10**30]}, None, "outside the vocabulary"),
        (COMPLETE, {"prompt": "\ud800"}, None, "surrogate"),
        (COMPLETE, {"prompt": None}, "prompt", "required"),
        (COMPLETE, {"prompt": ["Hello"] * 9, "n": 128}, None, "--max-queue"),
        (COMPLETE, {"max_tokens": 0}, "max_tokens", "echo"),
        (COMPLETE, {"logprobs": True}, "logprobs", "integer"),
        (COMPLETE, {"logprobs": 21}, "logprobs", "20"),
        (COMPLETE, {"suffix": "end"}, "suffix", "not supported"),
        (COMPLETE, {"prompt_logprobs": 1}, "prompt_logprobs", "Use echo"),
        (COMPLETE, {"prompt": ["a" * 400] * 2, "n": 128} | SCORING, "echo", "lower n"),
        (COMPLETE, {"best_of": 3}, "best_of", "equal n"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'user'"),
        (CHAT, {"messages": [{"role": "user"}]}, None, "needs content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, None, "image"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "Use tools"),
        (CHAT, {"tools": [{"name": "f"}]}, None, "tools[0]"),
        (CHAT, {"tool_choice": "required"}, None, "needs tools"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, None, "Template arguments"),
        (CHAT, {"n": 129}, "n", "128"),
        (CHAT, {"num_beams": 65}, "num_beams", "64"),
        (CHAT, {"num_beams": 2, "n": 3}, None, "must not exceed num_beams"),
        (CHAT, {"stop": ["a"] * 33}, "stop", "32 strings"),
        (CHAT, {"stop": "a" * 1025}, "stop", "1024 characters"),
        (CHAT, {"logit_bias": {"9" * 5000: 1}}, f"logit_bias.{'9' * 5000}.[key]", "pattern"),
        (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias", "1024"),
        (CHAT, {"temperature": float("nan")}, "temperature", "number"),
        (CHAT, {"seed": "7"}, "seed", "integer"),
        (CHAT, {"ignore_eos": 1}, "ignore_eos", "true or false"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_refused_and_named(small, path, body, param, words, stream):
    content = json.dumps({"prompt": "Hello", "messages": HELLO, "stream": stream} | body)
    error = error_of(small.http.post(path, content=content, headers=JSON), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize(
    "content", [b'{"stream": true, "prompt"', b"", b"[]", b"\xff", b"9" * 5000]
)
def test_a_body_that_is_no_json_object_is_refused(small, content):
    error_of(small.http.post(COMPLETE, content=content, headers=JSON), 400)


def test_other_mistakes_have_the_same_shape(small):
    form = small.http.post(COMPLETE, data={"prompt": "Hello"})
    assert "Content-Type: application/json" in error_of(form, 400)["message"]
    error_of(small.http.get(COMPLETE), 405)
    error_of(small.http.get("/v1/images"), 404)
    error_of(small.http.get("/v1/models/other"), 404)


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_nulls_blanks_and_unknown_fields_change_nothing(small, path):
    names = [field.name for field in fields(SamplingParams)]
    nulls = dict.fromkeys([*names, "model", "stream", "stream_options", "tools", "suffix"])
    extras = {"user": "me", "store": False, "metadata": {"a": [1]}, "best_of": 1, "stop": [""]}
    plain = settled(small, path, seed=1, stop=[])
    padded = settled(small, path, **nulls | extras | {"seed": 1, "max_tokens": 1})
    assert (padded.params.asked, padded.prompt_token_ids) == (
        plain.params.asked,
        plain.prompt_token_ids,
    )


def test_sampling_fields_reach_the_engine(small):
    given = {"top_k": 5, "min_p": 0.1, "presence_penalty": 1, "ignore_eos": True, "top_p": 0}
    more = {"logit_bias": {"7": -2}, "stop_token_ids": [9], "max_completion_tokens": 2}
    params = settled(small, CHAT, **given, **more).params.asked
    assert {name: getattr(params, name) for name in given} == given
    assert (params.logit_bias, params.stop_token_ids, params.max_tokens) == ({7: -2}, (9,), 2)


def test_any_max_tokens_is_cut_to_the_context(small):
    request = settled(small, prompt="a" * 510, max_tokens=10**400, truncate="left")
    assert request.params.asked.max_tokens == 2


@pytest.mark.parametrize(
    ("stored", "temperature", "beams"),
    [({}, 1, 1), ({"temperature": 0.6}, 0.6, 1), ({"num_beams": 3}, None, 3)],
)
def test_an_unset_temperature_is_the_checkpoints_or_one(tmp_path, stored, temperature, beams):
    edit_json(write_tiny(tmp_path) / "generation_config.json", **stored)
    with on_a_thread(tmp_path) as served:
        params = settled(served).params.asked
    assert (params.temperature, params.num_beams) == (temperature, beams)


def test_content_parts_are_plain_text_for_every_role(small):
    turns = [("system", "Be\nbrief."), ("user", "Hello"), ("assistant", "Good day")]
    plain = [{"role": role, "content": text} for role, text in turns]
    parts = [
        {"role": role, "content": [{"type": "text", "text": line} for line in text.split("\n")]}
        for role, text in turns
    ]
    parts[0]["role"] = "developer"
    prompts = [
        settled(small, CHAT, messages=messages).prompt_token_ids for messages in (plain, parts)
    ]
    assert prompts[0] == prompts[1]
    assert small.engine.tokenizer.decode(prompts[0]).endswith("assistant\nGood day")


def test_tokens_go_both_ways(small):
    tokens = small.http.post("/tokenize", json={"model": NAME, "prompt": "Hé"}).json()
    assert tokens == {"tokens": [72, 195, 169], "count": 3, "max_model_len": 512}
    assert small.http.post("/detokenize", json=tokens).json() == {"prompt": "Hé"}
    chat = small.http.post("/tokenize", json={"messages": HELLO}).json()
    assert chat["tokens"] == settled(small, CHAT).prompt_token_ids
    error_of(small.http.post("/tokenize", json={}), 400)
    error_of(small.http.post("/detokenize", json={"tokens": [-1]}), 400)


def test_a_character_of_several_tokens_streams_whole(small):
    body = {"prompt": "a", "stream": True}
    with scripted([*"鲸🐳".encode(), EOS]):
        *chunks, _ = events_of(small.http.post(COMPLETE, json=body))
    assert [text for chunk in chunks if (text := chunk["choices"][0]["text"])] == ["鲸", "🐳"]
    body = {"prompt": "é!", "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = small.http.post(COMPLETE, json=body).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 1]
    assert reply["usage"]["completion_tokens"] == 0


def test_a_sentencepiece_model_keeps_its_first_space_and_gets_one_bos(tmp_path):
    from transformers import AutoTokenizer

    write_sentencepiece_style(write_tiny(tmp_path, tokenizer=False, vocab_size=2000))
    edit_json(tmp_path / "tokenizer_config.json", chat_template="{{ bos_token }}" + CHAT_TEMPLATE)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    ids = reference.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    blue = reference.encode("The sky is blue")[len(reference.encode("The sky is")) :]
    with on_a_thread(tmp_path) as served:
        assert settled(served, CHAT).prompt_token_ids == ids
        assert ids.count(reference.bos_token_id) == 1
        options = {"model": NAME, "prompt": "The sky is", "max_tokens": len(blue)}
        with scripted(blue):
            assert served.openai.completions.create(**options).choices[0].text == " blue"
            chunks = served.openai.completions.create(**options, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == " blue"
        options |= {"prompt": "The sky is blue", "max_tokens": 0, "echo": True, "logprobs": 0}
        [echoed] = served.openai.completions.create(**options).choices
    tokens, offsets = echoed.logprobs.tokens, echoed.logprobs.text_offset
    assert [echoed.text[start:end] for start, end in pairwise([*offsets[2:], None])] == tokens[2:]


def test_an_encoder_decoder_is_served_with_its_own_beams(tmp_path):
    write_encoder_decoder(tmp_path, "bart", vocab_size=BOS + 3)
    _write_tokenizer(tmp_path)
    edit_json(tmp_path / "generation_config.json", num_beams=3, max_length=9)
    with Engine(tmp_path) as engine:
        [output] = engine.generate("Hello")[0].outputs
    with on_a_thread(tmp_path) as served:
        [choice] = served.openai.completions.create(model=NAME, prompt="Hello").choices
        scoring = {"prompt": "Hello", "echo": True, "logprobs": 1}
        error_of(served.http.post(COMPLETE, json=scoring), 400)
    assert (choice.text, choice.score) == (output.text, output.score)


@pytest.mark.parametrize(
    ("body", "name", "value"),
    [
        ({"guided_regex": "a"}, "regex", "a"),
        ({"guided_choice": ["a"]}, "choices", ("a",)),
        ({"guided_json": '{"const": 1}'}, "json_schema", {"const": 1}),
        (
            {"structured_outputs": {"grammar": 'root ::= "a"', "regex": None}},
            "grammar",
            'root ::= "a"',
        ),
        ({"structured_outputs": {"json_object": True}}, "json_schema", {"type": "object"}),
        (
            {"response_format": {"type": "json_object", "schema": {"const": 1}}},
            "json_schema",
            {"const": 1},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "json_schema",
            {"type": "object"},
        ),
        ({"bad_words": ["a"], "grammar": ""}, "bad_words", ("a",)),
        ({"allowed_token_ids": [7], "bad_words": []}, "allowed_token_ids", (7,)),
        ({"n_predict": 3, "max_tokens": None}, "max_tokens", 3),
        (
            {"repeat_penalty": 1.5, "n_predict": -1, "typical_p": 1.0, "mirostat": 0},
            "repetition_penalty",
            1.5,
        ),
        ({"truncate_prompt_tokens": -1}, "truncate", "left"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_other_servers_spellings_reach_the_engine(small, body, name, value):
    assert getattr(settled(small, CHAT, **body).params.asked, name) == value


@pytest.mark.parametrize(
    "body",
    [
        {"chat_template": "{{ messages }}"},
        {"truncate_prompt_tokens": 5},
        {"skip_special_tokens": False},
        {"add_special_tokens": True},
        {"echo": True},
        {"web_search_options": {}},
        {"typical_p": 0.5},
        {"mirostat": 2},
        {"cache_salt": "a"},
        {"reasoning_effort": "high"},
        {"n_predict": 2, "max_tokens": 3},
    ],
    ids=str,
)
def test_a_known_field_that_cannot_be_obeyed_is_refused_by_name(small, body):
    error = error_of(small.http.post(CHAT, json={"messages": HELLO} | body), 400)
    assert error["param"] == next(iter(body))
    assert error["param"] in error["message"]


def test_a_strict_format_allows_no_other_keys(small):
    for strict in (True, False):
        wanted = {"name": "a", "strict": strict, "schema": {"properties": {"a": {}}}}
        request = settled(small, response_format={"type": "json_schema", "json_schema": wanted})
        assert request.params.asked.json_schema.get("additionalProperties", True) is not strict


def test_a_stop_string_is_kept_on_request(small):
    body = {"prompt": "a", "stop": "cd", "include_stop_str_in_output": True}
    with scripted(b"abcdef"):
        assert small.http.post(COMPLETE, json=body).json()["choices"][0]["text"] == "abcd"

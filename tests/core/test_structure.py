import json
import socket
import sys
from dataclasses import replace

import jsonschema
import pytest

from polyrail import Engine, RequestError, SamplingParams
from polyrail.core.sampling.structured_output import cost_check as trial
from polyrail.server.replies import ReplyParser
from polyrail.text.chat import TOOL_FORMATS, Chat
from tests.support import edit_json, random_ids, scripted
from tests.text import chinese_tokenizers
from tests.text.legacy_tokenizers import VOCAB_SIZE, WRITERS
from tests.text.tokenizers_for_tests import write_sentencepiece_style
from tests.tiny import BOS, EOS, write_tiny
from tests.tools import PERSON, QUESTION, TOOLS, WEATHER, naming

DRAWN = SamplingParams(json_schema=PERSON, temperature=1, seed=0, n=3, max_tokens=200)
NUMBER = {"type": "integer", "minimum": 1, "maximum": 99999}


def assert_valid(result, schema=PERSON):
    for output in result.outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), schema)


def test_a_real_model_gives_its_own_answer_in_the_schemas_shape(smol):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}, "visited": {"format": "date", "type": "string"}},
        "required": ["city", "visited"],
        "additionalProperties": False,
    }
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    greedy = SamplingParams(json_schema=schema, max_tokens=60)
    capital, people = smol.chat([question] * 2, [greedy, DRAWN])
    assert_valid(capital, schema)
    assert "Paris" in json.loads(capital.outputs[0].text)["city"]
    assert_valid(people)


VOCABULARIES = {
    "tokenizer.json with byte fallback": write_sentencepiece_style,
    **{family: WRITERS[family] for family in ("qwen", "chatglm3", "glm4", "baichuan")},
}


@pytest.mark.parametrize("write", VOCABULARIES.values(), ids=VOCABULARIES)
def test_each_kind_of_vocabulary_is_held_to_a_schema_and_to_a_call(tmp_path, write):
    write(
        write_tiny(tmp_path, tokenizer=False, vocab_size=VOCAB_SIZE, max_position_embeddings=2048)
    )
    with Engine(tmp_path) as engine:
        assert_valid(engine.chat([QUESTION], DRAWN)[0])
        if write not in (WRITERS["qwen"], WRITERS["baichuan"]):
            assert_calls(engine, Chat([QUESTION], tools=TOOLS, tool_choice="required"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("UnifiedTransformerTokenizer", chinese_tokenizers.write_plato_tokenizer),
        ("UNIMOTokenizer", chinese_tokenizers.write_unimo_tokenizer),
        ("CpmTokenizer", chinese_tokenizers.write_cpm_tokenizer),
    ],
)
def test_a_vocabulary_with_gaps_spells_what_it_can_and_refuses_the_rest(tmp_path, name, write):
    write(folder := write_tiny(tmp_path, tokenizer=False))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    with Engine(folder) as engine:
        year = {"const": 2024}
        assert_valid(engine.generate([5], replace(DRAWN, json_schema=year))[0], year)
        with pytest.raises(RequestError, match="vocabulary can spell"):
            engine.generate([5], replace(DRAWN, json_schema={"const": ["🐳"]}))


def assert_calls(engine, chat, **changes):
    [result] = engine.chat(chat, replace(DRAWN, **{"json_schema": None} | changes))
    replies = []
    for output in result.outputs:
        parser = ReplyParser(engine.tokenizer, chat, result.prompt_token_ids)
        replies.append(reply := parser.push(output.text, final=True))
        assert reply.tool_calls
        assert not reply.content or output.finish_reason == "length"
        for call in reply.tool_calls:
            schema = WEATHER["parameters"] if call.name == "weather" else {"maxProperties": 0}
            jsonschema.validate(json.loads(call.arguments), schema)
    return replies


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    with Engine(write_tiny(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)) as one:
        yield one


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_a_forced_call_is_one_that_the_parser_reads(roomy, tool_format):
    chat = Chat([QUESTION], tools=TOOLS, tool_choice="required", tool_format=tool_format)
    several = assert_calls(roomy, chat, logit_bias={EOS: -50, ord("]"): -50})
    assert all(len(reply.tool_calls) > 1 for reply in several) == (tool_format != "llama3")
    for one in assert_calls(roomy, replace(chat, parallel_tool_calls=False), logit_bias={EOS: -50}):
        assert len(one.tool_calls) == 1
    for one in assert_calls(roomy, replace(chat, tool_choice=naming("weather"))):
        assert [call.name for call in one.tool_calls] == ["weather"]


def test_with_tools_and_a_schema_a_reply_is_a_call_or_a_document(roomy):
    chat = Chat([QUESTION], tools=TOOLS, parallel_tool_calls=False)
    assert_calls(roomy, chat, json_schema=PERSON, logit_bias={ord("<"): 50})
    assert_valid(roomy.chat(chat, replace(DRAWN, logit_bias={ord("<"): -50}))[0])


@pytest.mark.parametrize(
    ("opened", "reasoning", "text", "allowed"),
    [
        ("", True, "<think>a < b</think>\n\nnull", True),
        ("", True, "null", True),
        ("", False, "<think>a</think>null", False),
        ("<think>\n", True, "a\n</think>null", True),
        ("<think>\n", True, "a</think>b</think>null", False),
        ("<think></think>", True, "<think>a</think>null", False),
    ],
)
def test_a_thought_may_come_before_the_document(roomy, opened, reasoning, text, allowed):
    chat = Chat([QUESTION, {"role": "assistant", "content": opened}], reasoning=reasoning)
    matcher = roomy.prepare(chat, SamplingParams(json_schema={"const": None})).choices[0].matcher
    ids = list(text.encode())
    assert (not any(matcher.banned(ids[:at])[token] for at, token in enumerate(ids))) == allowed
    assert matcher.is_complete(ids) == allowed


@pytest.mark.parametrize(
    ("options", "counted"),
    [
        ({"num_blocks": 30, "block_size": 16}, "preemptions"),
        ({"speculate": "ngram"}, "accepted_tokens"),
        ({"draft_model": None}, "accepted_tokens"),
    ],
    ids=["preempted", "lookup", "draft model"],
)
def test_load_and_speculation_change_nothing(tiny, tmp_path, options, counted):
    if "draft_model" in options:
        options = {"draft_model": write_tiny(tmp_path, seed=1)}
    schema = {"type": "array", "items": PERSON["$defs"]["pet"], "minItems": 9, "maxItems": 12}
    lists = replace(DRAWN, json_schema=schema, n=1, logprobs=1)
    params = [replace(DRAWN, n=2), lists, replace(lists, json_schema=None), replace(lists, seed=1)]
    prompts = [random_ids(70, seed) for seed in range(4)]
    with Engine(tiny, block_size=16) as plain:
        alone = [plain.generate(*request)[0] for request in zip(prompts, params, strict=True)]
    with Engine(tiny, **{"block_size": 16} | options) as engine:
        assert engine.generate(prompts, params) == alone
        assert engine.generate(prompts[1], lists) == [alone[1]]
        assert getattr(engine.stats(), counted) > 0
    assert_valid(alone[0])
    assert_valid(alone[1], schema)
    assert alone[0].outputs[0] != alone[0].outputs[1]


def test_an_output_ends_only_where_its_document_can(engine):
    def output(schema, **fields):
        eager = SamplingParams(json_schema=schema, logit_bias={EOS: 50}, **fields)
        return engine.generate("a", eager)[0].outputs[0]

    assert output({"const": [1]}).token_ids == list(b"[1]")
    assert output(NUMBER).token_ids[1:] == [EOS]
    assert output(NUMBER, min_tokens=3).token_ids[3:] == [EOS]
    for whole in output(NUMBER, min_tokens=9), output(NUMBER, ignore_eos=True):
        assert (len(whole.text), whole.finish_reason) == (5, "stop")
    assert output({"const": [1]}, max_tokens=2).finish_reason == "length"


def test_log_probabilities_are_the_models_own(engine):
    [held] = engine.generate("a", SamplingParams(json_schema={"const": 7}, logprobs=0))
    with scripted([0]):
        [scored] = engine.generate("a7", SamplingParams(max_tokens=1, prompt_logprobs=True))
    assert held.outputs[0].token_logprobs == pytest.approx(scored.prompt_logprobs[1:])


def test_a_checkpoints_search_and_bans_yield_to_a_schema(tmp_path):
    defaults = {"num_beams": 4, "no_repeat_ngram_size": 2, "min_length": 90}
    forced = {"forced_bos_token_id": BOS, "forced_eos_token_id": EOS}
    edit_json(write_tiny(tmp_path) / "generation_config.json", **defaults, **forced)
    with Engine(tmp_path) as engine:
        params = SamplingParams(json_schema={"const": "aaa"}, max_tokens=6)
        assert engine.generate("a", params)[0].outputs[0].token_ids == [BOS, *b'"aaa"']


def chained(length):
    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": [PERSON]}, "must be an object"),
        ({"json_schema": {"const": "a" * 10**5}}, "100,000 characters"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "nested more than 64"),
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"type": "string", "pattern": "(a"}}, "unclosed group"),
        ({"json_schema": None, "regex": "(?=a)"}, "regex cannot be enforced.*look-around"),
        ({"json_schema": None, "grammar": "root ::= missing"}, "nor GBNF"),
        ({"json_schema": None, "grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"json_schema": None, "choices": []}, "choices is empty"),
        ({"json_schema": None, "choices": ["\ud800"]}, "lone surrogate"),
        ({"regex": "a"}, "json_schema and regex each describe"),
        ({"allowed_token_ids": [10**6]}, "must be in the vocabulary"),
        ({"bad_words": ["a" * 201]}, "200 characters"),
        ({"json_schema": NUMBER | {"maximum": 0}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "allows nothing"),
        ({"json_schema": chained(1900)}, "chains of references"),
        ({"num_beams": 2}, "beam search"),
        ({"forced_prefix": "{"}, "forced_prefix"),
        ({"forced_eos_token_id": EOS}, "forced_eos_token_id"),
        ({"forced_bos_token_id": 97}, "forced first token"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_intake(roomy, fields, complaint):
    with pytest.raises(RequestError, match=complaint) as caught:
        roomy.prepare("a", SamplingParams(**{"json_schema": PERSON} | fields))
    assert "\n" not in str(caught.value)


def test_a_long_schema_compiles_unless_it_takes_too_long(roomy, monkeypatch):
    roomy.prepare("a", SamplingParams(json_schema=chained(100)))
    monkeypatch.setattr(trial, "SECONDS", 0.001)  # less than a process takes to start
    slow = {"anyOf": [{"maxLength": length} for length in range(4000)]}
    with pytest.raises(RequestError, match="seconds to compile"):
        roomy.prepare("a", SamplingParams(json_schema=slow))


def test_no_schema_is_fetched(roomy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"
        remote = {"properties": {"a": {"$ref": address}}}
        with pytest.raises(RequestError, match="never fetched"):
            SamplingParams(json_schema=remote)
        tools = [{"function": {"name": "a", "parameters": remote}}]
        with pytest.raises(RequestError, match="never fetched"):
            roomy.chat(Chat([QUESTION], tools=tools, tool_choice="required"))
        roomy.prepare("a", SamplingParams(json_schema={"$schema": address, "$id": address}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_only_a_structured_request_needs_llguidance(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert engine.chat(Chat([QUESTION], tools=TOOLS[1:]), SamplingParams(max_tokens=2))
    with pytest.raises(RequestError, match="pip install llguidance"):
        engine.generate("a", DRAWN)

"""Regexes, choices, grammars, bans and a thought's budget, on a model whose weights are random."""

import re
from dataclasses import replace
from unittest import mock

import pytest

from polyrail import Chat, Engine, ReplyParser, RequestError, SamplingParams
from polyrail.core.sampling.structured_output import compiler
from tests.tiny import EOS, write_tiny
from tests.tools import PERSON, QUESTION

DRAWN = SamplingParams(temperature=1, seed=0, n=6, max_tokens=60)
GBNF = 'root ::= "(" root ")" | [0-9] [0-9]? # A comment.\n'
LARK = 'start: "(" start ")" | NUMBER\nNUMBER: /[0-9]{1,2}/\n'


def texts(engine, prompt="a", **fields):
    return [one.text for one in engine.generate(prompt, replace(DRAWN, **fields))[0].outputs]


def test_a_regex_matches_the_whole_output(engine):
    pattern = r"^[a-c]{2,5}/[0-9]\.(é|\n)$"
    assert all(re.fullmatch(pattern, text) for text in texts(engine, regex=pattern))


def test_choices_are_plain_text_and_one_may_start_another(engine):
    choices = ["a", "a.*", '"b"\n', "鲸"]
    assert set(texts(engine, choices=choices, n=60, temperature=100)) == set(choices)


@pytest.mark.parametrize("grammar", [GBNF, LARK], ids=["GBNF", "Lark"])
def test_a_grammar_may_be_recursive(engine, grammar):
    outputs = texts(engine, grammar=grammar, logit_bias={ord("("): 2}, temperature=3)
    found = [re.fullmatch(r"(\(*)[0-9]{1,2}(\)*)", text) for text in outputs]
    assert all(len(one[1]) == len(one[2]) for one in found)
    assert any(one[1] for one in found)


def test_a_real_model_picks_its_own_answer_among_the_choices(smol):
    question = [{"role": "user", "content": "Name the capital of France, in one word."}]
    [result] = smol.chat(question, SamplingParams(choices=["Berlin", "Paris", "Rome"]))
    assert result.outputs[0].text == "Paris"


@pytest.mark.parametrize("beams", [None, 6])
def test_only_allowed_tokens_are_chosen_and_no_bad_word_is_spelt(engine, beams):
    fields = {"allowed_token_ids": list(b"abc"), "num_beams": beams, "repetition_penalty": 2}
    free = "|".join(texts(engine, **fields))
    assert set(free) <= set("abc|")
    words = [free[3:5], free[10:13]]
    held = "|".join(texts(engine, **fields, bad_words=words))
    assert len(held) == len(free)
    assert not any(word in held for word in words)


def test_a_bad_word_cannot_be_reached_through_other_tokens(smol):
    prompt, greedy = "The capital of France is", {"temperature": 0, "n": 1, "max_tokens": 8}
    assert "Paris" in texts(smol, prompt, **greedy)[0]
    assert "Paris" not in texts(smol, prompt, **greedy, bad_words=["Paris"])[0]
    ids = [smol.tokenizer.encode_plain(piece)[0] for piece in (" Par", "is", "ish", "k")]
    [ban] = smol.prepare(prompt, SamplingParams(bad_words=["Paris"])).params.token_masks
    assert ban(ids[:1])[ids].tolist() == [False, True, True, False]


def test_bans_and_a_regex_hold_together_and_under_speculation(tiny, engine):
    fields = {"regex": "(ab|ba|c){20}", "bad_words": ["cc", "bac"], "n": 1}
    [text] = texts(engine, "abba" * 9, **fields)
    assert re.fullmatch(fields["regex"], text)
    assert not any(word in text for word in fields["bad_words"])
    with Engine(tiny, speculate="ngram") as drafting:
        assert texts(drafting, "abba" * 9, **fields) == [text]
        assert drafting.stats().drafted_tokens


def test_a_thought_is_closed_at_its_budget(engine):
    def reply(opening, **fields):
        turns = [QUESTION, {"role": "assistant", "content": opening}]
        chat = Chat(turns, reasoning=True, reasoning_budget=5)
        [result] = engine.chat(chat, SamplingParams(max_tokens=20, **fields))
        parser = ReplyParser(engine.tokenizer, chat, result.prompt_token_ids)
        return parser.push(result.outputs[0].text, final=True)

    only_a = {"logit_bias": {ord("a"): 99}}
    assert (reply("<think>", **only_a).reasoning, reply("<think>", **only_a).content) == (
        "a" * 5,
        "a" * 7,
    )
    assert reply("<think>", **only_a, choices=["no"]).content == "no"
    assert reply("<think></think>", **only_a).content == reply("So", **only_a).content == "a" * 20


def test_a_schema_is_compiled_once_for_all_prompts_and_requests(engine):
    with mock.patch.object(compiler, "ReplyGrammar", wraps=compiler.ReplyGrammar) as written:
        for _ in range(2):
            engine.generate(["a", "b", "c"], SamplingParams(json_schema=PERSON, max_tokens=1))
    assert written.call_count == 1


def test_a_model_without_a_tokenizer_takes_allowed_ids_but_not_words(tmp_path):
    with Engine(write_tiny(tmp_path, tokenizer=False)) as engine:
        [result] = engine.generate([5], SamplingParams(allowed_token_ids=[EOS]))
        assert result.outputs[0].token_ids == [EOS]
        with pytest.raises(RequestError, match="bad_words needs a tokenizer"):
            engine.generate([5], SamplingParams(bad_words=["a"]))

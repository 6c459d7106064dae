"""How a request's options meet the checkpoint's, and what is refused."""

import math

import numpy as np
import pytest

from polyrail import Engine, ModelError, RequestError, SamplingParams
from polyrail.models.prompt_inputs import PromptInputs, listed
from tests.internals import runner_of
from tests.support import edit_json
from tests.text.tokenizers_for_tests import write_sentencepiece_style
from tests.tiny import EOS, write_tiny

SEARCHING = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True}
GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.5}
BEAM_SAMPLING = {"num_beams": 3, "do_sample": True, "temperature": 0.6, "top_k": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("defaults"))


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        (SEARCHING, {}, SEARCHING),
        (SEARCHING, {"temperature": 0}, SEARCHING),
        (SEARCHING, {"top_k": 5}, {"num_beams": 4, "top_k": None}),
        (SEARCHING, {"temperature": 0.7, "top_p": 0.9, "n": 6}, {"num_beams": 1, "top_p": 0.9}),
        (SEARCHING, {"num_beams": 1}, {"num_beams": 1, "temperature": 0}),
        (SEARCHING, {"temperature": 0.7, "length_penalty": 1}, {"num_beams": 4}),
        (SEARCHING, {"n": 6}, {"num_beams": 6}),
        (SEARCHING, {"num_beam_groups": 3, "diversity_rate": 1}, {"num_beams": 6}),
        (GROUPS, {}, {"num_beam_groups": 2, "diversity_rate": 0.5}),
        (GROUPS, {"num_beams": 3}, {"num_beam_groups": 1, "diversity_rate": None}),
        (GROUPS, {"diversity_rate": 0}, {"num_beam_groups": 1}),
        (GROUPS, {"n": 5}, {"num_beams": 6, "num_beam_groups": 2}),
        (GROUPS, {"temperature": 1}, {"num_beams": 1, "diversity_rate": None}),
        (BEAM_SAMPLING, {}, {"num_beams": 3, "temperature": None, "top_k": None}),
        (BEAM_SAMPLING, {"top_p": 0.5}, {"num_beams": 1, "temperature": 0.6, "top_k": 5}),
        ({"forced_eos_token_id": [7]}, {}, {"forced_eos_token_id": 7}),
        ({"forced_eos_token_id": 7}, {"forced_eos_token_id": -1}, {"forced_eos_token_id": None}),
        ({"forced_bos_token_id": 7}, {}, {"forced_bos_token_id": None}),  # the prompt is its start
    ],
    ids=str,
)
def test_a_default_yields_to_the_request(folder, stored, asked, expected):
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / "generation_config.json", **stored)
    with Engine(folder) as engine:
        params = engine.prepare("Hi", SamplingParams(**asked)).params.asked
    assert {name: getattr(params, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_beams": 0}, "num_beams must be"),
        ({"num_beams": 2, "n": 3}, "must not exceed num_beams"),
        ({"num_beams": 4, "num_beam_groups": 3}, "must divide"),
        ({"num_beams": 4, "num_beam_groups": 2}, "diversity_rate above 0"),
        ({"num_beams": 2, "top_p": 0.5}, "does not sample"),
        ({"diversity_rate": 1}, "need a num_beams"),
        ({"num_beams": 2, "diversity_rate": -1}, "diversity_rate must be"),
        ({"length_penalty": math.nan}, "length_penalty must be"),
        ({"length_penalty_form": "gmnt"}, "gnmt"),
        ({"early_stopping": 1}, "never"),
        ({"forced_bos_token_id": 320}, "outside the vocabulary"),
        ({"forced_prefix": [1, 320]}, "outside the vocabulary"),
        ({"forced_prefix": [1.5]}, "forced_prefix must be"),
        ({"forced_prefix": "four", "max_tokens": 3}, "takes 4 tokens"),
        ({"target_language": "fr_XX", "forced_bos_token_id": 3}, "Give one"),
        ({"target_language": "fr_XX"}, "translation models"),
        ({"num_beams": 7}, "at most 6 sequences"),
        ({"num_beams": 5, "max_tokens": 15}, "cannot hold 5 beams of 15 tokens"),
        ({"num_beams": 2, "logit_bias": dict.fromkeys(range(320), -math.inf)}, "all are banned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tiny, options, complaint):
    with Engine(tiny, num_blocks=8, block_size=16, max_batch_size=6) as engine:
        with pytest.raises(RequestError, match=complaint):
            engine.generate("Hi", SamplingParams(**options))
        assert engine.stats().free_blocks == 8


def test_a_search_with_no_limit_ends_as_in_a_large_cache_or_fails(tiny, engine):
    ending = SamplingParams(num_beams=4, min_tokens=5, logit_bias={EOS: 9}, early_stopping=True)
    with Engine(tiny, num_blocks=9, block_size=8) as small:
        found, expected = (one.generate("x" * 10, ending)[0].outputs[0] for one in (small, engine))
        assert (found.token_ids, found.finish_reason) == (expected.token_ids, "stop")
        with pytest.raises(RequestError, match=f"not over after {8 + 2 * 8 - 10} tokens"):
            small.generate("x" * 10, SamplingParams(num_beams=4, ignore_eos=True))
        assert small.stats().free_blocks == 9


def test_an_output_that_the_cache_cuts_short_does_not_pass_for_complete(tiny):
    params = SamplingParams(max_tokens=50, min_tokens=50, forced_eos_token_id=EOS)
    with Engine(tiny, num_blocks=2, block_size=8) as engine:
        (output,) = engine.generate("Hi", params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (14, "length")


def test_a_layout_that_fills_the_context_is_refused(engine, monkeypatch):
    filled = PromptInputs([1] * engine.max_length)
    monkeypatch.setattr(runner_of(engine).model, "layout", lambda *_: filled)
    with pytest.raises(RequestError, match="no room"):
        engine.generate("Hi")


def test_a_family_lays_out_only_real_prompts(engine, monkeypatch):
    def layout(ids, _):
        return PromptInputs(ids, marks={"after_separator": listed([ids.index(7)])})

    monkeypatch.setattr(runner_of(engine).model, "layout", layout)
    assert len(engine.generate([5, 7, 6], SamplingParams(max_tokens=3))[0].outputs) == 1


def test_truncate_makes_room_for_every_beam(tiny):
    options = {"num_beams": 4, "ignore_eos": True}
    with Engine(tiny, num_blocks=9, block_size=8) as engine:
        params = SamplingParams(**options, max_tokens=9, truncate="left")
        (result,) = engine.generate("x" * 60, params)
        assert result.truncated
        assert len(result.outputs[0].token_ids) == 9


@pytest.mark.parametrize("strategy", [{}, {"temperature": 1, "n": 2}, {"num_beams": 3, "n": 2}])
def test_forced_tokens_overrule_bans_with_every_strategy(engine, strategy):
    forced = {"forced_bos_token_id": ord(">"), "forced_eos_token_id": ord(".")}
    params = SamplingParams(
        max_tokens=7,
        ignore_eos=True,
        forced_prefix="ooo",
        no_repeat_ngram_size=1,
        **forced,
        **strategy,
    )
    (result,) = engine.generate("Hello", params)
    assert len(result.outputs) == params.n
    for output in result.outputs:
        assert output.text.startswith(">ooo")
        assert output.token_ids[6:] == [ord(".")]


@pytest.mark.parametrize("strategy", [{}, {"temperature": 1}, {"num_beams": 3}])
def test_a_models_own_bans_hold_with_every_strategy(engine, strategy):
    runner_of(engine).model.banned_tokens = (7,)
    params = SamplingParams(max_tokens=4, logit_bias={7: 200, 8: 100}, **strategy)
    assert engine.generate("Hi", params)[0].outputs[0].token_ids == [8] * 4


def test_a_forced_prefix_gains_no_space_from_its_tokenizer(tmp_path):
    write_sentencepiece_style(write_tiny(tmp_path, vocab_size=400, tokenizer=False))
    with Engine(tmp_path) as engine:
        for prefix in (", blue", " is blue", "s"):
            (result,) = engine.generate(
                "The sky", SamplingParams(forced_prefix=prefix, max_tokens=9)
            )
            assert result.outputs[0].text.startswith(prefix)


def test_numpy_numbers_serve_as_plain_ones(engine):
    plain = {"num_beams": 2, "max_tokens": 3, "logprobs": 1, "diversity_rate": 0.5}
    drawn = {name: np.array(value)[()] for name, value in plain.items()}
    results = engine.generate(["Hi"] * 2, [SamplingParams(**drawn), SamplingParams(**plain)])
    assert results[0] == results[1]


def test_there_are_no_more_outputs_than_the_rules_allow(engine):
    params = SamplingParams(num_beams=3, n=3, max_tokens=2, forced_prefix="ab")
    assert [output.text for output in engine.generate("Hi", params)[0].outputs] == ["ab"]


@pytest.mark.parametrize(
    "stored", [{"num_beams": 0}, {"bad_words_ids": [3]}, {"suppress_tokens": "a"}]
)
def test_a_bad_default_names_its_file(folder, stored):
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / "generation_config.json", **stored)
    with pytest.raises(ModelError, match=rf"generation_config\.json: {next(iter(stored))}"):
        Engine(folder)

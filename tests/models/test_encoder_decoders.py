"""BART, mBART and T5 beside transformers', and what their requests may be."""

from unittest import mock

import pytest

from polyrail import Engine, ModelError, RequestError, SamplingParams
from tests.internals import loop_of
from tests.searching import (
    assert_outputs,
    generated_by,
    logits_after,
    seq2seq_oracle,
    write_encoder_decoder,
)
from tests.support import edit_json, random_ids
from tests.text.mbart_tokenizers import VOCAB_SIZE, write_mbart_tokenizer

FLAN = "google/flan-t5-small"
UNTIED = {"tie_word_embeddings": False, "own_head": True}
VARIANTS = {
    "bart": ("bart", {}),
    "bart-untied-relu": ("bart", {**UNTIED, "activation_function": "relu"}),
    "mbart": ("mbart", {"scale_embedding": True}),
    "t5": ("t5", {}),
    "t5-untied-gated": ("t5", {**UNTIED, "feed_forward_proj": "gated-gelu"}),
}
SHORT = SamplingParams(max_tokens=4, ignore_eos=True)


def source(length):
    return random_ids(length, length, 24)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    write_encoder_decoder(folder := tmp_path_factory.mktemp("bart"), "bart")
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models_equal_transformers(tmp_path, name):
    """Sources and outputs are both longer than the 12 tokens that T5's buckets tell apart."""
    family, config = VARIANTS[name]
    model = write_encoder_decoder(tmp_path, family, **config)
    sources = [source(length) for length in (1, 17, 64)]
    greedy = {"max_tokens": 20, "min_tokens": 18, "no_repeat_ngram_size": 2}
    beams = {"max_tokens": 8, "num_beams": 3, "n": 3}
    jobs = [(ids, options) for ids in sources for options in (greedy, beams)]
    # transformers' cache cannot serve a T5 whose decoder is the deeper side.
    expected = [generated_by(model, ids, **options, use_cache=False) for ids, options in jobs]
    params = [SamplingParams(**options, logprobs=0) for _, options in jobs]
    for ops in ("auto", "reference"):
        with Engine(tmp_path, ops=ops, max_model_len=64) as engine:
            results = engine.generate([ids for ids, _ in jobs], params)
        for result, theirs in zip(results, expected, strict=True):
            assert_outputs(result, theirs)
            ids = result.outputs[0].token_ids
            rows = logits_after(model, result.prompt_token_ids, ids[:-1]).log_softmax(-1)
            own = rows[range(len(ids)), ids].tolist()
            assert result.outputs[0].token_logprobs == pytest.approx(own, abs=1e-4)


def test_real_flan_t5_alone_and_ragged():
    prompts = ["Translate to German: The house is small.", "What colour is the sky on a clear day?"]
    options, model = {"num_beams": 3, "n": 2, "max_tokens": 10}, seq2seq_oracle(FLAN)
    with Engine(FLAN, dtype="float32") as engine:
        results = engine.generate(prompts, SamplingParams(**options))
        assert engine.generate(prompts[0], SamplingParams(**options)) == results[:1]
    for result in results:
        assert_outputs(result, generated_by(model, result.prompt_token_ids, **options))
    assert results[0].outputs[0].text.startswith("Das Haus")


@pytest.mark.parametrize("start", [2, None])
def test_mbart_takes_its_languages(tmp_path, start):
    """mBART-50 starts from EOS and is forced to name the language. mBART-25 starts from it."""
    model = write_encoder_decoder(
        tmp_path, "mbart", vocab_size=VOCAB_SIZE, decoder_start_token_id=start
    )
    tokenizer = write_mbart_tokenizer(tmp_path, "MBart50Tokenizer" if start else "MBartTokenizer")
    tokenizer.src_lang, french = "de_DE", tokenizer.convert_tokens_to_ids("fr_XX")
    options = {"num_beams": 3, "max_tokens": 6}
    with Engine(tmp_path) as engine:
        params = SamplingParams(**options, source_language="de_DE", target_language="fr_XX")
        (result,) = engine.generate("the sky", params)
        with pytest.raises(RequestError, match="fr_XX"):
            engine.generate("the sky", SamplingParams(target_language="fr_FR"))
        with pytest.raises(RequestError, match="plain text"):
            engine.generate([5, 6], params)
        if start is None:
            with pytest.raises(RequestError, match="Set target_language"):
                engine.generate("the sky")
    assert result.prompt_token_ids == tokenizer("the sky").input_ids
    options["forced_bos_token_id" if start else "decoder_start_token_id"] = french
    assert_outputs(result, generated_by(model, result.prompt_token_ids, **options))
    assert "fr_XX" not in result.outputs[0].text


def test_the_encoder_runs_once_and_its_blocks_are_shared(bart):
    with Engine(bart, block_size=8, prefix_caching=False) as engine:
        loop = loop_of(engine)
        encoder = loop.executor.runner.model.encoder
        loop.submit(
            loop.prepare(source(40), SamplingParams(num_beams=4, min_tokens=6, max_tokens=7))
        )
        taken = []
        with mock.patch.object(encoder, "forward", wraps=encoder.forward) as forward:
            while loop.busy:
                loop.step()
                taken.append(loop.stats().total_blocks - loop.stats().free_blocks)
    assert forward.call_count == 1
    assert (taken[0], taken[-1]) == (5 + 1, 0)
    assert max(taken) <= 5 + 4


def test_a_source_and_an_output_each_have_the_whole_context(bart):
    with Engine(bart) as engine:
        (result,) = engine.generate(source(64), SamplingParams(ignore_eos=True))
        assert len(result.outputs[0].token_ids) == 63
        with pytest.raises(RequestError, match=r"65 tokens, and the context .* a source of 64"):
            engine.generate(source(65), SHORT)
        for length, cut in [(64, False), (65, True)]:
            (result,) = engine.generate(source(length), SamplingParams(truncate="right"))
            assert (result.prompt_token_ids, result.truncated) == (source(length)[:64], cut)


def test_a_source_counts_against_the_cache(bart):
    with Engine(bart, num_blocks=6, block_size=8) as engine:
        (result,) = engine.generate(source(40), SamplingParams(ignore_eos=True))
        assert len(result.outputs[0].token_ids) == 7
        with pytest.raises(RequestError, match="the KV cache holds a source of 40"):
            engine.generate(source(41), SHORT)
        options = {"num_beams": 2, "max_tokens": 10, "ignore_eos": True}
        with pytest.raises(RequestError, match="cannot hold 2 beams"):
            engine.generate(source(17), SamplingParams(**options))
        (result,) = engine.generate(source(41), SamplingParams(**options, truncate="left"))
        assert result.prompt_token_ids == source(41)[-16:]
        assert len(result.outputs[0].token_ids) == 10


def test_a_source_has_no_logprobs(bart):
    with Engine(bart) as engine, pytest.raises(RequestError, match="prompt_logprobs"):
        engine.generate(source(4), SamplingParams(prompt_logprobs=True))


def test_a_start_token_outside_the_vocabulary_is_refused(tmp_path):
    write_encoder_decoder(tmp_path, "t5")
    edit_json(tmp_path / "generation_config.json", decoder_start_token_id=99)
    with Engine(tmp_path) as engine, pytest.raises(RequestError, match="decoder_start_token_id"):
        engine.generate(source(4), SHORT)
    edit_json(tmp_path / "config.json", decoder_start_token_id="0")
    with pytest.raises(ModelError, match="decoder_start_token_id must be a token id"):
        Engine(tmp_path)

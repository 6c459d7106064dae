"""Beam search beside transformers', and beside a plain search where transformers has none."""

import random
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest

from polyrail import Engine, RequestError, SamplingParams
from tests.internals import graphs_of, is_idle
from tests.models.prefix_models import write_prefix_model
from tests.searching import assert_outputs, generated_by, logits_after, write_encoder_decoder
from tests.support import edit_json, oracle, random_ids
from tests.tiny import GPT2, write_tiny

VOCABULARY = 24


@pytest.fixture(scope="module", params=["llama", "bart"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "bart":
        model = write_encoder_decoder(folder, "bart", forced_eos_token_id=None)
    else:
        model = oracle(write_tiny(folder, vocab_size=VOCABULARY, tokenizer=False))
    with Engine(folder, block_size=4) as engine:
        eos = model.generation_config.eos_token_id
        yield SimpleNamespace(engine=engine, model=model, eos=eos, folder=folder)


def prompt_of(seed):
    return random_ids(1 + seed % 9, seed, VOCABULARY)


def drawn_options(seed, pair):
    pick = random.Random(seed).choice
    beams = pick([1, 2, 3, 4, 6])
    options = {
        "max_tokens": pick([5, 9, 14]),
        "min_tokens": pick([0, 0, 3]),
        "repetition_penalty": pick([1.0, 1.0, 1.4, 0.8]),
        "no_repeat_ngram_size": pick([0, 0, 2, 3]),
        "forced_eos_token_id": pick([None, None, pair.eos]),
        "num_beams": beams,
    }
    if pair.model.config.is_encoder_decoder:
        options["forced_bos_token_id"] = pick([None, 5])
    if beams > 1:
        options["n"] = pick([1, beams, beams])
        options["length_penalty"] = pick([1.0, 0.0, 2.0, 0.6, -0.5])
        options["early_stopping"] = pick([True, False, "never"])
    return options, pick([[], [7], [3, 11, 16]]), pick([0.0, 1.5, 3.0])


def test_a_sweep_of_options_in_one_batch_equals_transformers(pair):
    cases = [(prompt_of(seed), *drawn_options(seed, pair)) for seed in range(60)]
    params = [
        SamplingParams(**options, stop_token_ids=stops, logit_bias={pair.eos: bias})
        for _, options, stops, bias in cases
    ]
    results = pair.engine.generate([case[0] for case in cases], params)
    for (prompt, options, stops, bias), result in zip(cases, results, strict=True):
        theirs = {"eos_token_id": [pair.eos, *stops], "sequence_bias": [[[pair.eos], bias]]}
        assert_outputs(result, generated_by(pair.model, prompt, **options, **theirs), options)
    reasons = Counter(output.finish_reason for result in results for output in result.outputs)
    assert min(reasons["stop"], reasons["length"]) > 5


def test_real_gpt2_alone_and_ragged(gpt2):
    prompts = ["Beam search is", "The three largest cities of the old world, in order of age, are"]
    options = {"num_beams": 4, "n": 2, "max_tokens": 8, "no_repeat_ngram_size": 2}
    results, model = gpt2.generate(prompts, SamplingParams(**options)), oracle(GPT2)
    for prompt, result in zip(prompts, results, strict=True):
        assert_outputs(result, generated_by(model, result.prompt_token_ids, **options))
        assert gpt2.generate(prompt, SamplingParams(**options)) == [result]
        assert result.outputs[0].text == gpt2.tokenizer.decode(result.outputs[0].token_ids)


def plain_search(model, prompt, params, ends):
    """Over the whole vocabulary, with no cache, and never giving up before `max_tokens`."""
    groups, rate = params.num_beam_groups or 1, params.diversity_rate or 0
    width, prefix = params.num_beams // groups, params.forced_prefix or ()

    @cache
    def after(ids):
        logits = logits_after(model, prompt, list(ids))[-1] / (params.temperature or 1)
        return logits.log_softmax(-1).tolist()

    def children(ids, total, used):
        if len(ids) < len(prefix):
            return [(total, total, (*ids, prefix[len(ids)]))]
        scores = [
            value - (params.frequency_penalty or 0) * ids.count(token)
            for token, value in enumerate(after(ids))
        ]
        found = []
        for rank, token in enumerate(sorted(range(len(scores)), key=lambda t: -scores[t])):
            new = total + scores[token] - (rate * used[token] if groups > 1 else 0)
            found.append((new - (rate * rank if groups == 1 else 0), new, (*ids, token)))
        return found

    def score(ids, total):
        if params.length_penalty_form == "gnmt":
            return total / ((5 + len(ids) - (ids[-1] == ends.token)) / 6) ** params.length_penalty
        return total / len(ids) ** params.length_penalty

    live, pools = [[((), 0)] for _ in range(groups)], [[] for _ in range(groups)]
    for length in range(1, params.max_tokens + 1):
        used = Counter()
        for group, pool in enumerate(pools):
            ranked = [child for beam in live[group] for child in children(*beam, used)]
            ranked = [(ids, total) for _, total, ids in sorted(ranked, reverse=True)]
            for ids, total in ranked[:width]:
                if ends(ids) or length == params.max_tokens:
                    pool.append((list(ids), score(ids, total)))
            live[group] = [beam for beam in ranked if not ends(beam[0])][:width]
            used.update(ids[-1] for ids, _ in live[group])
            if params.early_stopping is True and len(pool) >= width:
                live[group] = []
    kept = [one for pool in pools for one in sorted(pool, key=lambda one: -one[1])[:width]]
    return sorted(kept, key=lambda one: -one[1])[: params.n]


def ending_at(token, also=lambda ids: False):
    def ends(ids):
        return ids[-1] == token or also(ids)

    ends.token = token
    return ends


@pytest.mark.parametrize(
    "options",
    [
        {"diversity_rate": 3},
        {"diversity_rate": 2, "early_stopping": "never"},
        {"num_beam_groups": 2, "diversity_rate": 1.5},
        {"num_beam_groups": 4, "diversity_rate": 5, "forced_prefix": [4, 9]},
        {"length_penalty_form": "gnmt", "length_penalty": 1.7, "early_stopping": "never"},
        {"temperature": 0.4},
        {"frequency_penalty": 2, "forced_prefix": [6]},
    ],
    ids=lambda options: "-".join(options),
)
def test_what_transformers_lacks_equals_a_plain_search(pair, options):
    base = {"num_beams": 4, "n": 4, "max_tokens": 7, "length_penalty": 1, "early_stopping": True}
    params, prompts = SamplingParams(**base | options), [prompt_of(3), prompt_of(7)]
    results = pair.engine.generate(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        assert_outputs(result, plain_search(pair.model, prompt, params, ending_at(pair.eos)))
    assert results != pair.engine.generate(prompts, SamplingParams(**base))


def test_a_stop_string_finishes_a_beam_and_is_left_out(tmp_path):
    write_tiny(tmp_path, vocab_size=128)  # each token is a character of ASCII
    options = {"num_beams": 3, "n": 3, "max_tokens": 8, "length_penalty": 0}
    with Engine(tmp_path) as engine:
        (free,) = engine.generate("Hi", SamplingParams(**options))
        stop = free.outputs[0].text[2:4]
        params = SamplingParams(**options, stop=[stop])
        (result,) = engine.generate("Hi", params)
        deltas = list(engine.stream("Hi", params))
    ends = ending_at(127, lambda ids: stop.encode() in bytes(ids))
    assert_outputs(result, plain_search(oracle(tmp_path), list(b"Hi"), params, ends))
    stopped = [output for output in result.outputs if stop.encode() in bytes(output.token_ids)]
    assert stopped
    for output in stopped:
        assert (output.text + stop).encode() == bytes(output.token_ids)
        assert output.finish_reason == "stop"
    streamed = [(one.index, one.text, one.token_ids, one.score) for one in deltas]
    assert streamed == [(i, o.text, o.token_ids, o.score) for i, o in enumerate(result.outputs)]


def test_logprobs_are_the_models_own(pair):
    options = {"temperature": 0.5, "repetition_penalty": 2, "forced_prefix": [9, 9]}
    params = [
        SamplingParams(num_beams=beams, n=beams, max_tokens=6, logprobs=count, **options)
        for beams, count in [(3, 2), (2, 0), (1, 3)]
    ]
    prompt = prompt_of(5)
    for asked, result in zip(params, pair.engine.generate([prompt] * 3, params), strict=True):
        for output in result.outputs:
            ids = output.token_ids
            rows = logits_after(pair.model, prompt, ids[:-1]).log_softmax(-1)
            assert ids[:2] == [9, 9]
            own = rows[range(len(ids)), ids].tolist()
            assert output.token_logprobs == pytest.approx(own, abs=1e-4)
            for top, row in zip(output.top_logprobs, rows, strict=True):
                values, best = row.topk(asked.logprobs)
                assert list(top) == best.tolist()
                assert list(top.values()) == pytest.approx(values.tolist(), abs=1e-4)


LOAD = [
    SamplingParams(max_tokens=20, min_tokens=15, logprobs=1, seed=1, **options)
    for options in (
        {"num_beams": 4, "n": 4, "no_repeat_ngram_size": 2},
        {},
        {"num_beams": 4, "n": 2, "num_beam_groups": 2, "diversity_rate": 0.7},
        {"temperature": 1, "n": 2},
        {"num_beams": 3, "diversity_rate": 0.4, "temperature": 0.8, "stop_token_ids": [3, 4]},
        {"num_beams": 2, "forced_prefix": [5, 6, 7, 8, 9]},
    )
]


@pytest.mark.parametrize(
    "limits",
    [{}, {"num_blocks": 30}, {"num_blocks": 30, "max_batch_tokens": 9}, {"max_batch_size": 5}],
    ids=str,
)
def test_the_same_bits_alone_mixed_cached_and_preempted(pair, limits):
    prompts = [random_ids(9 + index, index, VOCABULARY) for index in range(len(LOAD))]
    alone = [pair.engine.generate(*job)[0] for job in zip(prompts, LOAD, strict=True)]
    with Engine(pair.folder, block_size=4, **limits) as engine:
        for _ in range(2):
            assert engine.generate(prompts, LOAD) == alone
        stats = engine.stats()
    assert stats.free_blocks == stats.total_blocks
    assert (stats.preemptions > 0) == ("num_blocks" in limits)
    if not limits and not pair.model.config.is_encoder_decoder:
        assert stats.prefix_hit_tokens > 0


def test_replayed_steps_give_the_same_bits(pair):
    prompts, params = [prompt_of(4), prompt_of(8)], LOAD[0]
    replayed = pair.engine.generate(prompts, params)
    assert 8 in graphs_of(pair.engine)
    with Engine(pair.folder, block_size=4, graphs=False) as engine:
        assert engine.generate(prompts, params) == replayed


def test_an_aborted_search_gives_its_blocks_back(pair):
    steps = pair.engine.run([request := pair.engine.prepare(prompt_of(8), LOAD[0])])
    for _ in range(5):
        next(steps)
    assert len(request.groups[0].sequences) == 4
    steps.close()
    assert is_idle(pair.engine)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_checkpoints_settings_apply_as_in_transformers(tmp_path, beams):
    model = write_encoder_decoder(tmp_path, "bart")
    prompt = prompt_of(6)
    settings = {"num_beams": beams, "max_length": 12, "min_length": 6, "forced_bos_token_id": 5}
    settings |= {"decoder_start_token_id": 8, "no_repeat_ngram_size": 1}
    if beams > 1:
        settings |= {"length_penalty": 2.0, "early_stopping": True}
    for ban in ("begin_suppress_tokens", "suppress_tokens", "bad_words_ids"):
        [(ids, _)] = generated_by(model, prompt, **settings)
        settings[ban] = [[ids[1]]] if ban == "bad_words_ids" else [ids[1]]
    edit_json(tmp_path / "generation_config.json", **settings)
    with Engine(tmp_path) as engine:
        assert_outputs(engine.generate(prompt)[0], generated_by(model, prompt, **settings))


def test_beams_of_a_bidirectional_prompt_survive_preemption(tmp_path):
    write_prefix_model(tmp_path, "plato-xl")
    prompts = [[1, *range(5, 5 + length), 2, 1] for length in (3, 10, 6)]
    params = SamplingParams(num_beams=3, n=3, max_tokens=12, min_tokens=10, logprobs=0)
    with Engine(tmp_path, block_size=4) as engine:
        alone = [engine.generate(prompt, params)[0] for prompt in prompts]
        with pytest.raises(RequestError, match="prompt_logprobs"):
            engine.generate(prompts[0], SamplingParams(prompt_logprobs=True))
    with Engine(tmp_path, block_size=4, num_blocks=16, max_batch_tokens=9) as engine:
        assert engine.generate(prompts, params) == alone
        assert engine.stats().preemptions > 0


def test_a_search_scores_its_prompt_too(engine):
    params = [SamplingParams(max_tokens=3, prompt_logprobs=True, num_beams=n) for n in (1, 3)]
    greedy, searched = engine.generate(["Hello"] * 2, params)
    assert len(searched.prompt_logprobs) == 5
    assert searched.prompt_logprobs == greedy.prompt_logprobs

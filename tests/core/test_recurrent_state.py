"""What the state cache keeps, and what it and a latent cache cost."""

import pytest

from polyrail import Engine, OptionError, SamplingParams
from tests.internals import loop_of, runner_of
from tests.support import random_ids
from tests.tiny import write_tiny

BLOCK = 16
OPTIONS = {"block_size": BLOCK, "max_batch_tokens": 48}
# Two DeltaNet layers, each with four heads of 16 x 24 and three inputs of 160 channels.
LEAST_STATE_BYTES = 2 * 4 * (4 * 16 * 24 + 3 * 160)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("qwen"), "qwen3_5_text")


def reply(engine, prompt, tokens=8):
    """Returns the output, and how many of the prompt's tokens were not computed."""
    before = engine.stats().prefix_hit_tokens
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=1)
    output = engine.generate(prompt, params)[0].outputs[0]
    return output, engine.stats().prefix_hit_tokens - before


@pytest.mark.parametrize("length", [96, 97, 107])
@pytest.mark.parametrize("repeats", ["the reply", "most of the reply", "most of the prompt"])
def test_a_second_turn_reuses_all_but_two_blocks_of_the_first(qwen, length, repeats):
    prompt = random_ids(length)
    with Engine(qwen, **OPTIONS) as engine, Engine(qwen, prefix_caching=False) as cold:
        first = prompt + reply(engine, prompt, 150)[0].token_ids
        kept = {"the reply": first, "most of the reply": first[:-5]}.get(repeats, prompt[:-5])
        second = kept + random_ids(20, seed=1)
        output, reused = reply(engine, second)
        assert reused > len(kept) - 2 * BLOCK
        assert output == reply(cold, second)[0]


def test_a_system_prompt_gets_a_snapshot_once_two_requests_have_shared_it(qwen):
    with Engine(qwen, **OPTIONS) as engine:
        prompts = [random_ids(70) + random_ids(200, seed) for seed in (1, 2, 3)]
        assert [reply(engine, prompt)[1] for prompt in prompts] == [0, 0, 64]


def test_a_long_output_does_not_evict_the_snapshots_of_others(qwen):
    with Engine(qwen, kv_cache_memory=500_000, **OPTIONS) as engine:
        assert runner_of(engine).cache_config.num_states < 400 // BLOCK
        reply(engine, prompt := random_ids(20))
        reply(engine, [1], tokens=400)
        assert reply(engine, prompt)[1] == BLOCK


def test_states_and_snapshots_stay_within_the_budget(qwen):
    with Engine(qwen, kv_cache_memory=(budget := 200_000), **OPTIONS) as engine:
        runner, params = runner_of(engine), SamplingParams(max_tokens=20, ignore_eos=True)
        results = engine.generate([random_ids(40, seed) for seed in range(12)], params)
        assert {len(result.outputs[0].token_ids) for result in results} == {20}
        tensors = [*runner.cache.unique_tensors.values(), *runner.states.tensors.values()]
        assert (
            0.9 * budget
            < sum(one.nbytes for one in tensors)
            == engine.info.kv_cache_bytes
            <= budget
        )
        assert runner.states.slot_bytes >= LEAST_STATE_BYTES
        assert not loop_of(engine).scheduler.cache.states.pool.ref_counts


def test_a_budget_without_room_for_two_states_is_refused(qwen):
    with pytest.raises(
        OptionError, match=r"at least one block and two recurrent states, \d+ bytes"
    ):
        Engine(qwen, kv_cache_memory=2 * LEAST_STATE_BYTES, **OPTIONS)


def test_a_model_without_attention_holds_no_kv(tmp_path):
    with Engine(write_tiny(tmp_path, "mamba2"), **OPTIONS) as engine:
        assert engine.info.kv_bytes_per_token == 0
        assert [reply(engine, random_ids(3000))[1] for _ in range(2)] == [0, 2992]


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_deepseek_v3_caches_576_values_a_token_and_layer(tmp_path, ops):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    with Engine(write_tiny(tmp_path, "deepseek_v3", **sizes), ops=ops, num_blocks=4) as engine:
        assert engine.info.kv_bytes_per_token == 2 * 576 * 4
        assert engine.info.kv_cache_bytes == 4 * engine.info.block_size * 2 * 576 * 4

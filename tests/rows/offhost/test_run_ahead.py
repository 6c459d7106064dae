"""The loop submits a step before it has read the tokens of the one before."""

from dataclasses import replace
from unittest import mock

import pytest

from polyrail import Engine, RequestError, SamplingParams
from polyrail.core.execution.buffers import BlockTableBuffer
from tests.internals import is_idle, runner_of
from tests.rows.offhost.test_engine import (
    BEAMS,
    GREEDY,
    PROMPTS,
    SAMPLED,
    SMALL,
    assert_alike,
    either_form,
    on_the_cpu,
)
from tests.support import random_ids
from tests.tiny import write_tiny

PENALISED = replace(SAMPLED, presence_penalty=0.5, frequency_penalty=0.3, n=2, forced_prefix=[9, 9])


def run_watched(engine, prompts, params):
    """Also gives the token ids of each step, as it was submitted."""
    runner = runner_of(engine)
    with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
        results = engine.generate(prompts, params)
    return results, [call.args[0].token_ids for call in forward.call_args_list]


@either_form
def test_sampled_tokens_and_penalty_counts_stay_on_the_device(tiny, device):
    with Engine(tiny, device=device, **SMALL) as engine:
        results, steps = run_watched(engine, PROMPTS[1:], [PENALISED, GREEDY])
    assert_alike(results, on_the_cpu(tiny, PROMPTS[1:], [PENALISED, GREEDY]))
    assert all(max(ids) < 0 for ids in steps[3:])
    assert len(steps) == 2 + GREEDY.max_tokens  # two before the fork, and none past the limit


@pytest.mark.parametrize("params", [BEAMS, replace(GREEDY, no_repeat_ngram_size=2)])
def test_a_request_whose_next_step_needs_its_token_is_waited_for(tiny, params):
    each = [replace(params, max_tokens=5), SAMPLED]
    with Engine(tiny, device="captured", **SMALL) as engine:
        results, steps = run_watched(engine, PROMPTS[1:], each)
    assert_alike(results, on_the_cpu(tiny, PROMPTS[1:], each))
    assert [min(ids) < 0 for ids in steps] == [False] * 6 + [True] * 8


def test_a_stop_discards_the_step_that_was_already_submitted(tiny):
    (whole,) = on_the_cpu(tiny, PROMPTS[1], GREEDY)
    params = [replace(GREEDY, stop_token_ids=[whole.outputs[0].token_ids[4]]), SAMPLED]
    with Engine(tiny, device="captured", block_size=3, **SMALL) as engine:
        for _ in range(2):  # the second time, from the prefix cache
            assert_alike(
                engine.generate(PROMPTS[1:], params), on_the_cpu(tiny, PROMPTS[1:], params)
            )
        assert is_idle(engine)


def test_a_row_with_no_token_fails_alone(tiny):
    impossible = SamplingParams(logit_bias=dict.fromkeys(range(320), -float("inf")))
    with Engine(tiny, device="captured", **SMALL) as engine:
        failing = engine.prepare(PROMPTS[0], replace(impossible, repetition_penalty=2))
        list(engine.run([failing, other := engine.prepare(PROMPTS[1], SAMPLED)]))
    with pytest.raises(RequestError, match="No token"):
        failing.result()
    assert_alike([other.result()], on_the_cpu(tiny, PROMPTS[1], SAMPLED))


@either_form
def test_sliding_windows_in_a_cramped_cache(tmp_path, device):
    write_tiny(tmp_path, "gemma3_text")
    prompts, params = [random_ids(n, n) for n in (50, 7, 30)], [GREEDY, PENALISED, SAMPLED]
    with Engine(
        tmp_path, device=device, num_blocks=14, block_size=4, max_batch_tokens=16
    ) as engine:
        assert_alike(engine.generate(prompts, params), on_the_cpu(tmp_path, prompts, params))
        assert engine.stats().preemptions > 0


def test_a_block_table_is_written_only_when_it_gains_a_block(tiny):
    write = BlockTableBuffer._write
    with (
        Engine(tiny, device="captured", block_size=8, **SMALL) as engine,
        mock.patch.object(BlockTableBuffer, "_write", autospec=True, side_effect=write) as spy,
    ):
        engine.generate([[1, 2], [3, 4]], replace(GREEDY, max_tokens=30))
    assert spy.call_count == 2 * 4

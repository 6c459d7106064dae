"""What a step costs in replays, waits and sorts, counted on the off-host device."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest

from polyrail import Engine
from polyrail.models.families.llama import Llama
from tests import offhost
from tests.internals import graphs_of, loop_of, runner_of
from tests.rows.offhost.conftest import Plain
from tests.rows.offhost.test_engine import GREEDY, PROMPTS, SAMPLED, SMALL, assert_alike, on_the_cpu
from tests.support import random_ids

UNEDITED = replace(SAMPLED, repetition_penalty=1)


def counts_of_each_step(engine, requests):
    """Replays, waits and sorts."""

    def totals():
        return offhost.runtime.replays, offhost.runtime.syncs, offhost.runtime.sorts

    seen = [totals(), *(totals() for _ in engine.run(requests))]
    return [tuple(b - a for a, b in zip(*pair, strict=True)) for pair in pairwise(seen)]


@pytest.mark.parametrize(
    ("params", "sorts", "is_sampled_in_graph"),
    [
        (GREEDY, 0, True),
        (replace(GREEDY, repetition_penalty=1.3), 0, False),
        (UNEDITED, 1, True),
        (SAMPLED, 1, False),
    ],
)
def test_a_decoding_step_is_one_replay_and_one_wait(tiny, params, sorts, is_sampled_in_graph):
    with Engine(tiny, device="captured", **SMALL) as engine:
        requests = [engine.prepare(prompt, params) for prompt in PROMPTS]
        with mock.patch.object(Llama, "logits", autospec=True, side_effect=Llama.logits) as head:
            sampler = loop_of(engine).executor.sampler
            with mock.patch.object(sampler, "_draw", wraps=sampler._draw) as draw:
                counts = counts_of_each_step(engine, requests)
    assert set(counts[1:-1]) == {(1, 1, sorts)}
    assert head.call_count == 2  # a warm-up and a capture
    assert (draw.call_count == 1) == is_sampled_in_graph
    assert_alike([request.result() for request in requests], on_the_cpu(tiny, params=params))


def test_steps_with_prompts_share_a_graph_however_their_rows_divide(tiny):
    batches = [[random_ids(n, n) for n in lengths] for lengths in ((16,), (2, 3, 4), (1, 11))]
    params = replace(GREEDY, max_tokens=1, prompt_logprobs=True)
    expected = [on_the_cpu(tiny, prompts, params) for prompts in batches]
    with (
        Engine(tiny, device="captured", prefix_caching=False, **SMALL) as engine,
        mock.patch.object(Llama, "forward", autospec=True, side_effect=Llama.forward) as forward,
    ):
        for prompts, results in zip(batches, expected, strict=True):
            assert_alike(engine.generate(prompts, params), results)
    assert forward.call_count == 2  # a warm-up and a capture


def test_a_family_that_reads_the_metadata_itself_is_not_captured_piecewise(tiny, caplog):
    own = Llama.input_to_first_block

    def scaled_by_count(model, embedded, batch):
        return own(model, embedded * (batch.rows.lengths > 0).float().mean(), batch)

    with (
        mock.patch.object(Llama, "input_to_first_block", scaled_by_count),
        Engine(tiny, device="captured", **SMALL) as engine,
    ):
        assert_alike(engine.generate(PROMPTS, GREEDY), on_the_cpu(tiny, params=GREEDY))
        assert list(graphs_of(engine)) == [4]
        assert not runner_of(engine).graphs.by_kind["piecewise"]
    assert caplog.text.count("Llama reads attention metadata outside attention") == 1


def test_past_the_limit_of_segments_a_step_is_padded_to_a_size_that_has_a_graph(tiny, runtime):
    params = [replace(GREEDY, max_tokens=count) for count in (12, 6, 3)]
    limit = mock.patch.object(Plain, "max_graph_segments", 7)  # each graph has three
    with limit, Engine(tiny, device="plain", **SMALL) as engine:
        captures = runtime.captures
        requests = list(map(engine.prepare, PROMPTS, params))
        counts = counts_of_each_step(engine, requests)
        assert (sorted(graphs_of(engine)), runtime.captures - captures) == ([4, 64], 6)
    assert counts[-2][0] == 3
    assert_alike([request.result() for request in requests], on_the_cpu(tiny, params=params))

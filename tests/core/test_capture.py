from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest import mock

import pytest
import torch

from polyrail import Engine, SamplingParams, ops
from polyrail.core.execution.graphs import MAX_GRAPHS
from polyrail.devices.cpu import kernels, matmuls
from polyrail.devices.cpu.native import Native
from polyrail.models.families.llama import Llama
from tests.internals import graphs_of
from tests.support import random_ids

PROMPTS = [random_ids(length, length) for length in (3, 20, 40)]
PARAMS = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=1) for n in (40, 10, 25)]


def generate_counting_passes(engine):
    with mock.patch.object(Llama, "forward", autospec=True, side_effect=Llama.forward) as forward:
        return engine.generate(PROMPTS, PARAMS), forward.call_count


@pytest.mark.parametrize(
    "declines", [None, kernels.Attention, kernels.Rope, kernels.Norm, matmuls.Linear]
)
def test_replay_equals_running_the_model(tiny, declines, monkeypatch, caplog):
    if declines:
        monkeypatch.setattr(declines, "unsupported", lambda self: "not today")
    with Engine(tiny, prefix_caching=False) as engine:
        replayed, passes = generate_counting_passes(engine)
        assert passes == 7  # the prompts, then a warm-up and a recording for each batch size
        segments = len(graphs_of(engine)[1].segments)
        assert segments > 1 if declines else segments == 1
    assert caplog.text.count("not today") == bool(declines)
    assert "without graphs" not in caplog.text
    with Engine(tiny, prefix_caching=False, graphs=False) as engine:
        assert generate_counting_passes(engine) == (replayed, 40)


def test_a_thread_runs_the_model_plainly_before_it_records(engine):
    stream = engine.stream(PROMPTS[0], PARAMS[0])
    next(stream), next(stream)
    recorded = graphs_of(engine)
    with ThreadPoolExecutor(1) as other:
        other.submit(next, stream).result()
        assert not recorded
        other.submit(next, stream).result()
        assert list(recorded) == [1]


def test_old_recordings_are_dropped(engine):
    params = [SamplingParams(max_tokens=n, ignore_eos=True) for n in range(2, 90, 2)]
    *_, last = engine.generate([[5, 6]] * len(params), params)
    assert len(graphs_of(engine)) == MAX_GRAPHS
    assert engine.generate([[5, 6]] * len(params), params)[-1] == last


def test_a_steady_step_builds_no_kernel_call_and_follows_its_changing_settings(engine, tiny):
    params = SamplingParams(max_tokens=12, min_tokens=12, temperature=1, seed=1)
    stream = engine.stream(PROMPTS[0], params)
    tokens = [next(stream).token_ids[0] for _ in range(4)]
    with mock.patch.object(kernels.Kernel, "call", side_effect=AssertionError):
        tokens += [delta.token_ids[0] for delta in stream]
    with Engine(tiny, ops="reference") as plain:
        assert tokens == plain.generate(PROMPTS[0], params)[0].outputs[0].token_ids


def edit_in_place(x):
    x[:, 0] = 0
    return x


@pytest.mark.parametrize("method", ["embed", "logits"])
@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda x: x * 2,
        lambda x: x.mul_(2),
        lambda x: x.t().contiguous().t().contiguous(),
        lambda x: x[torch.arange(len(x))],
        lambda x: x if x.tolist() else None,
        edit_in_place,
    ],
    ids=["product", "in-place", "copy", "gather", "host-read", "assignment"],
)
def test_torch_arithmetic_in_a_family_runs_without_graphs(
    tiny, method, arithmetic, monkeypatch, caplog
):
    own = getattr(Llama, method)
    monkeypatch.setattr(Llama, method, lambda model, given: arithmetic(own(model, given)))
    with Engine(tiny, graphs=False) as engine:
        expected = engine.generate(PROMPTS, PARAMS)
    assert not caplog.text
    with Engine(tiny) as engine:
        assert engine.generate(PROMPTS, PARAMS) == expected
        assert (3 in graphs_of(engine)) == (method == "logits")
    assert len(caplog.records) == 1
    assert "outside its layers" in caplog.text


@pytest.mark.parametrize("method", ["begin", "end"])
@pytest.mark.parametrize("failing_call", range(1, 9))
def test_a_failed_capture_falls_back_and_repeats_no_call(
    tiny, method, failing_call, monkeypatch, caplog
):
    """Attention runs between segments here, as a collective does, which must run exactly once."""
    monkeypatch.setattr(kernels.Attention, "unsupported", lambda self: "not today")
    own, calls = getattr(Native, method), count(1)

    def fail_once(recorder):
        if next(calls) != failing_call:
            return own(recorder)
        recorder._recorded = None
        raise RuntimeError("out of graphs")

    def run(**options):
        step = mock.patch.object(
            ops.Attention, "step", autospec=True, side_effect=ops.Attention.step
        )
        with Engine(tiny, **options) as engine, step as attended:
            return engine.generate(PROMPTS, PARAMS), attended.call_count

    expected = run(graphs=False)
    monkeypatch.setattr(Native, method, fail_once)
    assert run() == expected
    assert caplog.text.count("A graph capture failed (out of graphs)") == 1

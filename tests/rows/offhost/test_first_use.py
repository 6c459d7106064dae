"""A card that meets the kernels for the first time finds out what is right and what is fast."""

import errno
import json
import logging
import os
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from polyrail import DeviceError, Engine, ops
from polyrail.cli.main import main
from polyrail.devices import Claim, Finding, discovery
from polyrail.devices.accelerator import GraphRecorder
from polyrail.devices.checking import process
from polyrail.devices.checking.run import KernelCheck, Outcome, run_check
from polyrail.devices.store import CACHE_VARIABLE, DeviceStore
from polyrail.devices.tuning import Tuner
from polyrail.gc_pause import gc_paused
from tests import offhost
from tests.internals import graphs_of, is_idle, runner_of
from tests.rows.offhost import faulty
from tests.rows.offhost.test_engine import (
    GREEDY,
    PARAMS,
    PROMPTS,
    SAMPLED,
    WRITERS,
    assert_alike,
    on_the_cpu,
)
from tests.support import random_ids
from tests.tiny import write_tiny

FEW_SIZES = {"max_model_len": 64, "num_blocks": 40, "max_batch_size": 4, "max_batch_tokens": 16}


@pytest.fixture(autouse=True)
def _first_use(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "polyrail")


@contextmanager
def installed(device):
    found = [Finding("careful", True, "", device), *discovery.survey()]
    with mock.patch.object(discovery, "survey", return_value=found):
        yield


def with_kernels(*kernels):
    """No other process can import this class, so its checks run in this one, which is quicker."""

    class Local(faulty.Careful):
        first_tier = kernels

    return installed(Local)


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_faulty_kernels_give_way_to_the_next_tier_and_are_checked_only_once(tiny, caplog):
    expected = on_the_cpu(tiny)
    with installed(faulty.Faulty):
        for is_first in (True, False):
            caplog.clear()
            with Engine(tiny, **FEW_SIZES) as engine:
                assert_alike(engine.generate(PROMPTS, PARAMS), expected)
                providers = {binding.op: binding.provider for binding in engine.info.ops}
            assert (providers["norm"], providers["rope"]) == ("RightNorm", "reference")
            assert ("Checking kernel 1" in caplog.text) == is_first
            failed = "it failed its check on this card"
            assert f"RuinousNorm: {failed}: it raised RuntimeError: an illegal" in caplog.text
            assert f"WrongNorm: {failed}: its error is 0.01" in caplog.text
            assert f"CrashingRope: {failed}: it crashed its process: exit status 134" in caplog.text
            assert "in this process" not in caplog.text
    assert not hasattr(offhost.runtime, "is_ruined")


def test_a_hang_ends_the_check(monkeypatch):
    checks = process.CheckProcess.__new__(process.CheckProcess)
    checks._connection, _silent_end = process.Pipe()
    monkeypatch.setattr(process, "TIMEOUT_SECONDS", 0.01)
    assert "did not finish" in checks.run(None).fault


def check_first_norm(device_class, run=run_check):
    device = device_class(Claim())
    return run(
        device, KernelCheck(ops.Norm(kind="rms", width=64, eps=1e-5), torch.float32, ((0, "norm"),))
    )


def test_a_signal_from_outside_is_no_verdict():
    def in_a_child(device, check):
        with closing(process.CheckProcess(device)) as child:
            return child.run(check)

    assert check_first_norm(faulty.Signalled, in_a_child) == Outcome(None, is_conclusive=False)


def test_a_kernel_that_refuses_its_cases_has_not_passed():
    class Local(faulty.Careful):
        first_tier = (faulty.RightNorm,)

    assert check_first_norm(Local).is_conclusive
    with mock.patch.object(faulty.RightNorm, "unsupported", return_value="no compiler"):
        assert not check_first_norm(Local).is_conclusive


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), RuntimeError("Failed to find C compiler.")]
)
def test_a_fault_of_the_host_costs_a_kernel_only_that_start(tiny, error):
    def provider():
        with Engine(tiny, warm_up=False, **FEW_SIZES) as engine:
            return next(binding.provider for binding in engine.info.ops if binding.op == "norm")

    with with_kernels(faulty.RightNorm):
        with mock.patch.object(faulty.RightNorm, "__call__", side_effect=error):
            assert provider() == "reference"
        assert provider() == "RightNorm"


def tune(run):
    """As a new start would. Each candidate is its own time."""
    timed = []
    tuner = Tuner(lambda: DeviceStore({}), lambda call: (call(), timed[-1])[1], lambda: None)
    tuner.enabled = True

    def run_and_note(seconds):
        timed.append(seconds)
        return run(seconds) or torch.ones(1, 1, device="cpu")

    with tuner.timing():
        return tuner.choose("tiles", {"default": 3, "good": 2, "best": 1}, run_and_note)


def test_tuning_that_ran_out_of_memory_is_done_again():
    def hungry(seconds):
        if seconds == 1:
            raise torch.OutOfMemoryError

    assert (tune(hungry), tune(lambda seconds: None)) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_candidate_that_ends_the_process_is_skipped_by_the_next_start():
    if (child := os.fork()) == 0:
        try:
            tune(lambda seconds: seconds == 1 and os._exit(134))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 134
    assert tune(lambda seconds: None) == 2


def test_a_candidate_that_another_rank_is_timing_is_not_skipped():
    with DeviceStore({}).attempting("tiles best"):
        assert tune(lambda seconds: None) == 1


def test_the_check_runs_a_kernels_own_code_where_another_tier_is_the_default():
    tuner, results = (
        Tuner(None, None, None),
        {"triton": torch.ones(1, 1), "cuda": torch.zeros(1, 1)},
    )
    assert tuner.choose("attention", results, torch.clone, own="cuda") is results["triton"]
    with tuner.checking(), pytest.raises(DeviceError, match="cuda differs"):
        tuner.choose("attention", results, torch.clone, own="cuda")


def test_checks_can_be_turned_off_and_hold_for_one_driver(tiny, caplog, monkeypatch):
    def provider(**options):
        caplog.clear()
        with Engine(tiny, warm_up=False, **options, **FEW_SIZES) as engine:
            return next(binding.provider for binding in engine.info.ops if binding.op == "norm")

    with with_kernels(faulty.WrongNorm):
        assert provider(check_kernels=False) == "WrongNorm"
        assert "Checking" not in caplog.text
        assert provider() == "reference"
        monkeypatch.setattr(faulty.Careful, "identity", lambda self: {"driver": "newer"})
        assert provider() == "reference"
        assert "Checking kernel 1" in caplog.text


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time(tiny, tmp_path, caplog):
    def start():
        caplog.clear()
        Engine(tiny, warm_up=False, **FEW_SIZES).close()
        assert "Checking kernel 1" in caplog.text
        assert "WrongNorm: it failed" in caplog.text

    with with_kernels(faulty.WrongNorm):
        start()
        for record in tmp_path.rglob("cache/**/*.json"):
            record.write_text('{"fau')
        start()
        (tmp_path / "cache").rename(tmp_path / "old")
        (tmp_path / "cache").touch()
        start()
    assert caplog.text.count(f"Set {CACHE_VARIABLE} to a writable folder") == 1


def test_the_fastest_right_candidate_is_chosen_once_and_shown(tiny, caplog, capsys):
    def candidate_in_use(**options):
        caplog.clear()
        with Engine(tiny, **options, **FEW_SIZES) as engine:
            assert_alike(engine.generate(PROMPTS, GREEDY), expected)
            engine.generate([1, 2, 3], replace(GREEDY, max_tokens=1))
            return runner_of(engine).device.last_candidate, "Tuning" in caplog.text

    expected = on_the_cpu(tiny, params=GREEDY)
    with with_kernels(faulty.TunedLinear, faulty.WrongNorm):
        assert candidate_in_use(warm_up=False) == ("default", False)
        assert candidate_in_use() == ("fast", True)
        assert candidate_in_use() == ("fast", False)
        assert candidate_in_use(tune_kernels=False, warm_up=False) == ("default", False)
        main(["devices", "--json"])
        shown = json.loads(capsys.readouterr().out)
        main(["devices"])
    assert {choice["chosen"] for choice in shown["tuning"]} == {"fast"}
    assert shown["tuning"][0]["seconds"] == {"default": 4e-6, "fast": 3e-6}
    assert shown["tuning"][0]["failures"] == {
        "wrong": "its result differs from that of default",
        "raises": "too much shared memory",
    }
    assert [check["provider"] for check in shown["checks"] if check["fault"]] == ["WrongNorm"]
    assert "fast: 3.0 µs; default: 4.0 µs" in " ".join(capsys.readouterr().out.split())


def test_no_request_waits_for_a_capture(tiny, runtime, caplog):
    with with_kernels(), Engine(tiny, **FEW_SIZES) as engine:
        captures = runtime.captures
        assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tiny))
        assert runtime.captures == captures
        assert sorted(graphs_of(engine)) == [1, 2, 4]
        assert not runner_of(engine).graphs._check.pending
    assert not [warning for warning in warnings_of(caplog) if "graph" in warning]


@pytest.mark.parametrize("model", ["t5", "dynamic-rope", "gemma3_text"])
def test_every_kind_of_cache_takes_the_trial_and_the_warm_up(tmp_path, model, caplog):
    WRITERS.get(model, lambda folder: write_tiny(folder, model))(tmp_path)
    options = FEW_SIZES | {"num_blocks": None, "max_batch_size": 2, "max_batch_tokens": 4}
    params, prompts = replace(GREEDY, max_tokens=4), PROMPTS[:2]
    with with_kernels(), Engine(tmp_path, **options) as engine:
        assert_alike(engine.generate(prompts, params), on_the_cpu(tmp_path, prompts, params))
    assert "Running the largest step" in caplog.text
    assert not [warning for warning in warnings_of(caplog) if "graph" in warning]


def skip_the_first_call(graph):
    graph.calls[:] = graph.calls[-1:]


def refuse(graph):
    raise RuntimeError("invalid graph")


@pytest.mark.parametrize(
    ("spoil", "fault"), [(skip_the_first_call, "other results"), (refuse, "invalid graph")]
)
def test_graphs_that_replay_wrongly_are_given_up_for_good(tiny, runtime, caplog, spoil, fault):
    expected, replay = on_the_cpu(tiny), offhost.Graph.replay
    with (
        with_kernels(),
        mock.patch.object(offhost.Graph, "replay", lambda g: spoil(g) or replay(g)),
    ):
        for is_first in (True, False):
            caplog.clear()
            captures = runtime.captures
            with Engine(tiny, **FEW_SIZES) as engine:
                assert_alike(engine.generate(PROMPTS, PARAMS), expected)
            assert (runtime.captures > captures) == is_first
            assert sum(fault in warning for warning in warnings_of(caplog)) == 1


def test_a_capture_that_fails_at_start_leaves_an_eager_engine(tiny, runtime, caplog):
    failing = mock.patch.object(runtime, "graph", side_effect=RuntimeError("no more streams"))
    with with_kernels(), failing, Engine(tiny, **FEW_SIZES) as engine:
        assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tiny))
    assert caplog.text.count("A graph capture failed (no more streams)") == 1


def test_a_graph_that_does_not_fit_leaves_the_smaller_ones(tiny, caplog):
    errors, begin = iter([torch.OutOfMemoryError()]), GraphRecorder.begin

    def begin_if_it_fits(recorder):
        if error := next(errors, None):
            raise error
        begin(recorder)

    hungry = mock.patch.object(GraphRecorder, "begin", begin_if_it_fits)
    with with_kernels(), hungry, Engine(tiny, **FEW_SIZES) as engine:
        assert_alike(engine.generate(PROMPTS, PARAMS), on_the_cpu(tiny))
        assert sorted(graphs_of(engine)) == [1, 2]
    assert "The graph for 4 tokens does not fit in memory" in caplog.text


def test_closing_frees_everything_before_emptying_the_allocator(tiny, runtime, monkeypatch):
    with with_kernels(), gc_paused():
        engine = Engine(tiny, **FEW_SIZES)
        engine.generate(PROMPTS, PARAMS)
        graphs = list(runner_of(engine).device.recorder._graphs)
        held = [weakref.ref(getattr(runner_of(engine), name)) for name in ("model", "cache")]
        left = []
        monkeypatch.setattr(runtime, "empty_cache", lambda: left.append([one() for one in held]))
        engine.close()
    assert left == [[None, None]]
    assert {graph.calls for graph in graphs} == {None}


@pytest.mark.parametrize(("tokens", "budget"), [(10, 160e6), (100, 190e6 - 104e6), (300, 90e6)])
def test_the_cache_leaves_room_for_the_largest_step(tiny, caplog, monkeypatch, tokens, budget):
    monkeypatch.setattr("polyrail.core.execution.kv_cache._block_bytes", lambda op: 4_000_000)
    options = {"max_batch_tokens": tokens, "max_batch_size": 4, "max_model_len": 128}
    with (
        with_kernels(faulty.Hungry),
        Engine(tiny, check_kernels=False, warm_up=False, **options) as engine,
    ):
        assert engine.stats().total_blocks == budget // runner_of(engine).cache.block_bytes
    assert ("The largest step does not fit" in caplog.text) == (tokens == 300)


@pytest.mark.parametrize("drafter", [{}, {"speculate": "ngram"}])
def test_running_out_of_memory_fails_only_the_requests_of_that_step(tiny, drafter, monkeypatch):
    monkeypatch.setattr(faulty.Hungry, "BYTES_A_TOKEN", 8_000_000)  # 25 tokens fit
    options = FEW_SIZES | {"max_batch_size": 1, "max_batch_tokens": 64, "graphs": False} | drafter
    prompts = [PROMPTS[1], random_ids(40, 1), PROMPTS[0]]
    with with_kernels(faulty.Hungry), Engine(tiny, check_kernels=False, **options) as engine:
        requests = [engine.prepare(prompt, SAMPLED) for prompt in prompts]
        list(engine.run(requests))
        assert is_idle(engine)
    with pytest.raises(DeviceError, match="ran out of memory"):
        requests[1].result()
    served = [request.result() for request in requests[::2]]
    assert_alike(served, on_the_cpu(tiny, prompts[::2], SAMPLED))


def test_the_step_before_one_that_runs_out_of_memory_is_finished(tiny):
    lengths = [replace(SAMPLED, max_tokens=count) for count in (3, 9, 9)]
    with Engine(tiny, device="captured", **FEW_SIZES | {"max_batch_size": 2}) as engine:
        runner = runner_of(engine)
        outcomes = iter([*[mock.DEFAULT] * 3, torch.OutOfMemoryError(), *[mock.DEFAULT] * 20])
        with mock.patch.object(runner, "forward", wraps=runner.forward, side_effect=outcomes):
            prompts = [[1, 2], [3], [4, 5, 6]]
            requests = list(map(engine.prepare, prompts, lengths))
            requests[2].groups[0].num_beams = 2  # so that it waits until both others have ended
            list(engine.run(requests))
        assert is_idle(engine)
    assert isinstance(requests[1].error, DeviceError)
    served = [request.result() for request in requests[::2]]
    assert_alike(served, on_the_cpu(tiny, prompts[::2], lengths[::2]))


@pytest.mark.parametrize(
    ("gibibytes", "device", "tokens"),
    [(80, "captured", 8192), (24, "captured", 2048), (8, "captured", 1024), (80, "plain", 1024)],
)
def test_the_token_budget_follows_the_card(tiny, runtime, monkeypatch, gibibytes, device, tokens):
    card = runtime.get_device_properties()
    card.total_memory = gibibytes * 2**30
    monkeypatch.setattr(runtime, "get_device_properties", lambda index: card)
    for given, expected in ((None, tokens), (1024, 1024)):
        with Engine(tiny, device=device, num_blocks=8, max_batch_tokens=given) as engine:
            assert engine.info.options.max_batch_tokens == expected

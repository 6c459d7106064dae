"""The shapes of calls, and what becomes of requests and memory when things end."""

import gc
import signal
import weakref
from dataclasses import replace
from unittest import mock

import numpy
import psutil
import pytest
import torch

from polyrail import Engine, PolyrailError, RequestError, SamplingParams
from polyrail.core.sampling.sampler import Sampler
from polyrail.models.loading.hub import fetch
from tests.internals import is_idle, loop_of, runner_of
from tests.support import random_ids, run_python
from tests.tiny import SMOL, TURN

SHORT = SamplingParams(max_tokens=4, ignore_eos=True)
LONG = replace(SHORT, max_tokens=400)


def test_one_or_many_in_any_container(engine):
    (one,) = engine.generate("Hi", SHORT)
    ids = one.prompt_token_ids
    for same in (ids, tuple(ids), [ids], numpy.array(ids), torch.tensor([ids]), iter(["Hi"])):
        assert engine.generate(same, SHORT) == [one]
    assert engine.generate(["Hi", [5], ids], SHORT)[::2] == [one, one]
    assert engine.generate([]) == []
    messages = [{"role": "user", "content": "Hi"}]
    assert engine.chat([messages, messages], SHORT) == engine.chat(messages, SHORT) * 2


def test_the_output_gets_what_the_context_has_left(tiny):
    with Engine(tiny, max_model_len=40) as engine:
        output = engine.generate(random_ids(30), SamplingParams(ignore_eos=True))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (10, "length")


def test_truncation_leaves_room_for_the_output(tiny):
    ids, left = random_ids(100), replace(SHORT, truncate="left")
    with Engine(tiny, max_model_len=40) as engine:
        params = [left, replace(left, truncate="right"), replace(left, max_tokens=None), left]
        results = engine.generate([ids, ids, ids, ids[:36]], params)
        (chat,) = engine.chat([{"role": "user", "content": "x" * 100}], left)
    assert [r.prompt_token_ids for r in results] == [ids[-36:], ids[:36], ids[-30:], ids[:36]]
    assert [result.truncated for result in results] == [True, True, True, False]
    assert (chat.truncated, len(chat.prompt_token_ids)) == (True, 36)
    assert chat.prompt_token_ids.count(TURN) == 2


def test_the_cache_keeps_to_its_budget_in_bytes(tiny):
    block = 2 * 2 * (2 * 16) * 16 * 4  # layers, keys and values, width, tokens, float32
    with Engine(tiny, kv_cache_memory="1MiB") as engine:
        assert engine.stats().total_blocks == 2**20 // block
        assert engine.info.kv_cache_bytes == 2**20


def test_a_large_cache_is_touched_only_as_it_is_used(tiny):
    before = psutil.Process().memory_info().rss
    with Engine(tiny, kv_cache_memory="1GB") as engine:
        engine.generate([random_ids(50, seed) for seed in range(20)], SHORT)
        assert psutil.Process().memory_info().rss - before < 100e6


def test_closing_a_stream_frees_its_request_running_or_queued(tiny):
    with Engine(tiny, max_batch_size=2) as engine:
        stream = engine.stream("Hello", replace(LONG, n=3))
        next(stream)
        assert loop_of(engine).scheduler.waiting
        assert not is_idle(engine)
        stream.close()
        assert is_idle(engine)


def test_ctrl_c_aborts_only_the_call_that_it_interrupts(engine):
    expected = engine.generate("Other", LONG)[0].outputs[0].text
    bystander = engine.stream("Other", LONG)
    first = next(bystander)
    sample = Sampler.sample

    def press(*arguments):
        signal.raise_signal(signal.SIGINT)
        return sample(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(Sampler, "sample", press), pytest.raises(KeyboardInterrupt):
        engine.generate("Hello", LONG)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert first.text + "".join(delta.text for delta in bystander) == expected
    assert is_idle(engine)


def test_a_stream_carries_log_probabilities(engine):
    params = replace(SHORT, logprobs=2)
    whole, deltas = engine.generate("Hi", params)[0].outputs[0], list(engine.stream("Hi", params))
    assert [value for delta in deltas for value in delta.token_logprobs] == whole.token_logprobs
    assert [top for delta in deltas for top in delta.top_logprobs] == whole.top_logprobs


def test_engines_that_overlap_give_torch_its_threads_back(tiny):
    before = torch.get_num_threads()
    first, second = Engine(tiny, threads=5), Engine(tiny, threads=3)
    first.close()
    assert torch.get_num_threads() == 3
    second.close()
    assert torch.get_num_threads() == before


def test_a_forked_process_can_make_its_own_engine():
    code = """
import os, signal, sys
from polyrail import Engine, PolyrailError, SamplingParams
inherited = Engine(sys.argv[1], threads=2)
if os.fork() == 0:
    signal.alarm(60)
    try:
        inherited.generate("Hi")
    except PolyrailError as error:
        print(error)
    own = Engine(sys.argv[1], threads=2)
    print(own.generate("One, two,", SamplingParams(max_tokens=1))[0].outputs[0].text, flush=True)
    os._exit(0)
os.wait()
"""
    refusal, answer = run_python(code, fetch(SMOL, "huggingface", weights=True)).splitlines()
    assert "fork" in refusal
    assert answer == " three"


def test_a_failed_step_leaves_the_engine_usable(engine):
    expected = engine.generate("Hello", SHORT)
    bystander = engine.stream("Other", LONG)
    next(bystander)
    interrupt = mock.patch.object(Sampler, "sample", side_effect=MemoryError)
    with interrupt, pytest.raises(MemoryError):
        engine.generate("Hello", SHORT)
    with pytest.raises(RequestError, match="interrupted"):
        list(bystander)
    assert is_idle(engine)
    assert engine.generate("Hello", SHORT) == expected


def test_close_frees_the_model_and_the_threads(tiny):
    torch_threads = torch.get_num_threads()
    engine = Engine(tiny, threads=4)
    stream = engine.stream("Hello", LONG)
    next(stream), next(stream)
    model, threads = weakref.ref(runner_of(engine).model), psutil.Process().num_threads()
    gc.disable()
    try:
        engine.close()
        engine.close()
        assert model() is None
    finally:
        gc.enable()
    assert psutil.Process().num_threads() <= threads - 3
    assert torch.get_num_threads() == torch_threads
    for call in (lambda: next(stream), lambda: engine.generate("Hello"), engine.stats):
        with pytest.raises(PolyrailError, match="closed"):
            call()


def test_the_engine_needs_neither_transformers_nor_the_command_lines_packages(tiny):
    code = """
import sys
sys.modules.update(transformers=None, cyclopts=None, rich=None)
from polyrail import Engine, SamplingParams
params = SamplingParams(max_tokens=3, ignore_eos=True)
(result,) = Engine(sys.argv[1]).chat([{"role": "user", "content": "Hi"}], params)
print(len(result.outputs[0].token_ids))
"""
    assert run_python(code, tiny) == "3\n"

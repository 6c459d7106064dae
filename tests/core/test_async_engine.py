"""AsyncEngine gives what Engine gives, and no task can hold up or strand another."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace
from unittest import mock

import pytest

from polyrail import AsyncEngine, PolyrailError, RequestError, SamplingParams
from tests.internals import loop_of, runner_of
from tests.support import log_probs, oracle, random_ids, run_python

SAMPLED = SamplingParams(max_tokens=12, temperature=1, seed=3, n=2, logprobs=2, ignore_eos=True)
LONG = SamplingParams(max_tokens=500, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def using(tiny):
    def run(scenario):
        async def main():
            async with asyncio.timeout(120), AsyncEngine(tiny) as engine:
                return await scenario(engine)

        return asyncio.run(main())

    return run


def one_step_at_a_time(engine):
    """Returns a semaphore that each step with work to do waits for."""
    permits, step = threading.Semaphore(0), loop_of(engine).step
    loop_of(engine).step = lambda: step() if not loop_of(engine).busy or permits.acquire() else []
    return permits


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_tasks_that_share_steps_get_what_the_engine_gives(using, engine):
    prompts = [random_ids(length, length) for length in (1, 9, 40)]

    async def scenario(twin):
        async def streamed():
            return [delta async for delta in twin.stream(HELLO, SAMPLED)]

        return await asyncio.gather(
            twin.generate(prompts, SAMPLED),
            twin.chat(HELLO, SAMPLED),
            streamed(),
            twin.generate([]),
        )

    generated, [chatted], deltas, nothing = using(scenario)
    assert generated == engine.generate(prompts, SAMPLED)
    assert [chatted] == engine.chat(HELLO, SAMPLED)
    assert nothing == []
    for index, output in enumerate(chatted.outputs):
        its = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in its) == output.text
        assert [delta.finish_reason for delta in its] == [None] * 11 + ["length"]


def test_a_scored_prompt_has_the_references_best_tokens(using, tiny):
    prompt = random_ids(70)
    params = SamplingParams(max_tokens=1, prompt_logprobs=True, logprobs=3)
    [result] = using(lambda engine: engine.generate(prompt, params))
    values, ids = log_probs(oracle(tiny), prompt)[:-1].topk(3)
    first, *rest = result.prompt_top_logprobs
    assert first is None
    assert [list(best) for best in rest] == ids.tolist()
    assert [value for best in rest for value in best.values()] == pytest.approx(
        values.flatten().tolist(), abs=1e-4
    )


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_leaving_frees_the_request_within_two_steps(using, how):
    async def scenario(engine):
        permits = one_step_at_a_time(engine)
        permits.release()
        if how == "cancel":
            task = asyncio.create_task(engine.generate("Hello", LONG))
            await until(lambda: engine.stats().free_blocks < engine.stats().total_blocks)
            task.cancel()
            await asyncio.wait([task])
        else:
            async with aclosing(engine.stream("Hello", LONG)) as stream:
                await anext(stream)
        permits.release(2)
        await until(lambda: engine.stats().free_blocks == engine.stats().total_blocks)

    using(scenario)


def test_a_stream_that_is_not_read_holds_nobody_up_and_loses_nothing(using):
    async def scenario(engine):
        stream = engine.stream("Hello", LONG)
        tokens = (await anext(stream)).token_ids
        [whole] = await engine.generate("Hello", LONG)
        assert engine.stats().free_blocks == engine.stats().total_blocks
        tokens += [token async for delta in stream for token in delta.token_ids]
        assert tokens == whole.outputs[0].token_ids

    using(scenario)


def test_a_request_that_fails_is_named_and_fails_alone(using):
    all_banned = replace(LONG, logit_bias=dict.fromkeys(range(320), float("-inf")))

    async def scenario(engine):
        with pytest.raises(RequestError, match="Prompt 1: The prompt is empty"):
            await engine.generate(["Hello", ""])
        with pytest.raises(RequestError, match="Prompt 1: No token can be chosen"):
            await engine.generate(["Hello", "Hello"], [LONG, all_banned])
        assert len((await engine.generate("Hello", SAMPLED))[0].outputs) == 2
        assert engine.stats().free_blocks == engine.stats().total_blocks

    using(scenario)


def test_a_death_fails_open_requests_and_later_ones(using):
    async def scenario(engine):
        runner_of(engine).forward = mock.Mock(side_effect=RuntimeError("on fire"))
        with pytest.raises(PolyrailError, match="The engine died: on fire"):
            await engine.generate("Hello", LONG)
        with pytest.raises(PolyrailError, match="The engine died: on fire"):
            await anext(engine.stream("Hello"))

    using(scenario)


def test_closing_fails_open_requests_and_later_ones(using):
    async def scenario(engine):
        permits = one_step_at_a_time(engine)
        permits.release()
        stream = engine.stream("Hello", LONG)
        await anext(stream)
        closing = asyncio.create_task(engine.close())
        await asyncio.sleep(0)
        permits.release()
        await closing
        with pytest.raises(PolyrailError, match="closed"):
            [delta async for delta in stream]
        with pytest.raises(PolyrailError, match="closed"):
            await engine.generate("Hello")

    using(scenario)


def test_it_outlives_an_event_loop_and_lets_the_program_end_unclosed(tiny):
    code = """
import asyncio, sys
from polyrail import AsyncEngine, SamplingParams
engine = AsyncEngine(sys.argv[1])
async def first():
    return await anext(engine.stream("Hello", SamplingParams(max_tokens=500, ignore_eos=True)))
print(asyncio.run(first()) == asyncio.run(first()), "fastapi" in sys.modules)
"""
    assert run_python(code, tiny) == "True False\n"

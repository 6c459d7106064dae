"""Same answer under any load: tokens and log-probabilities, bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest

from polyrail import Engine, SamplingParams
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from tests.internals import runner_of
from tests.support import random_ids
from tests.tiny import write_tiny

GREEDY = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=2)
SAMPLED = replace(GREEDY, temperature=0.9, top_p=0.9, seed=5, repetition_penalty=1.2)
STEM = random_ids(40, seed=99)

# The longest crosses the position at which attention is cut, while it decodes.
PROMPTS = [random_ids(250, 1), [7], STEM + random_ids(5, 2), STEM + random_ids(30, 3), STEM]
PARAMS = [GREEDY, SAMPLED, replace(SAMPLED, n=3), replace(GREEDY, prompt_logprobs=True), SAMPLED]

BEST = runnable_builds()[0]
SETUPS = [
    (model, build, dtype)
    for model, builds in {"llama": runnable_builds(), "gpt2": [BEST]}.items()
    for build in builds
    for dtype in ("float32", "bfloat16")
]


class Setup:
    def __init__(self, model, dtype):
        self.model, self.dtype = model, dtype
        with self.engine(prefix_caching=False, threads=2) as engine:
            self.alone = [engine.generate(*one)[0] for one in zip(PROMPTS, PARAMS, strict=True)]

    def engine(self, **options):
        return Engine(self.model, dtype=self.dtype, **options)


@pytest.fixture(scope="module", params=SETUPS, ids="-".join)
def setup(request, tmp_path_factory):
    model, build, dtype = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BUILD_VARIABLE, build)
        yield Setup(write_tiny(tmp_path_factory.mktemp(model), model), dtype)


def watch_steps(engine):
    """The list that will hold each step's (start, end) spans."""
    runner, steps = runner_of(engine), []
    forward = runner.forward

    def watched(step, *more):
        counts = [end - start for start, end in pairwise(step.query_starts)]
        steps.append([(end - count, end) for count, end in zip(counts, step.seq_lens, strict=True)])
        return forward(step, *more)

    runner.forward = watched
    return steps


def test_in_a_batch_and_then_from_the_prefix_cache(setup):
    with setup.engine() as engine:
        steps = watch_steps(engine)
        assert engine.generate(PROMPTS, PARAMS) == setup.alone
        assert max(map(len, steps)) == 7
        assert engine.stats().prefix_hit_tokens == 0
        assert engine.generate(PROMPTS, PARAMS) == setup.alone
        assert engine.stats().prefix_hit_tokens == 240 + 32 + 32


def test_chunked(setup):
    with setup.engine(max_batch_tokens=23, prefix_caching=False) as engine:
        steps = watch_steps(engine)
        assert engine.generate(PROMPTS, PARAMS) == setup.alone
    assert any(start > 0 and end - start > 1 for step in steps for start, end in step)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize(
    ("order", "blocks"),
    [([1, 0], 17), ([1, 3, 2], 12), ([2, 3], 11)],
    ids=["long", "forked", "scored"],
)
def test_preempted(setup, order, blocks, caching):
    """The last request in `order` is the one that has to give way."""
    with setup.engine(num_blocks=blocks, prefix_caching=caching) as engine:
        results = engine.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
        stats = engine.stats()
    assert results == [setup.alone[i] for i in order]
    assert stats.preemptions > 0
    assert stats.free_blocks == stats.total_blocks


@pytest.mark.parametrize("threads", [1, 5])
def test_at_any_thread_count(setup, threads):
    with setup.engine(threads=threads) as engine:
        assert f"{threads} thread" in engine.info.device_description
        assert engine.generate(PROMPTS[:2], PARAMS[:2]) == setup.alone[:2]


@pytest.mark.parametrize("copies", [4, 7])
def test_identical_rows_with_staggered_arrival(smol, copies):
    params = replace(GREEDY, max_tokens=50)
    alone = smol.generate("Once upon a time", params)[0]
    requests = [smol.prepare("Once upon a time", params) for _ in range(copies)]
    one_a_step = [arrival for request in requests for arrival in (request, None)]
    assert list(map(len, smol.run(one_a_step)))[:copies] == list(range(1, copies + 1))
    assert [request.result() for request in requests] == [alone] * copies


def test_a_prefix_evicted_while_its_user_waits(tiny):
    first, second, large = [*STEM, 1], [*STEM, 2], random_ids(100, 4)
    with Engine(tiny, prefix_caching=False) as engine:
        expected = engine.generate(second, GREEDY)[0]
    with Engine(tiny, num_blocks=8) as engine:
        engine.generate(first, GREEDY)
        assert engine.generate([large, second], GREEDY)[1] == expected
        assert engine.stats().prefix_hit_tokens == 0


def test_outputs_that_cannot_run_together(tiny):
    params = replace(SAMPLED, n=5)
    with Engine(tiny) as roomy, Engine(tiny, max_batch_size=2, num_blocks=6) as cramped:
        steps = watch_steps(cramped)
        (result,) = roomy.generate(STEM, params)
        assert cramped.generate(STEM, params) == [result]
    assert max(map(len, steps)) == 2
    assert len({output.text for output in result.outputs}) == 5


def test_from_many_threads(engine):
    params = replace(SAMPLED, max_tokens=200)
    prompts = [random_ids(10, seed) for seed in range(6)]
    alone = [engine.generate(prompt, params) for prompt in prompts]
    steps = watch_steps(engine)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: engine.generate(prompt, params), prompts)) == alone
    assert max(map(len, steps)) > 1

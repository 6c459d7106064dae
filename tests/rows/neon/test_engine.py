"""The whole engine on an emulated Arm CPU."""

import os
from dataclasses import replace

import pytest
import torch

from polyrail import Engine, SamplingParams
from tests.rows.neon.answers import EXPECTED, MODEL, PROMPT
from tests.rows.neon.best_build import RUNNABLE
from tests.support import random_ids

BUILDS = {
    "cortex-a53": ["portable"],
    "neoverse-n1": ["neon_dotprod", "portable"],
    "max": ["neon_bf16", "neon_dotprod", "portable"],
}


def test_the_cpu_picks_its_build():
    builds = BUILDS[os.environ["QEMU_CPU"].split(",")[0]]
    assert builds == RUNNABLE
    with Engine(MODEL) as engine:
        assert {one.provider for one in engine.info.ops} == {builds[0]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_errs_no_more_than_transformers(dtype):
    with Engine(MODEL, dtype=dtype) as engine:
        (result,) = engine.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=True))
    expected = torch.load(EXPECTED)
    ours = (torch.tensor(result.prompt_logprobs[1:]) - expected["float32"]).abs()
    theirs = (expected[dtype] - expected["float32"]).abs()
    assert ours.mean() <= (1e-4 if dtype == "float32" else theirs.mean())


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("float32", None), ("bfloat16", None), ("bfloat16", "int8"), ("float16", "int4")],
)
def test_the_same_answer_alone_and_chunked_in_a_batch(dtype, quantization):
    greedy = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=2)
    # The longest crosses the position at which attention is cut, while it decodes.
    prompts = [random_ids(250, 1), [7], PROMPT]
    params = [greedy, replace(greedy, temperature=0.9, top_p=0.9, seed=5, n=3), greedy]
    options = {"dtype": dtype, "quantization": quantization}
    with Engine(MODEL, threads=1, **options) as engine:
        alone = [engine.generate(*one)[0] for one in zip(prompts, params, strict=True)]
    with Engine(MODEL, threads=3, max_batch_tokens=23, **options) as engine:
        assert engine.generate(prompts, params) == alone

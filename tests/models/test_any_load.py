"""The families with routers, latents, sinks, shared KV or recurrent layers keep their bits."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine, SamplingParams
from tests.internals import is_idle
from tests.models.test_families import answers
from tests.support import random_ids

ONE_OF_EACH_MECHANISM = ["deepseek_v3", "gemma4_text", "gpt_oss", "mamba2", "phi3", "qwen3_5_text"]
"""The row `model-types` takes the other families."""
# phi3's frequencies change at 40 tokens, which two of these pass as they decode.
PROMPTS = [random_ids(length, length) for length in (3, 25, 38, 70)]
PARAMS = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=2, temperature=0.8, seed=1)
SEARCHES = [replace(PARAMS, n=3), replace(PARAMS, num_beams=3, temperature=0, seed=None)]
ROOMY = {"block_size": 8, "num_blocks": 128, "max_model_len": 256}


@pytest.mark.parametrize("family", ONE_OF_EACH_MECHANISM)
def test_the_same_bits_under_any_load(variant, family):
    assert_the_same_bits_under_any_load(variant(family)[0])


def assert_the_same_bits_under_any_load(folder):
    with Engine(folder, prefix_caching=False, **ROOMY) as engine:
        alone = answers(engine.generate(prompt, PARAMS)[0] for prompt in PROMPTS)
        searched = [engine.generate(PROMPTS[2], params)[0].outputs for params in SEARCHES]

    with Engine(folder, max_batch_tokens=13, **ROOMY) as engine:
        assert answers(engine.generate(PROMPTS, PARAMS)) == alone
        assert answers(engine.generate(PROMPTS, PARAMS)) == alone
        assert engine.stats().prefix_hit_tokens >= 64

    with Engine(folder, **ROOMY | {"num_blocks": 18}) as engine:
        results = engine.generate([*PROMPTS, *PROMPTS[2:3] * 2], [PARAMS] * 4 + SEARCHES)
        assert answers(results[:4]) == alone
        assert [result.outputs for result in results[4:]] == searched
        assert engine.stats().preemptions > 0
        assert is_idle(engine)

    # A noisy copy is right often enough, and wrong often enough.
    with Engine(folder, draft_model=noisy_copy(folder), **ROOMY) as engine:
        assert answers(engine.generate(PROMPTS, PARAMS)) == alone
        assert answers(engine.generate(PROMPTS[1], PARAMS)) == alone[1:2]
        assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


def test_no_draft_crosses_the_length_at_which_longrope_changes(variant):
    folder, prompts = variant("phi3")[0], [random_ids(length) for length in range(34, 40)]
    with Engine(folder, **ROOMY) as engine:
        expected = answers(engine.generate(prompts, PARAMS))
    with Engine(folder, draft_model=folder, **ROOMY) as engine:
        assert answers(engine.generate(prompt, PARAMS)[0] for prompt in prompts) == expected


def noisy_copy(folder):
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-noisy"))
    generator, tensors = torch.Generator().manual_seed(0), load_file(copy / "model.safetensors")
    for values in tensors.values():
        values *= 1 + 0.03 * torch.randn(values.shape, generator=generator)
    save_file({name: values.clone() for name, values in tensors.items()}, copy / "noisy")
    (copy / "noisy").replace(copy / "model.safetensors")
    return copy

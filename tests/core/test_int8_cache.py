"""The int8 KV cache in an engine: its results, its size, and the same answer under any load."""

from dataclasses import replace

import pytest
import torch

from polyrail import Engine, OptionError, SamplingParams
from polyrail.core.options import EngineOptions
from tests.searching import write_encoder_decoder
from tests.support import oracle, random_ids
from tests.tiny import write_tiny

GREEDY = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=2)
STEM = random_ids(35, seed=99)
PROMPTS = [[*STEM, 1], [7], STEM + random_ids(9, 2), STEM]
PARAMS = [
    GREEDY,
    GREEDY,
    replace(GREEDY, temperature=0.9, seed=5, n=2),
    replace(GREEDY, num_beams=3),
]


def rounded_by_torch(states):
    heads = states.flatten(0, -2)
    scales, zeros = heads.abs().amax(1) / 127, torch.zeros(len(heads), dtype=torch.int32)
    rounded = torch.fake_quantize_per_channel_affine(heads, scales, zeros, 0, -127, 127)
    return rounded.view(states.shape)


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_it_matches_transformers_over_a_rounded_cache(tiny, ops):
    from transformers import DynamicCache

    class RoundedCache(DynamicCache):
        def update(self, keys, values, *rest, **named):
            return super().update(rounded_by_torch(keys), rounded_by_torch(values), *rest, **named)

    with Engine(tiny, kv_cache_dtype="int8", ops=ops) as engine:
        (result,) = engine.generate(STEM, replace(GREEDY, prompt_logprobs=True))
    (output,), model = result.outputs, oracle(tiny)
    ids = torch.tensor([*STEM, *output.token_ids])
    actual = torch.tensor([*result.prompt_logprobs[1:], *output.token_logprobs])

    def distance(cache):
        with torch.no_grad():
            logits = model(ids[None, :-1], past_key_values=cache).logits[0]
        return (actual - logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]).abs().mean()

    # A value that lies on a tie may round either way, so the measure is what rounding changes.
    assert distance(RoundedCache()) < distance(DynamicCache()) / 20


@pytest.mark.parametrize(("family", "blocks"), [("llama", 9), ("t5", 12)])
def test_the_same_answer_under_any_load(tiny, tmp_path, family, blocks):
    if family == "t5":
        write_encoder_decoder(tmp_path, family, vocab_size=256)
    model = tmp_path if family == "t5" else tiny

    def engine(kv_cache_dtype="int8", **options):
        return Engine(model, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, **options)

    with engine(prefix_caching=False, threads=1) as idle:
        alone = [idle.generate(*one)[0] for one in zip(PROMPTS, PARAMS, strict=True)]
    with engine("auto") as exact:
        assert exact.generate(PROMPTS[0], PARAMS[0]) != alone[:1]
    with engine() as roomy:
        for _ in range(2):
            assert roomy.generate(PROMPTS, PARAMS) == alone
        assert roomy.stats().prefix_hit_tokens > 0 or family == "t5"  # sources are not shared
    chunk = 64 if family == "t5" else 11  # nor are they split
    with engine(num_blocks=blocks, max_batch_tokens=chunk, prefix_caching=False) as cramped:
        assert cramped.generate(PROMPTS, PARAMS) == alone
        assert cramped.stats().preemptions > 0


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_a_budget_holds_nearly_twice_the_blocks(tmp_path, ops):
    write_tiny(tmp_path, head_dim=64, num_key_value_heads=4, num_attention_heads=4)
    budget, blocks = 10**7, {}
    for dtype in ("auto", "int8"):
        options = {"kv_cache_dtype": dtype, "kv_cache_memory": budget, "ops": ops}
        with Engine(tmp_path, dtype="bfloat16", **options) as engine:
            blocks[dtype] = engine.stats().total_blocks
            taken = engine.info.kv_cache_bytes
        assert 0.99 * budget < taken <= budget
    assert blocks["int8"] / blocks["auto"] == pytest.approx(128 / 68, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("fp8", "no fp8 KV cache. Use kv_cache_dtype int8"),
        ("fp8_e5m2", "no fp8_e5m2 KV cache"),
        (torch.float8_e4m3fn, "no float8_e4m3fn KV cache"),
        ("int4", "Unknown kv_cache_dtype 'int4'"),
    ],
)
def test_other_types_are_refused_by_name(dtype, message):
    with pytest.raises(OptionError, match=message):
        EngineOptions(kv_cache_dtype=dtype)

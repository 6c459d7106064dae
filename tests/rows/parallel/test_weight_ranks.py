"""New weights, and weights in GGUF, FP8 and MXFP4, on several ranks."""

import pytest
from safetensors.torch import load_file

from polyrail import Engine
from tests.core.parallel.support import UNEVEN, assert_alike, greedy
from tests.models.gguf.files import write_gguf
from tests.models.quantized.test_small_floats import in_fp8, write_gpt_oss, write_pair
from tests.support import random_ids
from tests.tiny import write_tiny

PROMPTS = [random_ids(40 + 5 * seed, seed) for seed in range(4)]


def answers(model, **options):
    with Engine(model, dtype="float32", **options) as engine:
        return engine.generate(PROMPTS, greedy())


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("llama", {"tp": 2}), ("llama", {"pp": 2}), ("llama", {"dp": 2}), ("qwen3_next", {"tp": 2})],
)
def test_new_weights_reach_every_rank(tmp_path, family, ranks):
    sizes = UNEVEN if family == "llama" else {}
    old, new = (write_tiny(tmp_path / str(seed), family, seed=seed, **sizes) for seed in (0, 1))
    with Engine(old, **ranks) as engine:
        engine.generate(PROMPTS, greedy())
        engine.update_weights(load_file(new / "model.safetensors"))
        assert_alike(engine.generate(PROMPTS, greedy()), answers(new))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_gguf(
            folder, {"attn_v|ffn_down": "Q6_K", "attn_q": "Q5_0", "": "Q4_K"}
        ),
        lambda folder: write_pair(folder, "llama", *in_fp8([32, 32])),
        write_gpt_oss,
    ],
    ids=["gguf", "fp8", "mxfp4"],
)
def test_stored_formats_are_sharded(tmp_path, write):
    model, _ = write(tmp_path)
    assert_alike(answers(model, tp=2), answers(model))

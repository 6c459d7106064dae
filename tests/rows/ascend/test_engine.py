"""Tiny models, end to end, against the CPU's tokens."""

import pytest
import torch

from polyrail import Engine, OptionError, SamplingParams
from tests.internals import runner_of
from tests.rows import wirings
from tests.rows.ascend import chatglm3
from tests.rows.ascend.doubles import A2, A3, A950, P310, calls
from tests.rows.ascend.test_ops import DECODING, FUSED
from tests.support import random_ids
from tests.tiny import write_tiny

HEADS_OF_128 = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
HEADS_OF_256 = HEADS_OF_128 | {"head_dim": 256}
PROMPTS = [random_ids(length, length) for length in (3, 122, 250)]
GREEDY = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Not made while `torch_npu` is importable, as transformers would then call into it."""
    bart = wirings.write(tmp_path_factory.mktemp("bart"), "bart")
    return {"bart": bart} | {
        name: write_tiny(tmp_path_factory.mktemp(name), family, dtype=dtype, **sizes)
        for name, family, dtype, sizes in [
            ("llama", "llama", torch.float16, HEADS_OF_128),
            ("window", "mistral", torch.float16, HEADS_OF_256 | {"sliding_window": 40}),
            ("gpt2", "gpt2", torch.float16, {"n_embd": 256, "n_head": 2}),
            ("bfloat16", "llama", torch.bfloat16, HEADS_OF_128),
            ("mixtral", "mixtral", torch.float16, HEADS_OF_128),
            ("tied", "mixtral", torch.float16, HEADS_OF_128 | {"tie_word_embeddings": True}),
            ("heads-of-24", "llama", torch.float16, {"hidden_size": 96}),
        ]
    }


def agrees_with_the_cpu(folder, params=GREEDY, **options):
    """Returns the ops' bindings, and the sizes of batch that were recorded."""
    with Engine(
        folder, device="cpu", dtype="float32", quantization=options.get("quantization")
    ) as cpu:
        expected = cpu.generate(PROMPTS, params)
    with Engine(folder, device="ascend", **options) as engine:
        actual = engine.generate(PROMPTS, params)
        runner = runner_of(engine)
    for ours, theirs in zip(actual, expected, strict=True):
        for one, other in zip(ours.outputs, theirs.outputs, strict=True):
            assert one.token_ids == other.token_ids
            assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=0.05)
    return runner


def fallbacks(runner):
    return {binding.op for binding in runner.registry.bindings if binding.refusals}


@pytest.mark.parametrize("chip", [A2, A3])
def test_float16_runs_on_the_vendors_ops_alone(folders, ascend, caplog, chip):
    ascend(chip)
    runner = agrees_with_the_cpu(folders["llama"], max_batch_tokens=100)
    assert (runner.dtype, runner.block_size) == (torch.float16, 128)
    assert {binding.provider for binding in runner.registry.bindings} == {"torch-npu", "torch"}
    assert not caplog.text
    assert set(calls) == {
        "npu_fused_infer_attention_score",
        "npu_scatter_pa_kv_cache",
        "npu_rms_norm",
        "npu_add_rms_norm",
        "npu_mrope",
        "npu_swiglu",
    }


@pytest.mark.parametrize("chip", [A2, A3])
def test_chatglm3s_heads_need_no_fallback(tmp_path, ascend, caplog, chip):
    ascend(chip)
    runner = agrees_with_the_cpu(chatglm3.write(tmp_path))
    (attention,) = runner.model.cached_layers()[0]
    op = attention.op
    assert (op.heads, op.kv_heads, op.head_dim) == (32, 2, 128)
    assert (op.rope.rotary_dim, op.rope.interleaved) == (64, True)
    assert op.provider == op.rope.provider == "torch-npu"
    assert not fallbacks(runner)
    assert "falls back" not in caplog.text


def test_an_int4_mixture_needs_no_fallback(folders):
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)
    runner = agrees_with_the_cpu(folders["tied"], params, quantization="int4")
    assert not fallbacks(runner)
    assert list(runner.graphs.by_size) == [384, 4]
    assert calls["npu_weight_quant_batchmatmul"]
    assert calls["npu_grouped_matmul"]


def test_int8_experts_are_in_groups_that_the_vendor_cannot_take(folders):
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)
    runner = agrees_with_the_cpu(folders["tied"], params, quantization="int8")
    assert fallbacks(runner) == {"quantized_experts"}


def test_a_sliding_window_and_heads_of_256_need_no_fallback(folders):
    runner = agrees_with_the_cpu(folders["window"], max_batch_tokens=100)
    (attention,) = runner.model.cached_layers()[0]
    assert (attention.op.window, attention.op.head_dim) == (40, 256)
    assert not fallbacks(runner)


@pytest.mark.parametrize(("chip", "attention"), [(A950, FUSED), (P310, DECODING)])
def test_other_chips_run_the_main_ops_on_the_vendors(folders, ascend, chip, attention):
    ascend(chip)
    runner = agrees_with_the_cpu(folders["llama"])
    assert "reference" not in {binding.provider for binding in runner.registry.bindings}
    assert {attention, "npu_apply_rotary_pos_emb", "npu_swiglu", "npu_add_rms_norm"} <= set(calls)


def test_layer_norm_and_learned_positions(folders):
    assert not fallbacks(agrees_with_the_cpu(folders["gpt2"]))


def test_an_encoder_decoder_needs_no_fallback(folders):
    assert not fallbacks(agrees_with_the_cpu(folders["bart"], dtype="float16"))


def test_experts_do_not_cut_the_graph(folders):
    replays = torch.npu.replays
    assert not fallbacks(agrees_with_the_cpu(folders["mixtral"]))
    assert calls["npu_grouped_matmul"]
    graphs, steps = 3, GREEDY.max_tokens - 2  # only the two attention layers cut it
    assert torch.npu.replays - replays == graphs * steps


def test_replay_is_right_as_lengths_grow_past_a_block(folders):
    """One recording, made at 124 and 252 keys, serves until there are 133 and 261."""
    replays = torch.npu.replays
    runner = agrees_with_the_cpu(folders["llama"])
    assert list(runner.graphs.by_size) == [384, 4]
    graphs, steps = 3, GREEDY.max_tokens - 2  # after the prompts and a warm-up
    assert torch.npu.replays - replays == graphs * steps


def test_forks_share_and_copy_blocks(folders):
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0, n=3)
    assert not fallbacks(agrees_with_the_cpu(folders["llama"], params, num_blocks=8))


def test_a_full_batch_of_a_deep_model_has_streams_for_its_graphs(folders):
    with Engine(folders["llama"], device="ascend") as engine:
        sizes = set(map(runner_of(engine).graphs.padded, range(1, 257)))
        assert len(sizes) * (126 + 1) < runner_of(engine).device.max_graph_segments


@pytest.mark.parametrize(
    ("model", "chip", "dtype", "expected"),
    [
        ("mixtral", P310, "auto", {"attention", "rope", "experts"}),
        ("heads-of-24", A2, "auto", {"attention", "rope"}),
        ("llama", A2, "float32", {"attention"}),
    ],
)
def test_a_model_beyond_the_vendors_limits_still_runs(
    folders, ascend, model, chip, dtype, expected
):
    ascend(chip)
    assert fallbacks(agrees_with_the_cpu(folders[model], dtype=dtype)) == expected


@pytest.mark.parametrize(
    ("chip", "dtype", "graphs"),
    [(A2, torch.bfloat16, True), (A950, torch.bfloat16, True), (P310, torch.float16, False)],
)
def test_the_chip_decides_on_dtype_and_graphs(folders, ascend, chip, dtype, graphs):
    assert (ascend(chip).recorder is not None) == graphs
    with Engine(folders["bfloat16"], device="auto") as engine:
        assert engine.info.device == "ascend"
        assert getattr(torch, engine.info.dtype) == dtype
        assert len(engine.generate(PROMPTS[0], GREEDY)[0].outputs[0].token_ids) == 12


def test_the_310p_refuses_bfloat16(folders, ascend):
    ascend(P310)
    with pytest.raises(OptionError, match="cannot run bfloat16"):
        Engine(folders["llama"], device="ascend", dtype="bfloat16")

"""Our numbers beside transformers', on real weights and on tiny random ones."""

from pydoc_data.topics import topics

import pytest
import torch

from polyrail import Engine, SamplingParams
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from polyrail.models.batch import Batch
from polyrail.models.loader import ModelSource
from polyrail.ops import Rows
from tests.support import edit_json, log_probs, oracle, random_ids
from tests.tiny import GPT2, SMOL, write_tiny

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-head-dim": ("llama", {"head_dim": 32}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-odd": ("llama", {"hidden_size": 72, "intermediate_size": 101, "vocab_size": 331}),
    "llama-shards": ("llama", {"shards": 3}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-options": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100, "tie_word_embeddings": False},
    ),
}
TEXT = topics["assignment"]


def assert_matches(engine, model, prompts, tokens):
    """One ragged batch of ours against the oracle on each unpadded input."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=3, prompt_logprobs=True)
    for result in engine.generate(prompts, params):
        prompt, output = result.prompt_token_ids, result.outputs[0]
        ids = prompt + output.token_ids
        expected = log_probs(model, ids[:-1])
        assert output.token_ids == expected[-tokens:].argmax(-1).tolist()
        chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert result.prompt_logprobs[0] is None
        assert result.prompt_logprobs[1:] + output.token_logprobs == pytest.approx(chosen, abs=1e-3)
        for top, row in zip(output.top_logprobs, expected[-tokens:], strict=True):
            assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
            assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-3)


@pytest.mark.parametrize("ops", ["auto", "reference"])
@pytest.mark.parametrize("name", TINY)
def test_tiny_models(tmp_path, name, ops):
    family, config = TINY[name]
    write_tiny(tmp_path, family, **config)
    # In transformers 5.0, only the eager attention heeds GPT-2's scaling options.
    model = oracle(tmp_path, attn_implementation="eager")
    with Engine(tmp_path, ops=ops, max_batch_tokens=100) as engine:
        assert_matches(engine, model, [random_ids(n, n) for n in (1, 37, 300)], 24)


@pytest.mark.parametrize("build", runnable_builds())
def test_each_build(tiny, build, monkeypatch):
    monkeypatch.setenv(BUILD_VARIABLE, build)
    with Engine(tiny) as engine:
        assert {binding.provider for binding in engine._loop.runner.registry.bindings} == {build}
        assert_matches(engine, oracle(tiny), [random_ids(n, n) for n in (1, 37, 300)], 24)


def test_rope_in_the_older_spelling(tmp_path):
    write_tiny(tmp_path)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=300, rope_scaling=scaling)
    with Engine(tmp_path) as engine:
        assert_matches(engine, oracle(tmp_path), [random_ids(200)], 8)


@pytest.mark.parametrize(("name", "fixture"), [(SMOL, "smol"), (GPT2, "gpt2")])
def test_real_models(name, fixture, request):
    prompts = ["The sky is", "def fibonacci(n):\n", TEXT[:1500]]
    assert_matches(request.getfixturevalue(fixture), oracle(name), prompts, 32)


@pytest.mark.parametrize(
    ("name", "dtype"), [(SMOL, "bfloat16"), (SMOL, "float16"), (GPT2, "bfloat16")]
)
def test_narrow_types_err_no_more_than_transformers(name, dtype):
    with Engine(name, dtype=dtype) as engine:
        (result,) = engine.generate(TEXT[:400], SamplingParams(max_tokens=1, prompt_logprobs=True))
    ids = result.prompt_token_ids

    def scores(dtype):
        return log_probs(oracle(name, dtype), ids[:-1])[range(len(ids) - 1), ids[1:]]

    exact = scores(torch.float32)
    ours = (torch.tensor(result.prompt_logprobs[1:]) - exact).abs()
    theirs = (scores(getattr(torch, dtype)) - exact).abs()
    assert 0 < ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_references_give_transformers_gradients(tmp_path, family):
    """With no cache and no packing, the same model file can be trained."""
    source = ModelSource(str(write_tiny(tmp_path, family)), "huggingface")
    weights, _ = source.stored_weights()
    model = source.model
    for name, empty in list(model.named_parameters()):
        path, _, kind = name.rpartition(".")
        weights.fill(name, values := torch.empty(empty.shape))
        setattr(model.get_submodule(path), kind, torch.nn.Parameter(values))
    ids = torch.tensor(random_ids(30))
    rows = Rows(torch.tensor([0, 30]), torch.tensor([30]), [0, 30], [30])
    logits = model.head(model(Batch(ids, torch.arange(30), rows)))
    torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).backward()

    theirs = oracle(tmp_path).requires_grad_()
    theirs(ids[None], labels=ids[None]).loss.backward()
    table = model.embedding or model.head
    torch.testing.assert_close(table.weight.grad, theirs.get_input_embeddings().weight.grad)

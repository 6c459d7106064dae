"""An engine that is given new weights answers as one that has loaded them."""

import pytest
import torch
from safetensors.torch import load_file

from polyrail import Engine, ModelError, SamplingParams
from tests.support import oracle, random_ids
from tests.tiny import write_tiny

PROMPT = random_ids(100)
PARAMS = SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True)
Q = "model.layers.0.self_attn.q_proj.weight"


def answer(engine, prompt=PROMPT):
    return engine.generate([prompt], PARAMS)[0].outputs[0]


def loaded(folder, prompt=PROMPT, **options):
    with Engine(folder, **options) as engine:
        return answer(engine, prompt)


@pytest.fixture
def other(tmp_path):
    return write_tiny(tmp_path / "other", seed=1)


@pytest.mark.parametrize("source", ["checkpoint", "state_dict"])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gemma3_text", "mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_text"]
)
def test_nothing_of_the_old_weights_is_reused(tmp_path, family, source):
    old, new = (write_tiny(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    is_file = source == "checkpoint"
    weights = load_file(new / "model.safetensors") if is_file else oracle(new).state_dict()
    with Engine(old) as engine:
        before = answer(engine)
        assert answer(engine) == before
        assert (hits := engine.stats().prefix_hit_tokens) > 0
        engine.update_weights(weights)
        assert answer(engine) == loaded(new) != before
        assert engine.stats().prefix_hit_tokens == hits


def test_some_weights_can_be_updated_in_another_dtype(tiny, tmp_path):
    model = oracle(tiny)
    mlp = model.model.layers[1].mlp
    for parameter in mlp.parameters():
        parameter.data *= -1.5
    model.save_pretrained(tmp_path / "changed")
    with Engine(tiny, dtype="bfloat16") as engine:
        engine.update_weights(mlp.named_parameters("model.layers.1.mlp"))
        expected = loaded(tmp_path / "changed", dtype="bfloat16")
        assert answer(engine).token_logprobs == expected.token_logprobs


def test_a_running_request_goes_on_with_the_new_weights_alone(tiny, other):
    with Engine(tiny) as engine:
        deltas = engine.stream(PROMPT, SamplingParams(max_tokens=11, logprobs=0, ignore_eos=True))
        start = [token for _ in range(3) for token in next(deltas).token_ids]
        engine.update_weights(load_file(other / "model.safetensors"))
        rest = [one for delta in deltas for one in delta.token_logprobs]
        assert (stats := engine.stats()).free_blocks == stats.total_blocks
    assert rest == loaded(other, PROMPT + start).token_logprobs


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x: x.pop(Q), "q_proj.weight is missing"),
        (lambda x: x.update({Q: x[Q][1:]}), "has the shape"),
        (lambda x: x.update({Q: x[Q] * torch.inf}), "not finite"),
        (lambda x: x.update({Q: x[Q].numpy()}), "must be a tensor"),
        (lambda x: x.update({Q + "s": x[Q]}), "no tensor .*Did you mean"),
    ],
)
def test_a_refused_update_changes_nothing(tiny, other, spoil, complaint):
    spoil(weights := load_file(other / "model.safetensors"))
    with Engine(tiny, prefix_caching=False) as engine:
        before = answer(engine)
        with pytest.raises(ModelError, match=complaint):
            engine.update_weights(weights)
        assert answer(engine) == before


def test_quantised_weights_are_refused(tiny, other):
    with Engine(tiny, quantization="int8") as engine, pytest.raises(ModelError, match="quantised"):
        engine.update_weights(load_file(other / "model.safetensors"))

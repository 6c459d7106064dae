"""An oracle gives the distribution after each id of a prompt and its output, but the last."""

from copy import deepcopy

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu

from polyrail import SamplingParams
from tests.support import log_probs


def assert_matches(engine, oracle, prompts, tokens):
    """One ragged batch of ours against the oracle on each unpadded input."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=3, prompt_logprobs=True)
    for result in engine.generate(prompts, params):
        prompt, output = result.prompt_token_ids, result.outputs[0]
        ids = prompt + output.token_ids
        expected = oracle(tuple(prompt), tuple(output.token_ids))
        assert output.token_ids == expected[-tokens:].argmax(-1).tolist()
        chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert result.prompt_logprobs[0] is None
        assert result.prompt_logprobs[1:] + output.token_logprobs == pytest.approx(chosen, abs=1e-3)
        for top, row in zip(output.top_logprobs, expected[-tokens:], strict=True):
            assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
            assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-3)


def whole(model):
    return lambda prompt, output: log_probs(model, prompt + output[:-1])


def each_length(model):
    """With LongRoPE, each distribution comes from a pass over just the tokens known by then."""

    def oracle(prompt, output):
        later = (log_probs(model, prompt + output[:end])[-1:] for end in range(1, len(output)))
        return torch.cat([log_probs(model, prompt), *later])

    return oracle


def stepwise(model):
    """Dynamic RoPE depends on what is cached, and transformers keeps its state in the model."""

    def oracle(prompt, output):
        generated = deepcopy(model).generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            min_new_tokens=len(output),
            max_new_tokens=len(output),
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        read = log_probs(deepcopy(model), prompt)[:-1]
        return torch.cat([read, torch.cat(generated.logits).log_softmax(-1)])

    return oracle


def by_formula(model, turn, bias=lambda places: 0):
    """A Llama's or Qwen2's weights in plain torch, with `turn` and `bias` in place of its RoPE."""
    config, weights = model.config, model.state_dict()
    heads = config.num_attention_heads

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], weights[f"model.{name}.weight"], config.rms_norm_eps)

    def project(x, layer, name):
        name = f"model.layers.{layer}.{name}_proj"
        return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def oracle(prompt, output):
        x = weights["model.embed_tokens.weight"][list(prompt + output[:-1])]
        places = torch.arange(len(x))
        for n in range(config.num_hidden_layers):
            y = norm(x, f"layers.{n}.input_layernorm")
            q, k, v = (
                project(y, n, f"self_attn.{one}").unflatten(1, (heads, -1)).transpose(0, 1)
                for one in "qkv"
            )
            q, k = turn(q, k, len(prompt))
            scores = q @ k.mT / q.shape[-1] ** 0.5 + bias(places)
            shares = scores.masked_fill(places > places[:, None], -torch.inf).softmax(-1)
            x = x + project((shares @ v).transpose(0, 1).flatten(1), n, "self_attn.o")
            y = norm(x, f"layers.{n}.post_attention_layernorm")
            x = x + project(
                silu(project(y, n, "mlp.gate")) * project(y, n, "mlp.up"), n, "mlp.down"
            )
        return linear(norm(x, "norm"), weights["lm_head.weight"]).log_softmax(-1)

    return oracle

"""GRPO beside the engine that samples for it, and beside its formula over transformers."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from polyrail.errors import OptionError, PolyrailError
from polyrail.export.tensors import as_stored, with_rows
from polyrail.train.grpo.builtin_rewards import exact_answer, valid_json
from polyrail.train.grpo.sampler import Sampler
from tests.support import edit_json
from tests.tiny import write_tiny
from tests.train import support
from tests.train.support import curve, write_data, write_lines
from tests.train.test_exactness import eager, stored_gradients

REWARDS = Path(__file__).with_name("rewards.py")
USUAL = {
    "reward": [f"{REWARDS}:low_bytes"],
    "batch_size": 2,
    "num_generations": 3,
    "max_tokens": 7,
    "max_steps": 3,
    "learning_rate": 0.01,
}


@pytest.fixture
def prompts(tmp_path):
    return write_data(tmp_path / "prompts.jsonl", "grpo", count=4)


def train(model, data, out, **options):
    return support.train(model, data, out, "grpo", **USUAL | options)


def opened(model, data, out, **options):
    return support.opened(model, data, out, "grpo", **USUAL | options)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_the_trainer_has_the_samplers_bits(
    tmp_path, prompts, out, family, dtype, lora_rank, caplog
):
    folder = write_tiny(tmp_path / "model", family)
    options = {"dtype": dtype, "lora_rank": lora_rank, "kl_beta": 0.1, "max_tokens": 30}
    with opened(folder, prompts, out, **options) as run:
        steps = [run.step(step) for step in (1, 2, 3)]
    assert curve(steps, "logprob_mismatch") == [0, 0, 0]
    assert steps[0]["kl"] == 0 < steps[2]["kl"]
    assert "Importance weights" not in caplog.text


def test_a_sampler_that_differs_is_measured_and_corrected_for(
    tiny, prompts, out, monkeypatch, caplog
):
    start = Sampler.__init__

    def with_int8_cache(self, *arguments):
        with monkeypatch.context() as patch:
            engine = Sampler.__mro__[1]
            plain = engine.__init__
            patch.setattr(engine, "__init__", lambda *x, **y: plain(*x, **y, kv_cache_dtype="int8"))
            start(self, *arguments)

    monkeypatch.setattr(Sampler, "__init__", with_int8_cache)
    assert all(0 < one < 1 for one in curve(train(tiny, prompts, out), "logprob_mismatch"))
    assert caplog.text.count("Importance weights") == 1


def token_scores(model, rollouts, temperature):
    found = []
    for row in (row for rollout in rollouts for row in rollout.rows):
        ids = torch.tensor(row.ids).long()
        predicted = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
        found.append(predicted.gather(1, ids[1:, None])[torch.tensor(row.scored), 0])
    return torch.cat(found)


def formula(model, rollouts, old, old_plain, reference, temperature):
    now = token_scores(model, rollouts, temperature)
    advantages, sampled = (
        torch.cat([getattr(one, name) for one in rollouts]) for name in ("advantages", "sampled")
    )
    ratio, weight = (now - old).exp(), (old_plain - sampled).exp().clamp(max=2)
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return (0.1 * ((reference - now).exp() - (reference - now) - 1) - weight * gain).mean()


def beside_the_formula(folder, prompts, out, trained, **options):
    """Learns again from step 1's samples, with their scores shifted so that every term acts."""
    temperature, shifts = 0.7, []
    options |= {
        "kl_beta": 0.1,
        "temperature": temperature,
        "max_steps": 1,
        "micro_batch_tokens": 50,
    }
    with opened(folder, prompts, out, reward=[f"{REWARDS}:by_position"], **options) as run:
        run.finish()
        for rollout in run.rollouts:
            shifts.append(torch.arange(len(rollout.sampled)).add(len(shifts)).sin())
            rollout.sampled += shifts[-1]
            rollout.before[1::2] -= shifts[-1] / 2
        figures = run._learn(run.rollouts, "")
    with torch.no_grad():
        old, plain = (token_scores(eager(folder), run.rollouts, x) for x in (temperature, 1))
    loss = formula(
        model := trained(), run.rollouts, old - torch.cat(shifts) / 2, plain, old, temperature
    )
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-4)
    assert figures["clipped"] > 0
    return run, model


def assert_same_gradient(ours, theirs, name):
    assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-5, name


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
def test_the_loss_and_its_gradients_are_the_formulas(tmp_path, prompts, out, family):
    assert_follows_the_formula(tmp_path, prompts, out, family)


def assert_follows_the_formula(tmp_path, prompts, out, family):
    folder = write_tiny(tmp_path / "model", family)
    options = {"learning_rate": 2e-3, "recompute": family == "qwen3"}
    run, theirs = beside_the_formula(
        folder, prompts, out, lambda: eager(out).requires_grad_(), **options
    )
    gradients = stored_gradients(theirs, tmp_path / "gradients", lambda _: None)
    expected = {run._plan.source.model.names.bare(name): x for name, x in gradients.items()}
    for one in run.shards:
        for part, rows in with_rows(run._plan.parts[one.name]):
            zero = as_stored(part, torch.zeros(part.shape))
            ours = as_stored(part, one.parameter.grad[rows]) - zero
            if part.name in expected:
                assert_same_gradient(ours, expected[part.name].view_as(ours), part.name)
    assert curve(support.metrics(out), "logprob_mismatch") == [0]


def test_an_adapters_gradients_are_pefts(tiny, prompts, out):
    def trained():
        return PeftModel.from_pretrained(eager(tiny), out, is_trainable=True)

    run, theirs = beside_the_formula(tiny, prompts, out, trained, lora_rank=4)
    for one in run.shards:
        name = "base_model.model.model." + one.name.replace(".weight", ".default.weight")
        assert_same_gradient(one.parameter.grad, theirs.get_parameter(name).grad, name)


def test_advantages_are_relative_to_the_group(tiny, prompts, out):
    with opened(tiny, prompts, out, batch_size=1, max_steps=1) as run:
        run.finish()
    rewards = torch.tensor(lines(out / "samples.jsonl")[0]["rewards"])
    (rollout,) = run.rollouts
    lengths = torch.tensor([row.scored.sum() for row in rollout.rows])
    expected = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).repeat_interleave(lengths)
    torch.testing.assert_close(rollout.advantages, expected)


def test_the_checkpoints_own_sampling_settings_are_not_used(tiny, tmp_path, prompts, out):
    folder = write_tiny(tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=5.0)
    train(folder, prompts, out, max_steps=1)
    train(tiny, prompts, tmp_path / "plain", max_steps=1)
    assert lines(out / "samples.jsonl") == lines(tmp_path / "plain/samples.jsonl")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_killed_run_resumes_with_the_same_samples_and_weights(
    tiny, tmp_path, prompts, out, lora_rank
):
    options = {"lora_rank": lora_rank, "max_steps": 4, "kl_beta": 0.05, "num_iterations": 2}
    expected = train(tiny, prompts, whole := tmp_path / "whole", **options)
    with opened(tiny, prompts, out, save_steps=2, **options) as run:
        step = run.step
        run.step = lambda number: step(number) if number < 4 else sys.exit()
        with pytest.raises(SystemExit):
            run.finish()
    found = train(tiny, prompts, out, resume=True, **options)
    assert curve(found) == curve(expected)
    assert lines(out / "samples.jsonl") == lines(whole / "samples.jsonl")
    ours, theirs = (load_file(next(one.glob("*.safetensors"))) for one in (out, whole))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_equal_rewards_give_no_gradient_and_no_nan(tiny, prompts, out):
    steps = train(tiny, prompts, out, reward=[f"{REWARDS}:constant"])
    assert curve(steps) == curve(steps, "grad_norm") == [0, 0, 0]
    assert curve(steps, "kl") == [None] * 3


@pytest.mark.parametrize("prompt", ["Why?", [{"role": "user", "content": "Why?"}]])
def test_rewards_are_called_as_trl_calls_them_and_weighted(tiny, tmp_path, out, prompt):
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": prompt, "Level": 3, "answer": "x"}])
    rewards = {"reward": [f"{REWARDS}:recorded", f"{REWARDS}:constant"], "reward_weights": [2, -10]}
    *_, step, held_out = train(tiny, data, out, max_steps=1, eval_data=data, **rewards)
    (sample,), call = (
        lines(out / "samples.jsonl"),
        sys.modules["polyrail_rewards_rewards"].CALLS[-2],
    )
    assert (call["prompts"], call["Level"], call["answer"]) == ([prompt] * 3, [3] * 3, ["x"] * 3)
    as_messages = [[{"role": "assistant", "content": text}] for text in sample["completions"]]
    assert call["completions"] == (sample["completions"] if prompt == "Why?" else as_messages)
    assert sample["rewards"] == [-1, 1, 3]
    assert (step["reward"], step["reward_std"], step["reward/recorded"]) == (1, 2, 1.5)
    assert step["completion_length"] == sum(map(len, call["completion_ids"])) / 3
    assert held_out["eval_reward"] == -1
    assert len(set(sys.modules["polyrail_rewards_rewards"].LOOPS[-3:])) == 1


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("raise", r"raised KeyError \('oops'\) at .*rewards.py, line \d+"),
        ("nan", "returned nan"),
        ("short", "returned 1 values for 3 answers"),
        ("none", "returned None, and not a list of numbers"),
    ],
)
def test_a_faulty_reward_names_its_row_and_keeps_the_checkpoint(
    tiny, tmp_path, out, fault, complaint
):
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": "a"}, {"prompt": "b", "fault": fault}])
    with pytest.raises(
        PolyrailError, match=f"faulty {complaint}, for .*line 2.*step-000002 is kept"
    ):
        train(tiny, data, out, reward=[f"{REWARDS}:faulty"], save_steps=1)
    assert (out / "checkpoints/step-000002/state.json").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"reward": []}, "Give --reward"),
        ({"reward": ["length"]}, "no reward 'length'"),
        ({"reward": ["nowhere.py:f"]}, "does not exist"),
        ({"reward": [f"{REWARDS}:constnat"]}, "Did you mean 'constant'"),
        ({"reward_weights": [1, 2]}, "a factor for each"),
        ({"reward_weights": [math.nan]}, "reward_weights"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"max_tokens": 512}, "no room for a prompt"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    tiny, prompts, out, options, complaint
):
    with pytest.raises(OptionError, match=complaint):
        train(tiny, prompts, out, **options)
    assert not out.exists()


def test_another_kind_refuses_grpos_settings(tiny, data, out):
    with pytest.raises(OptionError, match="kl_beta is for grpo"):
        support.train(tiny, data, out, kl_beta=0.1)


def test_the_builtin_rewards():
    right = [
        "72",
        " 72.\n",
        "<think>7</think>72",
        r"So \boxed{72}.",
        "a\n#### 72",
        "<answer>72</answer>",
    ]
    wrong = ["", "172", "72 or 73", r"\boxed{72} \boxed{73}"]
    for answer in (72, "Twice 36.\n#### 72"):
        assert exact_answer(right + wrong, [answer] * 10) == [1] * 6 + [0] * 4
    pairs = {"4": 4.0, "four": ["4", "four"], "1000": "#### 1,000", "007": 7}
    assert exact_answer(list(pairs), list(pairs.values())) == [1, 1, 1, 0]
    texts = ['{"a": 1}', "<think>hm</think> [1]", "7", '{"a": NaN}', '{"a": 1} and', "[" * 10**5]
    assert valid_json([[{"role": "assistant", "content": x}] for x in texts]) == [1, 1, 0, 0, 0, 0]

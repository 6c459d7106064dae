"""Packed training beside transformers and PEFT, which take one example at a time."""

import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import logsigmoid

from polyrail import Engine, SamplingParams
from polyrail.export.tensors import as_stored, with_rows
from polyrail.train.objectives import CrossEntropy
from tests.models.remote_code import TWINS
from tests.models.variants import VARIANTS
from tests.support import oracle, random_ids
from tests.tiny import SIZES, write_tiny
from tests.train.support import (
    assert_served,
    curve,
    mean_loss,
    opened,
    scores,
    train,
    write_data,
)
from tests.train.test_data import write_indexed

FAMILIES = sorted(SIZES.keys() - {"gemma3", "granite"})
IDS = random_ids(30)


def eager(folder):
    return oracle(folder, attn_implementation="eager")


def stored_gradients(model, folder, convert):
    """transformers spells them as it spells its weights in a checkpoint."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():  # Polyrail has those that are stored as parameters too.
        buffer.zero_()
    model.save_pretrained(folder)
    convert(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", [*FAMILIES, *TWINS])
def test_loss_and_gradients(family, data, out, tmp_path):
    twin, config, convert = TWINS.get(family, (family, {}, lambda folder: None))
    folder = write_tiny(tmp_path / "model", twin, **config)
    theirs = eager(folder).requires_grad_()
    convert(folder)
    options = {"batch_size": 6, "micro_batch_tokens": 200, "recompute": family in ("gptj", "qwen3")}
    with opened(folder, data, out, **options) as run:
        examples = run.order.examples(1)
        found = run.passes.learn(examples, CrossEntropy())
        norm, plan = run.optimizer.reduce_gradients(), run._plan
    torch.testing.assert_close(found, scores(theirs, examples).detach(), atol=1e-3, rtol=1e-5)

    mean_loss(theirs, examples).backward()
    gradients = stored_gradients(theirs, tmp_path / "gradients", convert)
    expected = {plan.source.model.names.bare(name): x for name, x in gradients.items()}
    ours = {
        part.name: as_stored(part, one.parameter.grad[rows])
        - as_stored(part, torch.zeros(part.shape))
        for one in run.shards
        for part, rows in with_rows(plan.parts[one.name])
    }
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-3)
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), rel=1e-4)


def test_a_run_follows_torchs_optimiser_and_transformers_schedule(tiny, data, out):
    from transformers import get_cosine_schedule_with_warmup

    options = {"max_steps": 7, "warmup_steps": 2, "weight_decay": 0.5, "max_grad_norm": 2.0}
    options |= {"batch_size": 2, "gradient_accumulation_steps": 2}
    with opened(tiny, data, out, **options) as run:
        steps = [run.order.examples(step) for step in range(1, 8)]
    records = train(tiny, data, out, eval_data=data, eval_steps=4, **options)

    theirs, losses = eager(tiny).requires_grad_(), []
    groups = [
        {"params": [x for x in theirs.parameters() if x.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0), (2, 0.5))
    ]
    adam = torch.optim.AdamW(groups, lr=1e-3)
    schedule = get_cosine_schedule_with_warmup(adam, 2, 7)
    for step, examples in enumerate(steps, 1):
        rate = 1e-3 * (step / 2 if step <= 2 else schedule.lr_lambdas[0](step - 1))
        for group in adam.param_groups:
            group["lr"] = rate
        (loss := mean_loss(theirs, examples)).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0) > 2
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
    assert curve(records) == pytest.approx(losses, abs=1e-4)
    assert [one["step"] for one in records if "eval_loss" in one] == [0, 4, 7]
    epoch = [example for examples in steps[:3] for example in examples]
    assert records[-1]["eval_loss"] == pytest.approx(mean_loss(theirs, epoch).item(), abs=1e-4)
    with Engine(out) as engine:
        assert_served(engine, theirs, IDS)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_dpo_equals_its_formula(tiny, tmp_path, lora_rank):
    pairs = write_data(tmp_path / "pairs.jsonl", "dpo", count=8)
    options = {"kind": "dpo", "dpo_beta": 0.3, "lora_rank": lora_rank, "lr_scheduler": "constant"}
    with opened(tiny, pairs, tmp_path / "unused", **options) as run:
        examples = run.order.examples(4)
    records = train(tiny, pairs, tmp_path / "four", max_steps=4, **options)
    train(tiny, pairs, three := tmp_path / "three", max_steps=3, **options)

    policy = PeftModel.from_pretrained(eager(tiny), three) if lora_rank else eager(three)
    ratios = scores(policy, examples) - scores(eager(tiny), examples)
    rewards = 0.3 * (ratios[0::2] - ratios[1::2])
    assert records[0]["loss"] == pytest.approx(0.693147, abs=1e-4)
    assert records[3]["loss"] == pytest.approx(-logsigmoid(rewards).mean().item(), abs=1e-4)
    assert records[3]["reward_margin"] == pytest.approx(rewards.mean().item(), abs=1e-3)
    assert records[3]["reward_margin"] > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_and_the_engine_load_an_adapter(family, data, out, tmp_path):
    folder = write_tiny(tmp_path / "model", family)
    options = {"lora_rank": 4, "batch_size": 12, "max_steps": 2, "learning_rate": 1e-2}
    records = train(folder, data, out, eval_data=data, **options)
    with opened(folder, data, tmp_path / "unused", **options) as run:
        examples = run.order.examples(1)

    theirs = PeftModel.from_pretrained(eager(folder), out)
    assert records[-1]["eval_loss"] < records[0]["eval_loss"] - 0.05
    assert records[-1]["eval_loss"] == pytest.approx(mean_loss(theirs, examples).item(), abs=1e-4)
    with Engine(folder, lora=out) as engine:
        assert_served(engine, theirs, IDS)


SAVED = ["llama-tied-head-dim", "gpt2", "bloom", "codegen", "gemma3", "opt", "mixtral"]
LEGACY = ["opt-350m", "qwen-ntk-logn", "chatglm3-ungrouped", "baichuan2-13b"]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", SAVED + LEGACY)
def test_what_is_served_is_what_was_trained(name, lora_rank, out, tmp_path):
    (folder := tmp_path / "model").mkdir()
    VARIANTS[name](folder)
    ids = write_indexed(tmp_path / "ids", [[IDS]])
    options = {"lora_rank": lora_rank, "max_steps": 2, "learning_rate": 3e-3, "max_length": 36}
    records = train(folder, ids, out, "pretrain", eval_data=ids, **options)

    with Engine(folder, lora=out) if lora_rank else Engine(out) as engine:
        (result,) = engine.generate([IDS], SamplingParams(max_tokens=1, prompt_logprobs=True))
        if name in SAVED:
            theirs = PeftModel.from_pretrained(eager(folder), out) if lora_rank else eager(out)
            assert_served(engine, theirs, IDS)
    served = -sum(result.prompt_logprobs[1:]) / (len(IDS) - 1)
    assert served == pytest.approx(records[-1]["eval_loss"], abs=1e-4)
    assert served < records[0]["eval_loss"] - 0.05


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma2"])
def test_pretraining_from_scratch(family, out, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = write_tiny(tmp_path / "model", family)
    names = load_file(folder / "model.safetensors").keys()
    (folder / "model.safetensors").unlink()
    text = write_data(tmp_path / "text.jsonl", "pretrain", count=40)
    options = {"from_scratch": True, "max_length": 32, "max_steps": 8, "learning_rate": 1e-2}
    losses = curve(train(folder, text, out, "pretrain", **options))

    assert losses[0] == pytest.approx(math.log(320), abs=0.3)
    assert losses[-1] < losses[0] / 2
    assert load_file(out / "model.safetensors").keys() == names
    with Engine(out) as engine:
        assert_served(engine, AutoModelForCausalLM.from_pretrained(out), IDS)


def test_a_stored_copy_of_a_tied_head_does_not_go_stale(data, out, tmp_path):
    folder = write_tiny(tmp_path / "model", tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    train(folder, data, out, max_steps=1)
    assert "lm_head.weight" not in load_file(out / "model.safetensors")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_keeps_float32_master_weights(tiny, data, tmp_path, lora_rank):
    options = {"max_steps": 4, "lora_rank": lora_rank}
    exact = curve(train(tiny, data, tmp_path / "exact", **options))
    mixed = curve(train(tiny, data, out := tmp_path / "mixed", dtype="bf16", **options))
    assert mixed == pytest.approx(exact, abs=0.05)
    assert mixed != pytest.approx(exact, abs=1e-4)

    with opened(tiny, data, tmp_path / "unused", dtype="bf16", **options) as run:
        assert {one.parameter.dtype for one in run.shards} == {torch.float32}
    if not lora_rank:
        assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
        assert {x.dtype for x in load_file(out / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(("kind", "lora_rank"), [("sft", 0), ("dpo", 4)])
def test_the_serving_kernels_train_as_torchs_do(tiny, tmp_path, monkeypatch, kind, lora_rank):
    data, options = write_data(tmp_path / "data.jsonl", kind), {"lora_rank": lora_rank, "epochs": 2}
    expected = train(tiny, data, tmp_path / "torch", kind, **options)
    monkeypatch.setattr("polyrail.devices.cpu.device.Cpu.torch_is_slow_in", lambda *_: True)
    found = train(tiny, data, tmp_path / "served", kind, **options)
    assert curve(found) == pytest.approx(curve(expected), abs=1e-4)
    assert curve(found) != curve(expected)

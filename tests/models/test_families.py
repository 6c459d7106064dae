"""Every decoder family beside its oracle, and beside itself under load."""

import shutil

import pytest

from polyrail import Engine, SamplingParams
from tests.internals import runner_of
from tests.models.oracles import assert_matches
from tests.models.variants import SPELLINGS, VARIANTS
from tests.support import random_ids
from tests.text.legacy_tokenizers import WRITERS

# Windows are 20 tokens, and the lengths that dynamic scalings start from are 36 to 40.
PROMPTS = [random_ids(length, length) for length in (1, 37, 150)]
SMALL = {"block_size": 16, "num_blocks": 64, "max_batch_tokens": 100}
SCORED = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=2)


def answers(results):
    outputs = [result.outputs[0] for result in results]
    return [(output.token_ids, output.token_logprobs, output.top_logprobs) for output in outputs]


@pytest.mark.parametrize("ops", ["auto", "reference"])
@pytest.mark.parametrize("name", VARIANTS)
def test_against_the_oracle(variant, name, ops):
    folder, oracle = variant(name)
    with Engine(folder, ops=ops, **SMALL) as engine:
        assert_matches(engine, oracle, PROMPTS, 13)
        runner = runner_of(engine)
        if ops == "auto":
            assert not [one for one in runner.registry.bindings if one.provider == "reference"]
            assert {len(one.segments) for one in runner.graphs.by_size.values()} == {1}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_options_and_ways_of_storing(variant, name):
    folder, oracle = variant(name)
    with Engine(folder, **SMALL) as engine:
        assert_matches(engine, oracle, PROMPTS, 13)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_batch_of_eight_answers_as_each_alone(variant, name):
    prompts = [random_ids(length, length) for length in (1, 2, 15, 16, 33, 38, 41, 90)]
    with Engine(variant(name)[0], prefix_caching=False, **SMALL) as engine:
        alone = [engine.generate(prompt, SCORED)[0] for prompt in prompts]
        assert answers(engine.generate(prompts, SCORED)) == answers(alone)


@pytest.mark.parametrize("name", ["dynamic", "qwen-ntk-logn"])
def test_dynamic_rope_survives_preemption(variant, name):
    prompts = [random_ids(length, length) for length in (30, 35, 45, 50)]
    params = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=2)
    with Engine(variant(name)[0], **SMALL) as engine:
        expected = answers(engine.generate(prompts, params))
        assert engine.stats().preemptions == 0
    with Engine(variant(name)[0], **SMALL | {"num_blocks": 14}) as engine:
        assert answers(engine.generate(prompts, params)) == expected
        assert engine.stats().preemptions > 0


@pytest.mark.parametrize("name", ["dynamic", "qwen-ntk-logn"])
def test_dynamic_rope_reuses_only_blocks_that_turned_alike(variant, name):
    """The same start turns by other angles in a longer prompt, or in one that was an output."""
    params = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=2)
    text = random_ids(100)
    with Engine(variant(name)[0], prefix_caching=False, **SMALL) as engine:
        continued = text[:35] + engine.generate(text[:35], params)[0].outputs[0].token_ids
        prompts = [text[:35], continued, text[:60], text, text[:36], text]
        expected = answers(engine.generate(prompts, params))
    with Engine(variant(name)[0], **SMALL) as engine:
        assert answers(engine.generate(prompt, params)[0] for prompt in prompts) == expected
        assert engine.stats().prefix_hit_tokens >= 32 + 96  # the last two prompts'


def chatml(raw):
    turns = "system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n你好<|im_end|>\n"
    return raw.encode(f"<|im_start|>{turns}<|im_start|>assistant\n", allowed_special="all")


def chatglm3(raw):
    mask, start, user, assistant = (len(raw) + n for n in (1, 3, 6, 7))
    return [mask, start, user, *raw.encode("\n"), *raw.encode("你好"), assistant]


CHATS = {
    "qwen": ("qwen", chatml),
    "chatglm2": (
        "chatglm2",
        lambda raw: [len(raw) + 1, len(raw) + 3, *raw.encode("[Round 1]\n\n问：你好\n\n答：")],  # noqa: RUF001
    ),
    "chatglm3": ("chatglm3", chatglm3),
    "glm-4-9b-chat": (
        "glm4",
        lambda raw: raw.encode("[gMASK]<sop><|user|>\n你好<|assistant|>", allowed_special="all"),
    ),
    "baichuan2-13b": (
        "baichuan",
        lambda raw: [raw["<reserved_106>"], *raw.encode("你好"), raw["<reserved_107>"]],
    ),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_legacy_family_chats(variant, name, tmp_path):
    (folder, oracle), (tokenizer, spell) = variant(name), CHATS[name]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    prompt = spell(WRITERS[tokenizer](tmp_path))
    with Engine(tmp_path) as engine:
        (result,) = engine.chat([{"role": "user", "content": "你好"}], SCORED)
    output = result.outputs[0]
    assert result.prompt_token_ids == prompt
    expected = oracle(tuple(prompt), tuple(output.token_ids))[-SCORED.max_tokens :]
    assert output.token_ids == expected.argmax(-1).tolist()
    assert output.text

# ruff: noqa: RUF001 (Chinese has its own punctuation)
import json
import shutil
from unittest import mock

import pytest
from transformers import AutoTokenizer

from polyrail import Engine
from polyrail.evaluate import likelihood
from polyrail.evaluate.benchmarks import CEVAL, MMLU
from polyrail.evaluate.dataset import Task
from polyrail.evaluate.exam import answer_tasks
from polyrail.evaluate.likelihood import log_likelihoods, reply_log_likelihoods
from polyrail.evaluate.methods import Generation, Likelihood, letter_in
from polyrail.evaluate.prompts import Prompter
from polyrail.evaluate.questions import Question
from tests.internals import runner_of
from tests.searching import logits_after, write_encoder_decoder
from tests.support import edit_json, log_probs, oracle, random_ids, scripted
from tests.tiny import CHAT_TEMPLATE, EOS

SHOTS = [Question("logic", f"Shot {n}?", tuple("wxyz"), "BCD"[n], "") for n in range(3)]
QUESTION = Question("logic", "Which?", tuple("1234"), "A", "")
TASK = Task(QUESTION, SHOTS[:1])
SHOT, ASKED = "Shot 0?\nA. w\nB. x\nC. y\nD. z", "Which?\nA. 1\nB. 2\nC. 3\nD. 4"
PLAIN = (
    "The following are multiple choice questions (with answers) about logic.\n\n"
    f"{SHOT}\nAnswer: B\n\n{ASKED}\nAnswer:"
)


@pytest.fixture(scope="module")
def reference(tiny):
    return oracle(tiny)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def whole_text_scores(reference, texts):
    """transformers' log-probability of each text, less that of the start that they share."""
    starts = range(min(map(len, texts)))
    start = max(n for n in starts if all(ids[:n] == texts[0][:n] for ids in texts))
    return [
        sum(row[token].item() for row, token in zip(table[start - 1 :], ids[start:], strict=False))
        for ids, table in ((ids, log_probs(reference, ids)) for ids in texts)
    ]


@pytest.mark.parametrize("alternatives", [1, 20, 320])
def test_log_likelihoods_match_transformers(engine, reference, monkeypatch, alternatives):
    monkeypatch.setattr(likelihood, "ALTERNATIVES", alternatives)
    endings = [
        [[1], [2], [3], [EOS]],
        [[7, 1], [7, 2], [7, 3], [7, 4]],
        [[7, 1, 9], [8], [7, 2], [5, EOS, 5]],
        [[7], [7, 2], [7, 2], [7, 2, 3]],
    ]
    groups = [
        [random_ids(30 + 7 * seed, seed) + ending for ending in four]
        for seed, four in enumerate(endings)
    ]
    for texts, scores in zip(groups, log_likelihoods(engine, groups), strict=True):
        assert scores == pytest.approx(whole_text_scores(reference, texts), abs=1e-4)


def test_a_letter_may_merge_with_the_end_of_the_prompt(copy, reference):
    tokenizer = json.loads((copy / "tokenizer.json").read_text("utf-8"))
    merges = [[":", "Ġ"], [":Ġ", "A"], ["Ġ", "C"]]
    tokenizer["model"]["merges"] = merges
    specials = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] |= specials | {a + b: 300 + n for n, (a, b) in enumerate(merges)}
    tokenizer["pre_tokenizer"]["use_regex"] = False
    edit_json(copy / "tokenizer.json", **tokenizer)
    theirs = AutoTokenizer.from_pretrained(copy)
    texts = [theirs.encode(f"{PLAIN} {letter}") for letter in "ABCD"]
    assert (texts[0][-1], texts[1][-2:]) == (301, [300, ord("B")])
    expected = whole_text_scores(reference, texts)

    with Engine(copy) as engine:
        method = Likelihood(engine, Prompter(engine, MMLU))
        assert method.encode(TASK) == texts
        assert log_likelihoods(engine, [texts])[0] == pytest.approx(expected, abs=1e-4)
        assert method.letters([texts]) == ["ABCD"[expected.index(max(expected))]]


@pytest.mark.parametrize(("family", "bos"), [("t5", []), ("bart", [5])])
def test_an_encoder_decoder_is_scored_on_its_output(tmp_path, family, bos):
    model = write_encoder_decoder(tmp_path, family)
    edit_json(tmp_path / "generation_config.json", forced_bos_token_id=bos[0] if bos else None)
    prompts, replies = [[7, 8, 9, 2], [11, 12, 2]], [[6], [7, 8], [7, 9]]

    def expected(prompt, reply):
        table = logits_after(model, prompt, bos + reply).log_softmax(-1)[len(bos) :]
        return table[range(len(reply)), reply].sum().item()

    with Engine(tmp_path) as engine:
        found = reply_log_likelihoods(engine, prompts, replies)
    for prompt, scores in zip(prompts, found, strict=True):
        assert scores == pytest.approx([expected(prompt, one) for one in replies], abs=1e-4)


def test_a_prompt_is_computed_once(tiny, monkeypatch):
    texts = [[*random_ids(400), letter] for letter in b"ABCD"]
    with Engine(tiny, block_size=16) as engine:
        runner = runner_of(engine)
        for alternatives, most in ((1, 400 + 4 * 16), (320, 400)):
            monkeypatch.setattr(likelihood, "ALTERNATIVES", alternatives)
            fresh = [[alternatives % 256, *ids[1:]] for ids in texts]
            with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
                log_likelihoods(engine, [fresh])
            assert (
                400 <= sum(len(call.args[0].token_ids) for call in forward.call_args_list) <= most
            )


def test_the_checkpoints_defaults_change_nothing(copy, reference):
    defaults = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "max_length": 9}
    defaults |= {"no_repeat_ngram_size": 1, "min_new_tokens": 8, "stop_strings": ["e"]}
    defaults |= {"num_beams": 4, "forced_eos_token_id": EOS, "suppress_tokens": [1]}
    edit_json(copy / "generation_config.json", **defaults)
    with Engine(copy) as engine:
        method = Generation(engine, Prompter(engine, MMLU), chat=True, output_tokens=8)
        (ids,) = method.encode(TASK)
        with mock.patch.object(engine, "generate", wraps=engine.generate) as generate:
            method.letters([[ids]])
        reply = engine.generate(*generate.call_args.args)[0].outputs[0].token_ids
        assert len(reply) == 8
        assert reply == log_probs(reference, ids + reply)[len(ids) - 1 : -1].argmax(-1).tolist()
        texts = [[*ids, ending] for ending in (ids[-1], ids[-2], EOS, 1)]
        expected = whole_text_scores(reference, texts)
        assert log_likelihoods(engine, [texts])[0] == pytest.approx(expected, abs=1e-4)


def test_prompts_read_as_published(engine):
    assert bytes(Prompter(engine, MMLU).plain(TASK)).decode() == PLAIN
    assert bytes(Prompter(engine, CEVAL).plain(TASK, "D")).decode() == (
        "以下是中国关于逻辑学考试的单项选择题，请选出其中的正确答案。\n\n"
        f"{SHOT}\n答案：B\n\n{ASKED}\n答案：D"
    )


@pytest.mark.parametrize("takes_system", [True, False])
@pytest.mark.parametrize(("benchmark", "primer"), [(MMLU, "The answer is:"), (CEVAL, "正确答案是")])
def test_a_chat_ends_in_the_primed_reply(copy, benchmark, primer, takes_system):
    opening = [("system", benchmark.instruction), ("user", SHOT)]
    if not takes_system:
        refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
        edit_json(copy / "tokenizer_config.json", chat_template=refusal + CHAT_TEMPLATE)
        opening = [("user", f"{benchmark.instruction}\n\n{SHOT}")]
    reply = f"{primer} B" if benchmark is MMLU else f"{primer}B"
    turns = [*opening, ("assistant", reply), ("user", ASKED), ("assistant", primer)]
    expected = AutoTokenizer.from_pretrained(copy).apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], continue_final_message=True
    )
    with Engine(copy) as engine:
        assert Prompter(engine, benchmark).chat(TASK) == expected["input_ids"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        ("**C**. Not D", "C"),
        ("(d)", "D"),
        ("b) Paris", "B"),
        ("a dog, so C", "C"),
        ("Because DNA, B", "B"),
        ("选项C正确", "C"),
        ("：Ｂ。", "B"),
        ("AB", None),
        ("2", None),
        ("", None),
    ],
)
def test_the_letter_in_a_reply(reply, letter):
    assert letter_in(reply) == letter


@pytest.mark.parametrize(("chat", "letter"), [(True, "A"), (False, None)])
def test_plain_text_is_read_only_to_the_end_of_its_line(engine, chat, letter):
    method = Generation(engine, Prompter(engine, MMLU), chat, output_tokens=32)
    with scripted([*b" one\n\nNext?\nA. two", EOS]):
        assert method.letters([method.encode(TASK)]) == [letter]


def test_shots_are_dropped_from_the_front_until_the_prompt_fits(engine):
    method = Generation(engine, Prompter(engine, MMLU), chat=False, output_tokens=4)
    (wanted,) = method.encode(Task(QUESTION, SHOTS[1:]))
    long = Task(Question("logic", "?" * 300, tuple("1234"), "A", ""), SHOTS)
    tasks = [long, Task(QUESTION, SHOTS), long]
    with mock.patch.object(engine, "generate", wraps=engine.generate) as generate:
        with scripted([*b"A", EOS]):
            answers = list(answer_tasks(method, tasks, len(wanted) + 4, batch_size=2))
        assert generate.call_args_list[0].args[0] == [wanted]
    assert [(one.correct, one.too_long, one.shots_dropped) for one in answers] == [
        (False, True, 0),
        (True, False, 1),
        (False, True, 0),
    ]
    assert next(answer_tasks(method, tasks[1:], len(wanted) + 3, batch_size=1)).shots_dropped == 2

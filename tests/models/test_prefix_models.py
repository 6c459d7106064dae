"""PLATO and UNIMO, beside the BERTs of transformers' that share their maths."""

import io
import os
import pickle
import random
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from polyrail import Engine, ModelError, RequestError, SamplingParams
from polyrail.cli.main import main
from tests.core.test_same_answer import watch_steps
from tests.internals import runner_of
from tests.models.prefix_models import CLS, MASK, SEP, SETTINGS, UNK, write_prefix_model
from tests.support import edit_json
from tests.text.chinese_tokenizers import write_plato_tokenizer, write_unimo_tokenizer

GREEDY = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=8)
BANNED = {"plato": [UNK, CLS, MASK], "plato-xl": [UNK, CLS, MASK], "unimo": [0, CLS, 4]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def write(kind):
        model = write_prefix_model(tmp_path_factory.mktemp(kind), kind)
        (write_unimo_tokenizer if kind == "unimo" else write_plato_tokenizer)(model.folder)
        return model

    return write


@pytest.fixture(params=SETTINGS)
def model(request, models):
    return models(request.param)


def dialogue(*lengths):
    """The context that holds turns of these lengths, and its roles."""
    context, roles = [CLS], [0]
    for turn, length in enumerate(lengths):
        context += [*random.Random(length).choices(range(6, 160), k=length), SEP]
        roles += [(len(lengths) - turn) % 2] * (length + 1)
    return context, roles


def assert_matches(model, result, context, roles):
    output = result.outputs[0]
    ids = result.prompt_token_ids + output.token_ids
    expected = model.log_probs(context, ids[len(context) : -1], roles)
    expected = expected[-len(output.token_ids) :]
    for top, row in zip(output.top_logprobs, expected, strict=True):
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-4)
        assert list(top.values()) == pytest.approx(row.topk(8).values.tolist(), abs=1e-4)
    expected[:, BANNED[model.kind]] = -torch.inf
    assert output.token_ids == expected.argmax(-1).tolist()


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_a_ragged_batch_equals_the_oracle(model, ops):
    dialogues = [dialogue(1), dialogue(14), dialogue(9, 20, 5), dialogue(150, 120), ([], [])]
    replies = [[CLS], [CLS], [CLS, 9, 8, 7], [CLS], [9, 8]]
    prompts = [context + reply for (context, _), reply in zip(dialogues, replies, strict=True)]
    with Engine(model.folder, ops=ops) as engine:
        results = engine.generate(prompts, GREEDY)
        if ops == "auto":
            runner = runner_of(engine)
            assert "reference" not in {binding.provider for binding in runner.registry.bindings}
            assert len(runner.graphs.by_size[len(prompts)].segments) == 1
    for result, (context, roles) in zip(results, dialogues, strict=True):
        assert_matches(model, result, context, roles)


def test_a_context_is_never_chunked(model):
    context, roles = dialogue(40, 50)
    with Engine(model.folder, max_batch_tokens=16) as engine:
        steps = watch_steps(engine)
        (result,) = engine.generate([*context, CLS, *range(10, 40)], GREEDY)
    assert steps[:2] == [[(0, len(context))], [(len(context), len(context) + 16)]]
    assert_matches(model, result, context, roles)


def test_a_context_is_reused_whole_or_not_at_all(model):
    # They share their first two blocks, and the first ends with its third.
    first, second = dialogue(33, 12), dialogue(33, 13)
    with Engine(model.folder, block_size=16) as engine:
        for (context, roles), hits in [(first, 0), (second, 0), (second, 0), (first, 48)]:
            (result,) = engine.generate([*context, CLS], GREEDY)
            assert engine.stats().prefix_hit_tokens == hits
            assert_matches(model, result, context, roles)


def test_the_same_ids_from_other_speakers_share_nothing(models):
    model = models("plato-xl")
    last = {"role": "user", "content": "为什么"}
    with Engine(model.folder, block_size=16) as engine:
        # A reply's start carries the prompt past the end of the context's last block.
        started = {"role": "assistant", "content": "世界" * 20}
        for first, hits in [("system", False), ("user", False), ("user", True)]:
            turns = [{"role": first, "content": "天空是蓝色的" * 5}, last, started]
            (result,) = engine.chat(turns, GREEDY)
            ids = result.prompt_token_ids
            context, opening = ids[: ids.index(CLS, 1)], ids.index(SEP)
            roles = [0] + [int(first == "user")] * opening + [1] * (len(context) - opening - 1)
            assert_matches(model, result, context, roles)
            assert bool(engine.stats().prefix_hit_tokens) == hits


def test_the_same_answer_alone_in_a_batch_and_preempted(model):
    prompts = [[*dialogue(*lengths)[0], CLS] for lengths in [(n, 2 * n) for n in range(1, 24, 3)]]
    sampled = replace(GREEDY, temperature=1.0, seed=3, n=3)
    params = [GREEDY, sampled] * 4
    with Engine(model.folder, prefix_caching=False) as engine:
        alone = [engine.generate(*one)[0] for one in zip(prompts, params, strict=True)]
        assert engine.generate(prompts, params) == alone
    with Engine(model.folder, num_blocks=14, block_size=16, max_batch_tokens=24) as engine:
        assert engine.generate(prompts, params) == alone
        stats = engine.stats()
        assert stats.preemptions
        assert stats.free_blocks == stats.total_blocks


def test_beams_score_as_the_oracle_does(model):
    context, roles = dialogue(9, 20)
    params = SamplingParams(max_tokens=8, num_beams=3, n=3, length_penalty=0, ignore_eos=True)
    with Engine(model.folder) as engine:
        (result,) = engine.generate([*context, CLS], params)
    for output in result.outputs:
        ids = output.token_ids
        expected = model.log_probs(context, [CLS, *ids[:-1]], roles)[len(context) :]
        assert output.score == pytest.approx(expected[range(8), ids].sum().item(), abs=1e-3)
        assert not set(ids) & set(BANNED[model.kind])


def test_banned_tokens_and_the_end(model):
    end = MASK if model.kind == "unimo" else SEP
    bias = dict.fromkeys(BANNED[model.kind], 100) | {end: 50}
    with Engine(model.folder) as engine:
        (result,) = engine.generate("你好", SamplingParams(logit_bias=bias))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([end], "stop")


def test_relative_positions_stay_inside_their_table(models):
    model = models("plato-xl")
    context, roles = dialogue(380)
    with Engine(model.folder) as engine:
        assert_matches(model, engine.generate([*context, CLS], GREEDY)[0], context, roles)
        with pytest.raises(RequestError, match="too long"):
            engine.generate([*dialogue(384)[0], CLS])


def test_the_chat_command(models, monkeypatch, capsys):
    folder = models("plato").folder
    turns = [{"role": "system", "content": "天空是蓝色的"}]
    with Engine(folder) as engine:
        for line in ("你好", "为什么"):
            turns.append({"role": "user", "content": line})
            reply = engine.chat(turns, SamplingParams(max_tokens=8))[0].outputs[0].text
            turns.append({"role": "assistant", "content": reply})
    typed = io.BytesIO("你好\n为什么\n".encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(typed, encoding="utf-8"))
    assert not main(
        ["chat", "--model", str(folder), "--max-tokens", "8", "--system", "天空是蓝色的"]
    )
    assert turns[2]["content"]
    assert capsys.readouterr().out.splitlines() == [turn["content"] for turn in turns[2::2]]


def test_a_pickle_that_names_anything_else_is_refused(models, tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(models("unimo").folder / "config.json", tmp_path)
    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps({"weight": Intruder()}))
    with pytest.raises(ModelError, match=r"model_state\.pdparams.*mkdir"):
        Engine(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "setting",
    [
        {"normalize_before": False},
        {"position_style": "backwards"},
        {"type_vocab_size": 1},
        {"bos_token_id": "[CLS]"},
        {"max_position_embeddings": 100},
    ],
)
def test_a_config_that_cannot_run_is_refused(models, tmp_path, setting):
    shutil.copy(models("plato-xl").folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(ModelError, match=next(iter(setting))):
        Engine(tmp_path)

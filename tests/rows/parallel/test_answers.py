"""Every layout against one rank, in float32."""

import pytest

from polyrail import Engine, SamplingParams
from tests.core.parallel.support import (
    UNEVEN,
    assert_alike,
    greedy,
    mixed_jobs,
    with_workers,
)
from tests.core.test_mtp import PARAMS as MTP_PARAMS
from tests.core.test_mtp import write_with_head
from tests.internals import is_idle
from tests.models import legacy
from tests.models.prefix_models import CLS, SEP
from tests.models.quantized.checkpoints import write_pair
from tests.models.quantized.packers import Awq
from tests.rows import wirings
from tests.rows.ascend import chatglm3
from tests.rows.real_models.test_bart import ARTICLES, BART
from tests.support import random_ids
from tests.tiny import GPT2, SMOL, write_tiny

TP2, TP3, TP4, PP2 = {"tp": 2}, {"tp": 3}, {"tp": 4}, {"pp": 2}
GRID = [TP2, TP3, TP4, PP2, TP2 | PP2]
CRAMPED = {"num_blocks": 24, "block_size": 4, "max_batch_tokens": 32}
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a land far away",
]
PROSE = PROMPTS, greedy(16, prompt_logprobs=True)


def named(value):
    is_layout = isinstance(value, dict)
    return "-".join(f"{key}{size}" for key, size in value.items()) if is_layout else str(value)


def awq(group_size, **sizes):
    return lambda folder: write_pair(folder, Awq(), group_size=group_size, sizes=sizes)[0]


def qwen(folder):
    """Past its trained length, so that each token has a RoPE factor and a scale."""
    legacy.qwen(folder, seq_length=16)
    return folder


WIDE = {"hidden_size": 256, "num_attention_heads": 4}
DIALOGUES = [[CLS, *random_ids(length, 0, 150), SEP, CLS] for length in (2, 19, 7)]
CASES = {
    "smol": (lambda _: SMOL, PROSE, GRID),
    "gpt2": (lambda _: GPT2, PROSE, GRID),
    "bart": (lambda _: BART, (ARTICLES, SamplingParams(max_tokens=20, logprobs=0)), GRID),
    "chatglm": (chatglm3.write, mixed_jobs(), [TP4]),
    "awq-43x128": (awq(128, **WIDE, intermediate_size=43 * 128), mixed_jobs(), [TP2]),
    "awq-3x128": (awq(128, **WIDE, intermediate_size=384), mixed_jobs(), [TP2]),
    "awq-32": (awq(32, **WIDE, intermediate_size=7 * 32), mixed_jobs(), [TP3, TP2 | PP2]),
    "t5": (lambda at: wirings.write(at, "t5"), mixed_jobs(scored=False), [TP2 | PP2]),
    "plato": (lambda at: wirings.write(at, "plato"), (DIALOGUES, greedy()), [TP2 | PP2]),
    "qwen": (qwen, mixed_jobs(), [PP2]),
    "qwen3.5": (lambda at: write_tiny(at, "qwen3_5_moe_text"), mixed_jobs(), [TP2 | PP2]),
    "granite": (lambda at: write_tiny(at, "granitemoehybrid"), mixed_jobs(), [TP2, PP2]),
    "gemma4": (lambda at: write_tiny(at, "gemma4_text"), mixed_jobs(), [TP2 | PP2]),
}


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """A case's model, and what one rank makes of its jobs."""
    known = {}

    def solved(case):
        if case not in known:
            write, jobs, _ = CASES[case]
            model = write(tmp_path_factory.mktemp(case))
            with Engine(model, dtype="float32") as engine:
                known[case] = model, engine.generate(*jobs)
        return known[case]

    return solved


@pytest.mark.parametrize(
    ("case", "layout"), [(case, one) for case in CASES for one in CASES[case][2]], ids=named
)
def test_the_ids_and_log_probabilities_are_one_ranks(solved, case, layout):
    model, expected = solved(case)
    with with_workers(model, dtype="float32", **layout) as (engine, _):
        results = engine.generate(*CASES[case][1])
        assert_alike(results, expected)
        assert "tp" in layout or results == expected
        assert is_idle(engine)


@pytest.mark.parametrize(
    ("layout", "drafter"),
    [(TP2, "ngram"), (TP2, "model"), ({"pp": 3}, "ngram"), (TP2 | {"dp": 2}, "model")],
    ids=named,
)
def test_beams_hits_preemption_and_drafts_together(tmp_path, layout, drafter):
    model = write_tiny(tmp_path / "model", **UNEVEN)
    prompts, params = mixed_jobs()
    jobs = [*prompts, [5, 6] * 4] * 2, [*params, greedy(logit_bias={5: 30})] * 2
    with Engine(model) as engine:
        expected = engine.generate(*jobs)
    drafts = {"speculate": "ngram"} if drafter == "ngram" else {"draft_model": model}
    with with_workers(model, **layout, **drafts, **CRAMPED) as (engine, _):
        assert_alike(engine.generate(*jobs), expected)
        stats = engine.stats()
        assert min(stats.preemptions, stats.prefix_hit_tokens, stats.accepted_tokens) > 0
        assert is_idle(engine)


def test_an_mtp_head_drafts_for_a_sharded_model(tmp_path):
    model, prompts = write_with_head(tmp_path, "deepseek_v3"), [[1, 2, 3], [0, 1] * 20]
    with Engine(model) as engine:
        expected = engine.generate(prompts, MTP_PARAMS)
    with with_workers(model, speculate="mtp", **TP2 | PP2) as (engine, _):
        assert_alike(engine.generate(prompts, MTP_PARAMS), expected)
        assert engine.stats().accepted_tokens > 0

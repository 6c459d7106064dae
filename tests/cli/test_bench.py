import shutil
import sys
from dataclasses import asdict
from itertools import count

import pytest

from polyrail import Engine
from polyrail.cli.bench.measure import Workload, run_once
from tests.searching import write_encoder_decoder
from tests.support import edit_json


@pytest.fixture
def bench(polyrail, tiny):
    return lambda *words: polyrail("bench", "--model", tiny, "--repeats", 1, *words)


def test_the_figures_when_every_step_takes_one_second(tiny):
    # One prompt fills a step, so the first tokens come at 1 s and, beside a decoded one, at 3 s.
    with Engine(tiny, max_batch_tokens=10) as engine:
        figures = run_once(engine, Workload(2, 10, 5), clock=count().__next__)
        weights, kv = engine.info.weight_bytes, engine.info.kv_bytes_per_token
    attended = (13 + 14) + (11 + 12 + 13 + 14)
    assert asdict(figures) == pytest.approx(
        {
            "seconds": 7,
            "ttft_ms": 2000,
            "itl_ms": 1000,
            "prefill_tokens_per_s": 20 / 3,
            "decode_tokens_per_s": 6 / 4,
            "output_tokens_per_s": 10 / 7,
            "decode_gb_per_s": (4 * weights + attended * kv) / 4 / 1e9,
            "preemptions": 0,
        }
    )


def test_tokens_that_come_together_all_count(tiny):
    with Engine(tiny, draft_model=str(tiny)) as engine:
        figures = run_once(engine, Workload(1, 10, 12), clock=count().__next__)
    assert figures.seconds < 12
    assert figures.decode_tokens_per_s * (figures.seconds - 1) == pytest.approx(11)


def test_every_combination_runs_on_fresh_prompts_after_a_warm_up(bench, submitted, monkeypatch):
    options, close = [], Engine.close
    monkeypatch.setattr(Engine, "close", lambda one: options.append(one.info.options) or close(one))
    records = bench(
        "--batch-size", "1,3", "--input-len", 9, "--output-len", "1,4", "--json"
    ).records
    shapes = [(one["batch_size"], one["input_len"], one["output_len"]) for one in records]
    assert shapes == [(1, 9, 1), (1, 9, 4), (3, 9, 1), (3, 9, 4)]
    assert [record["itl_ms"] is None for record in records] == [True, False, True, False]
    submitted = [one for one in submitted if not one[1].truncate]  # those only check the lengths
    assert len({tuple(prompt) for prompt, _ in submitted}) == len(submitted) == 2 * (1 + 1 + 3 + 3)
    assert all(params.ignore_eos for _, params in submitted)
    assert not options[0].prefix_caching


def test_random_weights_need_only_a_config(polyrail, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    run = polyrail("bench", "--model", tmp_path, "--random-weights", "--output-len", "1,2")
    title, *_, one, two = run.out.splitlines()
    assert title.startswith(f"{tmp_path} in float32 on ")
    assert [line.split()[:3] for line in (one, two)] == [["1", "128", "1"], ["1", "128", "2"]]
    assert (one.split().count("-"), two.split().count("-")) == (3, 0)


def test_the_plot_has_a_curve_for_each_pair_of_lengths(bench, tmp_path):
    plot = tmp_path / "speed.svg"
    run = bench("--batch-size", "1,2", "--input-len", 8, "--output-len", "1,3", "--plot", plot)
    assert run.status == 0
    for label in ("8 in, 1 out", "8 in, 3 out", "Time to first token"):
        assert label in plot.read_text()


def test_a_plot_without_matplotlib_is_refused_before_running(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "polyrail[plot]" in bench("--plot", tmp_path / "speed.png").refusal


@pytest.mark.parametrize("limit", [("--max-model-len", 64), ("--num-blocks", 4)])
def test_lengths_that_do_not_fit_are_refused_before_running(bench, limit):
    assert "limit of 64" in bench("--input-len", "8,60", "--output-len", 8, *limit).refusal


def test_a_batch_that_does_not_fit_is_pointed_out(bench):
    shape = ("--batch-size", 4, "--input-len", 14, "--output-len", 20)
    assert "preempted" in bench(*shape, "--num-blocks", 5).err
    assert "--max-batch-size" in bench(*shape, "--max-batch-size", 2).err


def test_an_encoder_decoder_has_the_context_for_each_side(polyrail, tmp_path, submitted):
    write_encoder_decoder(tmp_path, "bart")
    words = ("bench", "--model", tmp_path, "--repeats", 1, "--output-len", 3, "--num-beams", 2)
    (record,) = polyrail(*words, "--input-len", 64, "--json").records
    assert record["decode_tokens_per_s"] > 0
    assert record["num_beams"] == submitted[0][1].num_beams == 2
    assert "limit of 64" in polyrail(*words, "--input-len", 65).refusal


def test_an_encoder_is_no_part_of_what_decoding_reads(tmp_path):
    model = write_encoder_decoder(tmp_path, "bart")
    unread = ("embed_", "encoder_attn.k_proj", "encoder_attn.v_proj")
    decoder = model.get_decoder().named_parameters()
    read = [one for name, one in decoder if not any(part in name for part in unread)]
    read += [model.lm_head.weight, model.final_logits_bias]
    with Engine(tmp_path) as engine:
        assert engine.info.weight_bytes == sum(one.nbytes for one in read)


def test_random_weights_need_no_vocabulary(polyrail, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer")
    run = polyrail("bench", "--model", tmp_path, "--random-weights", "--output-len", 1, "--json")
    assert len(run.records) == 1
    assert "without a tokenizer" in run.err


def test_the_quantisation_is_reported(bench):
    short = "--input-len", 3, "--output-len", 2
    [record] = bench(*short, "--quantization", "int4", "--json").records
    assert (record["quantization"], record["dtype"]) == ("int4", "bfloat16")
    assert "in int8 with bfloat16" in bench(*short, "--quantization", "int8").out
    assert "names no quantisation" in bench("--model_format", "awq").refusal

"""The arithmetic of `make bench`. The peers themselves are no part of the tests."""

from itertools import chain, repeat
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
import torch
from peers.contest import play
from peers.home import BenchError
from peers.limit import Shape, least_seconds
from peers.report import draw_chart, table
from peers.results import Cell, Quality, Results, Variant
from peers.suites import SUITES
from transformers import AutoConfig, AutoModel
from workloads import SMOL, Workload

SHAPE = Shape(layers=9_000_000, head=1_000_000, queries=0, keys=0)
WEIGHT_BYTES = 20_000_000
PEAKS = {"bandwidth": 1e9, "float32": 1e11, "int8": 4e11}


def decode(bits=16, **seconds):
    return Cell("360m", bits, "decode", SHAPE, seconds, weight_bytes=WEIGHT_BYTES)


class ScriptedWorker:
    """Its turns take the given seconds, and the last figure repeats."""

    weight_bytes = 123

    def __init__(self, seconds):
        self.seconds = chain(seconds, repeat(seconds[-1]))

    def time(self, prompts, tokens, beams, patience):
        seconds = next(self.seconds)
        return None if patience and seconds > patience else seconds


def played(rounds, budget, **seconds):
    """Returns the finished cell, and how many times the probe was read."""
    workers = {engine: ScriptedWorker(turns) for engine, turns in seconds.items()}
    probe = Mock()
    *_, cell = play(decode(), workers, rounds, budget, probe)
    return cell, probe.call_count


def turn_counts(cell):
    return {engine: len(turns) for engine, turns in cell.seconds.items()}


def column(results, title):
    heading, _, *lines = (line.split("|") for line in table(results).splitlines() if "|" in line)
    return [line[heading.index(f" {title} ")].strip() for line in lines]


@pytest.mark.parametrize(
    "sizes",
    [
        {"model_type": "llama", "num_key_value_heads": 2, "intermediate_size": 80},
        {"model_type": "gpt2"},
        {"model_type": "bart", "decoder_layers": 2, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80},
    ],
)
def test_a_shape_counts_the_matrices_that_transformers_builds(sizes):
    common = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(**sizes, **common)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    layers = [one for one in model.modules() if type(one).__name__ in ("Linear", "Conv1D")]
    shape = Shape.of(config.to_dict())
    assert shape.layers + shape.encoder == sum(layer.weight.numel() for layer in layers)
    assert shape.head == model.get_input_embeddings().weight.numel()


def test_decode_is_limited_by_memory_and_prefill_by_arithmetic():
    assert least_seconds(SHAPE, Workload("", 1, 8, 50), 16, WEIGHT_BYTES, PEAKS) == pytest.approx(
        50 * 2e7 / 1e9
    )
    prefill, operations = Workload("", 1, 1000, 1), 2 * (1000 * 9e6 + 1e6)
    assert least_seconds(SHAPE, prefill, 16, WEIGHT_BYTES, PEAKS) == pytest.approx(
        operations / 1e11
    )
    assert least_seconds(SHAPE, prefill, 4, WEIGHT_BYTES, PEAKS) == pytest.approx(operations / 4e11)


def test_a_long_context_is_read_at_every_step():
    cache_only = Shape(layers=0, head=0, queries=0, keys=250)
    seconds = least_seconds(cache_only, Workload("", 1, 1, 10, context=100_000), 16, 0, PEAKS)
    assert seconds == pytest.approx(10 * 100_000 * 1000 / 1e9, rel=1e-3)


def test_the_table_gives_the_median_of_the_rounds_ratios_to_the_best_peer():
    cell = decode(polyrail=[2, 4, 8], openvino=[1, 9, 20], llamacpp=[6, 5, 12], transformers=[4])
    results = Results("a machine", [{**PEAKS, "bandwidth": 5e8}, PEAKS], [cell])
    assert table(results).splitlines()[2:4] == [
        "| SmolLM2-360M | 16 | decode | 16.0 | llama.cpp | 10.7 | **1.50** | 1.25 to 3.00 | 3 "
        "| 32% |  |  |",
        "| SmolLM2-360M | 16 | decode | 16.0 | transformers, float32 | 16.0 | **2.00** |  | 1 "
        "| 32% |  |  |",
    ]


def test_only_a_peer_that_is_clearly_behind_after_a_fair_trial_is_dropped():
    cell = decode(polyrail=[9], openvino=[3], llamacpp=[4.5], ctranslate2=[6], transformers=[9])
    assert [engine for engine in cell.seconds if cell.is_out(engine)] == ["ctranslate2"]
    cell.seconds["llamacpp"].append(3.9)
    assert not cell.is_out("llamacpp")
    slow = decode(polyrail=[1], openvino=[30])
    assert [slow.patience(one) for one in ("polyrail", "openvino", "llamacpp")] == [None, None, 40]


def test_a_later_run_replaces_its_cells_and_one_cut_short_still_renders(tmp_path):
    results = Results("a machine", [PEAKS])
    results.add(decode(4, polyrail=[9], llamacpp=[9]))
    results.add(decode(16, polyrail=[2, 2], openvino=[3]))
    results.write(tmp_path / "results.json")
    results = Results.read(tmp_path / "results.json")
    results.add(decode(4, polyrail=[2], llamacpp=[1]))
    results.add(decode(8, polyrail=[1]))
    draw_chart(results, tmp_path / "chart.svg")
    texts = [
        text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    ]
    assert [text for text in texts if " x " in text] == [
        "1.50 x OpenVINO GenAI",
        "0.50 x llama.cpp",
    ]


@pytest.mark.parametrize(
    ("more_peaks", "by_bits"),
    [
        ({"int4": 6e11}, {16: 1e11, 8: 4e11, 4: 6e11}),
        ({"int4": 3e11, "AMX bfloat16": 2e12, "AMX int8": 4e12}, {16: 2e12, 8: 4e12, 4: 4e12}),
    ],
)
def test_each_precision_is_limited_by_the_fastest_arithmetic_that_it_can_use(more_peaks, by_bits):
    prefill, operations = Workload("", 1, 1000, 1), 2 * (1000 * 9e6 + 1e6)
    for bits, peak in by_bits.items():
        seconds = least_seconds(SHAPE, prefill, bits, 0, PEAKS | more_peaks)
        assert seconds == pytest.approx(operations / peak)


def test_the_limit_counts_the_bytes_that_the_engine_reports():
    cell, _ = played(1, 60, polyrail=[2], llamacpp=[3])
    assert cell.weight_bytes == ScriptedWorker.weight_bytes
    cell.weight_bytes = WEIGHT_BYTES * 3 // 4
    assert column(Results("a machine", [PEAKS], [cell]), "Share of limit") == ["48%"]


def test_a_turn_that_beats_the_probe_gives_an_upper_bound_instead_of_a_share_over_the_limit():
    cell = decode(polyrail=[0.9, 1, 1.5], llamacpp=[2, 2, 2])
    assert column(Results("a machine", [PEAKS], [cell]), "Share of limit") == ["at most 90%"]


@pytest.mark.parametrize(("rounds", "expected"), [(1, 1), (2, 2), (3, 3), (5, 3)])
def test_the_engines_in_the_table_get_three_rounds_however_slow_they_are(rounds, expected):
    cell, probes = played(
        rounds, 1, polyrail=[50], openvino=[70], llamacpp=[60], onnxruntime=[99], transformers=[99]
    )
    shown = dict.fromkeys(("polyrail", "llamacpp", "transformers"), expected)
    assert turn_counts(cell) == {**shown, "openvino": 1}
    assert cell.ended == {"onnxruntime": 80}
    assert probes == expected


def test_while_time_allows_every_close_peer_gets_every_round():
    cell, _ = played(5, 1000, polyrail=[5], ctranslate2=[20], openvino=[7], llamacpp=[6])
    assert turn_counts(cell) == {"polyrail": 5, "ctranslate2": 1, "openvino": 5, "llamacpp": 5}


def test_a_peer_that_becomes_the_best_makes_up_its_rounds_beside_new_turns_of_ours():
    cell, _ = played(3, 1, polyrail=[10, 20, 5, 4], openvino=[30, 90], llamacpp=[40])
    assert cell.best_peer() == "llamacpp"
    assert cell.ratios("llamacpp") == [40 / 10, 40 / 5, 40 / 4]


def test_the_summary_gives_the_geometric_mean_and_the_worst_of_the_headline_suite():
    cells = [
        decode(16, polyrail=[2], llamacpp=[16], transformers=[99]),
        decode(8, polyrail=[4], onnxruntime=[2]),
        Cell("1.7b", 8, "decode", SHAPE, {"polyrail": [90], "llamacpp": [9]}),
    ]
    assert (
        "Over 2 of SmolLM2-360M's 9 cells, the geometric mean of the ratios is 2.00. "
        "The worst is 8-bit decode, at 0.50 against ONNX Runtime GenAI."
    ) in table(Results("a machine", [PEAKS], cells))


def test_kl_is_measured_once_for_each_quantised_variant_that_the_table_shows(tmp_path):
    seconds = {"polyrail": [2], "llamacpp": [3], "openvino": [4]}
    cells = [decode(16, **seconds), decode(4, **seconds), Cell("360m", 4, "batch", SHAPE, seconds)]
    results = Results("a machine", [PEAKS], cells)
    ours, theirs = Variant(SMOL, 4, "polyrail"), Variant(SMOL, 4, "llamacpp")
    assert results.unscored(windows=2) == [ours, theirs]
    results.add_quality(Quality(*ours, windows=2, mean_kl=0.11))
    results.add_quality(Quality(*theirs, windows=2, mean_kl=0.132))
    results.write(tmp_path / "results.json")
    results = Results.read(tmp_path / "results.json")
    assert column(results, "Polyrail's KL") == ["", "0.1100", "0.1100"]
    assert column(results, "Peer's KL") == ["", "0.1320", "0.1320"]
    assert results.unscored(windows=2) == []
    assert results.unscored(windows=8) == [ours, theirs]
    results.add(decode(4, **seconds))  # A new run may have other kernels.
    assert results.unscored(windows=2) == [ours]


def test_results_from_before_the_peers_changed_are_refused(tmp_path):
    (saved := tmp_path / "results.json").write_text('{"machine": "", "peaks": [], "cells": []}')
    with pytest.raises(BenchError, match="older benchmark"):
        Results.read(saved)


def test_a_peer_takes_part_only_with_the_models_and_precisions_that_it_has():
    assert SUITES["360m"].engines_at(16) == ["polyrail", "openvino", "llamacpp"]
    k_quants = [
        (name, bits)
        for name, suite in SUITES.items()
        for bits in suite.bits
        if "llamacpp_q4_k_m" in suite.engines_at(bits)
    ]
    assert k_quants == [("1.7b", 4)]

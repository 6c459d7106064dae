"""The keys that commands print with `--json`. Those of batch jobs are in test_stored.py."""

import json

import pytest

from tests.evaluate.samples import laid_out, write
from tests.released.support import STORED, assert_has_keys
from tests.train.support import write_data

MODEL = "--model", STORED / "base"


def test_generate(polyrail):
    ask = "generate", *MODEL, "--prompt", "Hi", "--max-tokens", 2, "--json"
    [record] = polyrail(*ask, "--logprobs", 1, "--prompt-logprobs").records
    assert_has_keys(record, "outputs prompt_tokens truncated prompt_token_ids prompt_logprobs")
    assert_has_keys(
        record["outputs"][0], "text token_ids finish_reason token_logprobs top_logprobs"
    )
    [record] = polyrail(*ask, "--num-beams", 2, "--n", 2).records
    first, second = record["outputs"]
    assert first["score"] >= second["score"]


def test_bench(polyrail):
    sizes = "--input-len", 4, "--output-len", 2, "--repeats", 1
    [record] = polyrail("bench", *MODEL, *sizes, "--json").records
    assert_has_keys(record, "model dtype quantization device seconds preemptions")
    assert_has_keys(record, "batch_size input_len output_len num_beams ttft_ms itl_ms")
    assert_has_keys(
        record, "prefill_tokens_per_s decode_tokens_per_s output_tokens_per_s decode_gb_per_s"
    )


def test_devices(polyrail):
    [report] = polyrail("devices", *MODEL, "--json").records
    assert_has_keys(report, "devices device dtype quantization ops")
    assert_has_keys(report["devices"][0], "name available detail")
    assert_has_keys(report["ops"][0], "op provider refusals")


def test_eval(polyrail, tmp_path):
    data = "--bench", "mmlu", "--data-dir", write(tmp_path, laid_out())
    [report] = polyrail("eval", *MODEL, *data, "--json").records
    assert_has_keys(report, "model bench split shots method chat_template subjects overall")
    for record in (report["subjects"][0], report["overall"]):
        assert_has_keys(record, "subject correct total accuracy no_letter too_long fewer_shots")


def test_quantize(polyrail, tmp_path):
    data = write_data(tmp_path / "text.jsonl", "pretrain", count=40)
    flags = "--data", data, "--output-dir", tmp_path / "awq", "--num-samples", 2
    [report] = polyrail("quantize", *MODEL, *flags, "--sample-length", 16, "--json").records
    assert_has_keys(report, "model output_dir group_size calibration_tokens")
    assert_has_keys(report, "original_bytes quantized_bytes divergence")
    assert_has_keys(report["divergence"], "mean_kl perplexity_ratio same_best tokens")


@pytest.mark.parametrize(("kind", "more"), [("sft", ""), ("dpo", "reward_margin reward_accuracy")])
def test_train(polyrail, tmp_path, kind, more):
    data, out = write_data(tmp_path / "data.jsonl", kind), tmp_path / "out"
    flags = "--data", data, "--eval-data", data, "--output-dir", out, "--max-steps", 1
    [report] = polyrail("train", kind, *MODEL, *flags, "--json").records
    assert_has_keys(report, "output_dir is_adapter steps loss eval_loss")
    lines = (out / "metrics.jsonl").read_text().splitlines()
    keys = {key for line in lines for key in json.loads(line)}
    assert_has_keys(keys, f"step epoch loss grad_norm learning_rate tokens tokens_per_s {more}")
    assert "eval_loss" in keys

"""The logits that the KL divergence in `make bench` comes from."""

from unittest.mock import Mock

import pytest
import torch
from peers.engines import Job, polyrail, transformers
from quantized_quality import cached_predictions
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from polyrail.evaluate.divergence import compare, log_probabilities

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", "intermediate_size": 64, "initializer_range": 0.2}
BART = {
    "model_type": "bart",
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "init_std": 0.2,
}


@pytest.mark.parametrize(
    ("kind", "config"), [(AutoModelForCausalLM, LLAMA), (AutoModelForSeq2SeqLM, BART)]
)
def test_polyrail_and_the_original_score_the_same_positions(kind, config, tmp_path):
    torch.manual_seed(0)
    kind.from_config(AutoConfig.for_model(**config, **SIZES)).save_pretrained(tmp_path)
    job = Job(str(tmp_path), bits=16, threads=torch.get_num_threads(), longest=32, context=0)
    windows = torch.randint(3, 96, (2, 32)).tolist()
    original, ours = (
        [log_probabilities(torch.from_numpy(score(ids[:17], ids[17:]))) for ids in windows]
        for score in (transformers.scorer(job), polyrail.scorer(job))
    )
    found = compare(original, ours, windows)
    assert found.tokens == 2 * 15
    assert found.mean_kl < 0.005
    shifted = [rows.roll(1, dims=0) for rows in ours]
    assert compare(original, shifted, windows).mean_kl > 0.05


def test_the_originals_predictions_are_made_again_only_for_another_model_or_text(tmp_path):
    make, cache = Mock(return_value=[torch.ones(2)]), tmp_path / "predictions.pt"
    for text, calls in (([1, 2], 1), ([1, 2], 1), ([1, 3], 2)):
        (rows,) = cached_predictions(cache, ["a model", text], make)
        assert rows.tolist() == [1, 1]
        assert make.call_count == calls

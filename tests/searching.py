"""Tiny encoder-decoders, and what transformers generates, in the terms of our results."""

import math

import pytest
import torch

from polyrail.models.loading.hub import fetch

BART_SIZES = {
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 80,
    "decoder_ffn_dim": 64,
    "max_position_embeddings": 64,
    "decoder_start_token_id": 2,
}
T5_SIZES = {
    "d_model": 48,
    "d_kv": 16,
    "num_heads": 4,
    "d_ff": 80,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
SIZES = {"bart": BART_SIZES, "mbart": BART_SIZES, "t5": T5_SIZES}

THEIR_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
}


@torch.no_grad()
def write_encoder_decoder(folder, family, own_head=False, vocab_size=24, **config):
    """Saves a random model and returns it. With so few tokens, outputs end and repeat often."""
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(family, **SIZES[family] | config, vocab_size=vocab_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
        if own_head:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
        for name, values in [*model.named_parameters(), *model.named_buffers()]:
            noise = torch.randn(values.shape)
            if name.endswith("bias"):
                values.copy_(0.1 * noise)
            elif values.ndim == 1:
                values.copy_(1 + 0.3 * noise)
            else:  # T5 does not scale its attention scores
                gain = 0.5 if name.endswith(".q.weight") else 1.5
                values.copy_(gain * noise / math.sqrt(values.shape[1]))
        for side in (model.get_encoder(), model.get_decoder()):  # untying parts these too
            side.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    return model


def seq2seq_oracle(name):
    from transformers import AutoModelForSeq2SeqLM

    folder = fetch(str(name), "huggingface", weights=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def logits_after(model, prompt, generated):
    """[1 + generated, vocabulary], with no cache: before each generated token, and after all."""
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        target = torch.tensor([[start, *generated]])
        return model(torch.tensor([prompt]), decoder_input_ids=target, use_cache=False).logits[0]
    return model(torch.tensor([prompt + generated]), use_cache=False).logits[0, len(prompt) - 1 :]


def generated_by(model, prompt, **fields):
    """The ids and score of each of transformers' outputs. The fields may have our names."""
    fields = {THEIR_NAMES.get(name, name): value for name, value in fields.items()}
    ids = torch.tensor([prompt])
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        return_dict_in_generate=True,
        output_scores=True,
        **fields,
    )
    rows = result.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    if "sequences_scores" not in result:
        return [(row, None) for row in rows]
    lengths, scores = (result.beam_indices >= 0).sum(1).tolist(), result.sequences_scores.tolist()
    return [(row[:n], score) for row, n, score in zip(rows, lengths, scores, strict=True)]


def assert_outputs(result, expected, note=""):
    assert [one.token_ids for one in result.outputs] == [ids for ids, _ in expected], note
    scores = [score and pytest.approx(score, rel=1e-4, abs=1e-5) for _, score in expected]
    assert [one.score for one in result.outputs] == scores, note

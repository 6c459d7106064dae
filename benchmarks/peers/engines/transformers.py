from typing import Any

import torch
from against_transformers import open_peer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from peers.engines import Job, Loaded, Logits, Score


def load(job: Job) -> Loaded:
    torch.set_num_threads(job.threads)
    return Loaded(open_peer(job.weights, "float32", torch.device("cpu"), random_weights=False))


def scorer(job: Job) -> Score:
    torch.set_num_threads(job.threads)
    config = AutoConfig.from_pretrained(job.weights)
    kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = kind.from_pretrained(job.weights, dtype=torch.float32)

    @torch.inference_mode()
    def score(prompt: list[int], output: list[int]) -> Logits:
        if config.is_encoder_decoder:
            forced = torch.tensor([[config.decoder_start_token_id, *output[:-1]]])
            found = model(torch.tensor([prompt]), decoder_input_ids=forced)
        else:
            found = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output))
        logits: Logits = found.logits[0].numpy()
        return logits

    return score

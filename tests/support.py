"""What many tests need: prompts, the oracle, and ways to steer an engine."""

import json
import random
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from polyrail.core.sampling.inputs import SamplingInputBuilder
from polyrail.core.sampling.sampler import Sampler
from polyrail.models.loading.hub import fetch


def random_ids(length, seed=0, vocabulary=256):
    return random.Random(seed).choices(range(vocabulary), k=length)


def oracle(model, dtype=torch.float32, **options):
    from transformers import AutoModelForCausalLM

    folder = fetch(str(model), "huggingface", weights=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    for layer in loaded.modules():
        # On AVX2, torch's 16-bit products are many times slower in GPT-2's own order.
        if type(layer).__name__ == "Conv1D" and dtype != torch.float32:
            layer.weight.data = layer.weight.T.contiguous().T
    return loaded.eval().requires_grad_(False)


def log_probs(model, ids):
    """The oracle's distribution after each of the ids."""
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text("utf-8")) if path.exists() else {}
    kept = {key: value for key, value in content.items() if key not in without}
    path.write_text(json.dumps(kept | changes))


@contextmanager
def scripted(ids):
    """Makes every sampled output, of any engine on the CPU, consist of these ids.

    `ids` may also be a function, which is given the prompt's ids and returns them.
    """
    build, sample = SamplingInputBuilder.build, Sampler.sample

    def script(choice):
        return ids(choice.sequence.tokens[: choice.params.prompt_length]) if callable(ids) else ids

    def forcing(builder, rows):
        forced = [script(choice)[len(choice.generated) + len(draft)] for choice, draft in rows]
        return replace(build(builder, rows), forced_tokens=forced)

    def obeying(sampler, logits, step, drawn):
        """The sampler would not take NO_TOKEN for a forced token."""
        forced = {"token_ids": (torch.tensor(step.forced_tokens),)}
        return sample(sampler, logits, step, drawn) | forced

    with (
        mock.patch.object(SamplingInputBuilder, "build", forcing),
        mock.patch.object(Sampler, "sample", obeying),
    ):
        yield


def run_python(code, *arguments):
    """The output of a fresh interpreter."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout

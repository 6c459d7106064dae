"""SmolLM3-3B's published weights, which take 12 GB in float32, so the two models take turns."""

import pytest
import torch

from polyrail import Engine, SamplingParams
from tests.support import log_probs, oracle

MODEL = "HuggingFaceTB/SmolLM3-3B"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]
TOKENS = 24


def test_it_gives_transformers_tokens():
    params = SamplingParams(max_tokens=TOKENS, temperature=0, logprobs=0)
    with Engine(MODEL, dtype="float32", num_blocks=64) as engine:
        results = [engine.chat([{"role": "user", "content": one}], params)[0] for one in QUESTIONS]
    theirs = oracle(MODEL)
    for result in results:
        output = result.outputs[0]
        expected = log_probs(theirs, result.prompt_token_ids + output.token_ids[:-1])[-TOKENS:]
        assert output.token_ids == expected.argmax(-1).tolist()
        assert output.token_logprobs == pytest.approx(torch.amax(expected, -1).tolist(), abs=1e-3)

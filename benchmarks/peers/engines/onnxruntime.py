"""ONNX Runtime GenAI, on the output of its own model builder."""

import json
from functools import cache

import numpy as np
import onnxruntime_genai as genai

from peers.engines import Job, Loaded, Logits, Score


def load(job: Job) -> Loaded:
    model = _open(job)

    @cache
    def after_context(context: tuple[int, ...]) -> genai.Generator:
        generator = _generator(model, 1, job.longest)
        generator.append_tokens(np.array(context, dtype=np.int32))
        return generator

    def generate(prompts: list[list[int]], tokens: int, _: int) -> list[list[int]]:
        length = len(prompts[0])
        if job.context:
            (prompt,) = prompts  # It can rewind to the middle of only a single sequence.
            generator = after_context(tuple(prompt[: job.context]))
            generator.rewind_to(job.context)
        else:
            generator = _generator(model, len(prompts), length + tokens)
        generator.append_tokens(np.array(prompts, dtype=np.int32)[:, job.context :].copy())
        for _ in range(tokens):
            generator.generate_next_token()
        return [generator.get_sequence(row)[length:].tolist() for row in range(len(prompts))]

    return Loaded(generate)


def scorer(job: Job) -> Score:
    model = _open(job)

    def score(prompt: list[int], output: list[int]) -> Logits:
        # The graph gives logits only for the last token of a call, so each token needs its own.
        generator, rows = _generator(model, 1, job.longest), []
        for tokens in (prompt, *([token] for token in output[:-1])):
            generator.append_tokens(np.array(tokens, dtype=np.int32))
            rows.append(generator.get_output("logits")[0, -1].copy())
        return np.stack(rows)

    return score


def _open(job: Job) -> genai.Model:
    config = genai.Config(job.weights)
    session = {"intra_op_num_threads": job.threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


def _generator(model: genai.Model, sequences: int, length: int) -> genai.Generator:
    params = genai.GeneratorParams(model)
    params.set_search_options(
        batch_size=sequences, min_length=length, max_length=length, do_sample=False
    )
    return genai.Generator(model, params)

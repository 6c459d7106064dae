"""llama.cpp through its C API, driven as its own batched benchmark drives it, plus an argmax."""

import ctypes
import sys
from functools import cache

import llama_cpp as api
import numpy as np

from peers.engines import Job, Loaded, Logits, Score

MOST_TOKENS = 4096
"""In one call. llama.cpp cuts them into steps of its own size."""

Row = tuple[int, int, int, bool]
"""A token, its position, its sequence, and whether its logits are wanted."""


def load(job: Job) -> Loaded:
    model = _open(job)

    @cache
    def decoder(sequences: int) -> Decoder:
        return Decoder(model, job, sequences)

    return Loaded(lambda prompts, tokens, _: decoder(len(prompts)).generate(prompts, tokens))


def scorer(job: Job) -> Score:
    return Decoder(_open(job), job, 1).score


def _open(job: Job) -> int:
    api.llama_backend_init()
    model = api.llama_model_load_from_file(job.weights.encode(), api.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp could not load {job.weights}.")
    return int(model)


class Decoder:
    """Greedy decoding of a fixed number of sequences."""

    def __init__(self, model: int, job: Job, sequences: int) -> None:
        params = api.llama_context_default_params()
        params.n_ctx = sequences * job.longest
        params.n_seq_max = sequences
        params.n_batch = MOST_TOKENS
        params.n_threads = params.n_threads_batch = job.threads
        # Its flash attention reads a prompt faster, but decodes more slowly deep in a context.
        params.flash_attn_type = int(not job.context)
        self._state = api.llama_init_from_model(model, params)
        self._batch = api.llama_batch_init(MOST_TOKENS, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._context = job.context
        self._cached = 0

    def generate(self, prompts: list[list[int]], tokens: int) -> list[list[int]]:
        api.llama_memory_seq_rm(api.llama_get_memory(self._state), -1, self._cached, -1)
        rows = [
            (prompt[position], position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position in range(self._cached, len(prompt))
        ]
        self._cached = self._context
        outputs: list[list[int]] = [[] for _ in prompts]
        for step in range(tokens):
            for start in range(0, len(rows), MOST_TOKENS):
                for sequence, token in self._decode(rows[start : start + MOST_TOKENS]):
                    outputs[sequence].append(token)
            rows = [
                (output[-1], len(prompts[sequence]) + step, sequence, True)
                for sequence, output in enumerate(outputs)
            ]
        return outputs

    def score(self, prompt: list[int], output: list[int]) -> Logits:
        api.llama_memory_seq_rm(api.llama_get_memory(self._state), -1, 0, -1)
        tokens, first = prompt + output[:-1], len(prompt) - 1
        self._decode([(token, at, 0, at >= first) for at, token in enumerate(tokens)])
        return np.stack([self._logits(row) for row in range(first, len(tokens))])

    def _decode(self, rows: list[Row]) -> list[tuple[int, int]]:
        """The sequence and the best next token of each row that wants logits."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index], batch.pos[index], batch.seq_id[index][0], batch.logits[index] = row
            batch.n_seq_id[index] = 1
        if status := api.llama_decode(self._state, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        return [
            (sequence, int(self._logits(index).argmax()))
            for index, (_, _, sequence, wanted) in enumerate(rows)
            if wanted
        ]

    def _logits(self, row: int) -> Logits:
        logits = api.llama_get_logits_ith(self._state, row)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))


def quantize(source: str, target: str, kind: str) -> None:
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not write {target}.")


if __name__ == "__main__":
    quantize(*sys.argv[1:])

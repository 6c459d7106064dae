import json
from pathlib import Path

import ctranslate2
import numpy as np

from peers.engines import Job, Loaded, Logits, Score


def load(job: Job) -> Loaded:
    model, pieces = _open(job)
    ids = {piece: index for index, piece in enumerate(pieces)}

    def generate(prompts: list[list[int]], tokens: int, beams: int) -> list[list[int]]:
        texts = [[pieces[token] for token in prompt] for prompt in prompts]
        if isinstance(model, ctranslate2.Translator):
            results = model.translate_batch(
                texts,
                beam_size=beams,
                min_decoding_length=tokens,
                max_decoding_length=tokens,
                no_repeat_ngram_size=3,  # The others take this from BART's generation config.
            )
            return [[ids[piece] for piece in result.hypotheses[0]] for result in results]
        results = model.generate_batch(
            texts,
            beam_size=beams,
            min_length=tokens,
            max_length=tokens,
            include_prompt_in_result=False,  # Otherwise it reads the prompt a token at a time.
        )
        return [result.sequences_ids[0] for result in results]

    return Loaded(generate)


def scorer(job: Job) -> Score:
    model, pieces = _open(job)

    def score(prompt: list[int], output: list[int]) -> Logits:
        if isinstance(model, ctranslate2.Generator):
            return np.array(model.forward_batch([prompt + output[:-1]]))[0, -len(output) :]
        (result,) = model.translate_batch(
            [[pieces[token] for token in prompt]],
            target_prefix=[[pieces[token] for token in output]],
            beam_size=1,
            min_decoding_length=0,  # A minimum would mask the logit of the end token.
            max_decoding_length=len(output),
            return_logits_vocab=True,
        )
        return np.stack([np.array(step).reshape(-1) for step in result.logits[0]])

    return score


def _open(job: Job) -> tuple[ctranslate2.Translator | ctranslate2.Generator, list[str]]:
    """Returns the model and its vocabulary."""
    (vocabulary,) = Path(job.weights).glob("*vocabulary.json")
    translates = vocabulary.name == "shared_vocabulary.json"
    kind = ctranslate2.Translator if translates else ctranslate2.Generator
    model = kind(job.weights, compute_type="int8", intra_threads=job.threads)
    return model, json.loads(vocabulary.read_text(encoding="utf-8"))

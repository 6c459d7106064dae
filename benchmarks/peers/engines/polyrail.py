from typing import Any

import torch
from workloads import generating, open_engine

from peers.engines import Job, Loaded, Logits, Score
from polyrail import EngineOptions
from polyrail.core.engine.loading import load_loop
from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.records import MAX_SCORED_ROWS
from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import Sequence, SequenceGroup


def load(job: Job) -> Loaded:
    engine = open_engine(job.weights, prefix_caching=job.context > 0, **_options(job))
    return Loaded(generating(engine), engine.info.weight_bytes)


def scorer(job: Job) -> Score:
    """Runs the model as `evaluate.divergence` does, but also forces an encoder-decoder's output."""
    room = {"max_batch_tokens": job.longest, "max_batch_size": 1, "max_model_len": job.longest}
    runner = load_loop(job.weights, EngineOptions.named(_options(job) | room)).executor.runner

    @torch.inference_mode()
    def score(prompt: list[int], output: list[int]) -> Logits:
        inputs, config = runner.model.layout(prompt, {}), runner.cache_config
        tokens = inputs.tokens + output[:-1]
        scheduler = Scheduler(CacheManager(config, prefix_caching=False), 1, job.longest)
        scheduler.add(SequenceGroup([Sequence(tokens)], inputs))
        hidden = runner.forward(flatten_step(scheduler.schedule(), config))
        scored = torch.arange(len(tokens))[-len(output) :].split(MAX_SCORED_ROWS)
        # Each call overwrites the last one's logits, so they are copied.
        parts = [runner.logits(hidden, rows.tolist()).float().clone() for rows in scored]
        return torch.cat(parts).numpy()

    return score


def _options(job: Job) -> dict[str, Any]:
    quantization = {16: None, 8: "int8", 4: "int4"}[job.bits]
    return {
        "device": "cpu",
        "dtype": "bfloat16",
        "quantization": quantization,
        "threads": job.threads,
    }

"""OpenVINO GenAI, on a folder that its own exporter wrote or on a GGUF file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openvino
import openvino_genai as genai

from peers.engines import Job, Loaded, Logits, Score


def load(job: Job) -> Loaded:
    pipeline = _pipeline(job.weights, job)

    def generate(prompts: list[list[int]], tokens: int, beams: int) -> list[list[int]]:
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, num_beams=beams)
        ids = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        results = pipeline.generate(ids, [config] * len(ids))
        return [result.m_generation_ids[0] for result in results]

    return Loaded(generate)


def scorer(job: Job) -> Score:
    """A pipeline returns no logits, so this runs its graph on the runtime beneath it."""
    with TemporaryDirectory() as scratch:
        folder = Path(job.weights)
        if folder.suffix == ".gguf":  # It saves the graph that it builds beside the file.
            link = Path(scratch, folder.name)
            link.symlink_to(folder)
            _pipeline(str(link), job, enable_save_ov_model=True)
            folder = link.parent
        properties = {"INFERENCE_NUM_THREADS": job.threads}
        model = openvino.Core().compile_model(folder / "openvino_model.xml", "CPU", properties)
    request = model.create_infer_request()

    def read(tokens: list[int], start: int) -> Logits:
        end = start + len(tokens)
        inputs = {
            "input_ids": np.array([tokens], dtype=np.int64),
            "attention_mask": np.ones((1, end), dtype=np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        return np.array(request.infer(inputs)["logits"][0], dtype=np.float32)

    def score(prompt: list[int], output: list[int]) -> Logits:
        # The second call reads the prompt from the KV cache, which OpenVINO quantises.
        request.reset_state()
        read(prompt[:-1], 0)
        return read([prompt[-1], *output[:-1]], len(prompt) - 1)

    return score


def _pipeline(weights: str, job: Job, **properties: bool) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # This many gigabytes hold every workload without preemption.
    scheduler.max_num_batched_tokens = 1024
    scheduler.enable_prefix_caching = job.context > 0
    every = {"INFERENCE_NUM_THREADS": job.threads, **properties}
    return genai.ContinuousBatchingPipeline(weights, scheduler, "CPU", every)

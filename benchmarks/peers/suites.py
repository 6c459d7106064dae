"""What is measured, and which engines take part."""

import random
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from workloads import SMOL, WORKLOADS, Workload

NAMES = {
    "polyrail": "Polyrail",
    "openvino": "OpenVINO GenAI",
    "ctranslate2": "CTranslate2",
    "llamacpp_q4_k_m": "llama.cpp, Q4_K_M",
    "llamacpp": "llama.cpp",
    "onnxruntime": "ONNX Runtime GenAI",
    "openvino_gguf": "OpenVINO GenAI, GGUF",
    "transformers": "transformers, float32",
}
"""The engines, in the order of their turns."""
ONLY_AT_BITS = {
    "ctranslate2": (8,),
    "llamacpp_q4_k_m": (4,),
    "onnxruntime": (8, 4),  # Its model builder has no 16-bit type for a CPU.
    "openvino_gguf": (8, 4),  # In 16 bits, the file holds the same weights as its own export.
}
OURS = "polyrail"
BASELINE = "transformers"
"""It is there for scale, so it gets a row of its own and is never dropped."""
HEADLINE = "360m"
"""The suite whose cells are summed up below the table."""


def module_of(engine: str) -> str:
    """The module of `engines` that runs it. The rest of its name says which weights it gets."""
    return engine.partition("_")[0]


class Summaries(Workload):
    """Real text in. Its rate counts documents an hour."""

    @property
    def counted(self) -> int:
        return self.requests * 3600

    def prompts(self) -> list[list[int]]:
        tokenizer = Tokenizer.from_file(hf_hub_download(self.model, "tokenizer.json"))
        tokenizer.enable_truncation(self.tokens_in)
        texts = (" ".join(text.split()) for text in random.sample([*topics.values()], len(topics)))
        documents = (tokenizer.encode(text).ids for text in texts)
        whole = (ids for ids in documents if len(ids) == self.tokens_in)
        return [next(whole) for _ in range(self.requests)]


@dataclass(frozen=True)
class Suite:
    """Workloads on one model, which each engine loads once for each precision."""

    workloads: dict[str, Workload]
    engines: tuple[str, ...]
    bits: tuple[int, ...] = (16, 8, 4)

    @property
    def model(self) -> str:
        return next(iter(self.workloads.values())).model

    def engines_at(self, bits: int) -> list[str]:
        able = (engine for engine in NAMES if bits in ONLY_AT_BITS.get(engine, self.bits))
        return [engine for engine in able if engine in self.engines]


def _smol(model: str, extra_peer: str) -> Suite:
    names = ("decode", "prefill", "batch")
    workloads = {name: replace(WORKLOADS[name], model=model) for name in names}
    return Suite(workloads, (*CHAT_ENGINES, "ctranslate2", extra_peer))


CHAT_ENGINES = (OURS, "openvino", "llamacpp", "onnxruntime")
BART = WORKLOADS["bart"]
SUITES = {
    HEADLINE: _smol(SMOL, "openvino_gguf"),
    "gpt2": Suite({"greedy": WORKLOADS["gpt2"]}, (OURS, "ctranslate2", BASELINE), (8,)),
    "bart": Suite({"beams": BART}, (OURS, "ctranslate2", BASELINE), (8,)),
    "summaries": Suite(
        {"summaries": Summaries(BART.model, 4, 1000, 128, beams=4)}, (OURS, "ctranslate2"), (8,)
    ),
    "long": Suite(
        {"decode at 4,096": replace(WORKLOADS["decode"], context=4096)},
        (*CHAT_ENGINES, "openvino_gguf"),
    ),
    # K-quants need a width that is a multiple of 256, which the smaller model does not have.
    "1.7b": _smol("HuggingFaceTB/SmolLM2-1.7B-Instruct", "llamacpp_q4_k_m"),
}

"""A recurrent hybrid and a mixture with latent attention, at real shapes with random weights.

Decoding is compared with a Llama of about the same size, by the bytes of weights read a second.
Prefill is compared with transformers, in whichever of bfloat16 and float32 is faster here.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from polyrail import Engine, SamplingParams

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
LLAMA = dict(zip(KEYS, (2048, 8192, 12, 32, 8, 128256), strict=True))
LLAMA |= {"tie_word_embeddings": True}
"""Llama-3.2-1B with 12 of its 16 blocks, which leaves 0.99 billion weights."""
QWEN = dict(zip(KEYS, (1024, 3584, 24, 8, 2, 248320), strict=True))
QWEN |= {"linear_num_value_heads": 16, "tie_word_embeddings": True}
DEEPSEEK: dict[str, Any] = dict(zip(KEYS, (2048, 10944, 5, 16, 16, 102400), strict=True))
DEEPSEEK |= {"q_lora_rank": None, "first_k_dense_replace": 1, "moe_intermediate_size": 1408}
DEEPSEEK |= {"n_routed_experts": 64, "num_experts_per_tok": 6}
MODELS = {
    "Qwen3.5-0.8B": ("qwen3_5_text", QWEN),
    "DeepSeek-V2-Lite, 5 of 27 blocks": ("deepseek_v2", DEEPSEEK),
}
PROMPT, DECODED, TRIAL = 512, 32, 32


def open_engine(folder: str, model_type: str, sizes: dict[str, Any]) -> Engine:
    config = AutoConfig.for_model(model_type, **sizes).to_dict()
    Path(folder, "config.json").write_text(json.dumps(config))
    return Engine(folder, random_weights=True, dtype="bfloat16", max_batch_size=1, num_blocks=64)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def random_ids(length: int) -> list[int]:
    return random.choices(range(100_000), k=length)


def bytes_a_step(engine: Engine, sizes: dict[str, Any]) -> float:
    """A token reads only the experts that it is routed to."""
    if "n_routed_experts" not in sizes:
        return engine.info.weight_bytes
    unread = sizes["n_routed_experts"] - sizes["num_experts_per_tok"]
    blocks = sizes["num_hidden_layers"] - sizes["first_k_dense_replace"]
    experts = blocks * 3 * sizes["hidden_size"] * sizes["moe_intermediate_size"] * 2
    return float(engine.info.weight_bytes - unread * experts)


def decode_rate(engine: Engine) -> float:
    params = SamplingParams(max_tokens=DECODED + 4, ignore_eos=True, temperature=1)
    steps = engine.run([engine.prepare(random_ids(32), params)])
    for _ in range(4):  # the prompt, and the capture of a graph
        next(steps)
    return DECODED / seconds(partial(list, steps))


@torch.inference_mode()
def transformers_prefill(
    model_type: str, sizes: dict[str, Any]
) -> tuple[Callable[[], object], str]:
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **sizes), dtype=torch.bfloat16
        )
    for weight in model.eval().parameters():
        weight.normal_(weight.ndim == 1, 0.02)

    @torch.inference_mode()
    def read(length: int) -> object:
        return model(torch.tensor([random_ids(length)]), logits_to_keep=1)

    trials = {}
    for dtype in torch.bfloat16, torch.float32:
        model.to(dtype)
        trials[dtype] = min(seconds(partial(read, TRIAL)) for _ in range(2))
    model.to(best := min(trials, key=trials.__getitem__))
    return partial(read, PROMPT), str(best).removeprefix("torch.")


def spread(values: list[float]) -> str:
    return f"**{median(values):.2f}** ({min(values):.2f} to {max(values):.2f})"


def compare(name: str, llama: Engine, folder: str, rounds: int) -> None:
    model_type, sizes = MODELS[name]
    theirs, dtype = transformers_prefill(model_type, sizes)
    with open_engine(folder, model_type, sizes) as engine:
        read, llama_read = bytes_a_step(engine, sizes), llama.info.weight_bytes
        decodes = [(decode_rate(engine), decode_rate(llama)) for _ in range(rounds)]

        def ours() -> object:
            return engine.generate(random_ids(PROMPT), SamplingParams(max_tokens=1))

        prefills = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    rate = median(one for one, _ in decodes)
    cells = (
        name,
        f"{rate:.1f}",
        f"{rate * read / 1e9:.1f}",
        spread([one * read / (other * llama_read) for one, other in decodes]),
        f"{PROMPT / median(one for one, _ in prefills):.0f}",
        f"{spread([other / one for one, other in prefills])}, in {dtype}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Shape | Decode | GB/s | Over Llama's GB/s | Prefill | Over transformers |")
    print("|---" * 6 + "|")
    with TemporaryDirectory() as folder, open_engine(folder, "llama", LLAMA) as llama:
        for name in MODELS:
            compare(name, llama, folder, rounds)


if __name__ == "__main__":
    main()

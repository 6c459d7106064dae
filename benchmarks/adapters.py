"""The batch workload over 8 adapters of rank 16, beside the base. Run it on an idle machine."""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from workloads import SMOL, WORKLOADS, generating, open_engine, print_row, ratio

from polyrail import SamplingParams

ADAPTERS, RANK = 8, 16


def write_adapter(model: str, folder: str) -> None:
    config = LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    get_peft_model(base, config, autocast_adapter_dtype=False).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    process = psutil.Process()

    with (
        TemporaryDirectory() as folder,
        open_engine(given.model, device=given.device, quantization=given.quantization) as engine,
    ):
        write_adapter(given.model, folder)
        before = process.memory_info().rss
        for index in range(ADAPTERS):  # Each load has weights of its own on the device.
            engine.load_lora(str(index), folder)
        growth = (process.memory_info().rss - before) / ADAPTERS
        size = Path(folder, "adapter_model.safetensors").stat().st_size

        def adapted(prompts: list[list[int]], tokens: int, beams: int) -> list[list[int]]:
            lengths = {"max_tokens": tokens, "min_tokens": tokens}
            params = [
                SamplingParams(**lengths, temperature=0, lora=str(index % ADAPTERS))  # type: ignore[arg-type]
                for index in range(len(prompts))
            ]
            return [result.outputs[0].token_ids for result in engine.generate(prompts, params)]

        engines = {"base": generating(engine), "adapters": adapted}
        rates = WORKLOADS["batch"].contest(engines, given.rounds)
        print_row(["base, tokens/s", "adapters, tokens/s", "ratio (range)"], heading=True)
        medians = [f"{median(one):.1f}" for one in rates.values()]
        print_row([*medians, ratio(rates["adapters"], rates["base"])])
        print(f"\nAn adapter of {size / 1e6:.1f} MB adds {growth / 1e6:.1f} MB to the process.")
        print(f"On {engine.info.device_description}.")


if __name__ == "__main__":
    main()

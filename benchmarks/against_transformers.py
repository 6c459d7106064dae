"""Polyrail beside transformers, in turn, on the same threads. Run it on an idle machine."""

import argparse
from contextlib import closing
from itertools import groupby
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, logging
from workloads import WORKLOADS, Generate, generating, open_engine, print_row, ratio

from polyrail.devices import open_device


def open_peer(model: str, dtype: str, on: torch.device, random_weights: bool) -> Generate:
    config = AutoConfig.from_pretrained(model)
    kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if random_weights:
        with on:
            peer = kind.from_config(config, dtype=getattr(torch, dtype)).eval()
    else:
        peer = kind.from_pretrained(model, dtype=getattr(torch, dtype)).to(on)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], tokens: int, beams: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=on)
        whole: torch.Tensor = peer.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=beams,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
        )
        return whole[:, 1 if config.is_encoder_decoder else ids.shape[1] :].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", help="in place of each workload's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--transformers-dtypes", nargs="+", default=["bfloat16", "float32"])
    given = parser.parse_args()
    logging.set_verbosity_error()  # it warns on every call that our lengths overrule BART's
    dtypes, random_weights = given.transformers_dtypes, given.random_weights

    heading = [cell for dtype in dtypes for cell in (f"transformers, {dtype}", "ratio (range)")]
    print_row(["tokens/s", f"Polyrail, {given.dtype}", *heading], heading=True)
    with closing(open_device(given.device)) as device:
        on = device.torch_device
    for model, names in groupby(given.workloads, lambda name: given.model or WORKLOADS[name].model):
        options = {"device": given.device, "dtype": given.dtype, "random_weights": random_weights}
        with open_engine(model, **options) as engine:
            peers = {one: open_peer(model, one, on, random_weights) for one in dtypes}
            for name in names:
                rates = WORKLOADS[name].contest({"": generating(engine), **peers}, given.rounds)
                ours = rates.pop("")
                cells = [name, f"{median(ours):.1f}"]
                for theirs in rates.values():
                    cells += [f"{median(theirs):.1f}", ratio(ours, theirs)]
                print_row(cells)
    print(f"\nOn {device.description}.")


if __name__ == "__main__":
    main()

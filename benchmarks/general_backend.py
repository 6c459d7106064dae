"""The general backend beside the model's own family, in turn. Run it on an idle machine."""

import argparse
from statistics import median

from workloads import SMOL, WORKLOADS, generating, open_engine, print_row, ratio

NAMES = ["batch", "decode", "prefill"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--model", default=SMOL, help="one that has a family")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    options = {name: getattr(given, name) for name in ("device", "threads", "quantization")}

    with (
        open_engine(given.model, model_impl="native", **options) as family,
        open_engine(given.model, model_impl="transformers", **options) as general,
    ):
        print_row(["tokens/s", "own family", "general backend", "ratio (range)"], heading=True)
        engines = {"family": generating(family), "general": generating(general)}
        for name in given.workloads:
            rates = WORKLOADS[name].contest(engines, given.rounds)
            medians = [f"{median(one):.1f}" for one in rates.values()]
            print_row([name, *medians, ratio(rates["general"], rates["family"])])
        print(f"\nOn {family.info.device_description}.")


if __name__ == "__main__":
    main()

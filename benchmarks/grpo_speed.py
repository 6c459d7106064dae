"""GRPO steps beside TRL's GRPOTrainer. Run it on an idle machine, with trl installed.

Each trainer has a process of its own, so that its peak memory can be read. They take turns.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from workloads import print_row, ratio

PROMPTS, GENERATIONS, RATE = 4, 8, 1e-5
GOODS = ("apples", "tickets", "notebooks", "candles", "stamps", "plants")
PROBLEM = (
    "A shop had {0} {goods} on Monday. It sold {1} of them on Tuesday, and on Wednesday it "
    "received {2} boxes with {3} {goods} in each. How many {goods} does the shop have now? "
    "Explain each step of your reasoning in full."
)
REPORT = "report: "


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def problems(count: int) -> list[dict[str, Any]]:
    draw = random.Random(0)
    texts = (
        PROBLEM.format(*sorted(draw.sample(range(2, 99), 4))[::-1], goods=draw.choice(GOODS))
        for _ in range(count)
    )
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def report(seconds: float, length: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(REPORT + json.dumps([seconds, length, peak]), flush=True)


def run_polyrail(given: argparse.Namespace, work: Path) -> None:
    from polyrail.core.distributed.topology import Topology
    from polyrail.train.grpo.run import GrpoRun
    from polyrail.train.output import OutputDir
    from polyrail.train.parallel_context import open_parallel_context
    from polyrail.train.settings import Settings

    rows = problems(PROMPTS * (given.rounds + 1))
    (data := work / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = Settings(
        model=given.model,
        data=str(data),
        output_dir=str(work / "out"),
        reward=[f"{__file__}:reward"],
        device="cpu",
        dtype="float32",
        lora_rank=given.lora_rank,
        batch_size=PROMPTS,
        num_generations=GENERATIONS,
        max_tokens=given.max_tokens,
        micro_batch_tokens=GENERATIONS * given.max_tokens + 128,  # one group, as TRL is given
        recompute=given.recompute,
        learning_rate=RATE,
    )
    with (
        open_parallel_context(settings, Topology.find(settings.engine)) as ranks,
        closing(GrpoRun("grpo", settings, ranks, OutputDir(settings))) as run,
    ):
        for step in range(1, run.steps + 1):
            input()
            start, figures = time.perf_counter(), run.step(step)
            assert figures["logprob_mismatch"] == 0
            report(time.perf_counter() - start, figures["completion_length"])


def run_trl(given: argparse.Namespace, work: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class TakesTurns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            input()
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
            if "reward" in logs:
                report(time.perf_counter() - self.start, logs["completions/mean_length"])

    config = GRPOConfig(
        output_dir=str(work),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=GENERATIONS,
        gradient_accumulation_steps=PROMPTS,
        num_generations=GENERATIONS,
        max_completion_length=given.max_tokens,
        gradient_checkpointing=given.recompute,
        learning_rate=RATE,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = given.lora_rank
    GRPOTrainer(
        given.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(problems(PROMPTS * (given.rounds + 1))),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if rank
        else None,
        callbacks=[TakesTurns()],
    ).train()


TRAINERS = {"Polyrail": run_polyrail, "TRL": run_trl}


def take_step(process: "subprocess.Popen[str]") -> list[float]:
    assert process.stdout is not None
    print(file=process.stdin, flush=True)
    line = next(line for line in process.stdout if line.startswith(REPORT))
    return list(json.loads(line.removeprefix(REPORT)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora-rank", type=int, default=16, help="0 trains every weight")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing in both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trainer", choices=TRAINERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.trainer:
        with tempfile.TemporaryDirectory() as work:
            TRAINERS[given.trainer](given, Path(work))
        return
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen([sys.executable, *sys.argv, "--trainer", x], **pipes)
            )
            for x in TRAINERS
        ]
        rounds = [list(map(take_step, processes)) for _ in range(given.rounds + 1)][1:]
        for process in processes:
            process.communicate()
    by_trainer = [list(zip(*steps, strict=True)) for steps in zip(*rounds, strict=True)]
    print_row(["", "Seconds a step", "Tokens an answer", "Peak memory, GB"], heading=True)
    for name, (seconds, lengths, peaks) in zip(TRAINERS, by_trainer, strict=True):
        print_row(
            [name, f"{median(seconds):.1f}", f"{median(lengths):.1f}", f"{peaks[-1] / 1e9:.2f}"]
        )
    print(f"\nPolyrail's speed-up: {ratio(list(by_trainer[1][0]), list(by_trainer[0][0]))}")


if __name__ == "__main__":
    main()

"""Translates other engines' flags into Polyrail's own, before the parser sees them."""

import logging
import re
from collections.abc import Sequence
from itertools import takewhile

from polyrail.errors import OptionError, suggest

logger = logging.getLogger(__name__)

SYNONYMS = {
    "--model-name-or-path": "--model",
    "--lora-path": "--lora",
    "--max-new-tokens": "--max-tokens",
    "--min-new-tokens": "--min-tokens",
    "--num-return-sequences": "--n",
    "--diversity-penalty": "--diversity-rate",
    "--src-lang": "--source-language",
    "--tgt-lang": "--target-language",
    "--data-file": "--input-file",
    "--tensor-parallel-size": "--tp",
    "--pipeline-parallel-size": "--pp",
    "--data-parallel-size": "--dp",
    "--max-num-seqs": "--max-batch-size",
    "--max-num-batched-tokens": "--max-batch-tokens",
    "--enable-prefix-caching": "--prefix-caching",
    "--disable-prefix-caching": "--no-prefix-caching",
}
COMMAND_SYNONYMS = {
    "eval": {
        "--cache-dir": "--data-dir",
        "--limit": "--num-samples",
        "--num-fewshot": "--shots",
        "--ntrain": "--shots",
    },
    "quantize": {
        "--data-file": "--data",
        "--input-file": "--data",
        "--calib-samples": "--num-samples",
        "--calib-seqlen": "--sample-length",
        "--w-group-size": "--group-size",
        "--work-dir": "--output-dir",
    },
    "train": {
        "--dataset-name-or-path": "--data",
        "--input-dir": "--data",
        "--data-file": "--data",
        "--max-length": "--max-length",  # not ambiguous here
        "--max-seq-length": "--max-length",
        "--num-train-epochs": "--epochs",
        "--global-batch-size": "--batch-size",
        "--lr": "--learning-rate",
        "--lr-scheduler-type": "--lr-scheduler",
        "--beta": "--dpo-beta",
        "--lora-r": "--lora-rank",
        "--lora-target-modules": "--lora-targets",
        "--save-total-limit": "--keep-checkpoints",
        "--gradient-checkpointing": "--recompute",
        "--tensor-parallel-degree": "--tp",
        "--pipeline-parallel-degree": "--pp",
        "--sharding-parallel-degree": "--fsdp",
    },
    "grpo": {
        "--beta": "--kl-beta",
        "--epsilon": "--clip-epsilon",
        "--max-completion-length": "--max-tokens",
        "--reward-funcs": "--reward",
    },
}
"""Synonyms that apply to one command only, because they mean something else to the others."""
ALWAYS_ON = ("--enable-paged-attn", "--inference-model", "--block-attn", "--warmup")
AMBIGUOUS = {
    "--max-length": "--max-tokens for the output alone, or --max-model-len for both",
    "--min-length": "--min-tokens, which counts the output alone",
}
BARE_VALUES = {"--truncate": "left", "--early-stopping": "true"}
DEFAULT_NUM_BEAMS = "4"

FLAG = re.compile(r"(--[a-zA-Z][\w-]*|-h)(?:=(.*))?", re.DOTALL)


def respell(words: Sequence[str]) -> list[str]:
    """Translates the flags, and writes each as `--flag=value` so a value may start with a dash."""
    command = list(takewhile(lambda word: not FLAG.fullmatch(word), words))
    pairs, strays = paired(words[len(command) :])
    synonyms = synonyms_for(command)
    bare_values = BARE_VALUES | ({"--truncate": "right"} if command[:1] == ["embed"] else {})
    flags: Pairs = []
    for flag, value in pairs:
        if flag in ALWAYS_ON:
            if is_off(value):
                logger.warning("%s is always on in Polyrail.", flag)
        elif flag in AMBIGUOUS and flag not in synonyms:
            raise OptionError(
                f"{flag} counts the prompt in some engines and not in others. "
                f"Use {AMBIGUOUS[flag]}."
            )
        else:
            flags.append(
                (synonyms.get(flag, flag), bare_values.get(flag) if value is None else value)
            )
    flags = _strategy(_do_sample(_int8_cache(flags)))
    joined = [flag if value is None else f"{flag}={value}" for flag, value in flags]
    return [*command, *joined, *strays]


def synonyms_for(command: Sequence[str]) -> dict[str, str]:
    own = (COMMAND_SYNONYMS.get(word, {}) for word in command[:2])
    return SYNONYMS | {theirs: ours for table in own for theirs, ours in table.items()}


Pairs = list[tuple[str, str | None]]


def is_off(value: str | None) -> bool:
    return value is not None and value.lower() in ("0", "false", "no", "off")


def paired(words: Sequence[str]) -> tuple[Pairs, list[str]]:
    """Pairs each flag with its value or None. Also returns the words that belong to no flag."""
    pairs: Pairs = []
    strays = []
    for word in words:
        if flag := FLAG.fullmatch(word):
            pairs.append((flag[1].replace("_", "-"), flag[2]))
        elif pairs[-1][1] is None and pairs[-1][0] not in ("--help", "-h"):
            pairs[-1] = (pairs[-1][0], word)
        else:
            strays.append(word)
    return pairs, strays


def _strategy(flags: Pairs) -> Pairs:
    """Replaces `--decode-strategy` with `--temperature` and `--num-beams`, overriding conflicts."""
    given = dict(flags)
    if "--decode-strategy" not in given:
        return flags
    meanings: dict[str, dict[str, str | None]] = {
        "greedy_search": {"--temperature": "0", "--num-beams": "1"},
        "sampling": {"--temperature": given.get("--temperature", "1"), "--num-beams": "1"},
        "beam_search": {"--num-beams": given.get("--num-beams", DEFAULT_NUM_BEAMS)},
    }
    strategy = (given["--decode-strategy"] or "").replace("-", "_")
    if strategy not in meanings:
        raise OptionError(f"Unknown decode strategy {strategy!r}. {suggest(strategy, meanings)}")
    meaning = meanings[strategy]
    others = [pair for pair in flags if pair[0] not in ("--decode-strategy", *meaning)]
    return [*others, *meaning.items()]


def _int8_cache(flags: Pairs) -> Pairs:
    """Replaces `--cachekv-int8-type dynamic` with `--kv-cache-dtype int8`."""
    flag = "--cachekv-int8-type"
    if dict(flags).get(flag, "dynamic") != "dynamic":
        raise OptionError(
            f"{flag} can only be dynamic: scales are worked out as keys are written, and "
            "calibrated ones are not read. Use --kv-cache-dtype int8."
        )
    return [("--kv-cache-dtype", "int8") if pair[0] == flag else pair for pair in flags]


def _do_sample(flags: Pairs) -> Pairs:
    """Replaces `--do-sample` with a temperature. `--do-sample false` still allows beam search."""
    given = dict(flags)
    if "--do-sample" not in given:
        return flags
    samples = not is_off(given["--do-sample"])
    if samples and given.get("--num-beams", "1") != "1":
        raise OptionError("Beam search does not sample. Leave out --do-sample or --num-beams.")
    others = [pair for pair in flags if pair[0] not in ("--do-sample", "--temperature")]
    return [*others, ("--temperature", given.get("--temperature", "1") if samples else "0")]

"""Translates vLLM's and llama.cpp's command lines, and a config file, into `polyrail serve`'s."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from polyrail.cli.config_file import read_settings
from polyrail.cli.spellings import FLAG, SYNONYMS, Pairs, is_off, paired
from polyrail.errors import OptionError

logger = logging.getLogger(__name__)

SHORT_FLAGS = {
    "-tp": "--tp",
    "-pp": "--pp",
    "-dp": "--dp",
    "-q": "--quantization",
    "-m": "--model",
    "-hf": "--model",
    "-a": "--alias",
    "-c": "--ctx-size",
    "-t": "--threads",
    "-np": "--parallel",
    "-ngl": "--n-gpu-layers",
    "-fa": "--flash-attn",
}
SERVE_SYNONYMS = SYNONYMS | {
    "--gpu-memory-utilization": "--memory-utilization",
    "--kv-cache-memory-bytes": "--kv-cache-memory",
    "--num-gpu-blocks-override": "--num-blocks",
    "--default-chat-template-kwargs": "--chat-template-kwargs",
    "--uvicorn-log-level": "--log-level",
    "--chat-template-file": "--chat-template",
    "--lora-modules": "--lora",
    "--allowed-media-domains": "--allowed-image-hosts",
    "--allowed-local-media-path": "--allowed-image-folder",
    "--mm-processor-kwargs": "--image-processor-kwargs",
    "--hf-repo": "--model",
    "--alias": "--served-model-name",
    "--ctx-size": "--max-model-len",
    "--parallel": "--max-batch-size",
}
OPPOSITES = {
    "--enforce-eager": "--graphs",
    "--no-graphs": "--graphs",
    "--no-enable-prefix-caching": "--prefix-caching",
    "--no-prefix-caching": "--prefix-caching",
}
NEEDLESS = {
    "--enable-auto-tool-choice": "tool calls are always parsed",
    "--tool-call-parser": "the format of tool calls is learnt from the chat template",
    "--reasoning-parser": "the markers of thoughts are learnt from the chat template",
    "--trust-remote-code": "a checkpoint's code is never run",
    "--enable-chunked-prefill": "long prompts are always chunked",
    "--enable-prompt-tokens-details": "cached tokens are always reported",
    "--enable-request-id-headers": "every answer has an X-Request-Id",
    "--disable-log-requests": "prompts and answers are never logged",
    "--no-enable-log-requests": "prompts and answers are never logged",
    "--disable-log-stats": "statistics go only to /metrics",
    "--enable-lora": "adapters can always be loaded",
    "--max-lora-rank": "an adapter may have any rank",
    "--max-loras": "--lora-memory limits the adapters",
    "--swap-space": "a preempted request is recomputed",
    "--jinja": "the chat template is always used",
    "--metrics": "/metrics is always served",
    "--flash-attn": "the device chooses its attention kernel",
    "--n-gpu-layers": "every layer runs on the device",
}
"""Flags that ask for what Polyrail does anyway, or that have no counterpart in it."""
FOR_FURTHER_VALUES = {
    "--served-model-name": "--model-aliases",
    "--lora-modules": "--lora",
    "--allowed-media-domains": "--allowed-image-hosts",
}
LENGTH = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
LENGTH_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def serve_words(words: Sequence[str]) -> list[str]:
    """`words` follow the command's name. Those on the command line overrule the config file."""
    words = [_long_form(word) for word in words]
    if words and not FLAG.fullmatch(words[0]):
        words.insert(0, "--model")
    pairs, strays = paired(_with_aliases(words))
    flags = _translated(pair for pair in pairs if pair[0] != "--config")
    if strays and "--model" not in dict(flags):  # vLLM takes the model's name in any place.
        flags.append(("--model", strays.pop(0)))
    given = {flag for flag, _ in flags}
    for path in (value for flag, value in pairs if flag == "--config"):
        if path is None:
            raise OptionError("--config needs the path of a YAML or JSON file.")
        settings = read_settings(Path(path), example='{"port": 8000}')
        flags += [pair for pair in flags_of(settings, path) if pair[0] not in given]
    return [*strays, *(flag if value is None else f"{flag}={value}" for flag, value in flags)]


def _long_form(word: str) -> str:
    flag, equals, value = word.partition("=")
    return SHORT_FLAGS.get(flag, flag) + equals + value


def _with_aliases(words: list[str]) -> list[str]:
    """vLLM takes several values after some flags, and here each gets a flag of its own."""
    flags, flag, num_values = list[str](), "", 0
    for word in words:
        if FLAG.fullmatch(word):
            flag, num_values = word.replace("_", "-"), 0
        elif (num_values := num_values + 1) > 1 and flag in FOR_FURTHER_VALUES:
            flags.append(FOR_FURTHER_VALUES[flag])
        flags.append(word)
    return flags


def flags_of(settings: Iterable[tuple[object, object]], where: object) -> Pairs:
    """Turns the settings of a config file, or of one of its models, into flags."""
    flags: Pairs = []
    for key, value in settings:
        flag = "--" + str(key).replace("_", "-")
        if flag == "--config":
            raise OptionError(f"{where} names another config file. Put its settings in this one.")
        if flag == "--served-model-name" and isinstance(value, list) and value:
            value, *aliases = value
            flags.append(("--model-aliases", json.dumps(aliases, default=str)))
        if value is not None:
            is_json = isinstance(value, bool | list | dict)
            flags.append((flag, json.dumps(value, default=str) if is_json else str(value)))
    flags = _translated(flags)
    names = [flag for flag, _ in flags]
    for flag in names:
        if names.count(flag) > 1:
            raise OptionError(f"{where} sets {flag[2:]} twice. Keep one.")
    return flags


def _translated(pairs: Iterable[tuple[str, str | None]]) -> Pairs:
    flags: Pairs = []
    for given, value in pairs:
        match SERVE_SYNONYMS.get(given, given), value:
            case flag, _ if flag in NEEDLESS:
                logger.info("%s is not needed: %s.", flag, NEEDLESS[flag])
            case flag, _ if flag in OPPOSITES:
                flags.append((OPPOSITES[flag], str(is_off(value))))
            case ("--max-model-len", "auto" | "-1" | "0") | (
                "--load-format",
                "auto" | "safetensors",
            ):
                pass
            case "--load-format", "dummy":
                flags.append(("--random-weights", None))
            case "--max-model-len" | "--max-batch-tokens" as flag, str() if (
                size := LENGTH.fullmatch(value)
            ):
                flags.append((flag, str(int(float(size[1]) * LENGTH_UNITS[size[2]]))))
            case flag, _:
                flags.append((flag, value))
    return flags

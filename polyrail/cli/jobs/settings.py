"""What a job's answers depend on, so that a resumed job cannot mix in answers of another kind."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from polyrail import EngineOptions

Settings = dict[str, Any]

ENGINE_OPTIONS = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "chat_template",
    "parse_control_tokens",
    "image_processor_kwargs",
)
"""Devices, ranks and budgets are left out, so that a job can resume on another machine."""
MODEL_FILES = ("*.safetensors", "*.bin", "*.gguf", "*config.json", "*.jinja")
SAMPLES, SAMPLE_BYTES = 16, 4096


def job_settings(model: str, options: EngineOptions, flags: Mapping[str, Any]) -> Settings:
    """Defaults are left out, so that a setting which a later release adds is no difference."""
    engine = {name: x for name, x in non_defaults(options).items() if name in ENGINE_OPTIONS}
    settings = {"model": _identity(model), **engine, **flags}
    if isinstance(options.lora, str):
        settings["lora"] = _identity(options.lora)
    given = {name: value for name, value in settings.items() if value is not None}
    # As it will be read back. JSON has no infinity, which a logit bias may be.
    return dict(json.loads(json.dumps(given, default=dict), parse_constant=str))


def non_defaults(record: Any) -> Settings:
    values = ((one, getattr(record, one.name)) for one in fields(record))
    return {one.name: value for one, value in values if value != one.default}


def first_difference(earlier: Settings, now: Settings) -> str | None:
    for name in {**earlier, **now}:
        if earlier.get(name) != now.get(name):
            was, is_now = (f"{one.get(name, 'not given')!s:.80}" for one in (earlier, now))
            return f"--{name.replace('_', '-')} was {was}, and is now {is_now}"
    return None


def _identity(model: str) -> str:
    """A hub name stands for itself. Local files may have been moved, or been trained over."""
    if not (path := Path(os.path.expanduser(model))).exists():  # noqa: PTH111 (it never raises)
        return model
    found = [one for pattern in MODEL_FILES for one in sorted(path.glob(pattern))] or [path]
    checksum = 0
    for one in filter(Path.is_file, found):
        with one.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for place in range(SAMPLES):
                file.seek(size * place // SAMPLES)
                checksum = zlib.crc32(file.read(SAMPLE_BYTES), checksum)
    return f"local files with the checksum {checksum:08x}"

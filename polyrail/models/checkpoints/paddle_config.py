"""PaddleNLP's older configs, which record a class and the arguments that it was made with."""

from typing import Any

MODEL_TYPES = {"UnifiedTransformer": "unified_transformer", "UNIMO": "unimo"}
"""The `model_type` for each prefix of a PaddleNLP class name."""


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens an older PaddleNLP config, and returns any other config unchanged.

    Such a config describes the class with the output head, and nests the base model's settings in
    one of that class's arguments.
    """
    if "init_class" not in config:
        return config
    positional = config.get("init_args")
    flat = dict(config)
    for argument in [*(positional if isinstance(positional, list) else ()), *config.values()]:
        if isinstance(argument, dict) and "init_class" in argument:
            flat = argument | flat
    name = str(config["init_class"])
    model_type = next((kind for start, kind in MODEL_TYPES.items() if name.startswith(start)), name)
    return {"model_type": model_type} | flat

"""Turns what a user calls a model, a folder or a name on a hub, into a local folder."""

import os
import re
from pathlib import Path

from polyrail.errors import ModelError, OptionError, first_line, suggest
from polyrail.models.files import ADAPTER_CONFIG, CONFIG, CONFIGS, list_folder
from polyrail.models.loading.hub.download import obtain, obtain_adapter
from polyrail.models.loading.hub.files import no_config
from polyrail.models.loading.hub.huggingface import HuggingFace
from polyrail.models.loading.hub.modelscope import ModelScope
from polyrail.models.loading.hub.repository import Repository

HUBS: dict[str, type[Repository]] = {"huggingface": HuggingFace, "modelscope": ModelScope}
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HOW_TO_NAME = "Give the folder that holds config.json, or a hub name of the form owner/model."


def fetch(model: str, hub: str, *, weights: bool) -> Path:
    """The model's folder. From a hub come its config and tokenizer, and its weights if asked."""
    if hub not in HUBS:
        raise OptionError(f"There is no hub {hub!r}. {suggest(hub, HUBS)}")
    if not model.strip():
        raise ModelError(f"The model's name is empty. {HOW_TO_NAME}")
    if folder := _local_folder(model):
        return folder
    if not HUB_NAME.fullmatch(model):
        raise ModelError(f"{model!r} is neither an existing folder nor a hub name. {HOW_TO_NAME}")
    return obtain(HUBS[hub](model), weights=weights)


def fetch_adapter(adapter: str, hub: str) -> Path:
    folder = Path(os.path.expanduser(adapter))  # noqa: PTH111 (an unknown user is no error)
    if not os.path.lexists(folder) and HUB_NAME.fullmatch(adapter):
        return obtain_adapter(HUBS[hub](adapter))
    if not os.path.lexists(folder / ADAPTER_CONFIG):
        raise ModelError(
            f"{adapter!r} is not a folder with an {ADAPTER_CONFIG}. Give the folder in which "
            "`polyrail train` or PEFT saved an adapter, or its hub name."
        )
    return folder


def _local_folder(model: str) -> Path | None:
    try:
        folder = Path(model).expanduser()
        if not folder.exists():
            return None
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot look at {model!r} ({first_line(error)}). {HOW_TO_NAME}"
        ) from error
    if not folder.is_dir():
        raise ModelError(f"{folder} is a file, not a folder. {HOW_TO_NAME}")
    names = list_folder(folder)
    if any(config in names for config in CONFIGS):
        return folder
    patterns = (f"{inner}/{config}" for inner in ("*", "snapshots/*") for config in CONFIGS)
    if below := sorted(path for pattern in patterns for path in folder.glob(pattern)):
        raise ModelError(f"{folder} has no {CONFIG}. Did you mean {below[0].parent}?")
    raise no_config(str(folder), names)

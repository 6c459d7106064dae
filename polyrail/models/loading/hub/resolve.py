"""Decides whether a name means a local folder or a repository on a hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from polyrail.errors import ModelError, OptionError, first_line, suggest
from polyrail.models.files import ADAPTER_CONFIG, CONFIG, CONFIGS, list_folder, read_bytes
from polyrail.models.gguf.names import choose, is_gguf
from polyrail.models.loading.hub.files import holds_only_gguf, no_config
from polyrail.models.loading.hub.huggingface import HuggingFace
from polyrail.models.loading.hub.modelscope import ModelScope
from polyrail.models.loading.hub.names import HUB_NAME, split_gguf_choice, split_revision
from polyrail.models.loading.hub.repository import Repository
from polyrail.models.loading.hub.snapshot import HubModel, download_adapter

HUBS: dict[str, type[Repository]] = {"huggingface": HuggingFace, "modelscope": ModelScope}
HOW_TO_NAME = (
    "Give the folder that holds config.json, a GGUF file, or a hub name of the form owner/model."
)


@dataclass(frozen=True)
class LocalModel:
    folder: Path
    gguf: Path | None = None

    def fetch_weights(self) -> None:
        """Does nothing, because a local folder already has its weights."""


ModelFiles = LocalModel | HubModel
"""`folder` holds the config and the tokenizer, and after `fetch_weights()` the weights too.

If the model is a GGUF file instead, `gguf` is its path, and it has been downloaded whole.
"""


def open_model(model: str, hub: str, revision: str | None = None) -> ModelFiles:
    """Finds a model, and downloads everything but its weights. A folder wins over a hub name."""
    if hub not in HUBS:
        raise OptionError(f"There is no hub {hub!r}. {suggest(hub, HUBS)}")
    if not model.strip():
        raise ModelError(f"The model's name is empty. {HOW_TO_NAME}")
    if local := _local_model(model):
        if revision is not None:
            raise _folder_has_no_revisions(model, revision)
        return local
    name, gguf_choice = split_gguf_choice(model)
    if is_gguf(name) or (gguf_choice and Path(name).is_dir()):
        raise ModelError(f"The file {model!r} does not exist. Check its path.")
    if not HUB_NAME.fullmatch(name):
        raise ModelError(f"{model!r} is neither an existing folder nor a hub name. {HOW_TO_NAME}")
    return HubModel(_repository(name, hub, revision), gguf_choice)


def fetch(model: str, hub: str, *, weights: bool) -> Path:
    """Returns the model's local folder. Its weights are downloaded only if `weights` is set."""
    files = open_model(model, hub)
    if weights:
        files.fetch_weights()
    return files.folder


def fetch_adapter(adapter: str, hub: str) -> Path:
    """Returns a LoRA adapter's local folder, after downloading it if `adapter` is a hub name."""
    folder = Path(os.path.expanduser(adapter))  # noqa: PTH111 (Path raises for an unknown user)
    if not os.path.lexists(folder) and HUB_NAME.fullmatch(adapter):
        return download_adapter(_repository(adapter, hub))
    if not os.path.lexists(folder / ADAPTER_CONFIG):
        raise ModelError(
            f"{adapter!r} is not a folder with an {ADAPTER_CONFIG}. Give the folder in which "
            "`polyrail train` or PEFT saved an adapter, or its hub name."
        )
    return folder


def _repository(hub_name: str, hub: str, revision: str | None = None) -> Repository:
    name, revision = split_revision(hub_name, revision)
    if revision is not None and Path(name).is_dir():
        raise _folder_has_no_revisions(name, revision)
    return HUBS[hub](name, revision)


def _folder_has_no_revisions(folder: str, revision: str) -> OptionError:
    return OptionError(
        f"The revision {revision!r} was given for {folder!r}, which is a local folder. Only a "
        "repository on a hub has revisions. Leave the revision out, or give a hub name."
    )


def _local_model(model: str) -> LocalModel | None:
    try:
        folder = Path(model).expanduser()
        if not folder.exists():
            return None
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot look at {model!r} ({first_line(error)}). {HOW_TO_NAME}"
        ) from error
    if not folder.is_dir():
        # Ollama's files have no suffix.
        if folder.is_file() and (is_gguf(folder.name) or _starts_as_gguf(folder)):
            return LocalModel(folder.parent, folder)
        raise ModelError(f"{folder} is a file, not a folder. {HOW_TO_NAME}")
    names = list_folder(folder)
    if holds_only_gguf(names):
        return LocalModel(folder, folder / choose(str(folder), names, None))
    if any(config in names for config in CONFIGS):
        return LocalModel(folder)
    patterns = (f"{inner}/{config}" for inner in ("*", "snapshots/*") for config in CONFIGS)
    if below := sorted(path for pattern in patterns for path in folder.glob(pattern)):
        raise ModelError(f"{folder} has no {CONFIG}. Did you mean {below[0].parent}?")
    raise no_config(str(folder), names)


def _starts_as_gguf(path: Path) -> bool:
    return path.stat().st_size > 0 and read_bytes(path, 4) == b"GGUF"

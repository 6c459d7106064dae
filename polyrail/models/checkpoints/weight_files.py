"""Which of a model's files hold its weights."""

import fnmatch
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from polyrail.errors import ModelError
from polyrail.models.files import QUANTIZATION_CONFIGS, get_again, read_json

WEIGHTS = "model.safetensors"
TORCH_WEIGHTS = "pytorch_model.bin"
PADDLE_WEIGHTS = "model_state.pdparams"
INDEX_SUFFIX = ".index.json"
INDEX = WEIGHTS + INDEX_SUFFIX
SHARD = re.compile(r"-\d+-of-\d+\.")

FORMATS = (WEIGHTS, TORCH_WEIGHTS, PADDLE_WEIGHTS)
"""The name of an unsharded checkpoint in each format, in order of preference."""
QUANTIZERS_NAMES = ("gptq_model-*g.safetensors", "gptq_model-*g.bin", "awq_model*.pt")
"""The default names of an unsharded checkpoint in AutoGPTQ and early AutoAWQ."""
OTHER_FORMATS = (".gguf", ".pt", ".pth", ".onnx", ".h5", ".msgpack")


def entry_file(names: Collection[str]) -> str | None:
    """Picks the file that loading starts from: an unsharded checkpoint, or an index of shards."""
    wholes: tuple[str, ...] = FORMATS
    if any(config in names for config in QUANTIZATION_CONFIGS):
        wholes = (*QUANTIZERS_NAMES, *FORMATS, "*.safetensors")
    at_top = [name for name in names if PureWindowsPath(name).name == name]
    for pattern in (whole + suffix for whole in wholes for suffix in ("", INDEX_SUFFIX)):
        if len(found := fnmatch.filter(at_top, pattern)) == 1 and not SHARD.search(found[0]):
            return found[0]
    return None


def weight_files(folder: Path, entry: str) -> dict[str, set[str]]:
    """Maps each weight file to the tensors that the index expects in it, if there is an index."""
    return _read_index(folder / entry) if entry.endswith(INDEX_SUFFIX) else {entry: set()}


def no_weights(where: str, names: list[str]) -> ModelError:
    """The error for a model whose files, `names`, include no entry file."""
    for whole in FORMATS:
        # A trainer leaves .bin files that are not weights.
        pattern = "*.safetensors" if whole == WEIGHTS else whole.replace(".", "*.")
        if strays := fnmatch.filter(names, pattern):
            return ModelError(
                f"{where} has {strays[0]}, but neither {whole} nor {whole}{INDEX_SUFFIX}. "
                f"Download the index, or rename a file that holds the whole model to {whole}."
            )
    if others := [name for name in names if name.endswith(OTHER_FORMATS)]:
        return ModelError(
            f"{where} has weights only in a format that Polyrail does not read ({others[0]}). "
            "Use the model's safetensors release, or write one with transformers' save_pretrained."
        )
    return ModelError(
        f"{where} has no weights: none of {', '.join(FORMATS)}, nor an index of their shards. "
        "Download the whole model."
    )


def _read_index(path: Path) -> dict[str, set[str]]:
    """Each shard's file name, with the tensors that the index places in it."""
    places = read_json(path).get("weight_map")
    if not (places and isinstance(places, dict)):
        raise ModelError(f"{path} has no weight_map of tensors to files. {get_again(path)}")
    shards: dict[str, set[str]] = {}
    for tensor, shard in places.items():
        if not _stays_inside(shard):
            raise ModelError(
                f"{path} places {tensor!r} in {shard!r}, which is not a file inside the model's "
                "folder. Correct it or download it again."
            )
        shards.setdefault(shard, set()).add(tensor)
    return dict(sorted(shards.items()))


def _stays_inside(name: object) -> bool:
    # Check the name and not the resolved path, because a hub's cache links to files elsewhere.
    if not (isinstance(name, str) and name and name.isprintable()):
        return False
    path = PureWindowsPath(name)  # A Windows path splits at both kinds of slash.
    return not path.anchor and ".." not in path.parts

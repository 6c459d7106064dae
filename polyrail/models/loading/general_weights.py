"""Loads the weights of a model on the general backend, by way of transformers' module."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints import weight_files
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.files import list_folder
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.general.modules import filled_module
from polyrail.models.general.refusal import refusing
from polyrail.models.loading.weights import RandomWeights
from polyrail.models.quantized.format import Matrix
from polyrail.models.shard_spec import ShardSpec

logger = logging.getLogger(__name__)


class GeneralWeights:
    """Gives each layer the tensor that it took from the module, which is freed once packed."""

    def __init__(
        self, model: GeneralDecoder, tensors: dict[str, Tensor], dtype: torch.dtype
    ) -> None:
        self.quantized: dict[str, Matrix] = {}
        self._model = model
        with refusing(model.config, "loading its weights"):
            module, report = filled_module(model.module, tensors, dtype)
        tensors.clear()
        _check_report(
            report, is_whole=module.config.model_type == model.config.values["model_type"]
        )
        model.adopt(module, dtype)

    def fill(self, name: str, target: Tensor, shard: ShardSpec | None = None) -> None:
        target.copy_(self._model.get_parameter(name))

    def pieces(self, name: str, shard: ShardSpec) -> Iterator[Tensor]:
        yield from shard.runs_of(self._model.get_parameter(name))


def stored_tensors(folder: Path, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """All are held at once, and `checkpoint.read` would keep a file open for each of them."""
    entry = weight_files.entry_file(list_folder(folder))
    assert entry is not None
    if not entry.removesuffix(weight_files.INDEX_SUFFIX).endswith(".safetensors"):
        return {name: checkpoint.read(name).clone() for name in checkpoint.shapes}
    tensors: dict[str, Tensor] = {}
    for file, listed in weight_files.weight_files(folder, entry).items():
        found = load_file(folder / file)
        tensors |= {name: x for name, x in found.items() if name in listed or name not in tensors}
    return tensors


def random_tensors(model: GeneralDecoder, dtype: torch.dtype) -> dict[str, Tensor]:
    weights, tensors = RandomWeights(), {}
    tied = model.module.all_tied_weights_keys
    for name, empty in model.module.state_dict().items():
        if name in tied:
            continue
        if empty.is_floating_point():
            tensors[name] = torch.empty(empty.shape, dtype=dtype)
            weights.fill(name, tensors[name].view(-1, empty.shape[-1] if empty.ndim > 1 else 1))
        else:
            tensors[name] = torch.zeros(empty.shape, dtype=empty.dtype)
    return tensors


def _check_report(report: dict[str, Any], is_whole: bool) -> None:
    """transformers would go on with random values in place of a tensor that it cannot load."""
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"The tensor {name} has the shape {list(found)}, but config.json implies "
            f"{list(expected)}. Check that the two belong together."
        )
    if missing := report["missing_keys"]:
        raise ModelError(
            f"The checkpoint lacks the tensor {min(missing)}. Download it again, or check that "
            "config.json belongs to these weights."
        )
    # A checkpoint may hold more than its module, such as an MTP head, so this is no error.
    if is_whole and (unused := report["unexpected_keys"]):
        logger.warning(
            "The checkpoint holds %d tensors that its module does not use, such as %s.",
            len(unused),
            min(unused),
        )

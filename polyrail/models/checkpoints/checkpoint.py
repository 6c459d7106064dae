"""The weights in a model's folder, in whichever format they were published."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints import paddle_file, safetensors_file, torch_file, weight_files
from polyrail.models.checkpoints.stored import StoredTensor
from polyrail.models.checkpoints.weight_files import INDEX, WEIGHTS
from polyrail.models.files import config_path, get_again, list_folder, read_json

__all__ = ["INDEX", "WEIGHTS", "Checkpoint", "config_path", "read_json"]

READERS = {
    ".safetensors": safetensors_file.scan,
    ".bin": torch_file.scan,
    ".pt": torch_file.scan,
    ".pdparams": paddle_file.scan,
}
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Checkpoint:
    """The tensors in a folder. Every file is checked at once, so that a bad one fails early."""

    shapes: dict[str, tuple[int, ...]]
    """The shape of every stored tensor."""
    dtypes: dict[str, torch.dtype | None]
    dtype: torch.dtype
    changes: dict[str, Callable[[], Tensor]]
    """Functions that `read` calls instead of reading a stored tensor, as for a merged adapter."""
    matrices: Mapping[str, object] = {}
    """The quantised matrices by name. Only a quantised checkpoint has any."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors, self.changes = _scan(folder), {}
        self.shapes = {name: stored.shape for name, stored in self._tensors.items()}
        self.dtypes = {name: stored.dtype for name, stored in self._tensors.items()}
        self.dtype = self.main_dtype(self.shapes)

    def main_dtype(self, names: Iterable[str]) -> torch.dtype:
        """The floating type that holds most of these tensors' bytes."""
        float_bytes: Counter[torch.dtype] = Counter()
        for stored in (self._tensors[name] for name in names):
            if stored.dtype is not None and stored.dtype in FLOATS:
                float_bytes[stored.dtype] += math.prod(stored.shape) * stored.dtype.itemsize
        if not float_bytes:
            raise ModelError(
                f"The weights in {self._folder} hold no float32, float16 or bfloat16 tensor. "
                "Use a checkpoint saved in one of these types."
            )
        return float_bytes.most_common(1)[0][0]

    def read(self, name: str) -> Tensor:
        """Reads one tensor into host memory. The result may not be contiguous."""
        return self.changes[name]() if name in self.changes else self.read_stored(name)

    def read_stored(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ModelError(
                f"The weights in {self._folder} lack the tensor {name!r}. "
                "Check that they belong with config.json, or download the model again."
            )
        return self._tensors[name].read()


def _scan(folder: Path) -> dict[str, StoredTensor]:
    names = list_folder(folder)
    entry = weight_files.entry_file(names)
    if entry is None:
        raise weight_files.no_weights(str(folder), names)
    scan = READERS[Path(entry.removesuffix(weight_files.INDEX_SUFFIX)).suffix]
    tensors: dict[str, StoredTensor] = {}
    for file, listed in weight_files.weight_files(folder, entry).items():
        path = folder / file
        found = scan(path)
        if lacking := listed - found.keys():
            raise ModelError(
                f"{path} lacks the tensor {min(lacking)!r}, which {entry} places in it. "
                f"{get_again(path)}"
            )
        # If two shards hold the same name, use the shard that the index names.
        tensors |= {
            name: one for name, one in found.items() if name in listed or name not in tensors
        }
    return tensors

"""A model in one GGUF file, or split over several."""

import json
import shutil
import tempfile
import weakref
from collections import Counter
from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.config import Config
from polyrail.models.files import blaming
from polyrail.models.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from polyrail.models.gguf.checkpoint import GgufCheckpoint
from polyrail.models.gguf.config import generation_config, model_config
from polyrail.models.gguf.header import TensorInfo, read_header
from polyrail.models.gguf.names import parts_of
from polyrail.models.gguf.tokenizer import write_tokenizer


class GgufModel:
    def __init__(self, path: Path) -> None:
        first, *others = (path.with_name(name) for name in parts_of(path.name))
        self.path = first
        values, self._tensors = read_header(first)
        for other in others:
            self._tensors |= read_header(other).tensors
        if values.get("split.tensors.count", len(self._tensors)) != len(self._tensors):
            raise ModelError(
                f"{first} is one part of a split model, and the others do not match it. Download "
                "all of them, and keep their names, which end like -00001-of-00003.gguf."
            )
        _check_types(self._tensors)
        metadata = Config(values, str(first))
        self.config = Config(model_config(metadata, self._tensors), str(first))
        self.folder = Path(tempfile.mkdtemp(prefix="polyrail-gguf-"))
        """Has the tokenizer's files and a generation config, for as long as this object lives."""
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        with blaming(first, "has a tokenizer that cannot be built"):
            stop_ids = write_tokenizer(metadata, self.folder)
        defaults = json.dumps(generation_config(metadata, stop_ids))
        (self.folder / "generation_config.json").write_text(defaults)

    @property
    def quantization(self) -> str | None:
        """In words, with the most used type first."""
        sizes = Counter[str]()
        for one in self._tensors.values():
            sizes[one.type.name] += one.num_rows * one.row_bytes
        types = [name for name, _ in sizes.most_common() if name in BLOCK_TYPES]
        return f"gguf ({', '.join(types)})" if types else None

    def checkpoint(self) -> GgufCheckpoint:
        return GgufCheckpoint(self._tensors, self.config)


def _check_types(tensors: dict[str, TensorInfo]) -> None:
    readable = [*FLOAT_TYPES, *BLOCK_TYPES]
    for name, one in tensors.items():
        if one.type.name not in readable:
            raise ModelError(
                f"{one.path} holds {name:.80} as {one.type.name}. Of GGUF's types, Polyrail reads "
                f"{', '.join(readable)}. Use another quantisation of the model, such as Q4_K_M."
            )

"""The interface that each quantised checkpoint format implements, and its helpers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.config import Config
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import Quantization, QuantizedWeight, dtype_name

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
ADVICE = "Use another release of the model, or the original with quantization set to int4 or int8."


@dataclass(frozen=True, kw_only=True)
class QuantScheme:
    """How a config says that a layer is quantised."""

    bits: Literal[4, 8]
    group_size: int | None
    """None for per-channel quantisation, where each row is one group."""
    symmetric: bool
    encoding: Literal["fp8", "mxfp4"] | None = None
    block_rows: int = 1
    """For FP8: how many rows share a scale."""

    def of(self, inputs: int, scale_dtype: torch.dtype, reordered: bool = False) -> Quantization:
        if self.encoding:
            return Quantization.encoded(self.encoding, min(self.span(inputs), inputs))
        return Quantization(
            bits=self.bits,
            group_size=min(self.span(inputs), inputs),
            symmetric=self.symmetric,
            reordered=reordered,
            scale_dtype=scale_dtype,
        )

    def span(self, inputs: int) -> int:
        """The number of inputs in a group."""
        return self.group_size or inputs

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.span(inputs))

    def __str__(self) -> str:
        grouping = f"in groups of {self.group_size}" if self.group_size else "per channel"
        if self.block_rows > 1:
            grouping = f"in blocks of {self.block_rows} x {self.group_size}"
        return f"{self.bits} bits {grouping}"


@dataclass(frozen=True)
class Matrix:
    """A quantised weight that is yet to be read."""

    shape: tuple[int, int]
    quantization: Quantization
    order: Tensor | None
    read: Callable[[ShardSpec], QuantizedWeight]


class StoredLayer:
    """One layer's tensors in a checkpoint, addressed by the last component of their names."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, scheme: QuantScheme, separator: str = "."
    ) -> None:
        self._checkpoint, self.name, self.scheme = checkpoint, name, scheme
        self._prefix = name + separator
        self.claimed: set[str] = set()
        """The full names of the tensors that the format has checked and will read."""

    def has(self, kind: str) -> bool:
        return self._prefix + kind in self._checkpoint.shapes

    def dtype(self, kind: str) -> torch.dtype | None:
        return self._checkpoint.dtypes[self._prefix + kind]

    def read(self, kind: str) -> Tensor:
        return self._checkpoint.read(self._prefix + kind)

    def claim_codes(self, kind: str, dtype: torch.dtype) -> tuple[int, int]:
        """Claims the matrix of codes and returns its shape, which the other tensors must match."""
        shape = self.claim(kind, [dtype])
        if len(shape) != 2 or not all(shape):
            raise self.fault(kind, f"has the shape {list(shape)}, and should be a matrix")
        return shape[0], shape[1]

    def claim(
        self, kind: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Checks a tensor's type and shape, records that it is used, and returns the shape."""
        name = self._prefix + kind
        if not self.has(kind):
            raise ModelError(
                f"The checkpoint lacks the tensor {name}. Download it again, or check that "
                "config.json belongs to these weights."
            )
        if (dtype := self.dtype(kind)) not in dtypes:
            found = dtype_name(dtype) if dtype else "an unknown type"
            wanted = " or ".join(map(dtype_name, dtypes))
            raise self.fault(kind, f"holds {found}, and should hold {wanted}")
        shape = self._checkpoint.shapes[name]
        if shapes and shape not in shapes:
            raise self.fault(
                kind,
                f"has the shape {list(shape)}, but the layer's codes, at {self.scheme}, "
                f"imply {list(shapes[0])}",
            )
        self.claimed.add(name)
        return shape

    def claim_order(self, kind: str, inputs: int) -> Tensor | None:
        """Turns `g_idx` into the permutation that sorts inputs by group, or None if they are."""
        self.claim(kind, (torch.int32, torch.int64), (inputs,))
        groups = self.read(kind).long()
        in_order = torch.arange(inputs) // self.scheme.span(inputs)
        if torch.equal(groups, in_order):
            return None
        ranked = groups.sort(stable=True)
        if not torch.equal(ranked.values, in_order):
            raise self.fault(kind, f"does not divide the inputs as {self.scheme} would")
        return ranked.indices.int()

    def fault(self, kind: str, what: str) -> ModelError:
        return ModelError(
            f"The tensor {self._prefix}{kind} {what}. Check that the quantisation's config belongs "
            "to these weights, or download the model again."
        )


class Format(ABC):
    """A reader of one format. Its constructor refuses settings that it does not support."""

    name: ClassVar[str]
    scales: ClassVar[str]
    zeros: ClassVar[str]
    """The last components of the names of the scales and of the zero points."""
    separator: ClassVar[str] = "."
    """What comes before that component."""
    usual_scheme: QuantScheme

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @abstractmethod
    def implies_quantized(self, kind: str) -> bool:
        """Whether only a quantised layer has a tensor whose name ends in `kind`."""

    def weight_name(self, layer: str) -> str:
        """What a float checkpoint calls the layer's weight."""
        return f"{layer}.weight"

    def scheme(self, layer: str) -> QuantScheme:
        return self.usual_scheme

    @abstractmethod
    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], Tensor | None]:
        """Checks a layer's tensors. Returns (outputs, inputs), and any act-order permutation."""

    @abstractmethod
    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        """Reads a shard's codes in input order, and its groups' scales and any zero points.

        The shard starts and ends on the edges of packed words.
        """


def supported(config: Config, key: str, values: Collection[Any], default: Any = None) -> Any:
    """Reads an entry that must be among `values`. Strings are compared in lower case."""
    value = config.values.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(one) and value == one for one in values):
        raise unsupported(config, key, " or ".join(map(json.dumps, values)))
    return value


def refuse_any(config: Config, *keys: str) -> None:
    for key in keys:
        if config.values.get(key):
            raise unsupported(config, key, "checkpoints without it")


def group_size(config: Config, default: int | None = None) -> int | None:
    size = config.values.get("group_size", default)
    if type(size) is not int or (size != -1 and (size < 1 or size % 32)):
        raise unsupported(config, "group_size", "multiples of 32, and -1 for one group a channel")
    return None if size == -1 else size


def pattern(config: Config, key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ModelError(
            f"{config.source}: {key} holds {text!r}, which is not a regular expression ({error})."
        ) from error


def unsupported(config: Config, key: str, instead: str) -> ModelError:
    found = f"{json.dumps(config.values[key]):.80}" if key in config.values else "missing"
    return ModelError(
        f"{config.source}: {config.spelling(key)} is {found}, and Polyrail reads only {instead}. "
        f"{ADVICE}"
    )

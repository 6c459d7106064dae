"""New values for a loaded model's parameters, and the message that takes them to every rank."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar, Self

import safetensors.torch
import torch
from torch import Tensor

from polyrail.errors import ModelError, suggest
from polyrail.models.decoder import Decoder
from polyrail.models.loading.loader import is_quantized
from polyrail.models.loading.weights import NOT_WEIGHTS
from polyrail.models.weight_names import Part

STACKED_EXPERTS = re.compile(r".*?(\d+)\..*\.experts\.(gate_up|up|down)_proj")
"""transformers holds a block's experts in two tensors, where most checkpoints store each one."""
RENAMED_ON_LOAD = {
    ".mlp.gate.weight": ".block_sparse_moe.gate.weight",  # Mixtral
    ".router.weight": ".router.layer.weight",  # Granite
    ".gate.moe_statics.": ".moe_statics.",  # ERNIE
}
"""Parts of names in transformers' `state_dict()`, and what checkpoints have in their place."""


@dataclass
class WeightUpdate:
    MESSAGE_START: ClassVar = b"weights"

    parameters: Mapping[str, Tensor]
    """By the model's own names, unsharded and not packed."""

    def to_bytes(self) -> bytes:
        tensors = {name: one.cpu().contiguous() for name, one in self.parameters.items()}
        return self.MESSAGE_START + safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, message: bytes) -> Self:
        return cls(safetensors.torch.load(message.removeprefix(cls.MESSAGE_START)))


class ParameterMap:
    """Where each of a checkpoint's tensors lies in the model. It is made before any sharding."""

    def __init__(self, model: Decoder) -> None:
        self._names = names = model.names
        self.parts = {name: names.parts(model, name) for name, _ in model.named_parameters()}
        self._quantized = {name for name in self.parts if is_quantized(model, name)}
        self._owners = {part.name: name for name, parts in self.parts.items() for part in parts}
        table = "head.weight" if model.embedding is None else "embedding.weight"
        spellings = f"{names.layers['embedding']}.weight", *names.embedding_copies
        self._aliases = dict.fromkeys(map(names.bare, spellings), self.parts[table][0].name)

    def update_from(self, weights: Iterable[tuple[str, Tensor]]) -> WeightUpdate:
        """Checks every tensor, so that a refused update changes nothing."""
        pieces: dict[str, Tensor] = {}
        parameters: dict[str, Tensor] = {}
        for name, tensor in weights:
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                if NOT_WEIGHTS.fullmatch(name):
                    continue
                raise ModelError(f"{name} must be a tensor of floats, not {tensor!r:.60}.")
            if (bare := self._as_stored(name)) in self._owners:
                if bare in pieces and not torch.equal(pieces[bare], tensor):
                    raise ModelError(f"{name} differs from the tensor that it is tied to.")
                pieces[bare] = tensor.detach()
            elif experts := self._stacked_experts(bare, tensor):
                parameters[experts] = tensor.detach().flatten(0, 1)
            elif not (self._names.ignores(bare) or NOT_WEIGHTS.fullmatch(bare)):
                known = list(map(self._names.in_full, self._owners))
                raise ModelError(f"The model has no tensor {name!r}. {suggest(name, known)}")
        for name in dict.fromkeys(map(self._owners.__getitem__, pieces)):
            rows = [self._rows(part, pieces) for part in self.parts[name]]
            parameters[name] = torch.cat(rows) if len(rows) > 1 else rows[0]
        for name, values in parameters.items():
            stored = self._names.in_full(self.parts[name][0].name)
            if name in self._quantized:
                raise ModelError(f"{stored} is quantised, and only float weights can be updated.")
            if not values.isfinite().all():
                raise ModelError(f"{stored}, or a tensor that is fused with it, is not finite.")
        return WeightUpdate(parameters)

    def _as_stored(self, name: str) -> str:
        bare = self._names.bare(name)
        renamed = (bare.replace(*pair) for pair in RENAMED_ON_LOAD.items())
        spellings = self._aliases.get(bare, bare), *renamed
        return next((one for one in spellings if one in self._owners), bare)

    def _rows(self, part: Part, pieces: Mapping[str, Tensor]) -> Tensor:
        name = self._names.in_full(part.name)
        if (stored := pieces.get(part.name)) is None:
            if part.name in self._names.zero_if_absent:
                return torch.zeros(part.shape, device=next(iter(pieces.values())).device)
            raise ModelError(
                f"{name} is missing. The engine fuses it with a tensor that was given, so they "
                "must come in one call."
            )
        if stored.shape not in (part.stored_shape, (1, *part.stored_shape)):
            raise ModelError(
                f"{name} has the shape {list(stored.shape)}, not {list(part.stored_shape)}."
            )
        rows = part.unconverted(stored)
        return part.convert(rows.to(torch.float32, copy=True)) if part.convert else rows

    def _stacked_experts(self, name: str, tensor: Tensor) -> str | None:
        if tensor.ndim != 3 or not (found := STACKED_EXPERTS.fullmatch(name)):
            return None
        pattern = f"blocks.{found[1]}.*.experts.{found[2].removeprefix('gate_')}"
        shape = tensor.shape[0] * tensor.shape[1], tensor.shape[2]
        for ours, parts in self.parts.items():
            if fnmatchcase(ours, pattern):
                if shape != (sum(part.shape[0] for part in parts), parts[0].shape[1]):
                    raise ModelError(f"{name} has the wrong shape, {list(tensor.shape)}.")
                return ours
        return None

"""Reads a LoRA adapter in PEFT's format, to merge it into a checkpoint or to run it beside one."""

import math
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import READERS, Checkpoint
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from polyrail.models.layers.adapters import Factors
from polyrail.models.layers.basic import Linear
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.weight_names import Part

WRAPPER = "base_model.model."
"""What PEFT puts before the names of transformers' modules."""
KEY = re.compile(
    r"(?P<module>.+?)\.(?:base_layer\.)?"
    r"(?P<role>weight|bias|lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)"
)
ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "b.T",  # an embedding's rows are its inputs
    "lora_embedding_B": "a.T",
    "lora_magnitude_vector": "magnitude",
}
NOT_MERGEABLE = ("layer_replication", "alora_invocation_tokens", "target_parameters", "use_qalora")
"""The settings of LoRA variants that cannot be merged by adding a matrix to a weight."""
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
ADVICE = "Merge it into its model with PEFT's merge_and_unload, and load the result."


class LayerUpdate(NamedTuple):
    """What an adapter adds to one linear layer, which may fuse several projections."""

    heights: list[int]
    """Each projection's number of outputs."""
    factors: dict[int, Factors]
    """For those that the adapter changes."""


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / ADAPTER_CONFIG
        self._config = config = Config(read_json(path), str(path))
        if (kind := config.values.get("peft_type")) != "LORA":
            raise ModelError(f"{path}: peft_type is {kind!r}, and Polyrail reads only LORA.")
        if used := [key for key in NOT_MERGEABLE if config.values.get(key)]:
            raise ModelError(f"{path} sets {used[0]}, which Polyrail does not implement. {ADVICE}")
        if str(start := config.values.get("init_lora_weights")).startswith(CHANGES_THE_BASE):
            raise ModelError(f"{path}: {start} changed the model under the adapter. {ADVICE}")
        files = [folder / name for name in ADAPTER_WEIGHTS]
        file = next(filter(Path.exists, files), files[0])
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, stored in READERS[file.suffix](file).items():
            if not (found := KEY.fullmatch(key.removeprefix(WRAPPER))):
                raise ModelError(f"{file} holds {key}, which Polyrail does not implement. {ADVICE}")
            role, values = ROLES.get(found["role"], found["role"]), stored.read().clone()
            self._modules[found["module"]][role.removesuffix(".T")] = (
                values.T if role.endswith(".T") else values
            )
        if not self._modules:
            raise ModelError(f"{file} holds no tensors. Save the adapter again.")

    def merge_into(self, checkpoint: Checkpoint, model: Decoder) -> None:
        names = model.names
        stored_names = names.by_bare_name(checkpoint.shapes)
        tables = [f"{names.layers[layer]}.weight" for layer in ("embedding", "head")]
        adapted = {f"{names.bare(module)}.weight" for module in self._modules}
        if model.embedding is None and adapted.intersection(tables):
            _untie(checkpoint, stored_names, tables)
        transposed = {
            part.name
            for parameter, _ in model.named_parameters()
            for part in names.parts(model, parameter)
            if part.transposed and stored_names.get(part.name) not in checkpoint.matrices
        }
        for module, tensors in self._modules.items():
            bare = names.bare(module)
            if any(fnmatchcase(f"{bare}.", pattern) for pattern in names.ignored):
                continue
            for kind in tensors.keys() & ("weight", "bias"):  # a tensor that was trained whole
                name = self._stored_name(stored_names, f"{bare}.{kind}")
                self._check(module, tensors[kind].shape, checkpoint.shapes[name])
                checkpoint.changes[name] = tensors[kind].clone
            if tensors.keys() - ("weight", "bias"):
                name = self._stored_name(stored_names, f"{bare}.weight")
                self._add(checkpoint, name, module, f"{bare}.weight" in transposed)

    def unmerged(self, model: Decoder) -> dict[str, LayerUpdate]:
        """The adapter as factors for each of an unsharded skeleton's linear layers, by its path."""
        names, updates = model.names, dict[str, LayerUpdate]()
        places: dict[str, tuple[str, list[Part], int]] = {}
        for path, layer in model.named_modules():
            if isinstance(layer, Linear) and path.startswith("blocks."):
                parts = names.parts(model, f"{path}.weight")
                places |= {part.name: (path, parts, at) for at, part in enumerate(parts)}
        for module, tensors in self._modules.items():
            bare = names.bare(module)
            if any(fnmatchcase(f"{bare}.", pattern) for pattern in names.ignored):
                continue
            if "magnitude" in tensors:
                raise self._needs_merging("is a DoRA")
            if (
                tensors.keys() == {"a", "b"}
                and not tensors["b"].any()
                and f"{bare}.weight" not in places
            ):
                continue  # Training on text alone leaves the updates of a vision tower at zero.
            if "a" in tensors and f"{bare}.weight" not in places:
                raise self._needs_merging(f"changes {module}, which is no linear layer of a block")
            if tensors.keys() & ("weight", "bias"):
                raise self._needs_merging(f"has trained {module} whole")
            (a, b), (path, parts, at) = self._factors(module), places[f"{bare}.weight"]
            part = parts[at]
            self._check(module, (len(b), a.shape[1]), part.shape)
            if (rows := part.stored_shard(ShardSpec.all_of(part.shape))) is None:
                raise self._needs_merging(f"changes {module}, which is converted as it loads")
            update = updates.setdefault(path, LayerUpdate([one.shape[0] for one in parts], {}))
            update.factors[at] = a, b[rows.row_numbers()].float() * self._scale(module, len(a))
        if not updates:
            raise self._mismatch("changes no layer of the language model")
        return updates

    def _needs_merging(self, fault: str) -> ModelError:
        return ModelError(
            f"The adapter in {self._folder} {fault}, so requests cannot choose it. "
            "Give it as the only lora, without a name, to have it merged into the weights."
        )

    def _factors(self, module: str) -> Factors:
        a, b = map(self._modules[module].get, ("a", "b"))
        if a is None or b is None or not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0):
            raise ModelError(
                f"The adapter in {self._folder} lacks a matching lora_A and lora_B for {module}. "
                "Save it again."
            )
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ModelError(
                f"The adapter in {self._folder} has values for {module} that are not finite. "
                "Its training diverged: use an earlier one."
            )
        return a, b

    def _add(self, checkpoint: Checkpoint, name: str, module: str, transposed: bool) -> None:
        (a, b), magnitude = self._factors(module), self._modules[module].get("magnitude")
        shape = checkpoint.shapes[name]
        self._check(module, (len(b), a.shape[1]), shape[::-1] if transposed else shape)
        if magnitude is not None:
            self._check(module, magnitude.shape, (len(b),))
        base = checkpoint.changes.get(name) or partial(checkpoint.read_stored, name)
        scale = self._scale(module, rank=len(a))

        def merged() -> Tensor:
            weight = (base().T if transposed else base()).float()
            weight = torch.addmm(weight, b.float(), a.float(), alpha=scale)
            if magnitude is not None:  # DoRA
                weight *= (magnitude / weight.norm(dim=1))[:, None]
            return weight.T if transposed else weight

        checkpoint.changes[name] = merged

    def _scale(self, module: str, rank: int) -> float:
        config, patterns = self._config, self._config.section("alpha_pattern")
        try:
            own = [key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error:
            raise config.complaint("alpha_pattern", "keyed by regular expressions") from None
        alpha = patterns.number(own[0]) if own else config.number("lora_alpha", 8)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)

    def _stored_name(self, stored_names: dict[str, str], bare: str) -> str:
        if bare not in stored_names:
            raise self._mismatch(f"changes {bare}, which the model does not have")
        return stored_names[bare]

    def _check(self, module: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if tuple(found) != expected:
            raise self._mismatch(f"takes {module} for {list(found)}, and it is {list(expected)}")

    def _mismatch(self, fault: str) -> ModelError:
        base = self._config.values.get("base_model_name_or_path") or "another model"
        return ModelError(f"The adapter in {self._folder} {fault}. It was made for {base}.")


def _untie(checkpoint: Checkpoint, stored_names: dict[str, str], tables: list[str]) -> None:
    """PEFT adapts a tied embedding and head separately, so each needs a tensor of its own."""
    for stored, absent in (tables, tables[::-1]):
        if stored in stored_names and absent not in stored_names:
            stored_names[absent], name = absent, stored_names[stored]
            checkpoint.shapes[absent] = checkpoint.shapes[name]
            checkpoint.dtypes[absent] = checkpoint.dtypes[name]
            checkpoint.changes[absent] = partial(checkpoint.read_stored, name)

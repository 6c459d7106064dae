"""Reads a LoRA adapter in PEFT's format, and gives it as factors to run beside a model."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import READERS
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
    r"(?P<module>.+?)\."
    r"(?P<wrappers>((base_layer|token_adapter|original_module|modules_to_save(\.default)?)\.)*)"
    r"(?P<role>weight|bias|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|trainable_tokens_delta)"
)
ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "b.T",  # an embedding's rows are its inputs
    "lora_embedding_B": "a.T",
    "lora_magnitude_vector": "magnitude",
    "trainable_tokens_delta": "token_rows",
}
INNER = ".base_layer"
"""PEFT wraps a module once for each of its parameters that it adapts, as it does for experts."""
NOT_MERGEABLE = ("layer_replication", "alora_invocation_tokens", "use_qalora", "kasa_config")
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
        self.folder = folder
        path = folder / ADAPTER_CONFIG
        self.config = config = Config(read_json(path), str(path))
        if (kind := config.values.get("peft_type")) != "LORA":
            raise ModelError(f"{path}: peft_type is {kind!r}, and Polyrail reads only LORA.")
        if used := [key for key in NOT_MERGEABLE if config.values.get(key)]:
            raise ModelError(f"{path} sets {used[0]}, which Polyrail does not implement. {ADVICE}")
        if str(start := config.values.get("init_lora_weights")).startswith(CHANGES_THE_BASE):
            raise ModelError(f"{path}: {start} changed the model under the adapter. {ADVICE}")
        files = [folder / name for name in ADAPTER_WEIGHTS]
        file = next(filter(Path.exists, files), files[0])
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, stored in READERS[file.suffix](file).items():
            if not (found := KEY.fullmatch(key.removeprefix(WRAPPER))):
                raise ModelError(f"{file} holds {key}, which Polyrail does not implement. {ADVICE}")
            role, values = ROLES.get(found["role"], found["role"]), stored.read().clone()
            module, wrappers = found["module"], found["wrappers"]
            if role in ("a", "b"):
                module += INNER * wrappers.count("base_layer")
            if "original_module" in wrappers and role in self.modules[module]:
                continue  # This is the copy from before training.
            self.modules[module][role.removesuffix(".T")] = (
                values.T if role.endswith(".T") else values
            )
        if not self.modules:
            raise ModelError(f"{file} holds no tensors. Save the adapter again.")

    def unmerged(self, model: Decoder) -> dict[str, LayerUpdate]:
        """The adapter as factors for each of an unsharded skeleton's linear layers, by its path."""
        names, updates = model.names, dict[str, LayerUpdate]()
        places: dict[str, tuple[str, list[Part], int]] = {}
        for path, layer in model.named_modules():
            if isinstance(layer, Linear) and path.startswith("blocks."):
                parts = names.parts(model, f"{path}.weight")
                places |= {part.name: (path, parts, at) for at, part in enumerate(parts)}
        for module, tensors in self.modules.items():
            bare = names.bare(module)
            if names.ignores(f"{bare}."):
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
            if "b_bias" in tensors:
                raise self._needs_merging("has lora_bias")
            if tensors.keys() & ("weight", "bias", "token_rows"):
                raise self._needs_merging(f"has trained {module} whole")
            (a, b), (path, parts, at) = self.factors(module), places[f"{bare}.weight"]
            part = parts[at]
            self.check_shape(module, (len(b), a.shape[1]), part.shape)
            if (rows := part.stored_shard(ShardSpec.all_of(part.shape))) is None:
                raise self._needs_merging(f"changes {module}, which is converted as it loads")
            update = updates.setdefault(path, LayerUpdate([one.shape[0] for one in parts], {}))
            update.factors[at] = a, b[rows.row_numbers()].float() * self.scale(module, len(a))
        if not updates:
            raise self.mismatch("changes no layer of the language model")
        return updates

    def _needs_merging(self, fault: str) -> ModelError:
        return ModelError(
            f"The adapter in {self.folder} {fault}, so requests cannot choose it. "
            "Give it as the only lora, without a name, to have it merged into the weights."
        )

    def factors(self, module: str) -> Factors:
        a, b = map(self.modules[module].get, ("a", "b"))
        if a is None or b is None or not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0):
            raise ModelError(
                f"The adapter in {self.folder} lacks a matching lora_A and lora_B for {module}. "
                "Save it again."
            )
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ModelError(
                f"The adapter in {self.folder} has values for {module} that are not finite. "
                "Its training diverged: use an earlier one."
            )
        return a, b

    def scale(self, module: str, rank: int) -> float:
        config, patterns = self.config, self.config.section("alpha_pattern")
        try:
            own = [key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error:
            raise config.complaint("alpha_pattern", "keyed by regular expressions") from None
        alpha = patterns.number(own[0]) if own else config.number("lora_alpha", 8)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)

    def check_shape(self, module: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if tuple(found) != expected:
            raise self.mismatch(f"takes {module} for {list(found)}, and it is {list(expected)}")

    def mismatch(self, fault: str) -> ModelError:
        base = self.config.values.get("base_model_name_or_path") or "another model"
        return ModelError(
            f"The adapter in {self.folder} {fault}. It was made for {base}, so check "
            "that this is the same model."
        )

"""LoRA: adds the product of two low-rank matrices to each targeted matrix of the checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from polyrail.errors import OptionError, suggest
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Linear, parameter
from polyrail.models.layers.recurrent import Mamba2Mixer
from polyrail.models.quantized.swap import quantizable_layers
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.weight_names import Part


class Pair(nn.Module):
    """LoRA's A and B, sharded like their matrix: A if row parallel, B if column parallel."""

    def __init__(self, part: Part, spec: ShardSpec, rank: int) -> None:
        super().__init__()
        self.names = dict(zip("ab", pair_names(part), strict=True))
        self.shard_specs = {
            "a": ShardSpec((rank, spec.whole[1]), (range(rank),), spec.columns),
            "b": ShardSpec((spec.whole[0], rank), spec.rows, range(rank)),
        }
        self.a, self.b = (parameter(*self.shard_specs[kind].shape) for kind in "ab")


class Lora(nn.Module):
    """A layer that fuses several matrices has a pair for each chosen one, as PEFT would."""

    def __init__(self, pairs: dict[str, Pair], heights: list[int], scale: float) -> None:
        super().__init__()
        self.pairs, self._heights, self._scale = nn.ModuleDict(pairs), heights, scale

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        a, b = self.factors()
        return y.addmm_(x @ a.T.to(x.dtype), b.T.to(x.dtype))

    def factors(self) -> tuple[Tensor, Tensor]:
        """All the pairs as one, with the scale multiplied into B."""
        pairs = {int(at): pair for at, pair in self.pairs.items() if isinstance(pair, Pair)}
        a = torch.cat([pair.a for pair in pairs.values()])
        blocks = (
            pairs[at].b if at in pairs else a.new_empty(height, 0)
            for at, height in enumerate(self._heights)
        )
        return a, torch.block_diag(*blocks) * self._scale


def pair_names(part: Part) -> tuple[str, str]:
    return f"{module_of(part)}.lora_A.weight", f"{module_of(part)}.lora_B.weight"


def module_of(part: Part) -> str:
    return part.name.removesuffix(".weight")


def choose(model: Decoder, parts: Mapping[str, list[Part]], targets: Sequence[str]) -> list[Part]:
    """As in PEFT, a target matches every module whose name ends with it."""
    possible = [
        part
        for layer, names in quantizable_layers(model)
        if isinstance(layer, Linear) and names[0].startswith("blocks.")
        for part in parts[names[0]]
    ]

    def is_named(part: Part, target: str) -> bool:
        return f".{model.names.in_full(module_of(part))}".endswith(f".{target}")

    for target in targets:
        if not any(is_named(part, target) for part in possible):
            known = {module_of(part).rpartition(".")[2] for part in possible}
            raise OptionError(f"No block has a layer {target!r} to adapt. {suggest(target, known)}")
    if targets:
        return [part for part in possible if any(is_named(part, x) for x in targets)]
    # PEFT refuses an adapter on Mamba's output projection, which its fused kernel would bypass.
    mixers = (path for path, one in model.named_modules() if isinstance(one, Mamba2Mixer))
    refused = {part.name for path in mixers for part in parts[f"{path}.out_proj.weight"]}
    return [part for part in possible if part.name not in refused]


def attach(layer: Linear, parts: list[Part], chosen: set[str], rank: int, alpha: float) -> None:
    """Adds LoRA to a layer that has already been sharded and has its op bound."""
    whole = layer.shard_specs.get("weight") or ShardSpec.all_of(layer.weight.shape)
    shard_specs = list(whole.among(part.shape[0] for part in parts))
    with torch.device("meta"):
        pairs = {
            str(at): Pair(part, spec, rank)
            for at, (part, spec) in enumerate(zip(parts, shard_specs, strict=True))
            if part.name in chosen
        }
    if pairs:
        layer.lora = lora = Lora(pairs, [spec.shape[0] for spec in shard_specs], alpha / rank)
        layer.op = replace(layer.op, adapter=lora.forward)  # type: ignore[call-arg]

"""The sources of a model's parameters: a checkpoint, or random numbers for benchmarks."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import FLOATS, Checkpoint
from polyrail.models.decoder import Decoder
from polyrail.models.quantized.format import Matrix
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.weight_names import Part, Regrouped, WeightNames

logger = logging.getLogger(__name__)

NOT_WEIGHTS = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|_extra_state|(k|v|kv|q|prob)_scale)"
)
"""Buffers that older code saved, and the scales of a quantised KV cache."""
RANDOM_PERIOD = 1_000_003
"""Random weights repeat after this many values."""


class Weights(Protocol):
    quantized: dict[str, Matrix]
    """The parameters that are already quantised, and are loaded without being expanded."""

    def fill(self, name: str, target: Tensor, shard: ShardSpec | None = None) -> None:
        """Writes the parameter `name`, or a shard of it, into `target`."""

    def pieces(self, name: str, shard: ShardSpec) -> Iterator[Tensor]:
        """Yields a shard of `name` some rows at a time, on the host, to keep memory use low."""


class RandomWeights:
    def __init__(self) -> None:
        self.quantized: dict[str, Matrix] = {}
        # One random sequence is repeated: drawing billions of numbers would take minutes.
        drawn = torch.randn(RANDOM_PERIOD, generator=torch.Generator().manual_seed(0)) * 0.02
        self._twice = drawn.repeat(2)

    def fill(self, name: str, target: Tensor, shard: ShardSpec | None = None) -> None:
        _copy(self.pieces(name, shard or ShardSpec.all_of(target.shape)), target)
        if name.endswith("norm.weight"):
            target += 1

    def pieces(self, name: str, shard: ShardSpec) -> Iterator[Tensor]:
        width, columns = shard.whole[1], slice(shard.columns.start, shard.columns.stop)
        at_once = RANDOM_PERIOD // width
        for run in shard.rows:
            for row in run[::at_once]:
                values = self._twice[row * width % RANDOM_PERIOD :]
                yield values[: min(at_once, run.stop - row) * width].view(-1, width)[:, columns]


class StoredWeights:
    """Checks, before loading, that the checkpoint holds just what the model needs."""

    def __init__(self, model: Decoder, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._names = checkpoint, model.names
        self._allows_other_heads = not model.has_task_head
        self.quantized: dict[str, Matrix] = {}
        self._stored = model.names.by_bare_name(checkpoint.shapes)
        self._parts = {name: model.names.parts(model, name) for name, _ in model.named_parameters()}

        embeddings, head = _embeddings_and_head(model.names, checkpoint)
        tables = [*embeddings, *head] if model.embedding is None else embeddings
        table = "head.weight" if model.embedding is None else "embedding.weight"
        name = tables[0] if tables else f"{model.names.layers['embedding']}.weight"
        self._parts[table] = [replace(self._parts[table][0], name=model.names.bare(name))]

        used = [part for parts in self._parts.values() for part in parts]
        for part in map(self._as_stored, used):
            self._check(part)
        self._refuse_the_rest({part.name for part in used}.union(map(model.names.bare, tables)))
        for copy in embeddings[1:]:
            if not _equal(checkpoint, embeddings[0], copy):
                raise ModelError(
                    f"The tensors {embeddings[0]} and {copy} differ, and Polyrail implements only "
                    "one embedding for both."
                )

    def fill(self, name: str, target: Tensor, shard: ShardSpec | None = None) -> None:
        _copy(self.pieces(name, shard or ShardSpec.all_of(target.shape), target.dtype), target)

    def pieces(
        self, name: str, shard: ShardSpec, dtype: torch.dtype | None = None
    ) -> Iterator[Tensor]:
        parts = self._parts[name]
        for part, part_shard in zip(
            parts, shard.among(part.shape[0] for part in parts), strict=True
        ):
            yield from self._read(part, part_shard, dtype)

    def _read(self, part: Part, shard: ShardSpec, dtype: torch.dtype | None) -> list[Tensor]:
        """Files are memory-mapped, so only the shard is read, unless the tensor is converted.

        A conversion works in `dtype`, so that its result is not rounded to the stored type.
        """
        if part.name not in self._stored:
            return [torch.zeros(shard.shape)]
        stored, part = self.checkpoint.read(self._stored[part.name]), self._as_stored(part)
        stored = part.unconverted(stored)
        if isinstance(part.convert, Regrouped):
            shard = part.stored_shard(shard) or shard
        elif part.convert:
            stored = part.convert(stored.to(dtype=dtype))
        return shard.runs_of(stored.reshape(shard.whole))

    def _as_stored(self, part: Part) -> Part:
        return part

    def _is_ignored(self, name: str) -> bool:
        return self._names.ignores(self._names.bare(name))

    def _check(self, part: Part) -> None:
        if part.name not in self._stored:
            if part.name in self._names.zero_if_absent:
                return
            raise ModelError(
                f"The checkpoint lacks the tensor {part.name}. Download it again, or check that "
                "config.json belongs to these weights."
            )
        name = self._stored[part.name]
        expected = part.stored_shape
        if (found := self.checkpoint.shapes[name]) not in (expected, (1, *expected)):
            raise ModelError(
                f"The tensor {name} has the shape {list(found)}, but config.json implies "
                f"{list(expected)}. Check that the two belong together."
            )
        if self.checkpoint.dtypes[name] not in FLOATS:
            raise ModelError(
                f"The tensor {name} does not hold float32, float16 or bfloat16, and the checkpoint "
                "has no scales for it that config.json describes. Download the model again."
            )

    def _refuse_the_rest(self, used: set[str]) -> None:
        """A tensor inside one of the model's modules shows that the config describes another."""
        modules, leftovers = {name.partition(".")[0] for name in used}, []
        for name in self.checkpoint.shapes:
            bare = self._names.bare(name)
            if (bare in used and self._stored[bare] == name) or self._is_ignored(name):
                continue
            is_apart = self._allows_other_heads and bare.partition(".")[0] not in modules
            if not (is_apart or NOT_WEIGHTS.fullmatch(bare) or self._is_zero_bias(name)):
                raise ModelError(
                    f"The checkpoint holds a tensor {name}, which config.json has no place for. "
                    "Check that the two belong together, and that the model generates text, embeds "
                    "or reranks."
                )
            leftovers.append(name)
        if leftovers:
            logger.warning(
                "The checkpoint holds %d tensors that the model does not use, such as %s.",
                *(len(leftovers), leftovers[0]),
            )

    def _is_zero_bias(self, name: str) -> bool:
        return name.endswith(".bias") and not self.checkpoint.read(name).any()


def stores_a_head(names: WeightNames, checkpoint: Checkpoint) -> bool:
    return bool(_embeddings_and_head(names, checkpoint)[1])


def stores_its_own_head(names: WeightNames, checkpoint: Checkpoint) -> bool:
    """Some configs say "tied" although the stored head differs. The stored weights win."""
    embeddings, head = _embeddings_and_head(names, checkpoint)
    return bool(embeddings and head) and not _equal(checkpoint, embeddings[0], head[0])


def _copy(pieces: Iterator[Tensor], target: Tensor) -> None:
    done = 0
    for piece in pieces:
        rows = target[done : (done := done + len(piece))]
        rows.copy_(piece.view_as(rows))


def _equal(checkpoint: Checkpoint, one: str, other: str) -> bool:
    return torch.equal(checkpoint.read(one), checkpoint.read(other))


def _embeddings_and_head(names: WeightNames, checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The names under which the checkpoint stores the embedding, and the head."""
    stored = names.by_bare_name(checkpoint.shapes)
    embeddings = [f"{names.layers['embedding']}.weight", *names.embedding_copies]
    head = names.parameters.get("head.weight") or f"{names.layers['head']}.weight"
    return (
        [stored[name] for name in embeddings if name in stored],
        [stored[name] for name in stored if name == head],
    )

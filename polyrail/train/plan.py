"""Which parameters a run trains, and their initial values. Neither depends on the layout."""

import json
import logging
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from polyrail.errors import ModelError, OptionError
from polyrail.export.tensors import is_reversible
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.layers.basic import Attention, Layer
from polyrail.models.loading.loader import ModelSource
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.sharding import check_layout
from polyrail.train import lora
from polyrail.train.settings import Settings

logger = logging.getLogger(__name__)


def check_model(source: ModelSource, settings: Settings) -> None:
    """Refuses a model that cannot be trained with these settings, without reading weights."""
    model = source.model
    prefixed = any(one.op.prefixed for one in model.modules() if isinstance(one, Attention))
    if prefixed or isinstance(model, EncoderDecoder):
        raise ModelError(
            f"{source.name} is an encoder-decoder or a prefix LM. Only decoders can be trained."
        )
    if source.gguf:
        raise ModelError(f"{source.name} is a GGUF file. Train the model's safetensors release.")
    if source.format and not settings.lora_rank:
        raise ModelError(
            f"{source.name} is quantised, so its weights cannot be trained. "
            "Use its float release, or give a lora_rank."
        )
    check_layout(model, settings.tp, settings.pp)


class Plan:
    """Built from the full model on the meta device, before a rank shards it."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source, self.settings, model = source, settings, source.model
        self._stored = None if settings.from_scratch else source.stored_weights()[0]
        self.original = self._stored.checkpoint if self._stored else None
        self.is_tied = model.embedding is None
        self.parts = {name: model.names.parts(model, name) for name, _ in model.named_parameters()}
        if self.is_tied:
            table = f"{model.names.layers['embedding']}.weight"
            self.parts["head.weight"] = [replace(self.parts["head.weight"][0], name=table)]
        layers = ((path, one) for path, one in model.named_modules() if isinstance(one, Layer))
        self._constants = {
            f"{path}.{kind}": value
            for path, layer in layers
            for kind, value in layer.initial_values.items()
        }

        targets = settings.lora_targets
        self.adapted = lora.choose(model, self.parts, targets) if settings.lora_rank else []
        self.trained = [name for name in self.parts if not self.adapted and self._can_save(name)]

    def whole(self, name: str) -> ShardSpec:
        parts = self.parts[name]
        return ShardSpec.all_of([sum(part.shape[0] for part in parts), *parts[0].shape[1:]])

    def fill(self, name: str, target: Tensor, spec: ShardSpec) -> None:
        if self._stored and name in self.parts:
            self._stored.fill(name, target, spec)
        else:
            target.copy_(spec.of(self._initial_values(name, spec.whole)))

    def checksum(self) -> int:
        """A checksum of the config and of one row of each parameter in the first block."""
        checksum = zlib.crc32(json.dumps(self.source.config.values, sort_keys=True).encode())
        for name in self.parts:
            if self._stored and name.startswith("blocks.0."):
                row = replace(self.whole(name), rows=(range(1),))
                self._stored.fill(name, values := torch.empty(row.shape), row)
                checksum = zlib.crc32(values.numpy().data, checksum)
        return checksum

    def _initial_values(self, name: str, shape: tuple[int, int]) -> Tensor:
        """Each rank draws the whole matrix, so that it is the same under any layout."""
        seed = zlib.crc32(f"{self.settings.seed} {name}".encode())
        generator, values = torch.Generator().manual_seed(seed), torch.zeros(shape)
        if name.endswith("lora_A.weight"):
            return values.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        if name.endswith("lora_B.weight") or name in self._constants:
            return values + self._constants.get(name, 0)
        std = self.source.config.positive("initializer_range", 0.02)
        return values.normal_(0, std, generator=generator)

    def _can_save(self, name: str) -> bool:
        if all(map(is_reversible, self.parts[name])):
            return True
        fault = f"This family normalises {self.parts[name][0].name} as it loads"
        if self._stored is None:
            raise OptionError(f"{fault}, so it cannot be trained from_scratch.")
        logger.warning("%s, so that tensor is not trained.", fault)
        return False

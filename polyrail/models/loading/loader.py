"""From a hub name or a folder to a model that is ready for inference."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.errors import ModelError, OptionError
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.checkpoints.paddle_config import flattened
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder, Encoder, EncoderDecoder
from polyrail.models.files import MODULES, config_path, read_json
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.layers.basic import Layer
from polyrail.models.loading.adapter import Adapter
from polyrail.models.loading.adapter_merge import merge_adapter, vocabulary_size
from polyrail.models.loading.adapter_tokenizer import with_adapters_tokenizer
from polyrail.models.loading.general_weights import GeneralWeights, random_tensors, stored_tensors
from polyrail.models.loading.hub import fetch_adapter, open_model
from polyrail.models.loading.quantized_weights import QuantizedWeights, RandomQuantizedWeights
from polyrail.models.loading.weights import (
    RandomWeights,
    StoredWeights,
    Weights,
    stores_a_head,
    stores_its_own_head,
)
from polyrail.models.pooling import PoolingConfig, read_pooling
from polyrail.models.quantized.checkpoint import QuantizedCheckpoint
from polyrail.models.quantized.detection import detect
from polyrail.models.quantized.rounding import rounded, scheme
from polyrail.models.quantized.shards import read_shard
from polyrail.models.quantized.swap import pack, quantization_of
from polyrail.models.registry import skeleton
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.vision.catalog import add_tower
from polyrail.models.vision.processing import ImageProcessor

if TYPE_CHECKING:
    from polyrail.models.gguf.model import GgufModel


class ModelSource:
    """A model's config and skeleton, and the way to its weights.

    Only the small files are downloaded at first, so that a model that cannot run is refused before
    a long download. `revision` applies to the model. An adapter names its own as `NAME@REVISION`.
    """

    def __init__(
        self,
        name: str,
        hub: str,
        model_format: str = "auto",
        lora: str | None = None,
        revision: str | None = None,
        model_impl: str = "native",
        may_pool: bool = False,
    ) -> None:
        """With `may_pool`, the model may be an embedder or a reranker."""
        self.name, self.hub = name, hub
        self._files = open_model(name, hub, revision)
        self.folder, self.gguf = self._files.folder, None
        if self._files.gguf:
            self.gguf = _open_gguf(self._files.gguf, model_format, model_impl)
            self.folder, self.config = self.gguf.folder, self.gguf.config
        else:
            path = config_path(self.folder)
            self.config = Config(flattened(read_json(path)), str(path))
        self.model = skeleton(self.config, model_impl, may_pool)
        self.generates = not isinstance(self.model, Encoder)
        """An embedder that is a decoder does too, unless `stored_weights` finds no head."""
        self.pooling: PoolingConfig | None = None
        self.why_no_pooling = f"it has no {MODULES} of sentence-transformers"
        if may_pool:
            self._read_pooling()
        self.image_processor: ImageProcessor | None = None
        self.why_no_images = "max_images is 0"
        self.format = None if self.gguf else detect(self.folder, self.config, model_format)
        if isinstance(self.model, GeneralDecoder) and (self.format or lora):
            why = f"it is quantised with {self.format.name}" if self.format else "lora is set"
            raise OptionError(
                f"{name} needs the general backend, which reads only float checkpoints without an "
                f"adapter, and {why}. Use float weights, with any adapter merged into them. "
                "quantization int8 or int4 rounds them at load."
            )
        self._adapter = Adapter(fetch_adapter(lora, hub)) if lora else None
        if self._adapter and (size := vocabulary_size(self._adapter, self.model)):
            self.model.resize_vocabulary(size)

    @property
    def location(self) -> Path:
        """What another process on this host opens, to get the same model."""
        return (self.gguf.path if self.gguf else self.folder).absolute()

    @property
    def quantization(self) -> str | None:
        """How the stored weights are quantised, in words."""
        if self.gguf:
            return self.gguf.quantization
        return f"{self.format.name} ({self.format.usual_scheme})" if self.format else None

    def tokenizer_folder(self) -> AbstractContextManager[Path]:
        """An adapter's own tokenizer and chat template take the place of the model's."""
        return with_adapters_tokenizer(self.folder, self._adapter.folder if self._adapter else None)

    def _read_pooling(self) -> None:
        if isinstance(self.model, Encoder):
            self.pooling = read_pooling(self.folder, self.config, self.model)
        elif isinstance(self.model, GeneralDecoder | EncoderDecoder):
            self.why_no_pooling = "it is an encoder-decoder, or runs on the general backend"
        elif (self.folder / MODULES).exists() or self._is_headless():
            try:
                self.pooling = read_pooling(self.folder, self.config, self.model)
            except ModelError as error:  # The model can still generate.
                self.why_no_pooling = str(error).removesuffix(".")

    def _is_headless(self) -> bool:
        """Whether it was saved as a bare backbone, such as Qwen3Model."""
        match self.config.values.get("architectures"):
            case [str(name)]:
                return name.endswith("Model") and not name.endswith(("HeadModel", "GLMModel"))
        return False

    def add_tower(self, processor_changes: Mapping[str, Any]) -> None:
        """Lets the model read images, if it can. If not, it still runs on text."""
        try:
            self.image_processor = add_tower(
                self.model, self.config, self.folder, processor_changes
            )
        except ModelError as error:
            self.why_no_images = str(error).removesuffix(".")

    def with_model(self, model: Decoder) -> Self:
        """The source of another model whose weights are in the same files, without any adapter."""
        other = copy(self)
        other.model, other._adapter = model, None
        return other

    def checkpoint(self) -> Checkpoint:
        """Downloads the weights, and checks their files."""
        if self.gguf:
            return self.gguf.checkpoint()
        self._files.fetch_weights()
        folder = self.folder
        return QuantizedCheckpoint(folder, self.format) if self.format else Checkpoint(folder)

    def open_weights(
        self, is_random: bool, choose_dtype: Callable[[torch.dtype], torch.dtype]
    ) -> tuple[Weights, torch.dtype]:
        """For inference. Also returns the dtype that is chosen for the stored one."""
        if not isinstance(self.model, GeneralDecoder):
            is_random = is_random and not self.gguf  # Its weights came with its config.
            weights, stored = self.random_weights() if is_random else self.stored_weights()
            return weights, choose_dtype(stored)
        if is_random:
            tensors = random_tensors(self.model, dtype := choose_dtype(self._dtype_in_config()))
        else:
            dtype = choose_dtype((checkpoint := self.checkpoint()).dtype)
            tensors = stored_tensors(self.folder, checkpoint)
        return GeneralWeights(self.model, tensors, dtype), dtype

    def stored_weights(self) -> tuple[StoredWeights, torch.dtype]:
        checkpoint = self.checkpoint()
        self.model.names = names = self.model.names.for_checkpoint(checkpoint.shapes)
        stored = names.by_bare_name(checkpoint.shapes)
        if self.model.tower and f"{names.layers['tower.patches']}.weight" not in stored:
            self.model.tower = self.image_processor = None
            self.why_no_images = "its checkpoint holds no vision tower"
        if (
            self.pooling
            and self.model.embedding
            and not stores_a_head(self.model.names, checkpoint)
        ):
            self.model.embedding, self.generates = None, False  # The head's place holds the table.
        if self._adapter:
            merge_adapter(self._adapter, checkpoint, self.model)
        if self.model.embedding is None and stores_its_own_head(self.model.names, checkpoint):
            self.model.untie()
        if isinstance(checkpoint, QuantizedCheckpoint):
            return QuantizedWeights(self.model, checkpoint), checkpoint.dtype
        return StoredWeights(self.model, checkpoint), checkpoint.dtype

    def random_weights(self) -> tuple[Weights, torch.dtype]:
        scheme = self.format and self.format.usual_scheme
        weights = RandomQuantizedWeights(self.model, scheme) if scheme else RandomWeights()
        return weights, self._dtype_in_config()

    def _dtype_in_config(self) -> torch.dtype:
        name = self.config.values.get("dtype") or self.config.values.get("torch_dtype")
        dtype = getattr(torch, str(name), None)
        return dtype if isinstance(dtype, torch.dtype) else torch.bfloat16


def _open_gguf(path: Path, model_format: str, model_impl: str) -> "GgufModel":
    from polyrail.models.gguf.model import GgufModel  # Other models need not import its package.

    if model_format not in ("auto", "gguf"):
        raise OptionError(f"model_format is {model_format}, but {path} is GGUF. Leave it unset.")
    if model_impl == "transformers":
        raise OptionError(
            f"The general backend cannot read GGUF, such as {path}. Leave model_impl unset."
        )
    return GgufModel(path)


def load(
    model: Decoder,
    weights: Weights,
    registry: ops.OpRegistry,
    on: torch.device,
    block_size: int,
    int8_cache: bool = False,
) -> None:
    """Binds the skeleton's ops, then fills and packs its parameters one at a time."""
    for layer, op in bind_ops(model, registry, block_size, int8_cache).items():
        layer.op = op
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(on))

    def storage(name: str) -> tuple[int, torch.dtype]:
        return model.get_parameter(name).numel(), _layer_of(model, name).parameter_dtype

    # Largest first: a parameter is held twice while it is packed, and memory is emptiest now.
    storages = {name: storage(name) for name, _ in model.named_parameters()}
    by_size = sorted(storages, key=lambda name: -storages[name][0])
    for (size, dtype), alike in groupby(by_size, lambda name: storages[name]):
        # The buffer is reused, because the host's allocator would keep freed ones resident.
        values = None
        for name in alike:
            if quantization := _quantization(model, name):
                _install_quantized(model, name, weights, quantization, on)
                continue
            if values is None:
                values = torch.empty(size, dtype=dtype, device=on)
            if _install(model, name, weights, values.view(model.get_parameter(name).shape)):
                values = None


@torch.inference_mode()
def overwrite(model: Decoder, parameters: Mapping[str, Tensor]) -> bool:
    """Packs new values, unsharded, into a loaded model. Returns whether any weight has moved.

    One moves only if the size of its packed form depends on its values.
    """
    held, has_moved = dict(model.named_parameters()), False
    for name in held.keys() & parameters.keys():  # A pipeline stage has only some of them.
        layer, kind, old = _layer_of(model, name), name.rpartition(".")[2], held.pop(name)
        values = parameters[name]
        if shard := layer.shard_specs.get(kind):
            values = shard.of(values.reshape(shard.whole)).view(-1, *shard.shape[1 : values.ndim])
        packed = layer.op.pack(kind, values.to(old.device, layer.parameter_dtype).contiguous())
        if (packed.shape, packed.dtype) == (old.shape, old.dtype):
            old.copy_(packed)
        else:
            setattr(layer, kind, nn.Parameter(packed, requires_grad=False))
            has_moved = True
    return has_moved


def is_quantized(model: Decoder, parameter: str) -> bool:
    return _quantization(model, parameter) is not None


def sizes(model: Decoder, dtype: torch.dtype) -> dict[str, int]:
    """The bytes that each of a skeleton's parameters will take."""

    def size(name: str, shape: torch.Size) -> int:
        quantization = _quantization(model, name)
        return quantization.size(*shape) if quantization else shape.numel() * dtype.itemsize

    return {name: size(name, parameter.shape) for name, parameter in model.named_parameters()}


def bind_ops(
    model: Decoder, registry: ops.OpRegistry, block_size: int, int8_cache: bool
) -> dict[Layer[Any], ops.Op]:
    """Returns the implementation for each layer, and leaves the model as it is."""
    sharing = model.cached_layers()
    cached = {layer for layers in sharing for layer in layers}
    others = (one for one in model.modules() if isinstance(one, Layer) and one not in cached)
    bound = {layer: registry.bind(layer.op) for layer in others}
    for layers in sharing:
        paged = [replace(one.op, block_size=block_size, int8_cache=int8_cache) for one in layers]
        bound |= zip(layers, registry.bind_alike(paged), strict=True)
    return bound


def _layer_of(model: Decoder, parameter: str) -> Layer[ops.Op]:
    layer = model.get_submodule(parameter.rpartition(".")[0])
    assert isinstance(layer, Layer), f"{parameter} is outside the layers, so nothing can load it"
    return layer


def _quantization(model: Decoder, parameter: str) -> ops.Quantization | None:
    return quantization_of(_layer_of(model, parameter).op, parameter.rpartition(".")[2])


def _install_quantized(
    model: Decoder, name: str, weights: Weights, to: ops.Quantization, on: torch.device
) -> None:
    layer, kind = _layer_of(model, name), name.rpartition(".")[2]
    shard = layer.shard_specs.get(kind) or ShardSpec.all_of(layer.get_parameter(kind).shape)
    if matrix := weights.quantized.get(name):
        weight = ops.QuantizedWeight._make(x if x is None else x.to(on) for x in matrix.read(shard))
    else:
        # Rounding uses the unsharded matrix's groups, so the result does not depend on `tp`.
        whole = scheme(4 if to.bits == 4 else 8, shard.whole[1])

        def read(groups: ShardSpec) -> ops.QuantizedWeight:
            return rounded(weights.pieces(name, groups), groups.shape, whole, on)

        weight = read_shard(read, whole, shard, tile=(1, whole.group_size))
        if not weight.scales.isfinite().all():
            raise ModelError(
                f"The parameter {name} cannot be rounded to {to.bits} bits: it holds a value that "
                "is not finite, or too large for float16 scales. Download the model again, or "
                "leave quantization unset."
            )
    packed = pack(layer.op, kind, weight)
    delattr(layer, kind)  # It is several tensors, so it stops being a parameter.
    setattr(layer, kind, packed)


def _install(model: Decoder, name: str, weights: Weights, values: Tensor) -> bool:
    """Loads a parameter through the buffer `values`. Returns whether it kept that memory."""
    layer, kind = _layer_of(model, name), name.rpartition(".")[2]
    weights.fill(name, values, layer.shard_specs.get(kind))
    packed = layer.op.pack(kind, values)
    setattr(layer, kind, nn.Parameter(packed, requires_grad=False))
    return bool(packed.untyped_storage().data_ptr() == values.untyped_storage().data_ptr())

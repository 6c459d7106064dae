"""A model and its KV cache on a device: runs scheduled steps."""

import math

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.capture import Recordings, repeated
from polyrail.core.kv_cache import KvCache, count_blocks
from polyrail.core.options import EngineOptions
from polyrail.core.sequence import Step
from polyrail.core.staging import Staging
from polyrail.devices import Device
from polyrail.errors import DeviceError, OptionError
from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder, EncoderDecoder
from polyrail.models.layers.basic import Layer
from polyrail.models.loading.loader import ModelSource, load, sizes
from polyrail.models.quantized.swap import swap_ops


class Runner:
    def __init__(
        self, source: ModelSource, device: Device, options: EngineOptions, block_size: int = 0
    ) -> None:
        """Loads the weights. It can run once `allocate_caches` has given it blocks."""
        self.device = device
        self.context_length = context_length(source.model, options)
        largest_useful = max(self.context_length, device.block_size)
        self.block_size = block_size or min(options.block_size or device.block_size, largest_useful)
        weights, stored = (
            source.random_weights() if options.random_weights else source.stored_weights()
        )
        self.model = source.model
        self.vocab_size = self.model.vocab_size
        swap_ops(self.model, options.quantization, weights.quantized)
        self._cut()
        self.quantization = _quantization(source, options)
        if self.quantization and stored.itemsize > 2:
            stored = torch.bfloat16  # float32 would keep kernels from rounding their inputs
        self.dtype = _dtype(options.dtype, stored, device)
        read = self._weigh()

        on, reference = device.torch_device, options.ops == "reference"
        self.registry = device.registry(self.dtype, reference)
        load(
            self.model,
            weights,
            self.registry,
            on,
            self.block_size,
            options.kv_cache_dtype == "int8",
        )
        # A device may hold a weight in fewer bytes than were planned for it.
        held = {name: one.nbytes for name, one in self.model.named_parameters()}
        self.weight_bytes = sum(min(size, held.get(name, size)) for name, size in read.items())
        self.sequence_blocks = math.ceil(self.context_length / self.block_size)
        recorder = None if reference else device.recorder
        self._recordings = None if recorder is None else Recordings(self.model, recorder)
        its_ops = (layer.op for layer in self.model.modules() if isinstance(layer, Layer))
        self._logits = repeated(self.model.logits, its_ops, recorder)
        self._most_padding = 0 if recorder is None else recorder.granularity - 1
        self.cache = KvCache(self.model, device, self._most_padding > 0)
        self.kv_bytes_per_token = self.cache.block_bytes // self.block_size
        self._pick = self.registry.bind(ops.Embed())

    def count_blocks(self, caches: list[KvCache], options: EngineOptions) -> int:
        sides = 2 if isinstance(self.model, EncoderDecoder) else 1
        return count_blocks(caches, self.device, options, sides * self.sequence_blocks)

    def allocate(self, blocks: int, options: EngineOptions) -> None:
        self.cache.allocate(blocks)
        # No step can hold more than the cache does, whatever the options allow.
        overrun = self.context_length if self.cache.prefixed else 0
        tokens = min(options.max_batch_tokens + overrun, blocks * self.block_size)
        sequences = min(options.max_batch_size, tokens, blocks)
        width, padding, device = min(self.sequence_blocks, blocks), self._most_padding, self.device
        self._most_rows = tokens + padding
        self._staging = Staging(self._most_rows, sequences + padding, width, self.cache, device)

    def forward(self, step: Step) -> Tensor:
        """The hidden state of each of the step's tokens. It is valid until the next step."""
        self.device.activate()
        if step.copies:
            self.cache.copy(step.copies)
        if step.to_encode:
            self._remember(self._staging.sources(step.to_encode))
        recordings = self._recordings
        if recordings and step.tokens == len(step.chunks):
            padding = recordings.padded(step.tokens) - step.tokens
            padded = recordings.forward(self._batch(step, padding))
            return padded[: step.tokens] if padding else padded
        if recordings and recordings.ragged and step.recurs:
            return recordings.forward(self._batch(step))
        hidden: Tensor = self.model(self._batch(step))
        return hidden

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """`rows` ascend. The result is valid until the next step or call."""
        if len(rows) < hidden.shape[0]:
            hidden = self._pick(self.device.upload(rows, torch.int32), hidden)
        return self._logits(hidden)

    def _cut(self) -> None:
        """Where one rank of several drops what the others hold."""

    def _batch(self, step: Step, padding: int = 0) -> Batch:
        return self._staging.batch(step, padding)

    def _remember(self, sources: Batch) -> Tensor:
        assert isinstance(self.model, EncoderDecoder)
        return self.model.encode(sources)

    def _weigh(self) -> dict[str, int]:
        """The bytes of each weight that a decoding step reads, once it is sure that all fit."""
        size_of = sizes(self.model, self.dtype)
        total = sum(size_of.values())
        if total > (free := self.device.free_memory()):
            held_in = self.quantization or ops.dtype_name(self.dtype)
            raise DeviceError(
                f"The weights take {total / 1e9:.3g} GB in {held_in}, and "
                f"{self.device.name} has {free / 1e9:.3g} GB free. "
                "Use a smaller model, dtype or quantization, or more devices (tp, pp)."
            )
        idle = {weight for layer in self.model.idle_layers() for weight in layer.parameters()}
        read = (name for name, one in self.model.named_parameters() if one not in idle)
        return {name: size_of[name] for name in read}


def allocate_caches(runners: list[Runner], options: EngineOptions) -> None:
    """Gives each as many blocks, so that the first one's block tables serve them all."""
    blocks = runners[0].count_blocks([runner.cache for runner in runners], options)
    for runner in runners:
        runner.allocate(blocks, options)


def context_length(model: Decoder, options: EngineOptions) -> int:
    models_own = model.context_length
    if (options.max_model_len or 0) > models_own and not model.extrapolates:
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but the model's context is "
            f"{models_own} tokens. Lower it, or leave it unset."
        )
    return options.max_model_len or models_own


def _quantization(source: ModelSource, options: EngineOptions) -> str | None:
    """In words, for reports."""
    if source.format is None:
        return options.quantization
    stored = f"{source.format.name} ({source.format.usual_scheme})"
    return f"{stored} and int8" if options.quantization else stored


def _dtype(wanted: str, stored: torch.dtype, device: Device) -> torch.dtype:
    if wanted == "auto":
        return stored if stored in device.dtypes else device.dtypes[0]
    by_name = {ops.dtype_name(dtype): dtype for dtype in device.dtypes}
    if wanted not in by_name:
        raise OptionError(f"{device.name} cannot run {wanted}. Choose from: {', '.join(by_name)}.")
    return by_name[wanted]

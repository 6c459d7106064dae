"""A model and its KV cache on a device: turns a `ModelInput` into hidden states and logits."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.execution.adapters import AdapterChange, LoadedAdapters
from polyrail.core.execution.buffers import resolve_placeholders
from polyrail.core.execution.device_graphs import DeviceGraphCache
from polyrail.core.execution.graphs import Forwarded, GraphCache, Padding
from polyrail.core.execution.image_encoder import ImageEncoder
from polyrail.core.execution.input_builder import InputBuilder
from polyrail.core.execution.kv_cache import FULL, KVCache, plan_cache_groups
from polyrail.core.execution.records import ModelInput
from polyrail.core.execution.state_cache import StateCache
from polyrail.core.execution.weight_update import ParameterMap, WeightUpdate
from polyrail.core.options import EngineOptions
from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.devices import Device, Recorder
from polyrail.devices.checking.checker import KernelChecker
from polyrail.errors import DeviceError, ModelError, OptionError
from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder, Encoder, EncoderDecoder
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.loading.loader import ModelSource, bind_ops, load, overwrite, sizes
from polyrail.models.quantized.swap import swap_ops

STEP_OPS = (
    ops.Embed,
    ops.EditLogits,
    ops.ApplyPenalties,
    ops.Sample,
    ops.Argmax,
    ops.LogProbs,
    ops.LogSoftmax,
    ops.TopK,
)
"""What a step runs besides the model's layers."""


class CacheSize(NamedTuple):
    blocks: int
    """As users count them: `block_size` tokens in every cache group."""
    states: int
    """A model without recurrent layers ignores it."""


class StepLimits(NamedTuple):
    """The most that a step can hold."""

    tokens: int
    seqs: int
    length: int


class ModelRunner:
    def __init__(self, source: ModelSource, device: Device, options: EngineOptions) -> None:
        """Loads the weights. It can run once `allocate_cache` has given it blocks."""
        self.device, self.options = device, options
        self.context_length, self.pooling = context_length(source.model, options), source.pooling
        largest_useful = max(self.context_length, device.block_size)
        self.block_size = min(options.block_size or device.block_size, largest_useful)
        self.model = model = source.model
        general = model if isinstance(model, GeneralDecoder) else None
        self.free_at_start = device.free_memory() if general or options.memory_utilization else 0
        self.quantization = _describe_quantization(source, options)
        weights, self.dtype = source.open_weights(options.random_weights, self._dtype_for)
        self.is_recurrent = bool(model.recurrent_layers())  # A pipeline's stage may have none.
        self._whole_span = model.tower.bidirectional_tokens if model.tower else 0
        swap_ops(model, options.quantization, weights.quantized)
        self._parameter_map: ParameterMap | None = None
        if not general:
            with suppress(ModelError):  # A plugin's family needs no names for random weights.
                self._parameter_map = ParameterMap(model)
        reference, int8_cache = options.ops == "reference", options.kv_cache_dtype == "int8"
        self.registry = device.registry(self.dtype, reference)
        lengths = self.context_length, self.block_size
        device.tuner.enabled = options.tune_kernels
        checker = KernelChecker(self.registry)
        if options.check_kernels and device.checks_kernels:
            self.registry.veto = checker

        def plan_groups(registry: ops.OpRegistry) -> Any:
            return plan_cache_groups(model, registry, *lengths, int8_cache)

        def bind_all(registry: ops.OpRegistry) -> None:
            bind_ops(model, registry, self.block_size, int8_cache)
            for contract in STEP_OPS:
                registry.bind(contract())

        with checker.one_process():  # The checks run now, while the device's memory is still free.
            self._check_kernels(checker, plan_groups)
            groups = plan_groups(self.registry)
            self._shard()
            self._check_kernels(checker, bind_all)
        read = self._check_weights_fit()
        load(model, weights, self.registry, device.torch_device, self.block_size, int8_cache)
        if general:
            general.finish_loading(device.torch_device, bool(self.quantization) or int8_cache)
        # A device may hold a weight in fewer bytes than were planned for it.
        held = {name: one.nbytes for name, one in model.named_parameters()}
        self.weight_bytes = sum(min(size, held.get(name, size)) for name, size in read.items())

        self.max_batch_tokens = options.max_batch_tokens or self._default_batch_tokens()
        self.options = replace(options, max_batch_tokens=self.max_batch_tokens)
        captures = options.graphs and not (reference or general or isinstance(model, Encoder))
        self.graphs = self._new_graphs(device.recorder if captures else None)
        self.cache = KVCache(model, groups, self.block_size, device, self.graphs.max_padding > 0)
        self.states = StateCache(model, device)
        self.kv_bytes_per_token = self.cache.bytes_per_token
        self._gather_rows = self.registry.bind(ops.Embed())
        self._without_graphs = self._adapter_graphs = GraphCache(model, None)
        self.images: ImageEncoder | None = None
        if processor := source.image_processor:
            self.images = ImageEncoder(
                model.tower, processor, self.registry, options.max_image_pixels
            )

    @property
    def pools_whole_texts(self) -> bool:
        """Whether a text to embed or rerank cannot be chunked."""
        pooling = self.pooling
        return bool(pooling and (pooling.needs_whole_text or isinstance(self.model, Encoder)))

    @property
    def parameter_map(self) -> ParameterMap:
        if self._parameter_map is None:
            raise ModelError("Only a model with a family of its own in Polyrail can be updated.")
        return self._parameter_map

    def least_of_ranks(self, value: int) -> int:
        return int(min(self._gather(value)))

    def allocate_cache(self, wanted: CacheSize, steps_as_for: CacheSize | None = None) -> None:
        """A trial's cache is small, but takes the steps that one of `steps_as_for` would."""
        cache, size, padding = self.cache, self.block_size, self.graphs.max_padding
        num_states = wanted.states if self.is_recurrent else 0
        cache.allocate(wanted.blocks)
        self.states.allocate(num_states)
        self.cache_config = KVCacheConfig(
            cache.groups, size, cache.num_blocks, cache.is_prefix_lm, num_states, self._whole_span
        )
        # No step can hold more than the cache does, whatever the options allow.
        num_blocks, num_states = steps_as_for or wanted
        overrun = (
            self.context_length
            if cache.is_prefix_lm or self.pools_whole_texts
            else self._whole_span
        )
        tokens = min(self.max_batch_tokens + overrun, num_blocks * size)
        seqs = min(self.options.max_batch_size, tokens, num_blocks)
        seqs = min(seqs, num_states // 2) if self.is_recurrent else seqs
        self.limits = StepLimits(tokens, seqs, min(self.context_length, num_blocks * size))
        width = math.ceil(self.context_length / size)
        if FULL in cache.groups:  # otherwise a sequence can be longer than the cache
            width = min(width, num_blocks * cache.num_self_groups)
        self._max_rows = tokens + padding
        self._inputs = InputBuilder(
            cache, self.states, self.device, self._max_rows, seqs + padding, width
        )
        self.adapters = LoadedAdapters(self.model, self.registry, tokens)

    def forward(self, step: ModelInput, last_sampled: Tensor | None = None) -> Forwarded:
        self.device.activate()
        if step.block_copies:
            self.cache.copy_blocks(step.block_copies)
        if step.encoder_input:
            self._encode(self._inputs.build_sources(step.encoder_input))
        graphs = self._adapter_graphs if step.adapter_ids else self.graphs
        graphs = self._without_graphs if step.image_spans else graphs
        batch = self._build_batch(step, graphs.padding(step))
        if step.image_spans:
            assert self.images is not None
            batch.images = self.images.tokens_of(step)
        if min(step.token_ids) < 0:
            self._fill_placeholders(batch.ids, last_sampled)
        if not step.adapter_ids:
            return graphs.run(step, batch)
        with self.adapters.in_use(step):
            return graphs.run(step, batch)

    @torch.inference_mode()
    def change_adapters(self, change: AdapterChange) -> None:
        self.device.activate()
        try:
            self.adapters.apply(change)
        finally:
            # Their weights have moved, so steps with adapters have graphs of their own, which are
            # dropped here. That is cheap only for a recorder that pads nothing, such as the CPU's.
            recorder = None if self.graphs.max_padding else self.graphs.recorder
            self._adapter_graphs = GraphCache(self.model, recorder)

    def update_weights(self, update: WeightUpdate) -> None:
        self.device.activate()
        if overwrite(self.model, update.parameters):
            self.graphs.forget()
            self._adapter_graphs.forget()
        if self.images:
            self.images.forget()

    def forward_to_head(self, step: ModelInput) -> Forwarded | None:
        """Runs the step through the whole pipeline. Returns None on a rank that has no head."""
        return self.forward(step)

    def logits(self, forwarded: Forwarded, rows: list[int]) -> Tensor:
        """The result is valid until the next step or call."""
        table = forwarded.hidden if forwarded.logits is None else forwarded.logits
        if len(rows) < table.shape[0] or rows != sorted(rows):
            table = self._gather_rows(self.device.upload(rows, torch.int32), table)
        return self.graphs.logits(table) if forwarded.logits is None else table

    def _dtype_for(self, stored: torch.dtype) -> torch.dtype:
        if self.quantization and stored.itemsize > 2:
            stored = torch.bfloat16  # float32 would keep kernels from rounding their inputs
        return _choose_dtype(self.options.dtype, stored, self.device)

    def _check_kernels(self, checker: KernelChecker, bind: Callable[[ops.OpRegistry], Any]) -> None:
        """Runs the checks that `bind` needs, after which all ranks pass over the same kernels.

        Ranks with other kernels would pad their steps differently, and their collectives with them.
        """
        while self.registry.veto:
            bind(self.registry.silent_copy())
            if not checker.adopt(self._gather(checker.vetoes)):
                return

    def _default_batch_tokens(self) -> int:
        attention = (layer.op for block in self.model.cached_layers() for layer in block)
        tokens = self.device.batch_tokens
        # The reference keeps a score for every query and key, so larger steps would not fit.
        if any("reference" in op.provider for op in attention):
            tokens = min(tokens, Device.batch_tokens)
        return self.least_of_ranks(tokens)

    def _new_graphs(self, recorder: Recorder | None) -> GraphCache:
        if recorder and getattr(recorder, "records_torch_calls", False):
            return DeviceGraphCache(
                self.model, recorder, self.registry, self._rank_vote(), self.options
            )
        return GraphCache(self.model, recorder)

    def _gather(self, value: Any) -> list[Any]:
        """Returns every rank's JSON value."""
        return [value]

    def _rank_vote(self) -> Callable[[bool], bool]:
        """Returns what tells whether a condition holds on every tensor-parallel rank."""
        return bool

    def _shard(self) -> None:
        """One rank of several drops here what the others hold."""

    def _build_batch(self, step: ModelInput, padding: Padding) -> Batch:
        return self._inputs.build(step, padding)

    def _fill_placeholders(self, ids: Tensor, last_sampled: Tensor | None) -> None:
        assert last_sampled is not None
        ids.copy_(resolve_placeholders(ids, last_sampled))

    def _encode(self, sources: Batch) -> Tensor:
        assert isinstance(self.model, EncoderDecoder)
        return self.model.encode(sources)

    def _check_weights_fit(self) -> dict[str, int]:
        """Returns the size in bytes of each weight that a decoding step reads."""
        size_of = sizes(self.model, self.dtype)
        total = sum(size_of.values())
        # The general backend reads its weights before this, and they must not count twice.
        if total > (free := max(self.device.free_memory(), self.free_at_start)):
            held_in = self.quantization or ops.dtype_name(self.dtype)
            raise DeviceError(
                f"The weights take {total / 1e9:.3g} GB in {held_in}, and "
                f"{self.device.name} has {free / 1e9:.3g} GB free. "
                "Use a smaller model, dtype or quantization, or more devices (tp, pp)."
            )
        idle = {weight for layer in self.model.idle_layers() for weight in layer.parameters()}
        read = (name for name, one in self.model.named_parameters() if one not in idle)
        return {name: size_of[name] for name in read}


def context_length(model: Decoder, options: EngineOptions) -> int:
    models_own = model.context_length
    if (options.max_model_len or 0) > models_own and not model.extrapolates:
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but the model's context is "
            f"{models_own} tokens. Lower it, or leave it unset."
        )
    return options.max_model_len or models_own


def _describe_quantization(source: ModelSource, options: EngineOptions) -> str | None:
    if (stored := source.quantization) is None:
        return options.quantization
    return f"{stored} and int8" if options.quantization else stored


def _choose_dtype(wanted: str, stored: torch.dtype, device: Device) -> torch.dtype:
    if wanted == "auto":
        return stored if stored in device.dtypes else device.dtypes[0]
    by_name = {ops.dtype_name(dtype): dtype for dtype in device.dtypes}
    if wanted not in by_name:
        raise OptionError(f"{device.name} cannot run {wanted}. Choose from: {', '.join(by_name)}.")
    return by_name[wanted]

"""Loads a model on every rank, with any draft model, and builds the engine loop around them."""

import ctypes
import json
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import World
from polyrail.core.engine.data_parallel import DataParallelRouter
from polyrail.core.engine.loop import EngineLoop
from polyrail.core.engine.relay import serve_replica
from polyrail.core.engine.warm_up import prepare_runners
from polyrail.core.execution.distributed import DistributedExecutor, StageRunner
from polyrail.core.execution.executor import Executor
from polyrail.core.execution.model_runner import ModelRunner, context_length
from polyrail.core.options import EngineOptions
from polyrail.core.outputs import EngineInfo
from polyrail.core.requests.adapters import AdapterCatalog
from polyrail.core.requests.builder import RequestBuilder
from polyrail.core.requests.capacity import Capacity
from polyrail.core.requests.constraints import ConstraintBuilder
from polyrail.core.requests.defaults import GenerationDefaults
from polyrail.core.requests.pooling_builder import PoolingBuilder
from polyrail.core.requests.tasks import Tasks
from polyrail.core.sampling.sampler import Sampler
from polyrail.core.sampling.speculation.draft_model import DraftModel, check_draft, load_draft_model
from polyrail.core.sampling.speculation.drafter import Drafter
from polyrail.core.sampling.speculation.mtp import MtpDrafter, MtpRunner, open_mtp_head
from polyrail.core.sampling.speculation.ngram import NgramDrafter
from polyrail.devices import Device, open_device
from polyrail.errors import ModelError, OptionError
from polyrail.gc_pause import gc_paused
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.loading.loader import ModelSource
from polyrail.models.sharding import check_layout
from polyrail.ops import dtype_name
from polyrail.text.image_reader import ImageReader, NoImages
from polyrail.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Loop = EngineLoop | DataParallelRouter


def start_loop(model: str, options: EngineOptions) -> Loop:
    """Returns what an engine steps: one loop, or with data parallelism a router over several."""
    if options.ranks == 1:
        return load_loop(model, options)
    world = World(Topology.find(options), options)
    try:
        loop = load_loop(model, options, world)
    except BaseException as error:
        with closing(world):
            world.monitor.abort(error)
    return DataParallelRouter(loop, world) if options.dp > 1 else loop


@gc_paused()
@torch.inference_mode()
def load_loop(model: str, options: EngineOptions, world: World | None = None) -> EngineLoop:
    """With a `world`, this is the first rank of a replica. Rank 0 also starts the others."""
    with ExitStack() as on_failure, ExitStack() as confinement:
        if world:
            device = world.open_device()
        else:
            device = open_device(options.device, options.threads, options.device_ids)
        on_failure.callback(device.close)
        source = _open_source(model, options)
        tokenizer = _load_tokenizer(source, options)
        stop_ids = tokenizer.stop_token_ids if tokenizer else ()
        defaults = GenerationDefaults(source.folder, source.config.values, stop_ids)
        if draft := options.draft_model and _open_draft(options.draft_model, options):
            check_draft(draft, _load_tokenizer(draft, options), source, tokenizer)

        mtp_head = open_mtp_head(source) if options.speculate == "mtp" else None

        executor: Executor
        if world:
            if world.topology.rank == 0:
                _start_ranks(source, device, world)
            confinement.enter_context(device.confined())
            stage = StageRunner(source, device, world)
            executor = DistributedExecutor(stage, Sampler(stage.registry, stage.graphs), world)
        else:
            local = ModelRunner(source, device, options)
            executor = Executor(local, Sampler(local.registry, local.graphs))
        runners = [runner := executor.runner]
        new_drafter: Callable[[], Drafter] | None = NgramDrafter if options.speculate else None
        if draft:
            runners.append(load_draft_model(draft, runner))
            new_drafter = partial(DraftModel, runners[1])
        elif mtp_head:
            runners.append(mtp_runner := MtpRunner(mtp_head, runner))
            new_drafter = partial(MtpDrafter, mtp_runner)
        prepare_runners(runners)
        if world:
            world.gather()
        on_failure.pop_all()

    max_num_seqs = min(
        options.max_batch_size, runner.max_batch_tokens, runner.cache_config.max_num_seqs
    )
    encodes = isinstance(runner.model, EncoderDecoder)
    capacity = Capacity(runner.context_length, runner.cache_config, max_num_seqs, encodes)
    constraints = ConstraintBuilder(tokenizer, runner.model.vocab_size)
    if tokenizer:
        tokenizer.images = _image_reader(source, tokenizer, options)
    adapters = AdapterCatalog(source, options, runner.dtype)
    builder = RequestBuilder(tokenizer, defaults, runner.model, capacity, constraints, adapters)
    pooling = None
    if config := source.pooling:
        pooling = PoolingBuilder(
            config, tokenizer, runner.model, capacity, runner.pools_whole_texts
        )
    tasks = Tasks(builder if source.generates else None, pooling, source.why_no_pooling)
    _release_free_heap()
    return EngineLoop(executor, builder, tasks, _describe(runners, tasks, tokenizer), new_drafter)


@torch.inference_mode()
def run_worker(world: World, job: dict[str, Any]) -> None:
    """Every rank but 0 runs this. It loads its shard, and serves until rank 0 closes."""
    model, topology = job["model"], world.topology
    source = _open_source(model, world.options)
    if json.dumps(source.config.values) != json.dumps(job["config"]):
        raise OptionError(f"{model} is not the model that rank 0 has. Give all ranks the same.")
    link = world.links[topology.controller_of(topology.rank)]
    if topology.rank in topology.leaders:
        serve_replica(load_loop(model, world.options, world), link)
        return
    device = world.open_device()
    with device.confined():
        prepare_runners([runner := StageRunner(source, device, world)])
        world.gather()
        runner.follow(link)


def _release_free_heap() -> None:
    """glibc keeps what loading has freed, which is some tens of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _open_source(model: str, options: EngineOptions) -> ModelSource:
    source = ModelSource(
        model,
        options.hub,
        options.model_format,
        options.merged_lora,
        options.revision,
        options.model_impl,
        may_pool=True,
    )
    if options.max_images:
        assert not isinstance(options.image_processor_kwargs, str)
        source.add_tower(options.image_processor_kwargs or {})
    if source.pooling and (options.speculate or options.draft_model):
        if not source.generates:
            raise OptionError(f"{model} generates no text. Leave out speculate and draft_model.")
        source.pooling, source.why_no_pooling = None, "speculative decoding is on"
    if isinstance(source.model, GeneralDecoder) and options.tp * options.pp > 1:
        raise OptionError(
            f"{model} needs the general backend, which cannot divide a model among ranks. "
            "Leave tp and pp at 1. dp runs several replicas."
        )
    return source


def _open_draft(model: str, options: EngineOptions) -> ModelSource:
    """Forcing transformers' module is for the model alone. A draft takes its fastest path."""
    model_impl = "native" if options.model_impl == "native" else "auto"
    return ModelSource(model, options.hub, model_impl=model_impl)


def _start_ranks(source: ModelSource, device: Device, world: World) -> None:
    """First finds, in one process, the faults that every rank would report."""
    options = world.options
    check_layout(source.model, options.tp, options.pp)
    context_length(source.model, options)
    if not world.topology.launched and not options.random_weights:
        if isinstance(source.model, GeneralDecoder):
            source.checkpoint()
        else:
            source.stored_weights()  # which also downloads them once for all
    job = {"model": str(source.location), "config": source.config.values}
    world.start(f"{__name__}:run_worker", job, device.name)


def _load_tokenizer(source: ModelSource, options: EngineOptions) -> Tokenizer | None:
    try:
        with source.tokenizer_folder() as folder:
            return Tokenizer.load(
                folder,
                chat_template=options.chat_template,
                parse_control_tokens=options.parse_control_tokens,
            )
    except ModelError as error:
        if not options.random_weights:
            raise
        logger.warning("Going on without a tokenizer, since the weights are random. %s", error)
        return None


def _image_reader(
    source: ModelSource, tokenizer: Tokenizer, options: EngineOptions
) -> ImageReader | NoImages:
    if (processor := source.image_processor) is None:
        return NoImages(source.why_no_images)
    if (token := tokenizer.spec.vocabulary.added_tokens.get(processor.image_token)) is None:
        return NoImages(f"its tokenizer has no token {processor.image_token}")
    return ImageReader(processor, token.id, options.max_images, options.max_image_pixels)


def _describe(runners: list[ModelRunner], tasks: Tasks, tokenizer: Tokenizer | None) -> EngineInfo:
    runner = runners[0]
    return EngineInfo(
        options=runner.options,
        device=runner.device.name,
        device_description=runner.device.description,
        dtype=dtype_name(runner.dtype),
        quantization=runner.quantization,
        ops=tuple(runner.registry.bindings),
        vocab_size=runner.model.vocab_size,
        context_length=runner.context_length,
        block_size=runner.block_size,
        weight_bytes=runner.weight_bytes,
        kv_bytes_per_token=runner.kv_bytes_per_token,
        kv_cache_bytes=sum(one.cache.nbytes + one.states.nbytes for one in runners),
        tasks=tasks.names,
        reads_images=tokenizer is not None and isinstance(tokenizer.images, ImageReader),
    )

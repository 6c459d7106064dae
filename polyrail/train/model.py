"""Builds the shard of a model that one rank trains, and loads its weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

from polyrail import ops
from polyrail.errors import DeviceError, OptionError
from polyrail.models import legacy_forward
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Layer, Linear
from polyrail.models.loading.loader import ModelSource, load
from polyrail.models.quantized.swap import swap_ops
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.sharding import shard, stream_width
from polyrail.train import lora
from polyrail.train.batches import MicroBatch
from polyrail.train.kernels import KERNELS
from polyrail.train.parallel_context import ParallelContext
from polyrail.train.param_shards import ParamShard, chunk_of
from polyrail.train.plan import Plan
from polyrail.train.scoring import RowScores, Scoring
from polyrail.train.serving_kernels import ServingKernels
from polyrail.train.settings import Settings

TRAINED_BYTES = 16
"""The memory for one trained value: a float32 weight, its gradient and AdamW's two moments."""


class Scorer(nn.Module):
    """Runs the model, its head and the loss in one `forward`, as FSDP and pipelining require."""

    def __init__(self, model: Decoder, dtype: torch.dtype, is_last: bool) -> None:
        super().__init__()
        self.model, self.dtype, self._is_last = model, dtype, is_last
        self.stream_width = 0
        self.micro_batches: list[MicroBatch] = []
        self.scores: dict[int, Tensor] = {}
        """For each micro-batch, what `scoring` has made of its logits."""
        self.scoring: Scoring = RowScores()
        self.loss: Callable[[Tensor, MicroBatch], Tensor] = lambda scores, _: scores.sum()

    def forward(self, *handed: Tensor, number: Tensor) -> Tensor:
        """Returns the loss on the last pipeline stage, and the residual stream on any other.

        Stages exchange tensors of one size, so the stream is padded. The next stage trims it.
        """
        micro = self.micro_batches[int(number)]
        tokens = len(micro.batch.ids)
        micro.batch.handed = handed[0][:tokens] if handed else None
        hidden: Tensor = self.model(micro.batch)
        if not self._is_last:
            return functional.pad(hidden, (0, 0, 0, self.most_tokens - tokens))
        scores = self.scoring(self.model.logits(hidden[micro.scored]), micro)
        self.scores[int(number)] = scores.detach()
        return self.loss(scores, micro).view(1)

    @property
    def most_tokens(self) -> int:
        return max(len(micro.batch.ids) for micro in self.micro_batches)


def build(
    plan: Plan, ranks: ParallelContext, kernels: ServingKernels | None
) -> tuple[Scorer, list[ParamShard]]:
    """Returns this rank's model, and its shards of the parameters that are trained."""
    model, dtype = plan.source.model, compute_dtype(plan.settings.engine.dtype, ranks)
    scorer = Scorer(model, dtype, ranks.is_last_stage)
    if ranks.stages > 1:
        scorer.stream_width = stream_width(model)
        _keep_stage(model, ranks)
    shard(model, ranks.peers)
    activation_dtype = kernels.registry.activation_dtype if kernels else dtype
    _make_trainable(model, plan, ops.OpRegistry(KERNELS, dtype, activation_dtype))
    if kernels:
        kernels.attach(model)
    if plan.settings.recompute and legacy_forward.has_own_forward(model):
        legacy_forward.recompute_blocks_in_backward(model)
    else:
        model.recomputes_blocks_in_backward = plan.settings.recompute
    blocks = [block for block in model.blocks.children() if list(block.parameters())]
    if ranks.data_ranks > 1:
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh, sharded = ranks.mesh["dp", "fsdp"], ranks.fsdp > 1
        for module in (*blocks, scorer):
            unit = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=sharded)
            # Not every backend can average, and torch 2.8's gloo adds when it is asked to.
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1)
    return scorer, _load(model, plan, ranks)


@torch.no_grad()
def load_for_serving(
    settings: Settings, ranks: ParallelContext, dtype: torch.dtype
) -> ServingKernels:
    """The untrained model as the engine would load it, but with no cache and no scheduler."""
    source, device = ModelSource(settings.model, settings.hub), ranks.device
    weights, _ = source.stored_weights()
    swap_ops(source.model, None, weights.quantized)
    registry = device.registry(dtype)
    load(source.model, weights, registry, device.torch_device, device.block_size)
    return ServingKernels(source.model, registry)


def compute_dtype(wanted: str, ranks: ParallelContext) -> torch.dtype:
    device = ranks.device
    has_bfloat16 = torch.bfloat16 in device.dtypes
    if wanted == "bfloat16" and not has_bfloat16:
        raise OptionError(f"{device.name} cannot run bfloat16. Set dtype to float32.")
    if wanted == "auto" and has_bfloat16:
        return device.activation_dtype(torch.bfloat16)
    return torch.bfloat16 if wanted == "bfloat16" else torch.float32


def _keep_stage(model: Decoder, ranks: ParallelContext) -> None:
    """Inference has the head on the first stage. Training needs it on the last, for the loss."""
    head, is_tied = model.head, model.embedding is None
    shard(model, None, ranks.stage, ranks.stages)
    if ranks.is_last_stage:
        model.head = head
    elif ranks.stage == 0 and not is_tied:
        del model.head


def _make_trainable(model: Decoder, plan: Plan, registry: ops.OpRegistry) -> None:
    registry.logs_fallbacks, settings = False, plan.settings
    trained, adapted = set(plan.trained), {part.name for part in plan.adapted}
    for path, layer in list(model.named_modules()):
        if not isinstance(layer, Layer):
            continue
        layer.op = registry.bind(layer.op)
        for kind, parameter in list(layer.named_parameters(recurse=False)):
            if f"{path}.{kind}" not in trained:
                setattr(
                    layer,
                    kind,
                    nn.Parameter(parameter.to(layer.parameter_dtype), requires_grad=False),
                )
        if adapted and isinstance(layer, Linear):
            parts = plan.parts[f"{path}.weight"]
            lora.attach(layer, parts, adapted, settings.lora_rank, settings.alpha)


@torch.no_grad()
def _load(model: Decoder, plan: Plan, ranks: ParallelContext) -> list[ParamShard]:
    _check_memory(model, ranks)
    buffers = [
        (module, *named)
        for module in model.modules()
        for named in module.named_buffers(recurse=False)
    ]
    model.to_empty(device=ranks.torch_device)
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(ranks.torch_device))
    trained = []
    for path, module in model.named_modules():
        for kind, parameter in module.named_parameters(recurse=False):
            name = module.names[kind] if isinstance(module, lora.Pair) else f"{path}.{kind}"
            assert isinstance(module, Layer | lora.Pair)
            spec = module.shard_specs.get(kind) or ShardSpec.all_of(parameter.shape)
            param_shard = ParamShard(name, parameter, chunk_of(spec, ranks.fsdp_rank, ranks.fsdp))
            if param_shard.spec.shape[0]:
                plan.fill(name, param_shard.local(), param_shard.spec)
            if parameter.requires_grad:
                trained.append(param_shard)
    if ranks.any(not trained):
        raise OptionError("A stage has no layer to adapt. Give more lora_targets, or lower pp.")
    return trained


def _check_memory(model: Decoder, ranks: ParallelContext) -> None:
    sizes = (
        x.numel() * (TRAINED_BYTES if x.requires_grad else x.itemsize) for x in model.parameters()
    )
    needed = sum(sizes) / ranks.fsdp
    if ranks.stages > 1 and ranks.fsdp > 1:  # A pipeline keeps them gathered through a step.
        needed += sum(x.nbytes * (1 + x.requires_grad) for x in model.parameters())
    if needed > (free := ranks.device.free_memory()):
        raise DeviceError(
            f"The weights and the optimiser take {needed / 1e9:.3g} GB on a rank, and "
            f"{ranks.device.name} has {free / 1e9:.3g} GB free. "
            "Use more devices (fsdp, tp, pp), or LoRA in bfloat16."
        )

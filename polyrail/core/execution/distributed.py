"""Tensor and pipeline parallelism: every rank of a replica runs each step on its own shard.

The stages form a ring. The first embeds a step and passes it on, and the last passes it back for
the output head, so the rank that schedules is also the one that samples.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.distributed.link import Link
from polyrail.core.distributed.world import World
from polyrail.core.execution.adapters import MESSAGE_START, AdapterChange
from polyrail.core.execution.executor import Executor, StepSampler
from polyrail.core.execution.graphs import Forwarded, Padding
from polyrail.core.execution.model_runner import CacheSize, ModelRunner
from polyrail.core.execution.records import ModelInput, ModelOutput, OutputFuture
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.devices import Device, Recorder
from polyrail.errors import PolyrailError
from polyrail.models.batch import Batch
from polyrail.models.loading.loader import ModelSource
from polyrail.models.sharding import hidden_width, shard, stream_width

SENDER, RECEIVER, TAG = 0, 1, 0
"""Each hop of the ring is a group of two, so that no transfer queues behind another hop's."""
FINISH = b"finish"
"""Tells the first stage to run the output head of its oldest step."""


class DistributedExecutor(Executor):
    """Runs on a replica's first rank, and sends each step to the others."""

    runner: "StageRunner"

    def __init__(self, runner: "StageRunner", sampler: StepSampler, world: World) -> None:
        super().__init__(runner, sampler)
        self._monitor = world.monitor
        self._close_world = weakref.finalize(self, _close, runner.graphs.recorder, world)
        self._replica = [world.links[rank] for rank in world.topology.replica[1:]]
        self._first_stage = self._replica[: world.topology.tp - 1]

    @property
    def failure(self) -> PolyrailError | None:
        return self._monitor.failure

    def submit(self, step: ModelInput) -> OutputFuture:
        if self._replica:
            _send(self._replica, step.to_bytes())
        forwarded = self.runner.forward(step, self.sampler.last_sampled)
        if self.num_stages == 1:
            return OutputFuture(partial(self._checked, self._sample(step, forwarded)))

        def finish() -> ModelOutput:
            _send(self._first_stage, FINISH)
            return self._checked(self._sample(*self.runner.receive_oldest()))

        return OutputFuture(finish)

    def change_adapters(self, change: AdapterChange) -> None:
        super().change_adapters(change)  # If this rank refuses it, no other has seen it.
        if self._replica:
            _send(self._replica, change.to_bytes())

    def update_weights(self, update: WeightUpdate) -> None:
        if self._replica:
            _send(self._replica, update.to_bytes())
        super().update_weights(update)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Any error ends the engine, since it may leave the ranks at different points of a step."""
        self._monitor.step = object()
        try:
            self._monitor.check()
            with self.runner.device.confined():
                yield
        except BaseException as error:
            self._monitor.abort(error)
        finally:
            self._monitor.step = None

    def close(self) -> None:
        if self.runner.topology.rank == 0:  # a worker's world is closed by whatever opened it
            self._close_world()
        super().close()

    def _checked(self, future: OutputFuture) -> ModelOutput:
        output = future.result()
        self._monitor.check()  # on an accelerator, an aborted collective gives garbage and no error
        return output


def _close(recorder: Recorder | None, world: World) -> None:
    # NCCL does not let a group end while a graph holds one of its collectives.
    if release := getattr(recorder, "release", None):
        release()
    world.close()


def _holds_on_all_ranks(group: Any, device: Device, condition: bool) -> bool:
    failures = device.upload([not condition], torch.float32)
    group.allreduce([failures]).wait()
    return not failures.cpu().item()


def _send(links: list[Link], message: bytes) -> None:
    for link in links:
        link.send(message)


class StepInRing(NamedTuple):
    step: ModelInput
    hidden: Tensor
    transfers: list[tuple[Any, Tensor]]


class StageRunner(ModelRunner):
    """One rank's shard of one pipeline stage."""

    def __init__(self, source: ModelSource, device: Device, world: World) -> None:
        self._world, self.topology = world, world.topology
        self._stream_width = stream_width(source.model) if world.topology.pp > 1 else 0
        self._hidden_width = hidden_width(source.model)
        self.in_ring: deque[StepInRing] = deque()
        """On the first stage: the steps that the later stages have."""
        self._transfers: list[tuple[Any, Tensor]] = []
        super().__init__(source, device, world.options)
        # The figures for reports become the replica's. Ranks that share memory have now all loaded.
        weights, kv = zip(*world.gather((self.weight_bytes, self.kv_bytes_per_token)), strict=True)
        self.weight_bytes = sum(weights[rank] for rank in self.topology.replica)
        self.kv_bytes_per_token = sum(kv[rank] for rank in self.topology.replica)

    def allocate_cache(self, wanted: CacheSize, steps_as_for: CacheSize | None = None) -> None:
        super().allocate_cache(wanted, steps_as_for)
        if self.topology.stage > 0:
            self._handed = self._empty(self._max_rows, self._stream_width).zero_()

    def follow(self, link: Link) -> NoReturn:
        """On the other ranks: makes the same calls as the first, until the link ends."""
        while True:
            if (message := link.receive()) == FINISH:
                step, forwarded = self.receive_oldest()
            elif message.startswith(MESSAGE_START):
                self.change_adapters(AdapterChange.from_bytes(message))
                continue
            elif message.startswith(WeightUpdate.MESSAGE_START):
                self.update_weights(WeightUpdate.from_bytes(message))
                continue
            else:
                forwarded = self.forward(step := ModelInput.from_bytes(message))
                if self.topology.pp > 1:
                    continue
            for rows in filter(None, [*step.prompt_logprob_batches(), step.logit_rows]):
                self.logits(forwarded, rows)

    def forward(self, step: ModelInput, last_sampled: Tensor | None = None) -> Forwarded:
        """Runs this stage's blocks. The first stage waits for no other."""
        output = super().forward(step, last_sampled)
        if self.topology.pp > 1:
            self._send_next(output.hidden)
            if self.topology.stage == 0:
                # Posted now, so that the last stage never waits, however long the caller pauses.
                hidden = self._empty(len(step.token_ids), self._hidden_width)
                self._transfers.append((self._previous_hop.recv([hidden], SENDER, TAG), hidden))
                self.in_ring.append(StepInRing(step, hidden, self._transfers))
                self._transfers = []
        return output

    def forward_to_head(self, step: ModelInput) -> Forwarded | None:
        forwarded = self.forward(step)
        if self.topology.pp == 1:
            return forwarded
        return self.receive_oldest()[1] if self.topology.stage == 0 else None

    def receive_oldest(self) -> tuple[ModelInput, Forwarded]:
        """On the first stage: waits for the final hidden states of the oldest step in the ring."""
        self.device.activate()
        step, hidden, transfers = self.in_ring.popleft()
        for transfer, _ in transfers:
            transfer.wait()
        return step, Forwarded(hidden)

    def _gather(self, value: Any) -> list[Any]:
        return self._world.gather(value)

    def _rank_vote(self) -> Callable[[bool], bool]:
        if self.topology.tp == 1:
            return bool
        return partial(_holds_on_all_ranks, self._tp_group, self.device)

    def _shard(self) -> None:
        topology, world, peers = self.topology, self._world, None
        world.gather()  # process groups time out, so they wait until every host has its download
        if topology.tp > 1:
            self._tp_group = world.group(self.device, topology.peers)
            peers = ops.Peers(self._tp_group, world.share_a_host(topology.peers))
            world.monitor.alarms.append(peers.close)
        for stage in range(topology.pp if topology.pp > 1 else 0):
            sender, receiver = hop = topology.ring[stage], topology.ring[(stage + 1) % topology.pp]
            if topology.rank == sender:
                self._next_hop = world.group(self.device, hop)
            elif topology.rank == receiver:
                self._previous_hop = world.group(self.device, hop)
        shard(self.model, peers, topology.stage, topology.pp)

    def _build_batch(self, step: ModelInput, padding: Padding) -> Batch:
        batch = super()._build_batch(step, padding)
        if self.topology.stage > 0:
            self._receive_previous(self._handed[: len(step.token_ids)])
            batch.handed = self._handed[: len(step.token_ids) + padding.num_rows]
        return batch

    def _fill_placeholders(self, ids: Tensor, last_sampled: Tensor | None) -> None:
        """Only the first rank samples, so it broadcasts the ids from its device to the others."""
        if last_sampled is not None:
            super()._fill_placeholders(ids, last_sampled)
        if self.topology.tp > 1:
            self._tp_group.broadcast([ids]).wait()

    def _encode(self, sources: Batch) -> Tensor:
        if self.topology.stage > 0:
            sources.handed = self._empty(len(sources.ids), self._stream_width)
            self._receive_previous(sources.handed)
        encoded = super()._encode(sources)
        if self.topology.stage + 1 < self.topology.pp:
            self._send_next(encoded)
        return encoded

    def _send_next(self, values: Tensor) -> None:
        if self.topology.stage > 0:
            self._next_hop.send([values.contiguous()], RECEIVER, TAG).wait()
        else:  # the next step will overwrite them
            values = values.clone(memory_format=torch.contiguous_format)
            self._transfers.append((self._next_hop.send([values], RECEIVER, TAG), values))

    def _receive_previous(self, values: Tensor) -> None:
        self._previous_hop.recv([values], SENDER, TAG).wait()

    def _empty(self, rows: int, width: int) -> Tensor:
        dtype = self.registry.activation_dtype
        return torch.empty(rows, width, dtype=dtype, device=self.device.torch_device)

"""A rank's part of the model, and the order in which the ranks of a replica run theirs.

The stages make a ring. The first embeds a step and hands it on, and the last hands it back for the
logits, so that the rank which schedules also samples.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.distributed.world import World
from polyrail.core.kv_cache import KvCache
from polyrail.core.options import EngineOptions
from polyrail.core.parallel import wire
from polyrail.core.runner import Runner
from polyrail.core.sequence import Step
from polyrail.devices import Device
from polyrail.models.batch import Batch
from polyrail.models.loading.loader import ModelSource
from polyrail.models.sharding import hidden_width, shard, stream_width

SENDER, RECEIVER, TAG = 0, 1, 0
"""Each hop of the ring is a group of two, so that no transfer queues behind another hop's."""


class Away(NamedTuple):
    """A step that the later stages have."""

    hidden: Tensor
    transfers: list[tuple[Any, Tensor]]


class Stage(Runner):
    def __init__(
        self, source: ModelSource, device: Device, options: EngineOptions, world: World
    ) -> None:
        self._world, self._topology = world, world.topology
        self._stream_width = stream_width(source.model)
        self._hidden_width = hidden_width(source.model)
        self._marks = source.model.layout([0], {}).marks
        self._away: deque[Away] = deque()
        self._transfers: list[tuple[Any, Tensor]] = []
        super().__init__(source, device, options)

    def count_blocks(self, caches: list[KvCache], options: EngineOptions) -> int:
        """The fewest that any rank can hold. The figures for reports become the replica's."""
        self._world.gather()  # ranks that share memory must all have loaded
        mine = super().count_blocks(caches, options), self.weight_bytes, self.kv_bytes_per_token
        blocks, weights, kv = zip(*self._world.gather(mine), strict=True)
        self.weight_bytes = sum(weights[rank] for rank in self._topology.replica)
        self.kv_bytes_per_token = sum(kv[rank] for rank in self._topology.replica)
        return int(min(blocks))

    def allocate(self, blocks: int, options: EngineOptions) -> None:
        super().allocate(blocks, options)
        if self._topology.stage > 0:
            self._handed = self._empty(self._most_rows, self._stream_width).zero_()

    def obey(self, message: bytes) -> None:
        kind, numbers = wire.unpack(message)
        if kind == wire.START:
            self.start(wire.step_from_numbers(numbers, self._marks))
        elif kind == wire.FINISH:
            self.finish()
        else:
            self.logits(self._hidden, numbers)

    def start(self, step: Step) -> None:
        """Runs this stage's blocks. The first stage waits for no other."""
        self._hidden = Runner.forward(self, step)
        if self._topology.pp == 1:
            return
        self._hand_on(self._hidden)
        if self._topology.stage == 0:
            # Asked for now, so that the last stage never waits, however long the caller pauses.
            hidden = self._empty(step.tokens, self._hidden_width)
            self._transfers.append((self._before.recv([hidden], SENDER, TAG), hidden))
            self._away.append(Away(hidden, self._transfers))
            self._transfers = []

    def finish(self) -> Tensor:
        """On the first stage: the hidden states of the oldest step that was started."""
        if self._away:
            self.device.activate()
            self._hidden, transfers = self._away.popleft()
            for transfer, _ in transfers:
                transfer.wait()
        return self._hidden

    def _cut(self) -> None:
        topology, world, peers = self._topology, self._world, None
        world.gather()  # groups time out, so they wait until every host has its download
        if topology.tp > 1:
            group = world.group(self.device, topology.peers)
            peers = ops.Peers(group, world.share_a_host(topology.peers))
            world.monitor.alarms.append(peers.close)
        for stage in range(topology.pp if topology.pp > 1 else 0):
            sender, receiver = hop = topology.ring[stage], topology.ring[(stage + 1) % topology.pp]
            if topology.rank == sender:
                self._after = world.group(self.device, hop)
            elif topology.rank == receiver:
                self._before = world.group(self.device, hop)
        shard(self.model, peers, topology.stage, topology.pp)

    def _batch(self, step: Step, padding: int = 0) -> Batch:
        batch = super()._batch(step, padding)
        if self._topology.stage > 0:
            self._take(self._handed[: step.tokens])
            batch.handed = self._handed[: step.tokens + padding]
        return batch

    def _remember(self, sources: Batch) -> Tensor:
        if self._topology.stage > 0:
            sources.handed = self._take(self._empty(len(sources.ids), self._stream_width))
        encoded = super()._remember(sources)
        if self._topology.stage + 1 < self._topology.pp:
            self._hand_on(encoded)
        return encoded

    def _hand_on(self, values: Tensor) -> None:
        if self._topology.stage > 0:
            self._after.send([values.contiguous()], RECEIVER, TAG).wait()
        else:  # the next step will overwrite them
            values = values.clone(memory_format=torch.contiguous_format)
            self._transfers.append((self._after.send([values], RECEIVER, TAG), values))

    def _take(self, values: Tensor) -> Tensor:
        self._before.recv([values], SENDER, TAG).wait()
        return values

    def _empty(self, rows: int, width: int) -> Tensor:
        dtype = self.registry.activation_dtype
        return torch.empty(rows, width, dtype=dtype, device=self.device.torch_device)


class LeadingStage(Stage):
    """On a replica's first rank: tells the others what it is about to do."""

    def forward(self, step: Step) -> Tensor:
        self.start(step)
        return self.finish()

    def start(self, step: Step) -> None:
        self._tell(self._topology.replica, wire.START, wire.step_as_numbers(step))
        super().start(step)

    def finish(self) -> Tensor:
        if self._away:
            self._tell(self._topology.peers, wire.FINISH, [])
        return super().finish()

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        self._tell(self._topology.peers, wire.LOGITS, rows)
        return super().logits(hidden, rows)

    def _tell(self, ranks: range, kind: int, numbers: list[int]) -> None:
        message = wire.pack(kind, numbers)
        for rank in ranks[1:]:
            self._world.links[rank].send(message)

"""How the ranks find one another: a store to meet in, then links and process groups."""

import json
import math
import os
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from polyrail.core.distributed.link import Link
from polyrail.core.distributed.monitor import TICK, WorkerMonitor
from polyrail.core.distributed.topology import LOOPBACK, Topology
from polyrail.core.options import EngineOptions
from polyrail.devices import Claim, Device
from polyrail.devices.discovery import choose_cards, find_device
from polyrail.devices.groups import check_backend, process_group
from polyrail.errors import DeviceError, OptionError, first_line

JOINING = timedelta(minutes=10)
LONGEST_GREETING = 64
GRACE_SECONDS = 10
"""Collectives time out so much later than the watch, which knows more of the cause."""


class World:
    def __init__(self, topology: Topology, options: EngineOptions) -> None:
        self.topology, self._options = topology, options
        self.monitor = WorkerMonitor(options.rank_timeout)
        self.links: dict[int, Link] = {}
        """By rank: to its superior, and to those whose superior it is."""
        self.lifeline: Link | None = None
        self._rounds, self._process = 0, os.getpid()

    def open_device(self) -> Device:
        return open_rank_device(self.topology, self._options, len(self.topology.replica) > 1)

    def join(self, store: Store) -> None:
        """Connects every rank to its superior, and by a lifeline to rank 0."""
        topology, self._store = self.topology, store
        self._address = _own_address(topology)
        callers = {(rank, "lifeline") for rank in range(1, topology.ranks) if topology.rank == 0}
        callers |= {
            (rank, "link")
            for rank in range(1, topology.ranks)
            if topology.superior_of(rank) == topology.rank
        }
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        with socket.create_server(
            (self._address, 0), family=family, backlog=2 * topology.ranks
        ) as listener:
            auth_token = secrets.token_hex(16)
            self._doors = self.gather(
                [self._address, listener.getsockname()[1], auth_token], JOINING
            )
            if len({ip_address(address).is_loopback for address, *_ in self._doors}) > 1:
                raise OptionError(
                    "MASTER_ADDR means the loopback on rank 0's host, so other hosts cannot reach "
                    "it. Give the host's address in place of its name."
                )
            if topology.rank > 0:
                self.lifeline = self._call(0, "lifeline")
                superior = topology.superior_of(topology.rank)
                self.links[superior] = self._call(superior, "link")
            answered = self._answer(listener, auth_token, callers)
        self.monitor.lifelines = {rank: one for (rank, use), one in answered if use == "lifeline"}
        self.links |= {rank: one for (rank, use), one in answered if use == "link"}
        self.monitor.alarms += [link.cut for link in self.links.values()]
        for lifeline in filter(None, [self.lifeline, *self.monitor.lifelines.values()]):
            lifeline.keep_alive()

    def gather(self, value: Any = None, patience: timedelta | None = None) -> list[Any]:
        """Waits for every rank's value. It is for start-up, where one may download for hours."""
        self._rounds += 1
        keys = [f"round {self._rounds}/{rank}" for rank in range(self.topology.ranks)]
        deadline = time.monotonic() + (patience.total_seconds() if patience else math.inf)
        self._store.set(keys[self.topology.rank], json.dumps(value))
        while not self._store.check(keys):
            self.monitor.check()
            if time.monotonic() > deadline:
                late = next(rank for rank, key in enumerate(keys) if not self._store.check([key]))
                raise DeviceError(f"Rank {late} has not joined in {patience}. Check its output.")
            time.sleep(0.02)
        return [json.loads(self._store.get(key)) for key in keys]

    def group(self, device: Device, ranks: Sequence[int]) -> Any:
        """Each of the `ranks` asks for it, with them in the same order."""
        store = PrefixStore(f"group {list(ranks)}", self._store)
        here, seconds = ranks.index(self.topology.rank), self._options.rank_timeout + GRACE_SECONDS
        backend = device.collective_backend
        group = process_group(backend, store, here, len(ranks), self._address, seconds)
        if hasattr(group, "abort"):
            self.monitor.alarms.append(group.abort)
        return group

    def share_a_host(self, ranks: Sequence[int]) -> bool:
        return len({self._doors[rank][0] for rank in ranks}) == 1

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # a forked child has only copies of the parent's connections
        self.monitor.close()
        for link in (*self.links.values(), *self.monitor.lifelines.values()):
            link.close()
        self.monitor.alarms.clear()
        vars(self).pop("_store", None)

    def _call(self, rank: int, use: str) -> Link:
        address, port, auth_token = self._doors[rank]
        connection = socket.create_connection((address, port), JOINING.total_seconds())
        connection.sendall(
            f"{auth_token} {self.topology.rank} {use}".ljust(LONGEST_GREETING).encode()
        )
        return Link(connection)

    def _answer(
        self, listener: socket.socket, auth_token: str, callers: set[tuple[int, str]]
    ) -> list[tuple[tuple[int, str], Link]]:
        """A caller that has not read the word in the store is a stray."""
        awaited = {f"{auth_token} {rank} {use}".encode(): (rank, use) for rank, use in callers}
        answered, deadline = [], time.monotonic() + JOINING.total_seconds()
        listener.settimeout(TICK)
        while awaited:
            self.monitor.check()
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"Rank {min(awaited.values())[0]} cannot reach {self._address}. "
                    "Open all TCP ports between the hosts."
                )
            with suppress(OSError):
                connection, _ = listener.accept()
                connection.settimeout(GRACE_SECONDS)
                greeting = connection.recv(LONGEST_GREETING, socket.MSG_WAITALL).rstrip()
                if greeting in awaited:
                    answered.append((awaited.pop(greeting), Link(connection)))
                else:
                    connection.close()
        return answered


def open_rank_device(topology: Topology, options: EngineOptions, uses_collectives: bool) -> Device:
    device = find_device(options.device)
    if uses_collectives:
        check_backend(device.collective_backend)
    if topology.launched and device.cards() == 1 and not options.device_ids:
        card: int | None = 0  # the launcher shows each rank a card of its own
    else:
        card = choose_cards(device, options.device_ids, topology.local_ranks)[topology.local_rank]
    host = {"rank": topology.local_rank, "ranks": topology.local_ranks}
    return device(Claim(threads=options.threads, card=card, launched=topology.launched, **host))


def new_local_store(port: int = 0) -> tuple[Store, int]:
    """With its port. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    listening = listener.detach()
    return TCPStore(
        LOOPBACK, port, is_master=True, timeout=JOINING, master_listen_fd=listening
    ), port


def local_store(port: int) -> Store:
    return TCPStore(LOOPBACK, port, timeout=JOINING)


def launchers_store(topology: Topology) -> Store:
    host, port = topology.meeting_point()
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    try:
        if topology.rank == 0 and host in (LOOPBACK, "localhost") and not _launcher_has_a_store():
            store, _ = new_local_store(port)
        else:
            store, _, _ = next(rendezvous(url, topology.rank, topology.ranks, timeout=JOINING))
    except (OSError, RuntimeError, ValueError) as error:
        raise DeviceError(
            f"The ranks cannot meet at {host}:{port} ({first_line(error)}). "
            "Check MASTER_ADDR and MASTER_PORT."
        ) from None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store
    return PrefixStore(f"polyrail {attempt}", store)


def _launcher_has_a_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _own_address(topology: Topology) -> str:
    """The one on the route to rank 0. A host's name often stands for its loopback."""
    if topology.local_ranks == topology.ranks:
        return LOOPBACK
    host, port = topology.meeting_point()
    family, *_, there = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(there)  # sends nothing
        return str(probe.getsockname()[0])

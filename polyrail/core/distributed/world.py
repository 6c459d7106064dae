"""Starts the ranks and connects them: first through a store, then by links and process groups."""

import json
import math
import os
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, ClassVar

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from polyrail.core.distributed.link import Link
from polyrail.core.distributed.monitor import TICK, WorkerMonitor
from polyrail.core.distributed.topology import LOOPBACK, SUPERVISOR, Topology
from polyrail.core.options import EngineOptions
from polyrail.devices import Claim, Device
from polyrail.devices.discovery import choose_cards, find_device
from polyrail.devices.groups import abort_function, check_backend, process_group
from polyrail.errors import DeviceError, OptionError, first_line

JOINING = timedelta(minutes=10)
JOB = "job"
"""The key in the store under which the workers find their job."""
HANDSHAKE_BYTES = 64
GRACE_SECONDS = 10
"""Collectives time out this much later than the monitor, which gives the better message."""


class World:
    """One process's view of all ranks.

    Rank 0, or a supervisor, calls `start`. The workers get their world from `job.py`.
    """

    _has_used_launcher: ClassVar[bool] = False

    def __init__(self, topology: Topology, options: EngineOptions) -> None:
        self.topology, self.options = topology, options
        self.monitor = WorkerMonitor(options.rank_timeout, topology.rank == SUPERVISOR)
        self.links: dict[int, Link] = {}
        """The links, by rank, to this rank's controller and to the ranks that it controls."""
        self.lifeline: Link | None = None
        self._rounds, self._pid = 0, os.getpid()

    def open_device(self) -> Device:
        return open_rank_device(self.topology, self.options, len(self.topology.replica) > 1)

    def start(self, entry_point: str, job: Any, device: str | None = None) -> None:
        """Starts the workers, unless a launcher has done so, and returns once all have joined.

        Each local worker calls `entry_point`, given as "module:function", with its world and a
        JSON copy of `job`. `device` replaces the workers' option of that name.
        """
        topology, workers = self.topology, {}
        if not topology.launched:
            store, port = new_local_store()
            for rank in range(topology.rank + 1, topology.ranks):
                workers[rank] = [entry_point, *map(str, (self._pid, topology.rank, rank, port))]
        elif World._has_used_launcher:
            raise OptionError("A launcher's ranks serve one engine. Launch again for another.")
        else:
            World._has_used_launcher, store = True, launcher_store(topology)
        options = asdict(self.options) | {"device": device or self.options.device}
        store.set(JOB, json.dumps({"job": job, "options": options, "monitor_rank": topology.rank}))
        self.monitor.start(workers)
        self.join(store, topology.rank)

    def join(self, store: Store, monitor_rank: int) -> None:
        """Connects each rank to its controller by a link, and to the monitor by a lifeline."""
        topology, self.store, self.monitor_rank = self.topology, store, monitor_rank
        self._address = self._find_own_address()
        # For each connection: the rank that opens it and its purpose, and the rank that accepts it.
        routes = {(rank, "link"): topology.controller_of(rank) for rank in range(1, topology.ranks)}
        for rank in range(monitor_rank + 1, topology.ranks):
            routes[rank, "lifeline"] = monitor_rank
        family, backlog = _family(self._address), 2 * topology.ranks
        with socket.create_server((self._address, 0), family=family, backlog=backlog) as listener:
            auth_token = secrets.token_hex(16)
            endpoint = [self._address, listener.getsockname()[1], auth_token]
            self._endpoints = self.gather(endpoint, JOINING)
            if topology.rank != monitor_rank:
                self.lifeline = self._connect(monitor_rank, "lifeline")
            if (controller := routes.get((topology.rank, "link"))) is not None:
                self.links[controller] = self._connect(controller, "link")
            clients = {client for client, server in routes.items() if server == topology.rank}
            self._accept(listener, auth_token, clients)
        self.monitor.alarms += [link.cut for link in self.links.values()]
        for lifeline in filter(None, [self.lifeline, *self.monitor.lifelines.values()]):
            lifeline.keep_alive()

    def gather(self, value: Any = None, timeout: timedelta | None = None) -> list[Any]:
        """Returns every rank's JSON value, and after them a supervisor's, if there is one.

        It has no timeout by default, since a rank may download its weights for hours.
        """
        self._rounds += 1
        members = [*range(self.topology.ranks), *range(self.monitor_rank, 0)]
        keys = [f"round {self._rounds}/{rank}" for rank in members]
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else math.inf)
        self.store.set(keys[self.topology.rank], json.dumps(value))
        while not self.store.check(keys):
            self.monitor.check()
            if time.monotonic() > deadline:
                late = next(rank for rank, key in enumerate(keys) if not self.store.check([key]))
                raise DeviceError(f"Rank {late} has not joined in {timeout}. Check its output.")
            time.sleep(0.02)
        return [json.loads(self.store.get(key)) for key in keys]

    def group(self, device: Device, ranks: Sequence[int]) -> Any:
        """Makes a process group. Each of the `ranks` must call this, with the same sequence."""
        store = PrefixStore(f"group {list(ranks)}", self.store)
        here, seconds = ranks.index(self.topology.rank), self.options.rank_timeout + GRACE_SECONDS
        backend = device.collective_backend
        group = process_group(backend, store, here, len(ranks), self._address, seconds, ranks)
        if abort := abort_function(backend, group):
            self.monitor.alarms.append(abort)
        return group

    def share_a_host(self, ranks: Sequence[int]) -> bool:
        return len({self._endpoints[rank][0] for rank in ranks}) == 1

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has only copies of the parent's connections
        self.monitor.close()
        for link in (*self.links.values(), *self.monitor.lifelines.values()):
            link.close()
        self.monitor.alarms.clear()
        vars(self).pop("store", None)

    def _find_own_address(self) -> str:
        """This host's address on the route to rank 0."""
        if self.topology.local_ranks == self.topology.ranks:
            return LOOPBACK
        host, port = self.topology.master_address()
        resolved = str(min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))[-1][0])
        # On rank 0's own host its name often resolves to the loopback, so ask the other hosts.
        candidates = [resolved, *self.gather(resolved, JOINING)]
        master = min(candidates, key=lambda address: ip_address(address).is_loopback)
        with socket.socket(_family(master), socket.SOCK_DGRAM) as probe:
            probe.connect((master, port))  # sends nothing
            return str(probe.getsockname()[0])

    def _connect(self, rank: int, use: str) -> Link:
        address, port, auth_token = self._endpoints[rank]
        connection = socket.create_connection((address, port), JOINING.total_seconds())
        handshake = f"{auth_token} {self.topology.rank} {use}"
        connection.sendall(handshake.ljust(HANDSHAKE_BYTES).encode())
        return Link(connection)

    def _accept(
        self, listener: socket.socket, auth_token: str, clients: set[tuple[int, str]]
    ) -> None:
        """Accepts the `clients`, and drops any connection without the auth token from the store."""
        awaited = {f"{auth_token} {rank} {use}".encode(): (rank, use) for rank, use in clients}
        accepted, deadline = [], time.monotonic() + JOINING.total_seconds()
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
                handshake = connection.recv(HANDSHAKE_BYTES, socket.MSG_WAITALL).rstrip()
                if handshake in awaited:
                    accepted.append((awaited.pop(handshake), Link(connection)))
                else:
                    connection.close()
        self.monitor.lifelines = {rank: one for (rank, use), one in accepted if use == "lifeline"}
        self.links |= {rank: one for (rank, use), one in accepted if use == "link"}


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
    """Returns a store on the loopback, and its port. torch would listen on every interface."""
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    descriptor = listener.detach()
    store = TCPStore(LOOPBACK, port, is_master=True, timeout=JOINING, master_listen_fd=descriptor)
    return store, port


def launcher_store(topology: Topology) -> Store:
    host, port = topology.master_address()
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    launcher_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        if topology.rank == 0 and host in (LOOPBACK, "localhost") and not launcher_has_store:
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


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET

"""Creates torch.distributed process groups on a device's backend.

They do not use torch's default group. That one belongs to the user's program, and two engines in
one process could not share it.
"""

import os
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from typing import Any

import torch.distributed.distributed_c10d

from polyrail.errors import DeviceError

dist: Any = torch.distributed.distributed_c10d  # its classes depend on how torch was built

INTERFACE_VARIABLES = {"nccl": "NCCL_SOCKET_IFNAME", "hccl": "HCCL_SOCKET_IFNAME"}


def check_backend(backend: str) -> None:
    if backend.upper() not in dist.Backend._plugins and not hasattr(dist, _built_in(backend)):
        raise DeviceError(
            f"Several ranks talk through {backend}, and torch {torch.__version__} has none here. "
            "Install a build that has it, or leave tp and pp at 1."
        )


def process_group(
    backend: str,
    store: Any,
    rank: int,
    size: int,
    address: str,
    seconds: float,
    global_ranks: Sequence[int] = (),
) -> Any:
    """Creates a group that listens on `address`, unless the user names a network interface.

    `global_ranks` are its members' ranks in the whole job, if those differ from their ranks in it.
    """
    timeout, loopback = timedelta(seconds=seconds), ip_address(address).is_loopback
    if backend == "gloo":
        gloo = dist.ProcessGroupGloo
        if os.environ.get("GLOO_SOCKET_IFNAME") and not loopback:
            return gloo(store, rank, size, timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        return gloo(store, rank, size, options)

    if loopback and backend in INTERFACE_VARIABLES:
        os.environ.setdefault(INTERFACE_VARIABLES[backend], "lo")
    if (plugin := dist.Backend._plugins.get(backend.upper())) is None:
        group = getattr(dist, _built_in(backend))
        if not hasattr(group, "Options"):
            return group(store, rank, size)
        options = group.Options()
        options._timeout = timeout
        return group(store, rank, size, options)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    facts = dist._DistributedBackendOptions()
    facts.store, facts.group_rank, facts.group_size, facts.timeout = store, rank, size, timeout
    # HCCL takes a group that lists no ranks for the process's default group, and names its
    # communicator after the id. The first member to propose an id decides it for all.
    facts.global_ranks_in_group = list(global_ranks or range(size))
    facts.group_id = store.compare_set("group id", "", f"polyrail_{secrets.token_hex(8)}").decode()
    return plugin.creator_fn(facts, None)


def abort_function(backend: str, group: Any) -> Callable[[], None] | None:
    """Returns what releases a rank that waits in one of the group's collectives, if anything does.

    The groups of HCCL and CNCL inherit an `abort` from torch that does nothing.
    """
    if backend == "hccl" and hasattr(group, "abort_hccl_comm"):
        return partial(group.abort_hccl_comm, "the engine has stopped")
    if backend == "cncl" and hasattr(group, "_shutdown"):
        return partial(group._shutdown)
    return getattr(group, "abort", None)


def _built_in(backend: str) -> str:
    return "ProcessGroupGloo" if backend == "gloo" else f"ProcessGroup{backend.upper()}"

"""Divides a host's cores among its ranks, keeping each rank on as few NUMA nodes as possible."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from polyrail.devices import Claim
from polyrail.devices.cpu.host import ROOT, usable_cpus, words

Item = TypeVar("Item")


def share(claim: Claim, root: Path = ROOT) -> tuple[list[int], int]:
    """Returns the CPUs to pin a rank to (empty for no pinning), and its number of threads."""
    usable = usable_cpus(root)
    if claim.ranks == 1 or not hasattr(os, "sched_getaffinity"):
        return [], claim.threads or max(1, usable // claim.ranks)
    allowed = os.sched_getaffinity(0)
    if claim.launched and allowed < (launchers := os.sched_getaffinity(os.getppid())):
        return [], claim.threads or max(1, min(usable, len(launchers) // claim.ranks))
    cpus = _divided(_nodes(allowed, root), claim.rank, claim.ranks)
    threads = claim.threads or max(1, min(len(cpus), usable // claim.ranks))
    # With more threads than CPUs, the operating system schedules better than pinning does.
    return cpus if threads <= len(cpus) and claim.ranks <= len(allowed) else [], threads


@contextmanager
def pinned(cpus: list[int]) -> Iterator[None]:
    """Pins the calling thread to `cpus` for a while. On rank 0, that is the user's thread.

    Linux places a page on the NUMA node of the thread that first writes it, so memory follows.
    """
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _divided(nodes: list[list[int]], rank: int, ranks: int) -> list[int]:
    if ranks <= len(nodes):
        return [cpu for node in _part(nodes, rank, ranks) for cpu in node]
    # Divide all the CPUs evenly among the ranks, and put each rank on the node that holds the
    # middle of its share.
    node_of = [node for node in nodes for _ in node]
    homes = [node_of[(2 * one + 1) * len(node_of) // (2 * ranks)] for one in range(ranks)]
    home = homes[rank]
    return _part(home, rank - homes.index(home), homes.count(home))


def _part(items: list[Item], index: int, parts: int) -> list[Item]:
    return items[len(items) * index // parts : len(items) * (index + 1) // parts]


def _nodes(allowed: set[int], root: Path) -> list[list[int]]:
    """The allowed CPUs of each node, with the hardware threads of a core side by side."""
    system = root / "sys/devices/system"

    def core(cpu: int) -> tuple[int, int]:
        siblings = _listed(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(siblings, default=cpu), cpu

    nodes = [_listed(path) & allowed for path in system.glob("node/node*/cpulist")]
    return sorted(sorted(node, key=core) for node in list(filter(None, nodes)) or [allowed])


def _listed(path: Path) -> set[int]:
    """Reads a list such as `0-3,8`."""
    spans = [span.split("-") for line in words(path) for span in line.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}

"""How much of the machine this process may use: a container sees more than it is granted."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
MODEL_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
"""A virtual machine may give every generation one name, and Arm's CPUs have none."""


def usable_cpus(root: Path = ROOT) -> int:
    """Returns the smaller of the CPU affinity and the cgroup quota, rounded down.

    Spinning threads that exceed the quota get the whole process throttled.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus: float = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        v1 = words(group / "cpu.cfs_quota_us") + words(group / "cpu.cfs_period_us")
        match words(group / "cpu.max") or v1:
            case [quota, period] if quota.isdecimal():
                cpus = min(cpus, int(quota) / int(period))
    return max(1, math.floor(cpus))


def free_memory(root: Path = ROOT) -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        match words(group / "memory.max") or words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdecimal():
                # Cached files count toward a group's usage, but give way when memory is needed.
                stat = words(group / "memory.stat")
                usage = dict(zip(stat[::2], stat[1::2], strict=True))
                free = min(free, int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, free)


def processor(root: Path = ROOT) -> str:
    """Names the CPU's model. Without Linux's list of CPUs, it names only the architecture."""
    lines = (line.partition(":") for line in _text(root / "proc/cpuinfo").splitlines())
    facts = (
        f"{key.strip()} {value.strip()}" for key, _, value in lines if key.strip() in MODEL_FIELDS
    )
    return ", ".join(dict.fromkeys(facts)) or platform.machine()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of their ancestors, in cgroup v1 and v2."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            top = mount / controller if controllers else mount
            yield from (top / ancestor for ancestor in (group, *group.parents))


def words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

"""The limits of this process's container. Inside one, psutil describes the whole host."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

from shardload._native.kernel_files import text_of

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_memory_bytes(host_swap_bytes: int) -> float:
    """What can still be allocated before the kernel kills us; infinite with no limit."""
    free = math.inf
    for group in _groups("memory"):
        # Usage includes the page cache, which gives way. The first names are cgroup v2's.
        stat = dict(line.split() for line in text_of(group / "memory.stat").splitlines())
        lists = ("active_file", "inactive_file")
        cached = sum(int(stat.get(f"total_{name}", stat.get(name, "0"))) for name in lists)
        memory = min(
            _room(group / "memory.max", group / "memory.current"),
            _room(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"),
        )
        swap = min(host_swap_bytes, _room(group / "memory.swap.max", group / "memory.swap.current"))
        both = _room(group / "memory.memsw.limit_in_bytes", group / "memory.memsw.usage_in_bytes")
        free = min(free, min(memory + swap, both) + cached)
    return free


@functools.cache
def cpu_limit() -> float:
    """In cores; infinite with no limit."""
    cores = math.inf
    for group in _groups("cpu"):
        v1 = f"{text_of(group / 'cpu.cfs_quota_us')} {text_of(group / 'cpu.cfs_period_us')}"
        quota, _, period = (text_of(group / "cpu.max") or v1).partition(" ")
        if quota.isdecimal():
            cores = min(cores, int(quota) / int(period))
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """Our group and those above it, any of which may hold the limit."""
    for line in text_of(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Where only our own group is mounted, its limits are in the top folder.
            own = Path(path.lstrip("/"))
            top = CGROUPS / controller if controllers else CGROUPS
            yield from (top / folder for folder in (own, *own.parents))


def _room(limit: Path, usage: Path) -> float:
    most = text_of(limit)
    return max(0, int(most) - int(text_of(usage) or 0)) if most.isdecimal() else math.inf

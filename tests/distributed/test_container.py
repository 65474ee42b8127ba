"""A container's limits, read from cgroup files laid out as the kernel does."""

import types

import psutil
import pytest
import torch

import shardload
from shardload._distributed import container
from shardload._distributed.node import this_node
from shardload._memory.allocator import free_bytes

MIB = 1 << 20
V2 = {
    "memory.max": 100 * MIB,
    "memory.current": 90 * MIB,
    "memory.stat": f"anon {60 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
    "memory.swap.max": 0,
    "cpu.max": "50000 100000",
}
V1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 90 * MIB,
    "memory/memory.memsw.limit_in_bytes": 100 * MIB,
    "memory/memory.memsw.usage_in_bytes": 90 * MIB,
    "memory/memory.stat": f"inactive_file 5\ntotal_active_file 0\ntotal_inactive_file {30 * MIB}",
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
}
UNLIMITED = {"memory.max": "max", "memory.current": 5, "cpu.max": "max 100000"}


def under(folder, files):
    return {f"{folder}/{name}": value for name, value in files.items()}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, value in {**under("fs", files), "self": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    monkeypatch.setattr(container, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(container, "CGROUPS", tmp_path / "fs")
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=7 * MIB))
    container.cpu_limit.cache_clear()
    yield enter
    container.cpu_limit.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", V2),
        ("0::/pod/main", under("pod", V2) | under("pod/main", UNLIMITED)),
        ("9:memory:/kubepods/x\n4:cpu,cpuacct:/kubepods/x\n1:name=systemd:/x", V1),
    ],
    ids=["v2", "v2, on the pod", "v1"],
)
def test_the_containers_limits_count(membership, files, enter):
    enter(membership, files)
    assert free_bytes(torch.device("cpu")) == 40 * MIB
    assert this_node().cores == 1


def test_swap_counts_where_the_container_may_use_it(enter):
    enter("0::/", V2 | {"memory.swap.max": "max"})
    assert free_bytes(torch.device("cpu")) == 47 * MIB


def test_with_no_limit_the_hosts_memory_counts(enter):
    enter("0::/", UNLIMITED)
    assert 100 * MIB < free_bytes(torch.device("cpu")) <= psutil.virtual_memory().total + 7 * MIB


def test_a_load_past_the_limit_is_refused_before_the_kernel_kills_it(enter, tmp_path):
    torch.save(torch.ones(MIB), tmp_path / "x.pt")
    enter("0::/", {"memory.max": 3 * MIB, "memory.swap.max": 0})
    with pytest.raises(shardload.LimitError, match=r"3\.0 MiB"):
        shardload.load(tmp_path / "x.pt")

"""The functions that a driver calls in an actor. Each takes the actor's instance first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from shardload._base.config import Config
from shardload._base.errors import ShardloadError, WorldError
from shardload._distributed.devices import Device
from shardload._distributed.node import this_device, this_node
from shardload._engine.allocation import Allocation, CacheUse
from shardload._engine.memory import tensor_over
from shardload._engine.passes import Pass
from shardload._engine.report import Report
from shardload._engine.shard import Shard
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._types.work import NodeInfo, Outcome, Part, Share


class Setup(NamedTuple):
    location: Location
    config: Config
    device: Device
    checksum: bool
    world_size: int
    is_borrowed: bool


class Failure(NamedTuple):
    """An error as a value, so that it reaches the caller as itself, not wrapped by Ray."""

    error: Exception


@dataclass
class _Load:
    rank: int
    setup: Setup
    source: Source
    device: torch.device
    share: Share | None = None
    allocation: Allocation | None = None
    work: Pass | None = None
    shard: Shard | None = None


_loads: dict[str, _Load] = {}


def serve(actor: Any, step: Callable[..., Any], load_id: str, *arguments: Any) -> Any:
    try:
        if step is greet or step is drop:
            return step(load_id, *arguments)
        if (load := _loads.get(load_id)) is None:
            raise WorldError("the actor was restarted, and has lost its tensors. Load again.")
        return step(actor, load, *arguments)
    except (ShardloadError, FileNotFoundError, PermissionError) as error:
        return Failure(error)


def greet(load_id: str, rank: int, setup: Setup) -> NodeInfo:
    location, node = setup.location, this_node()
    device = this_device(location.name, setup.device)
    _loads[load_id] = _Load(rank, setup, Source(location, setup.config), device)
    return node


def prepare(
    _: Any, load: _Load, share: Share, use: CacheUse | None, paths: list[str]
) -> tuple[set[int], set[str]]:
    """Returns the targets that need no reading, and how far those were checked."""
    for path in paths:
        try:
            load.source.stat(path, 0)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{load.source.store.name(path)} exists on the driver, but rank {load.rank} on "
                f"node {this_node().node} cannot see it. Put the checkpoint in a bucket, or on a "
                "filesystem that every node mounts at the same path."
            ) from None
    devices = [load.device] * len(share.demand.targets)
    load.share, load.allocation = (
        share,
        Allocation(load.setup.location.name, share.demand, devices, use),
    )
    return load.allocation.filled, load.allocation.statuses


def read(_: Any, load: _Load, part: Part | None, timeout_s: float) -> Outcome | int:
    """Begin `part`, or go on with the last. Returns the bytes so far, or at the end the outcome."""
    if part is not None and load.allocation is not None:
        load.work = Pass(
            load.source, load.allocation.destinations, part, checksum=load.setup.checksum
        )
        for request in part.reads:
            load.work.submit(request)
    work = load.work
    if work is None:
        raise WorldError("the actor has no read under way")
    work.pump(timeout_s)
    if not work.is_done:
        return work.bytes_read
    outcome, load.work = work.finish(str(load.device)), None
    work.close()
    load.source.store.close()
    return outcome


def hand_over(actor: Any, load: _Load, resolver: Resolver, extra: Any, report: Report) -> None:
    assert load.allocation is not None and load.share is not None
    load.shard = Shard(
        load.share,
        Builder(resolver, load.share.slots, load.allocation.targets, load.device),
        extra,
        rank=load.rank,
        world_size=load.setup.world_size,
        report=report,
        actor=actor if load.setup.is_borrowed else None,
    )
    load.allocation.commit(report.checksum)


def apply(_: Any, load: _Load, function: Callable[[Shard | None], Any]) -> Any:
    return function(load.shard)


def copy_out(_: Any, load: _Load, spans: list[tuple[int, int, int]]) -> list[numpy.ndarray]:
    """Raw bytes, because Ray's object store loses ties and refuses some dtypes."""
    assert load.allocation is not None
    storages = (load.allocation.targets[target].untyped_storage() for target, _, _ in spans)
    return [
        tensor_over(storage, torch.uint8, (stop - start,), start).cpu().numpy()
        for storage, (_, start, stop) in zip(storages, spans, strict=True)
    ]


def drop(load_id: str) -> None:
    if load := _loads.pop(load_id, None):
        if load.work is not None:
            load.work.close()
        load.source.store.close()

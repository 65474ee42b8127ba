"""The functions that a driver calls in an actor. Each takes the actor's instance first."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch

from shardload._base.errors import ShardloadError, WorldError
from shardload._base.text import printable
from shardload._base.threads import in_thread
from shardload._distributed.channel import Channel
from shardload._distributed.devices import Device
from shardload._distributed.node import this_device, this_node
from shardload._memory.allocation import Allocation
from shardload._memory.allocator import tensor_over
from shardload._memory.scaling import apply_scales
from shardload._planning.selection import Selected
from shardload._ray.rendezvous import ActorChannel, Entries, Rendezvous
from shardload._read.checkpoint import Checkpoint
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._read.session import Session
from shardload._read.shard import Shard
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.restart import Restart
from shardload._types.work import Share, Slot, Target

# From the checkpoint, the size of the world and a rank.
ShareOf = Callable[[Selected, int, int], Share]
# After a step of making the group: what the other ranks must be told, and whether it is made.
Meeting = tuple[Entries, bool]


class Setup(NamedTuple):
    options: LoadOptions
    device: Device
    world_size: int
    is_borrowed: bool


class Failure(NamedTuple):
    """An error as a value, so that it reaches the caller as itself, not wrapped by Ray."""

    error: Exception


class CutOff(WorldError):
    """This worker cannot reach another. The driver finds out why."""


class Status(NamedTuple):
    is_done: bool
    # Of the whole world, and on rank 0 only.
    bytes_read: int
    total_bytes: int
    report: Report | None


@dataclass
class _Load:
    selected: Selected
    share: Share
    allocation: Allocation
    shard: Shard | None = None


@dataclass
class _Worker:
    rank: int
    setup: Setup
    device: torch.device
    # Holds the connections to the store, and the threads of the session.
    resources: ExitStack = field(default_factory=ExitStack)
    source: HeadStartSource | None = None  # until a load takes it
    load: _Load | None = None
    session: Session | None = None  # it outlives a lost peer, and so do its reads
    rendezvous: Rendezvous | None = None
    channel: Channel = field(default_factory=Channel)
    running: Future[Report] | None = None
    closing: threading.Thread | None = None

    @property
    def loaded(self) -> _Load:
        assert self.load is not None
        return self.load


_workers: dict[str, _Worker] = {}


def serve(actor: Any, step: Callable[..., Any], world_id: str, *arguments: Any) -> Any:
    try:
        if step is greet or step is drop:
            return step(world_id, *arguments)
        if (worker := _workers.get(world_id)) is None:
            raise WorldError("the actor was restarted, and has lost its tensors. Load again.")
        return step(actor, worker, *arguments)
    except (ShardloadError, Restart, FileNotFoundError, PermissionError) as error:
        return Failure(error)


def greet(world_id: str, rank: int, setup: Setup, timeout_s: float) -> Meeting:
    """Does what it can while the driver reads the manifest, with the first step of `meet`."""
    worker = _Worker(rank, setup, this_device(setup.options.location.name, setup.device))
    worker.source = _connect(worker)
    _workers[world_id] = worker
    return _rendezvous(worker).relay({}, timeout_s) if setup.world_size > 1 else {}, False


def _connect(worker: _Worker) -> HeadStartSource:
    options = worker.setup.options
    source = HeadStartSource(options.location, options.config, options.reading.checksum_keyword)
    return worker.resources.enter_context(source)


def reserve(_: Any, worker: _Worker, nbytes: int) -> None:
    if worker.source and worker.device.type == "cpu":
        worker.source.reserve(nbytes)


def prepare(
    _: Any, worker: _Worker, options: LoadOptions, selected: Selected, share_of: ShareOf
) -> None:
    manifest, size = selected.manifest, worker.setup.world_size
    if worker.load is not None:
        _end_load(worker)
        worker.load = None
    source, worker.source = worker.source or _connect(worker), None
    for file in manifest.files[:1] if manifest.store.is_local else ():
        try:
            source.stat(file.path, 0)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{file.name} exists on the driver, but rank {worker.rank} on node "
                f"{this_node().node} cannot see it. Put the checkpoint in a bucket, or on a "
                "filesystem that every node mounts at the same path."
            ) from None
    share = share_of(selected, size, worker.rank)
    checkpoint = Checkpoint(options, Channel(), source, manifest)
    allocation = checkpoint.allocate(share.demand, [worker.device] * len(share.demand.targets))
    worker.session = worker.resources.enter_context(checkpoint.session(allocation.devices))
    worker.load = _Load(selected, share, allocation)


def _rendezvous(worker: _Worker) -> Rendezvous:
    if worker.rendezvous is None:
        setup = worker.setup
        worker.rendezvous = Rendezvous(worker.rank, setup.world_size, setup.options.config)
    return worker.rendezvous


def meet(_: Any, worker: _Worker, entries: Entries, timeout_s: float) -> Meeting:
    """One step of making the group."""
    rendezvous = _rendezvous(worker)
    unsent, joined = rendezvous.relay(entries, timeout_s), rendezvous.joined
    if not joined.done():
        return unsent, False
    if isinstance(error := joined.exception(), RuntimeError):
        cause = printable(str(error)[:200])
        raise CutOff(f"rank {worker.rank} could not join the others ({cause})")
    worker.channel = joined.result()
    return unsent | rendezvous.relay({}, 0), True


def poll(_: Any, worker: _Worker, timeout_s: float) -> Status:
    """The first call in a group starts the session, in the background."""
    load, session, channel, device = worker.loaded, worker.session, worker.channel, worker.device
    assert session is not None
    worker.running = worker.running or in_thread(
        lambda: session.read(channel, load.allocation, load.selected.skipped, str(device))
    )
    if not wait([worker.running], timeout_s).done:
        return Status(False, session.progress.done, session.progress.total, None)
    error = worker.running.exception()
    if error and isinstance(worker.channel, ActorChannel) and worker.channel.is_cut_off:
        raise CutOff(str(error))
    report, total = worker.running.result(), session.progress.total
    return Status(True, total, total, None if worker.rank else report)


def leave_group(_: Any, worker: _Worker) -> None:
    """End the session's run. Its reads of this rank's own bytes go on."""
    if worker.rendezvous is not None:
        worker.rendezvous.close()
    if worker.running is not None:
        if not worker.running.done() and isinstance(worker.channel, ActorChannel):
            worker.channel.hang_up()
        wait([worker.running])
    if isinstance(worker.channel, ActorChannel):
        # Gloo's threads take tens of milliseconds to end.
        worker.closing = threading.Thread(target=worker.channel.close, name="shardload-close")
        worker.closing.start()
    worker.running, worker.rendezvous, worker.channel = None, None, Channel()


def _end_load(worker: _Worker) -> None:
    if worker.session and worker.running and not worker.running.done():
        worker.session.interrupt()
    leave_group(None, worker)
    worker.resources.close()
    worker.session = None


def hand_over(actor: Any, worker: _Worker, resolver: Resolver, report: Report) -> None:
    load = worker.loaded
    load.shard = Shard(
        load.share,
        Builder(resolver, load.share.slots, load.allocation.targets, worker.device),
        load.selected.extra(),
        rank=worker.rank,
        world_size=worker.setup.world_size,
        report=report,
        actor=actor if worker.setup.is_borrowed else None,
    )


def settle(_: Any, worker: _Worker) -> None:
    """Give back all but the tensors, now that no rank can be lost any more."""
    _end_load(worker)
    # Until now, the load could have run again, and brought some of the codes anew.
    allocation, shard = worker.loaded.allocation, worker.loaded.shard
    apply_scales(allocation.demand.items, allocation.targets)
    if shard is not None:
        allocation.commit(shard.report.checksum)


def apply(_: Any, worker: _Worker, function: Callable[[Shard | None], Any]) -> Any:
    return function(worker.loaded.shard)


def holdings(_: Any, worker: _Worker, names: list[str]) -> list[tuple[int, int, Slot, Target]]:
    """What this rank has of these tensors: which one, which of its parts, and where that lies."""
    share, tensors = worker.loaded.share, worker.loaded.selected.tensors
    return [
        (tensor, number, slot, share.demand.targets[slot.target])
        for tensor, name in enumerate(names)
        for number, part in enumerate(tensors[name].parts)
        if (slot := share.slots.get(part))
    ]


def copy_out(_: Any, worker: _Worker, spans: list[tuple[int, int, int]]) -> list[numpy.ndarray]:
    """Raw bytes, because Ray's object store loses ties and refuses some dtypes."""
    targets = worker.loaded.allocation.targets
    return [
        tensor_over(targets[index].untyped_storage(), torch.uint8, (stop - at,), at).cpu().numpy()
        for index, at, stop in spans
    ]


def drop(world_id: str, _greeting: object) -> None:
    if worker := _workers.pop(world_id, None):
        _end_load(worker)
        if worker.closing:
            worker.closing.join()

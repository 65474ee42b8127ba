"""A load on Ray actors. The driver plans and validates; no tensor bytes pass through it."""

import contextlib
import enum
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ray
from ray import exceptions

from shardload._base.errors import WorldError
from shardload._distributed.devices import Device, check_device
from shardload._engine.allocation import CacheUse, unfilled
from shardload._engine.coordinator import Coordinator
from shardload._engine.job import Job
from shardload._engine.progress import Progress
from shardload._engine.report import Report
from shardload._planning.selection import Selected
from shardload._ray import internals, worker
from shardload._ray.actors import actors_for
from shardload._ray.worker import Failure, Setup
from shardload._rebuild.resolver import Resolver
from shardload._types.work import NodeInfo, Outcome, Share

log = logging.getLogger("shardload")

# Most of these are not subclasses of RayActorError.
_LOSSES = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.ObjectLostError,
    exceptions.ActorUnschedulableError,
    exceptions.ActorPlacementGroupRemoved,
)
_DROP_TIMEOUT_S = 10.0


class _Stage(enum.IntEnum):
    NEW = enum.auto()
    GREETED = enum.auto()
    PREPARED = enum.auto()
    READING = enum.auto()
    READ = enum.auto()
    HANDED_OVER = enum.auto()


class RayWorld:
    """Starts the actors without waiting for them. Always `close` it."""

    def __init__(self, job: Job, world: int | Sequence[Any], device: Device) -> None:
        if job.location.handle is not None:
            raise ValueError("workers cannot read an open file; pass its path or URI")
        check_device(device)
        self._job, self._id = job, uuid.uuid4().hex
        self._actors = actors_for(world, job.config, device, job.cache)
        size = self.size = len(self._actors.handles)
        borrowed = not self._actors.are_ours
        self._setup = Setup(job.location, job.config, device, job.reading.checksum, size, borrowed)
        self._stages = [_Stage.NEW] * size
        self._calls: dict[Any, tuple[int, float]] = {}  # to the rank, and the deadline
        self._nodes: dict[int, NodeInfo] = {}
        self._filled: dict[int, tuple[set[int], set[str]]] = {}
        self._bytes_read = [0] * size
        self._coordinator: Coordinator | None = None
        self._progress = Progress(False, 0)
        # Often enough for a progress bar, while the driver gets about 1,000 replies a second.
        self._poll_s = max(0.1, size / 1000)
        try:
            for rank in range(size):
                self._issue(rank)
        except BaseException:
            self._actors.release()
            raise

    def load(self, selected: Selected, shares: list[Share], resolver: Resolver | None) -> Report:
        """With no `resolver`, nothing is built."""
        job, manifest = self._job, selected.manifest
        self._manifest, self._shares = manifest, shares
        self._actors.wait_until_placed()
        self._advance(_Stage.PREPARED)
        demands = [unfilled(s.demand, self._filled[rank][0]) for rank, s in enumerate(shares)]
        nodes = [self._nodes[rank] for rank in range(self.size)]
        coordinator = Coordinator(job, manifest, demands, selected.skipped, nodes, exchanges=False)
        self._coordinator = coordinator
        inherited = {status for _, statuses in self._filled.values() for status in statuses}
        with Progress(job.progress, coordinator.total_bytes) as self._progress:
            while True:
                self._advance(_Stage.READ)
                if coordinator.plan_repairs():
                    self._stages = [_Stage.PREPARED] * self.size
                    continue
                report = coordinator.report(inherited)
                if resolver is None:
                    return report
                self._handover = ray.put(resolver), ray.put(selected.extra()), ray.put(report)
                self._stages = [_Stage.READ] * self.size
                if self._advance(_Stage.HANDED_OVER):
                    return report

    def _advance(self, goal: _Stage) -> bool:
        """Bring every rank to `goal`. False if a replacement's bytes must be validated first."""
        limit, waiting = goal, {rank for rank, _ in self._calls.values()}
        for rank, stage in enumerate(self._stages):
            if stage < goal and rank not in waiting:
                self._issue(rank)
        while self._calls:
            ready = ray.wait(list(self._calls), timeout=0.5)[0]
            if len(self._calls) > 1:
                ready = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)[0]
            now = time.monotonic()
            overdue = [] if ready else [c for c, (_, due) in self._calls.items() if due < now]
            for call in ready or overdue:
                rank, _ = self._calls.pop(call)
                try:
                    self._take(rank, _value_of(call))
                except exceptions.RayError as error:
                    self._actors.raise_if_not_installed(rank, error)
                    if not isinstance(error, (*_LOSSES, exceptions.GetTimeoutError)):
                        raise
                    self._replace(rank, error)
                    limit = min(limit, _Stage.READ)
                if self._stages[rank] < limit:
                    self._issue(rank)
            self._progress.update(sum(self._bytes_read))
        return limit == goal

    def _issue(self, rank: int) -> None:
        stage = self._stages[rank]
        if stage == _Stage.NEW:
            call = self.call(rank, worker.greet, rank, self._setup)
        elif stage == _Stage.GREETED:
            call = self.call(rank, worker.prepare, *self._preparations(rank))
        elif stage == _Stage.READ:
            call = self.call(rank, worker.hand_over, *self._handover)
        else:
            assert self._coordinator is not None
            part = self._coordinator.parts[rank] if stage == _Stage.PREPARED else None
            call = self.call(rank, worker.read, part, self._poll_s)
        self._calls[call] = rank, time.monotonic() + self._job.config.worker_timeout_s

    def _preparations(self, rank: int) -> tuple[Share, CacheUse | None, list[str]]:
        share, manifest = self._shares[rank], self._manifest
        if use := self._job.cache_use(manifest):
            records = {item.record: manifest.records[item.record] for item in share.demand.items}
            use = use._replace(records=records)
        return share, use, [manifest.files[0].path] if manifest.is_local else []

    def _take(self, rank: int, value: Any) -> None:
        stage = self._stages[rank]
        if stage == _Stage.NEW:
            self._nodes[rank] = value
            if self._coordinator:
                self._coordinator.nodes[rank] = value
        elif stage == _Stage.GREETED:
            self._filled[rank] = value
        elif isinstance(value, Outcome) and self._coordinator:
            self._coordinator.accept(rank, value)
            self._bytes_read[rank] = max(self._bytes_read[rank], value.bytes_read)
            stage = _Stage.READING
        elif stage != _Stage.READ:
            self._bytes_read[rank] = max(self._bytes_read[rank], value)
            stage = _Stage.PREPARED
        self._stages[rank] = _Stage(stage + 1)

    def _replace(self, rank: int, error: Exception) -> None:
        cause = type(error).__name__
        if isinstance(error, exceptions.GetTimeoutError):
            cause = f"no answer in worker_timeout_s={self._job.config.worker_timeout_s:g}"
        try:
            self._actors.replace(rank, cause)
        except WorldError as failure:
            raise WorldError(f"{self._job.location.name}: {failure}") from None
        log.warning("%s: rank %d was lost (%s); replacing it", self._job.location.name, rank, cause)
        self._stages[rank] = _Stage.NEW
        if self._coordinator:
            self._coordinator.start_over(rank)

    def call(self, rank: int, step: Callable[..., Any], *arguments: Any) -> Any:
        actor = self._actors.handles[rank]
        return internals.call_in(actor, worker.serve, step, self._id, *arguments)

    def results(self, calls: Iterable[tuple[int, Any]]) -> list[Any]:
        """For (rank, call) pairs made after the load. The first error ends the wait."""
        ranks = {call: rank for rank, call in calls}
        pending, values = list(ranks), {}
        while pending:
            [call], pending = ray.wait(pending)
            try:
                values[call] = _value_of(call, timeout_s=None)
            except _LOSSES as error:
                raise WorldError(
                    f"{self._job.location.name}: rank {ranks[call]} was lost, and its tensors with "
                    f"it ({type(error).__name__}). Load the checkpoint again."
                ) from None
        return [values[call] for call in ranks]

    def close(self) -> None:
        if not self._actors.are_ours and ray.is_initialized():
            calls = [self.call(rank, worker.drop) for rank in range(self.size)]
            with contextlib.suppress(exceptions.RayError):
                ray.wait(calls, num_returns=len(calls), timeout=_DROP_TIMEOUT_S)
        self._actors.release()


def _value_of(call: Any, timeout_s: float | None = 0) -> Any:
    value = ray.get(call, timeout=timeout_s)
    if isinstance(value, Failure):
        raise value.error
    return value

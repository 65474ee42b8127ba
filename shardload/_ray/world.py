"""Ray's part in a load: start the actors, give them a group, and replace one that is lost."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray import exceptions

from shardload._base.errors import ShardloadError, WorldError
from shardload._distributed.devices import Device, check_device
from shardload._planning.selection import Selected
from shardload._ray import internals, worker
from shardload._ray.actors import actors_for
from shardload._ray.worker import CutOff, Failure, Setup, ShareOf
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.progress import Progress
from shardload._read.report import Report
from shardload._rebuild.resolver import Resolver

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


class _Lost(Exception):
    def __init__(self, rank: int, cause: str) -> None:
        self.rank, self.cause = rank, cause


class RayWorld:
    """Starts the actors without waiting for them. Always `close` it."""

    def __init__(self, options: LoadOptions, world: int | Sequence[Any], device: Device) -> None:
        if options.location.handle is not None:
            raise ValueError("workers cannot read an open file; pass its path or URI")
        check_device(device)
        self._name, self._config, self._id = options.location.name, options.config, uuid.uuid4().hex
        self._actors = actors_for(world, options.config, device, options.cache)
        size = self.size = len(self._actors.handles)
        self._setup = Setup(_portable(options), device, size, not self._actors.are_ours)
        # Often enough for a progress bar, while the driver gets about 1,000 replies a second.
        self._poll_s = max(0.1, size / 1000)
        try:
            self._greetings = {rank: self._greet(rank) for rank in range(size)}
            self._meetings = dict(self._greetings)  # the calls of the group's latest step
        except BaseException:
            self._actors.release()
            raise

    def _greet(self, rank: int) -> Any:
        return self.call(rank, worker.greet, rank, self._setup, self._poll_s)

    def reserve(self, nbytes: int) -> None:
        """Have each worker get its share of this much memory ready, and go on with the group.

        Nobody waits for either.
        """
        self._call_all(worker.reserve, nbytes // self.size)
        calls = list(self._meetings.values())
        if calls and not ray.wait(calls, num_returns=len(calls), timeout=0)[1]:
            # `load` awaits the same calls, and deals with their errors.
            with contextlib.suppress(_Lost, ShardloadError, OSError, exceptions.RayError):
                self._meet()

    def load(
        self,
        checkpoint: Checkpoint,
        selected: Selected,
        share_of: ShareOf,
        resolver: Resolver | None,
    ) -> Report:
        """Each rank finds its own share. With no `resolver`, nothing is built."""
        self._actors.wait_until_placed()
        options = checkpoint.options
        orders = _portable(options), ray.put(selected), share_of
        unprepared, replaced = set(range(self.size)), 0
        earlier_retries = checkpoint.take_retries()
        with Progress(options.progress) as progress:
            while True:
                try:
                    self._prepare(unprepared, orders)
                    report = self._run(progress)
                    seconds = time.perf_counter() - options.began
                    retries = report.retries + replaced + earlier_retries
                    report = replace(report, retries=retries, seconds=seconds)
                    if resolver is not None:
                        self._ask_all(worker.hand_over, ray.put(resolver), ray.put(report))
                    break
                except (_Lost, CutOff) as trouble:
                    lost = self._recover(trouble)
                    unprepared, replaced = unprepared | set(lost), replaced + len(lost)
        self.results(self._call_all(worker.settle).items())
        checkpoint.source.publish()  # the manifest's bytes, which the workers have confirmed
        return report

    def _prepare(self, ranks: set[int], orders: tuple[Any, ...]) -> None:
        self._await(self._greetings)
        self._await({rank: self.call(rank, worker.prepare, *orders) for rank in ranks})
        ranks.clear()

    def _meet(self) -> bool:
        """Whether the latest step has made the group. If not, starts the next."""
        replies = self._await(self._meetings).values()
        entries = {key: value for unsent, _ in replies for key, value in unsent.items()}
        if self.size == 1 or (replies and not entries and all(joined for _, joined in replies)):
            return True
        self._meetings = self._call_all(worker.meet, ray.put(entries), self._poll_s)
        return False

    def _run(self, progress: Progress) -> Report:
        while not self._meet():
            pass
        self._meetings = {}  # a later run needs a new group
        while True:
            statuses = self._ask_all(worker.poll, self._poll_s)
            progress.total = statuses[0].total_bytes
            progress.update(statuses[0].bytes_read)
            if all(status.is_done for status in statuses.values()):
                return statuses[0].report

    def _recover(self, trouble: _Lost | CutOff) -> list[int]:
        """Break up the group, and replace the ranks that are gone. Returns those."""
        lost: list[int] = []
        self._meetings = {}
        if isinstance(trouble, _Lost):
            lost.append(self._replace(trouble))
        while True:
            try:
                self._await(self._greetings)
                self._ask_all(worker.leave_group)
                break
            except _Lost as another:
                lost.append(self._replace(another))
        if not lost:
            raise WorldError(
                f"{self._name}: {trouble}, although every worker is alive. Let the nodes reach "
                "each other on any TCP port, name their network in GLOO_SOCKET_IFNAME, or raise "
                "Config.world_timeout_s."
            ) from None
        return lost

    def _replace(self, lost: _Lost) -> int:
        try:
            self._actors.replace(lost.rank, lost.cause)
        except WorldError as failure:
            raise WorldError(f"{self._name}: {failure}") from None
        log.warning("%s: rank %d was lost (%s); replacing it", self._name, lost.rank, lost.cause)
        self._greetings[lost.rank] = self._greet(lost.rank)
        return lost.rank

    def _call_all(self, step: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        return {rank: self.call(rank, step, *arguments) for rank in range(self.size)}

    def _ask_all(self, step: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        return self._await(self._call_all(step, *arguments))

    def _await(self, calls: dict[int, Any], *, is_loading: bool = True) -> dict[int, Any]:
        """The results by rank. The first error or loss ends the wait."""
        timeout_s, values = self._config.worker_timeout_s, {}
        ranks, deadline = {call: rank for rank, call in calls.items()}, time.monotonic() + timeout_s
        while ranks:
            ready = ray.wait(list(ranks), num_returns=len(ranks), timeout=0.5)[0]
            if is_loading and not ready and time.monotonic() > deadline:
                raise _Lost(min(ranks.values()), f"no answer in worker_timeout_s={timeout_s:g}")
            for call in ready:
                rank = ranks.pop(call)
                try:
                    values[rank] = ray.get(call)
                except exceptions.RayError as error:
                    if is_loading:
                        self._actors.raise_if_not_installed(rank, error)
                    if not isinstance(error, _LOSSES):
                        raise
                    raise _Lost(rank, type(error).__name__) from None
                if isinstance(values[rank], Failure):
                    raise values[rank].error
        return values

    def call(self, rank: int, step: Callable[..., Any], *arguments: Any) -> Any:
        actor = self._actors.handles[rank]
        return internals.call_in(actor, worker.serve, step, self._id, *arguments)

    def results(self, calls: Iterable[tuple[int, Any]]) -> list[Any]:
        """For (rank, call) pairs made after the load, one for each rank at most."""
        by_rank = dict(calls)
        try:
            values = self._await(by_rank, is_loading=False)
        except _Lost as lost:
            raise WorldError(
                f"{self._name}: rank {lost.rank} was lost, and its tensors with it "
                f"({lost.cause}). Load the checkpoint again."
            ) from None
        return [values[rank] for rank in by_rank]

    def close(self) -> None:
        if not self._actors.are_ours and ray.is_initialized():
            # An actor with several threads could otherwise drop the load before it has begun it.
            calls = [self.call(rank, worker.drop, after) for rank, after in self._greetings.items()]
            with contextlib.suppress(exceptions.RayError):
                ray.wait(calls, num_returns=len(calls), timeout=_DROP_TIMEOUT_S)
        self._actors.release()


def _portable(options: LoadOptions) -> LoadOptions:
    return replace(options, progress=False)

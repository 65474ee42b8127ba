"""A load by a team: rank 0 plans and validates, and every rank reads."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._distributed.node import this_node
from shardload._engine.allocation import Allocation
from shardload._engine.coordinator import Coordinator
from shardload._engine.exchange import Exchange
from shardload._engine.job import Job
from shardload._engine.passes import Pass
from shardload._engine.progress import Progress
from shardload._engine.report import Report, as_outcome
from shardload._storage.source import Source
from shardload._types.manifest import Manifest
from shardload._types.work import Demand, NodeInfo, Outcome, Part


class _Ask(NamedTuple):
    demand: Demand
    skipped: frozenset[int]
    node: NodeInfo
    statuses: set[str]
    earlier: Sequence[Report]


def shared_manifest(channel: Channel, job: Job) -> Manifest:
    """Read once, by rank 0."""
    names = channel.gather(job.location.name)

    def read() -> Manifest:
        for rank, name in enumerate(names):
            if name != names[0]:
                raise MismatchError(
                    f"rank 0 loads {quoted(names[0])}, but rank {rank} loads {quoted(name)}. All "
                    "ranks of a group load one checkpoint; for one each, pass each its own group."
                )
        return job.read_manifest()

    return channel.from_leader(read)


def fill(
    channel: Channel,
    job: Job,
    manifest: Manifest,
    allocation: Allocation,
    skipped: Collection[int],
    device: str,
    earlier: Sequence[Report] = (),
) -> Report:
    """Read into the intake's targets. Returns once all ranks' bytes have passed validation.

    `earlier` accounts for what this rank has already read on its own.
    """
    statuses = allocation.statuses | {report.checksum for report in earlier}
    asks = channel.gather(
        _Ask(allocation.demand, frozenset(skipped), this_node(), statuses, earlier)
    )
    with ExitStack() as stack:
        source = channel.together(lambda: stack.enter_context(Source(job.location, job.config)))
        leader = channel.together(lambda: _Leader(job, manifest, asks, stack) if asks else None)
        orders: Sequence[Part | Report] = leader.coordinator.parts if leader else []
        while isinstance(order := channel.scatter(orders), Part):
            outcomes = channel.gather(_run(channel, job, source, allocation, order, leader, device))
            orders = channel.together(lambda: leader.next(outcomes) if leader else [])  # noqa: B023
    allocation.commit(order.checksum)
    return order


class _Leader:
    def __init__(self, job: Job, manifest: Manifest, asks: list[_Ask], stack: ExitStack) -> None:
        demands, skips, nodes, statuses, earlier = zip(*asks, strict=True)
        skipped = frozenset.intersection(*skips)
        self.coordinator = Coordinator(job, manifest, demands, skipped, nodes, exchanges=True)
        for rank, reports in enumerate(earlier):
            self.coordinator.outcomes[rank] += map(as_outcome, reports)
        self._statuses = set().union(*statuses)
        self.progress = stack.enter_context(Progress(job.progress, self.coordinator.total_bytes))

    def next(self, outcomes: list[Outcome]) -> list[Part] | list[Report]:
        for rank, outcome in enumerate(outcomes):
            self.coordinator.accept(rank, outcome)
        if self.coordinator.plan_repairs():
            return self.coordinator.parts
        return [self.coordinator.report(self._statuses)] * len(outcomes)


def _run(
    channel: Channel,
    job: Job,
    source: Source,
    allocation: Allocation,
    part: Part,
    leader: _Leader | None,
    device: str,
) -> Outcome:
    show = leader.progress.update if leader else lambda _: None
    with ExitStack() as stack:

        def prepare() -> tuple[Pass, Exchange]:
            work = Pass(source, allocation.destinations, part, checksum=job.reading.checksum)
            return stack.enter_context(closing(work)), Exchange(channel, work, show)

        work, exchange = channel.together(prepare)
        exchange.run()
        return channel.together(lambda: work.finish(device))

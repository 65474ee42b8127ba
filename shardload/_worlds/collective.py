"""A load by a team: rank 0 plans and validates, and every rank reads."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._execution.intake import Intake
from shardload._execution.passes import Pass
from shardload._sources.source import Source
from shardload._types.manifest import Manifest
from shardload._types.work import Demand, Outcome, Part, Seat
from shardload._validation.report import Report, as_outcome
from shardload._worlds.coordinator import Coordinator
from shardload._worlds.exchange import Exchange
from shardload._worlds.job import Job
from shardload._worlds.progress import Progress
from shardload._worlds.seat import this_seat
from shardload._worlds.team import Team


class _Ask(NamedTuple):
    demand: Demand
    skipped: frozenset[int]
    seat: Seat
    statuses: set[str]
    earlier: Sequence[Report]


def shared_manifest(team: Team, job: Job) -> Manifest:
    """Read once, by rank 0."""
    names = team.gather(job.location.name)

    def read() -> Manifest:
        for rank, name in enumerate(names):
            if name != names[0]:
                raise MismatchError(
                    f"rank 0 loads {quoted(names[0])}, but rank {rank} loads {quoted(name)}. All "
                    "ranks of a group load one checkpoint; for one each, pass each its own group."
                )
        return job.read_manifest()

    return team.from_leader(read)


def fill(
    team: Team,
    job: Job,
    manifest: Manifest,
    intake: Intake,
    skipped: Collection[int],
    device: str,
    earlier: Sequence[Report] = (),
) -> Report:
    """Read into the intake's targets. Returns once all ranks' bytes have passed validation.

    `earlier` accounts for what this rank has already read on its own.
    """
    statuses = intake.statuses | {report.checksum for report in earlier}
    asks = team.gather(_Ask(intake.demand, frozenset(skipped), this_seat(), statuses, earlier))
    with ExitStack() as stack:
        source = team.together(lambda: stack.enter_context(Source(job.location, job.config)))
        leader = team.together(lambda: _Leader(job, manifest, asks, stack) if asks else None)
        orders: Sequence[Part | Report] = leader.coordinator.parts if leader else []
        while isinstance(order := team.scatter(orders), Part):
            outcomes = team.gather(_run(team, job, source, intake, order, leader, device))
            orders = team.together(lambda: leader.next(outcomes) if leader else [])  # noqa: B023
    intake.commit(order.checksum)
    return order


class _Leader:
    def __init__(self, job: Job, manifest: Manifest, asks: list[_Ask], stack: ExitStack) -> None:
        demands, skips, seats, statuses, earlier = zip(*asks, strict=True)
        skipped = frozenset.intersection(*skips)
        self.coordinator = Coordinator(job, manifest, demands, skipped, seats, exchanges=True)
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
    team: Team,
    job: Job,
    source: Source,
    intake: Intake,
    part: Part,
    leader: _Leader | None,
    device: str,
) -> Outcome:
    show = leader.progress.update if leader else lambda _: None
    with ExitStack() as stack:

        def prepare() -> tuple[Pass, Exchange]:
            work = Pass(source, intake.landing, part, checksum=job.reading.checksum)
            return stack.enter_context(closing(work)), Exchange(team, work, show)

        work, exchange = team.together(prepare)
        exchange.run()
        return team.together(lambda: work.finish(device))

"""Hands out parts, and judges what comes back. One for each load, whatever the world."""

import logging
import time
from collections.abc import Collection, Sequence

from shardload._base.pausing import gc_paused
from shardload._engine.job import Job
from shardload._engine.ledger import Ledger
from shardload._engine.report import Report, make_report, overall
from shardload._planning.schedule import Schedule
from shardload._storage.store import changed
from shardload._types.manifest import Manifest
from shardload._types.work import Chunk, Demand, NodeInfo, Outcome, Part

log = logging.getLogger("shardload")


class Coordinator:
    """Run `parts`, `accept` each outcome, and repeat while `plan_repairs` finds more to do."""

    @gc_paused()  # across the schedule and the ledger, not only within each step
    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        demands: Sequence[Demand],
        skipped: Collection[int],
        nodes: Sequence[NodeInfo],
        *,
        exchanges: bool,
    ) -> None:
        self._job, self._manifest, self.nodes = job, manifest, list(nodes)
        self._schedule = Schedule(
            manifest, demands, skipped, nodes, job.config, exchanges=exchanges
        )
        records, chunks = self._schedule.records, self._schedule.chunks
        self._ledger = Ledger(manifest, records, chunks, skipped, checksum=job.reading.checksum)
        self.parts: list[Part] = self._schedule.parts(chunks)
        self.total_bytes = sum(chunk.stop - chunk.start for chunk in chunks)
        self.outcomes: list[list[Outcome]] = [[] for _ in nodes]
        self._repairs, self._retries = 0, manifest.retries
        log.debug("%s: reading %d bytes on %d ranks", manifest.uri, self.total_bytes, len(nodes))

    def accept(self, rank: int, outcome: Outcome) -> None:
        planned = (chunk for read in self.parts[rank].all_reads for chunk in read.chunks)
        self._ledger.enter(rank, planned, outcome.receipts)
        self.outcomes[rank].append(outcome)

    def start_over(self, rank: int) -> None:
        """The rank was replaced, and must read all of its share again."""
        self._ledger.forget(rank)
        own = (chunk for chunk in self._schedule.chunks if chunk.rank == rank)
        self.parts[rank] = self._schedule.parts(own)[rank]
        self._retries += 1

    def plan_repairs(self) -> bool:
        """False once everything has passed. Raises if it never will."""
        ledger, budget = self._ledger, self._job.config.retries
        suspects = ledger.suspects()
        if ledger.damage and not suspects and not self._manifest.is_local:
            suspects = self._reread_directory()
        if not suspects:
            if ledger.damage:
                raise ledger.corruption()
            return False
        if self._repairs == budget:
            raise ledger.unsteady(suspects[0], budget + 1)
        self._repairs += 1
        log.info("%s: %d chunks failed their check", self._manifest.uri, len(suspects))
        self.parts = self._schedule.parts(suspects, self._repairs)
        self._retries += sum(len(part.all_reads) for part in self.parts)
        return True

    def _reread_directory(self) -> list[Chunk]:
        """A zip's directory has no checksum, so the saved CRC itself may have arrived damaged."""
        fresh, records = (
            self._job.read_manifest(skew=32 + 2 * self._repairs),
            self._schedule.records,
        )
        if fresh.files != self._manifest.files:
            raise changed(self._manifest.files[0])
        for index in list(self._ledger.damage):
            old, new = records[index], fresh.records[index]
            if new != old and (new.offset, new.nbytes) == (old.offset, old.nbytes):
                records[index] = new
                self._ledger.reopen(index)
        return self._ledger.suspects()

    def report(self, other_statuses: Collection[str]) -> Report:
        """`other_statuses` covers tensors that were not read now."""
        report = make_report(
            self._manifest.uri,
            overall({*self._ledger.statuses(), *other_statuses}),
            [node.node for node in self.nodes],
            self.outcomes,
            other_retries=self._retries,
            seconds=time.perf_counter() - self._job.began,
            unchecked=self._manifest.unchecked,
        )
        log.info("%r", report)
        return report

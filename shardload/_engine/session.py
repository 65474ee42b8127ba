"""One rank's side of a load. Every rank runs the same steps: plan, read, exchange, validate."""

import heapq
import logging
import statistics
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

import numpy
import torch

from shardload._distributed.channel import MEETING_S, Channel
from shardload._distributed.node import this_node
from shardload._engine.blame import Blame
from shardload._engine.destinations import Destinations
from shardload._engine.exchange import Exchange
from shardload._engine.findings import Findings
from shardload._engine.job import Job
from shardload._engine.ledger import Digest, Ledger
from shardload._engine.object_ledger import ObjectLedger
from shardload._engine.pipeline import Arrival, Pipeline
from shardload._engine.progress import Progress
from shardload._engine.reader import Origin
from shardload._engine.report import RankReport, Report, make_report, overall, total_of
from shardload._engine.scanning import Scan, Scanned
from shardload._planning import tuning
from shardload._planning.census import Census, RecordTable
from shardload._planning.division import Division
from shardload._planning.ranges import Ranges, merged, ranges_of
from shardload._planning.requests import RequestPlanner, Requests
from shardload._storage.source import Interrupted
from shardload._storage.store import changed
from shardload._types.checksum import OWN_CRCS, StoredChecksum
from shardload._types.manifest import Manifest, Record
from shardload._types.work import NOWHERE, ReadItem, ReadTrace

log = logging.getLogger("shardload")
T = TypeVar("T")

# Every rank gets the report, so it must not grow with the reads of all of them.
_MOST_TRACES = 65_536


@dataclass
class Transfer:
    """Bytes on their way into some targets."""

    requests: Requests
    destinations: Destinations
    exchange: Exchange | None
    ledger: Ledger
    scope: Sequence[int] | None
    arrivals: list[Arrival]  # of the direct reads of the latest pass
    repairs: int = 0


class Session(ExitStack):
    """Every rank makes each call, inside `with`, and inside the channel's `sharing_errors`."""

    def __init__(self, job: Job, manifest: Manifest, devices: Iterable[torch.device]) -> None:
        super().__init__()
        self._job, self._manifest, self._devices = job, manifest, set(devices)
        self._node = this_node()
        self._records = list(manifest.records)
        self._pipeline: Pipeline | None = None
        self._exchange_s, self._began = 0.0, time.perf_counter()
        self._is_interrupted = False
        self._unfinished: Transfer | None = None
        self._cut_short: Transfer | None = None
        self.findings = Findings()
        self.progress = Progress(False)

    def join(self, channel: Channel) -> None:
        """Call first. If a rank is replaced, call again with a new channel, and start anew."""
        job, manifest, self._channel = self._job, self._manifest, channel
        self._blame = Blame(manifest, self._records, channel.rank)
        self._objects = ObjectLedger(channel, job, manifest, self._blame, self._scan)
        nodes = channel.broadcast(channel.gather(self._node))
        if self._pipeline is not None:
            self._cut_short = self._unfinished
            return
        source = self._source = job.source or self.enter_context(job.connect())
        self._before = source.bytes_read, source.requests, source.retries
        self.progress = self.enter_context(Progress(job.progress if channel.rank == 0 else False))
        self._neighbours = sum(node.node == self._node.node for node in nodes)
        # Sizes ignore what was measured, so that the requests are the same on every run.
        self._planner = RequestPlanner(manifest, job.config, self._threads(tuning.Conditions()))
        is_cached = source.store.is_cached(max(manifest.files, key=lambda file: file.size))
        self._conditions = tuning.Conditions(manifest.latency_s, is_cached)
        origin = Origin(
            source, manifest.files, self._records, job.reading.checksum, self._objects.checks
        )
        self._pipeline = Pipeline(origin, self._devices, self._threads(self._conditions))
        self.callback(self._pipeline.close)

    def _threads(self, found: tuning.Conditions) -> int:
        cores, config = self._node.cores, self._job.config
        return tuning.concurrency(self._manifest, cores, self._neighbours, config, found)

    def interrupt(self) -> None:
        """From another thread: make the call that is waiting for reads raise."""
        self._is_interrupted = True

    def start(
        self,
        items: Sequence[ReadItem],
        destinations: Destinations,
        skipped: Collection[int],
        *,
        scope: Sequence[int] | None = None,
        in_flight: int | None = None,
        edges: Mapping[int, Sequence[int]] | None = None,
        expected: Mapping[int, Digest] | None = None,
    ) -> Transfer:
        """Plan this rank's reads, and begin them.

        Args:
            items: What this rank wants.
            destinations: Where that goes.
            skipped: Records of which this rank needs only what it wants.
            scope: All records that any rank wants, in order, if those are few.
            in_flight: The bytes read at a time, if other transfers run beside this one.
            edges: By record, offsets that no receipt may reach across.
            expected: By record, the digest of the part that is read.
        """
        channel, pipeline, exchange = self._channel, self._pipeline, None
        assert pipeline is not None
        items = self._objects.want(items)
        if self._job.reading.required:  # a record's own CRC takes all of it
            skipped = {i for i in skipped if self._records[i].crc is None or i in (expected or ())}
        ranges = ranges_of(items)
        division = self._divide(wanted := merged(ranges), skipped, scope)
        stripes, asked = division.stripes, ranges[:0]
        if stripes.windows:
            striped = [
                w for w in compress(items, division.is_striped(ranges)) if w.target != NOWHERE
            ]
            name = self._manifest.uri
            exchange = Exchange(name, channel, pipeline, stripes, striped, destinations)
            asked = exchange.asked
        stripe_of, to_read = stripes.to_read(asked)
        own = stripe_of % channel.size == channel.rank
        direct = division.direct(wanted)
        requests = self._planner.plan(direct, stripes, stripe_of[own], to_read[own], in_flight)
        if edges:
            requests = requests.with_edges(edges)
        if requests.direct and in_flight is None:
            mean = statistics.fmean(read.stop - read.start for read in requests.direct)
            pipeline.widen(self._threads(self._conditions._replace(mean_request=mean)))
        pipeline.placer.follow_caller()
        if exchange:
            exchange.begin(requests.windows)
        arrivals = self._read_directly(requests, destinations)
        ledger = Ledger(
            channel,
            self._blame,
            self._records,
            requests.chunks,
            crossing=division.crossing,
            partial=division.partial,
            expected=expected or {},
            checksum=self._job.reading.checksum,
        )
        self._unfinished = Transfer(requests, destinations, exchange, ledger, scope, arrivals)
        return self._unfinished

    def _read_directly(self, requests: Requests, destinations: Destinations) -> list[Arrival]:
        assert self._pipeline is not None
        if old := self._cut_short:  # its reads have gone on, and need not be made again
            self._cut_short = None
            if not old.repairs and old.requests.direct == requests.direct:
                return old.arrivals
            wait(old.arrivals)
        return [self._pipeline.submit(read, destinations) for read in requests.direct]

    def _divide(
        self, wanted: Ranges, skipped: Collection[int], scope: Sequence[int] | None
    ) -> Division:
        channel, config = self._channel, self._job.config
        table = RecordTable(self._manifest, scope)
        sums, maxima = Census.of_ranks(table, [wanted], skipped, channel.size, config)
        # The rank with the least staging decides, since stripes are the same for all.
        most = channel.maximum(numpy.append(maxima, -config.staging_bytes))
        census = Census(channel.sum(sums), most[:-1].reshape(maxima.shape))
        return Division(table, census, channel.size, int(-most[-1]))

    def finish(self, transfer: Transfer, *, is_last: bool = True) -> None:
        """Returns once all ranks' bytes have landed and passed validation.

        A store's checksum is checked by the transfer that completes what it covers.
        """
        channel, ledger, requests = self._channel, transfer.ledger, transfer.requests
        self._complete(transfer, requests, exchanges=True)
        while True:
            suspects = ledger.suspects()
            if suspects and transfer.repairs >= self._job.config.retries:
                raise self._blame.unsteady(suspects[0], transfer.repairs + 1)
            again = self._planner.again(requests, suspects, transfer.repairs + 1)
            counts = numpy.array([len(suspects), len(again.windows), len(ledger.damage)])
            doubted, exchanges, damaged = channel.sum(counts).tolist()
            if doubted:
                log.info("%s: %d chunks failed their check", self._manifest.uri, doubted)
                self._repeat(transfer, again, exchanges=bool(exchanges))
            elif damaged:
                self._correct_directory(transfer)
            elif not self._repair_objects(transfer, is_last=is_last):
                break
        self._unfinished = None
        self.findings.statuses |= ledger.statuses
        if "verified" in ledger.statuses:
            self.findings.add_verified(OWN_CRCS)
        self._exchange_s += transfer.exchange.seconds if transfer.exchange else 0.0

    def _repair_objects(self, transfer: Transfer, *, is_last: bool) -> bool:
        """Whether a store's checksum had any rank read something again."""
        attempt = transfer.repairs + 1
        suspects = self._objects.suspects(transfer.ledger, transfer.scope, attempt, is_last=is_last)
        if suspects is None:
            return False
        log.info("%s: the store's checksum does not match; reading again", self._manifest.uri)
        again = self._planner.again(transfer.requests, suspects, attempt)
        [exchanges] = self._channel.sum(numpy.array([len(again.windows)])).tolist()
        self._repeat(transfer, again, exchanges=bool(exchanges))
        return True

    def _scan(self, scans: list[tuple[Scan, StoredChecksum]]) -> list[Scanned]:
        assert self._pipeline is not None
        self._source.count(retries=sum(bool(scan.skew) for scan, _ in scans))
        nbytes = sum(scan.nbytes for scan, _ in scans if not scan.skew)
        self.progress.total += int(self._channel.sum(numpy.array([nbytes]))[0])
        scanned = self._wait_for([self._pipeline.scan(scans)])
        for index in {scan.file for scan, _ in scans}:
            self._source.confirm(self._manifest.files[index])
        return scanned

    def _complete(self, transfer: Transfer, requests: Requests, *, exchanges: bool) -> None:
        exchange = transfer.exchange if exchanges else None
        receipts = exchange.finish(self._wait_for) if exchange else []
        receipts += self._wait_for(transfer.arrivals)
        for index in {read.file for read in requests.all}:
            self._source.confirm(self._manifest.files[index])
        transfer.ledger.enter(requests.chunks, receipts)

    def _repeat(self, transfer: Transfer, requests: Requests, *, exchanges: bool) -> None:
        transfer.repairs += 1
        self._source.count(retries=len(requests.all))
        if transfer.exchange and exchanges:
            transfer.exchange.narrow(requests.windows)
            transfer.exchange.begin(requests.windows)
        transfer.arrivals = self._read_directly(requests, transfer.destinations)
        self._complete(transfer, requests, exchanges=exchanges)

    def _wait_for(self, arrivals: list[Future[list[T]]]) -> list[T]:
        pending = set(arrivals)
        while True:
            if self._is_interrupted:
                raise Interrupted
            done, pending = wait(pending, MEETING_S, FIRST_EXCEPTION)
            for arrival in done:
                arrival.result()
            nbytes = self._source.bytes_read - self._before[0]
            tally = self._channel.vote(busy=bool(pending), nbytes=nbytes)
            self.progress.update(tally.nbytes)
            if not tally.busy:
                return [receipt for arrival in arrivals for receipt in arrival.result()]

    def _correct_directory(self, transfer: Transfer) -> None:
        """A zip's directory has no checksum, so the saved CRC itself may have arrived damaged."""
        found = self._channel.gather(transfer.ledger.damage)
        damage = {index: problem for own in found for index, problem in own.items()}
        skew = 32 + 2 * transfer.repairs
        for index, record in self._channel.from_leader(lambda: self._reread(damage, skew)).items():
            self._records[index] = record
            transfer.ledger.reopen(index)

    def _reread(self, damage: dict[int, str], skew: int) -> dict[int, Record]:
        """The damaged records that a second reading describes otherwise. Raises if none."""
        manifest, corrected = self._manifest, {}
        if not manifest.is_local:
            fresh = replace(self._job, source=None).read_manifest(skew)
            if fresh.files != manifest.files:
                raise changed(manifest.files[0])
            for index in damage.keys() & range(len(fresh.records)):
                old, new = self._records[index], fresh.records[index]
                if new != old and (new.offset, new.nbytes) == (old.offset, old.nbytes):
                    corrected[index] = new
        if not corrected:
            raise self._blame.corruption(damage)
        return corrected

    def own_report(self, device: str) -> Report:
        """Of this rank alone. The others need not call it."""
        assert self._pipeline is not None
        source, traces = self._source, self._pipeline.traces
        nbytes, requests, retries = self._before
        own = RankReport(
            rank=self._channel.rank,
            node=self._node.node,
            device=device,
            bytes_read=source.bytes_read - nbytes,
            requests=source.requests - requests,
            retries=source.retries - retries,
            seconds=time.perf_counter() - self._began,
            read_s=sum(trace.read_s for trace in traces),
            check_s=sum(trace.check_s for trace in traces),
            place_s=self._pipeline.placer.seconds,
            exchange_s=self._exchange_s,
        )
        return self._report(
            [(own, traces, Findings.union([self.findings, self._objects.findings]))]
        )

    def report(self, device: str, earlier: Sequence[Report] = ()) -> Report:
        """Of all ranks. `earlier` accounts for what this rank has already read on its own."""
        channel, passes = self._channel, [*earlier, self.own_report(device)]
        traces = [trace for done in passes for trace in done._traces[0]]
        if channel.size > 1:
            most = _MOST_TRACES // channel.size
            traces = sorted(heapq.nlargest(most, traces, key=lambda trace: trace.seconds))
        own = total_of([done.ranks[0] for done in passes])
        before = (Findings({done.checksum}, set(done.checked_with)) for done in earlier)
        findings = Findings.union([self.findings, self._objects.findings, *before])
        summaries = channel.gather((own, traces, findings))
        report: Any = channel.broadcast(self._report(summaries) if summaries else None)
        if self._job.reading.required and report.checksum == "partial":
            raise self._blame.unverified(report.unchecked)
        if channel.rank == 0:
            log.info("%r", report)
        return report

    def _report(self, summaries: list[tuple[RankReport, list[ReadTrace], Findings]]) -> Report:
        ranks, traces, found = zip(*summaries, strict=True)
        findings = Findings.union(found)
        return make_report(
            self._manifest.uri,
            overall(findings.statuses),
            ranks,
            traces,
            other_retries=self._manifest.retries,
            seconds=time.perf_counter() - self._job.began,
            unchecked=(*self._manifest.unchecked, *findings.reasons),
            checked_with=tuple(sorted(findings.checked_with)),
        )

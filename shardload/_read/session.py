"""One rank's side of a load. Every rank runs the same steps: plan, read, exchange, validate."""

import heapq
import logging
import statistics
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any, TypeVar

import numpy
import torch

from shardload._distributed.channel import MEETING_S, Channel
from shardload._distributed.node import this_node
from shardload._exchange.exchange import Exchange
from shardload._exchange.receiver import Receiver
from shardload._exchange.stripe import Arrival
from shardload._memory.allocation import Allocation
from shardload._memory.destinations import Destinations
from shardload._planning import tuning
from shardload._planning.ranges import Ranges, merged, ranges_of
from shardload._planning.read_strategy import Census, ReadStrategy, RecordTable
from shardload._planning.requests import RequestPlanner, Requests
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._read.pipeline import Pipeline
from shardload._read.progress import Progress
from shardload._read.reader import ReadContext
from shardload._read.report import RankReport, Report, make_report, total_of
from shardload._storage.source import Interrupted
from shardload._types.manifest import File, Manifest
from shardload._types.work import NOWHERE, Chunk, ReadItem, ReadTrace
from shardload._verify.findings import Findings
from shardload._verify.ledger import Ledger
from shardload._verify.receipts import Digest, Receipts
from shardload._verify.scanning import Scan, scan_bytes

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
    receipts: Receipts
    arrivals: list[Arrival]  # of the direct reads of the latest pass
    is_repaired: bool = False


class Session(ExitStack):
    """Every rank makes each call, inside `with`, and inside the channel's `sharing_errors`.

    `earlier_retries` were made before it, for the manifest, and count in its report.
    """

    def __init__(
        self,
        options: LoadOptions,
        source: HeadStartSource,
        manifest: Manifest,
        devices: Iterable[torch.device],
        earlier_retries: int = 0,
    ) -> None:
        super().__init__()
        self._options, self._source, self._manifest = options, source, manifest
        self._devices, self._earlier_retries = set(devices), earlier_retries
        self._node = this_node()
        self._before = source.counts()
        self._pipeline: Pipeline | None = None
        self._exchange_s, self._began = 0.0, time.perf_counter()
        self._is_interrupted = False
        self._unfinished: Transfer | None = None
        self._cut_short: Transfer | None = None
        self.progress = Progress(False)

    def read(
        self, channel: Channel, allocation: Allocation, skipped: Collection[int], device: str
    ) -> Report:
        """All of a load as one transfer. If a rank is replaced, call again with a new channel."""
        with channel.sharing_errors():
            self.join(channel)
            for status in allocation.statuses:
                self._ledger.findings.add_cached(status)
            transfer = self.start(allocation.demand.items, allocation.destinations, skipped)
            self._expect(sum(chunk.stop - chunk.start for chunk in transfer.requests.chunks))
            self.finish(transfer)
            return self.report(device)

    def join(self, channel: Channel) -> None:
        """Call before `start`."""
        options, source, manifest = self._options, self._source, self._manifest
        self._channel, config = channel, options.config
        self._ledger = Ledger(channel, manifest, options.reading, scan_bytes(config))
        nodes, load_ids = zip(*channel.all_gather((self._node.node, source.load_id)), strict=True)
        if self._pipeline is not None:
            self._cut_short, self.progress.total = self._unfinished, 0
            return
        self.progress = self.enter_context(Progress(False if channel.rank else options.progress))
        self._neighbours = nodes.count(self._node.node)
        # Sizes ignore what was measured, so that the requests are the same on every run.
        self._planner = RequestPlanner(manifest, config, self._threads(tuning.Conditions()))
        largest = max(manifest.files, key=lambda file: file.size)
        is_cached = source.store.is_cached(largest)
        source.announce(largest, load_ids[0])
        self._conditions = tuning.Conditions(manifest.store.latency_s, is_cached)
        checksum, stored = options.reading.checksum, self._ledger.parts.stored
        context = ReadContext(
            source, manifest.files, manifest.records, checksum, stored, is_cold=is_cached is False
        )
        readers = source.take_readers(self._threads(self._conditions))
        for_disk = manifest.store.involves_a_disk
        self._pipeline = Pipeline(context, self._devices, readers, for_disk=for_disk)
        self.callback(self._pipeline.close)

    def _expect(self, nbytes: int) -> None:
        self.progress.total += int(self._channel.sum(numpy.array([nbytes]))[0])

    def _threads(self, found: tuning.Conditions) -> int:
        cores, config = self._node.cores, self._options.config
        return tuning.concurrency(self._manifest.store, cores, self._neighbours, config, found)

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
        items = self._ledger.want(items)
        if self._options.reading.required:  # a record's own CRC takes all of it
            records = self._manifest.records
            skipped = {i for i in skipped if not records[i].has_crc or i in (expected or ())}
        ranges = ranges_of(items)
        strategy = self._strategy_for(wanted := merged(ranges), skipped, scope)
        stripes, asked = strategy.stripes, ranges[:0]
        if stripes.windows:
            striped = [
                w for w in compress(items, strategy.is_striped(ranges)) if w.target != NOWHERE
            ]
            checksum = self._options.reading.checksum
            receiver = Receiver(self._manifest, checksum, channel, pipeline.placer, destinations)
            lanes = pipeline.lanes_for(channel)
            exchange = Exchange(receiver, lanes, pipeline.submit, stripes, striped)
            asked = exchange.asked
        stripe_of, to_read = stripes.to_read(asked)
        own = stripe_of % channel.size == channel.rank
        direct = strategy.direct(wanted)
        requests = self._planner.plan(direct, stripes, stripe_of[own], to_read[own], in_flight)
        if edges:
            requests = requests.with_edges(edges)
        if not self._tune_for_cache(requests) and requests.direct and in_flight is None:
            mean = statistics.fmean(read.stop - read.start for read in requests.direct)
            pipeline.widen(self._threads(self._conditions._replace(mean_request=mean)))
        pipeline.placer.follow_caller()
        if self._cut_short and self._cut_short.exchange:  # its reads may still write to targets
            wait(self._cut_short.exchange.arrivals)
        if exchange:
            exchange.begin(requests.windows)
        arrivals = self._read_directly(requests, destinations)
        receipts = Receipts(
            self._ledger.diagnosis,
            requests.chunks,
            crossing=strategy.crossing,
            partial=strategy.partial,
            expected=expected,
            scope=scope,
        )
        self._unfinished = Transfer(requests, destinations, exchange, receipts, arrivals)
        return self._unfinished

    def _tune_for_cache(self, requests: Requests) -> bool:
        """Whether all comes from the disk cache. Then there are as many threads as suit a disk."""
        source, pipeline, store = self._source, self._pipeline, self._manifest.store
        assert pipeline is not None
        if not source.has_cache or not (spans := self._spans(requests)):
            return False
        if source.counts(self._before).requests or not source.has_all(spans):
            pipeline.restore()
            return False
        found = tuning.Conditions(is_cached=source.is_in_page_cache(spans[len(spans) // 2]))
        disk, config = store._replace(is_local=True), self._options.config
        threads = tuning.concurrency(disk, self._node.cores, self._neighbours, config, found)
        pipeline.narrow(threads, is_cold=found.is_cached is False)
        return True

    def _spans(self, requests: Requests) -> list[tuple[File, int, int]]:
        return [(self._manifest.files[read.file], read.start, read.stop) for read in requests.all]

    def _read_directly(self, requests: Requests, destinations: Destinations) -> list[Arrival]:
        assert self._pipeline is not None
        if old := self._cut_short:  # its reads have gone on, and need not be made again
            self._cut_short = None
            if not old.is_repaired and old.requests.direct == requests.direct:
                return old.arrivals
            wait(old.arrivals)
        return [self._pipeline.submit(read, destinations) for read in requests.direct]

    def _strategy_for(
        self, wanted: Ranges, skipped: Collection[int], scope: Sequence[int] | None
    ) -> ReadStrategy:
        channel, config = self._channel, self._options.config
        table = RecordTable(self._manifest, scope)
        sums, maxima = Census.of_ranks(table, [wanted], skipped, channel.size, config)
        # The rank with the least staging decides, since stripes are the same for all.
        most = channel.maximum(numpy.append(maxima, -config.staging_bytes))
        census = Census(channel.sum(sums), most[:-1].reshape(maxima.shape))
        return ReadStrategy(table, census, channel.size, int(-most[-1]))

    def finish(self, transfer: Transfer, *, is_last: bool = True) -> None:
        """Returns once all ranks' bytes have landed and passed validation.

        A store's checksum is checked by the transfer that completes what it covers.
        """
        ledger, receipts = self._ledger, transfer.receipts
        self._complete(transfer, transfer.requests, exchanges=True)
        if is_last and self._options.reading.thorough and ledger.parts.stored:
            scans = ledger.unread(receipts)
            self._expect(sum(scan.stop - scan.start for scan in scans))
            self._scan(scans, fresh=False)
        for reads in count(1):
            if (suspects := ledger.audit(receipts, is_last=is_last)) is None:
                break
            if (suspects.chunks or suspects.scans) and reads > self._options.config.retries:
                self._source.forget(self._spans(transfer.requests))
                raise ledger.diagnosis.unsteady(suspects.check, suspects.chunks, reads)
            log.info("%s: some bytes failed their check; reading again", self._manifest.uri)
            self._repair(transfer, suspects.chunks)
            self._scan(suspects.scans, fresh=True)
        if is_last:
            self._source.publish()
        self._unfinished = None
        self._exchange_s += transfer.exchange.seconds if transfer.exchange else 0.0

    def _scan(self, scans: list[Scan], *, fresh: bool) -> None:
        assert self._pipeline is not None
        self._source.count(retries=len(scans) * fresh)
        scanned = self._wait_for([self._pipeline.scan(scans, fresh=fresh)] if scans else [])
        self._confirm(scan.file for scan in scans)
        self._ledger.enter_scans(scanned)

    def _confirm(self, files: Iterable[int]) -> None:
        for index in set(files):
            self._source.confirm(self._manifest.files[index])

    def _complete(self, transfer: Transfer, requests: Requests, *, exchanges: bool) -> None:
        exchange = transfer.exchange if exchanges else None
        receipts = exchange.finish(self._wait_for) if exchange else []
        receipts += self._wait_for(transfer.arrivals)
        self._confirm(read.file for read in requests.all)
        transfer.receipts.enter(requests.chunks, receipts)

    def _repair(self, transfer: Transfer, chunks: list[Chunk]) -> None:
        requests, transfer.is_repaired = self._planner.again(transfer.requests, chunks), True
        exchanges = self._channel.vote(busy=bool(requests.windows)).busy > 0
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
            counts = self._source.counts(self._before)
            if self._pipeline and counts.requests:
                self._pipeline.restore()  # the disk cache did not have it all, after all
            tally = self._channel.vote(busy=bool(pending), nbytes=counts.bytes_read)
            self.progress.update(tally.nbytes)
            if not tally.busy:
                return [receipt for arrival in arrivals for receipt in arrival.result()]

    def own_report(self, device: str) -> Report:
        """Of this rank alone. The others need not call it."""
        assert self._pipeline is not None
        traces = self._pipeline.traces
        own = RankReport(
            rank=self._channel.rank,
            node=self._node.node,
            device=device,
            seconds=time.perf_counter() - self._began,
            read_s=sum(trace.read_s for trace in traces),
            check_s=sum(trace.check_s for trace in traces),
            place_s=self._pipeline.placer.seconds,
            exchange_s=self._exchange_s,
            **self._source.counts(self._before)._asdict(),
        )
        return self._report([(own, traces, self._ledger.findings)])

    def report(self, device: str, earlier: Sequence[Report] = ()) -> Report:
        """Of all ranks. `earlier` accounts for what this rank has already read on its own."""
        channel, passes = self._channel, [*earlier, self.own_report(device)]
        traces = [trace for done in passes for trace in done._traces[0]]
        if channel.size > 1:
            most = _MOST_TRACES // channel.size
            traces = sorted(heapq.nlargest(most, traces, key=lambda trace: trace.seconds))
        own = total_of([done.ranks[0] for done in passes])
        findings = Findings.union(done._findings for done in passes)
        summaries = channel.gather((own, traces, findings))
        report: Any = channel.broadcast(self._report(summaries) if summaries else None)
        if self._options.reading.required and report.checksum == "partial":
            raise self._ledger.diagnosis.unverified(report.unchecked)
        if channel.rank == 0:
            log.info("%r", report)
        return report

    def _report(self, summaries: list[tuple[RankReport, list[ReadTrace], Findings]]) -> Report:
        ranks, traces, found = zip(*summaries, strict=True)
        manifest, seconds = self._manifest, time.perf_counter() - self._options.began
        findings, notes = Findings.union(found), manifest.unchecked
        report = make_report(manifest.uri, findings, ranks, traces, seconds=seconds, notes=notes)
        return replace(report, retries=report.retries + self._earlier_retries)

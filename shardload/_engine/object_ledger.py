"""Adds up all that a load read of an object, and compares it with the store's checksum.

It serves formats that have no checksum of their own. The unit is a part: the whole object, or one
part of a composite checksum. As for records, only sums travel between ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy

from shardload._base.pausing import gc_paused
from shardload._distributed.channel import Channel
from shardload._engine.blame import BadPart, Blame
from shardload._engine.findings import Findings
from shardload._engine.job import Job
from shardload._engine.ledger import Ledger
from shardload._engine.scanning import Scan, Scanned
from shardload._planning.ranges import FINGERPRINT_MASK, fingerprint, merged, ranges_of
from shardload._types.checksum import ObjectCheck, ObjectPart, StoredChecksum, Term
from shardload._types.geometry import merge_spans
from shardload._types.manifest import Manifest
from shardload._types.work import NOWHERE, Chunk, ReadItem, Receipt

# Bytes that are only checked are dealt to the ranks in pieces of this size.
_PIECE_BYTES = 32 << 20

Key = tuple[int, int]  # a file, and a part of it
Live = dict[Key, list[tuple[Receipt, Term]]]  # of the transfer that can still be repaired
# Every rank makes this call, with the scans that are its own.
RunScans = Callable[[list[tuple[Scan, StoredChecksum]]], list[Scanned]]


@dataclass(slots=True)
class _Run:
    """Bytes that can be read again, but no longer put right where they went."""

    term: Term  # as last read
    use: Literal["description", "tensors", "none"]
    used_crc: int
    # Once read again, a term for each request. They settle one by one, since on a bad link a pass
    # of many requests is hardly ever clean as a whole.
    shares: tuple[Term, ...] = ()
    earlier: set[Term] = field(default_factory=set)

    @classmethod
    def of(cls, term: Term, use: Literal["description", "tensors", "none"]) -> "_Run":
        return cls(term, use, term.crc)

    @property
    def was_misread(self) -> bool:
        return self.use != "none" and self.used_crc != self.term.crc

    @property
    def unsettled(self) -> list[Term]:
        """What has not yet read the same twice."""
        if self.term in self.earlier:
            return []
        return [share for share in self.shares or (self.term,) if share not in self.earlier]

    def take(self, readings: Iterable[Term], stored: StoredChecksum) -> None:
        """Put new readings in the place of all that was unsettled."""
        settled = [share for share in self.shares if share in self.earlier]
        self.earlier.update((self.term, *self.shares))
        self.shares = (*settled, *readings)
        [self.term] = stored.joined(self.shares, self.term.stop)


class _Account(NamedTuple):
    """Of a part, over all ranks."""

    nbytes: int
    edges: int  # a fingerprint
    wanted: int  # ranks that want tensor data in it
    describes: int
    unsettled: int  # terms that have not yet read the same twice
    misread: int
    crc: int


class ObjectLedger:
    """One rank's terms, over all transfers of a session. Every rank makes each call.

    If the job is thorough, it reads the rest of each part that is needed, and hashes it if it must.
    """

    def __init__(
        self, channel: Channel, job: Job, manifest: Manifest, blame: Blame, scan: RunScans
    ) -> None:
        self._channel, self._manifest, self._blame, self._scan = channel, manifest, blame, scan
        self._thorough, self._retries = job.reading.thorough, job.config.retries
        self.checks: dict[int, StoredChecksum] = {}
        self.findings = Findings()
        self._runs: dict[Key, list[_Run]] = defaultdict(list)
        self._open: dict[Key, ObjectPart] = {}
        self._expected: dict[Key, int] = {}
        self._wanted: set[Key] = set()
        self._is_filled = False
        for file, check in sorted(manifest.object_checks.items()):
            if isinstance(check, ObjectCheck) and (self._thorough or check.stored.is_joinable):
                self._add_object(file, check)
        self._wanted_files: set[int] = set()

    def _add_object(self, file: int, check: ObjectCheck) -> None:
        stored = self.checks[file] = check.stored
        for number, part in enumerate(stored.parts):
            if part.start < part.stop:
                self._open[file, number] = part
            if stored.is_joinable:
                self._expected[file, number] = int.from_bytes(part.digest, "big")
        for term in check.description if self._channel.rank == 0 else ():
            self._runs[file, term.part].append(_Run.of(term, "description"))

    @gc_paused()
    def want(self, items: Sequence[ReadItem]) -> Sequence[ReadItem]:
        """Note what this rank wants. Returns the items that a transfer has to read."""
        manifest, records = self._manifest, self._manifest.records
        if not manifest.object_checks:
            return items
        spans = defaultdict(list)
        for index, start, stop in merged(ranges_of(items)).tolist():
            if (record := records[index]).crc is None and start < stop:
                spans[record.file].append((record.offset + start, record.offset + stop))
        for file, found in spans.items():
            if stored := self.checks.get(file):
                self._wanted.update((file, part) for part in stored.parts_under(found))
            else:
                name = manifest.files[file].name
                self.findings.add_unavailable(name, manifest.object_checks[file])
        hashed = {file for file, stored in self.checks.items() if not stored.is_joinable}
        if not hashed:
            return items
        # What goes nowhere is read by the hash's own pass.
        return [w for w in items if w.target != NOWHERE or records[w.record].file not in hashed]

    def suspects(
        self, ledger: Ledger, scope: Sequence[int] | None, attempt: int, *, is_last: bool
    ) -> list[Chunk] | None:
        """This rank's chunks of a transfer to read again, or None once no rank has any.

        Call it when the transfer's records have passed. `scope` holds them, if they are few.
        """
        keys = list(self._open) if is_last or scope is None else self._parts_of(scope)
        live = self._by_part(ledger.receipts.values()) if self.checks else {}
        for file, _ in live.keys() - self._open.keys():  # read twice, and judged the first time
            self.findings.add_partial(self._manifest.files[file].name, str(self.checks[file]))
        if not keys:
            return None
        accounts = self._add_up(keys, live, ledger)
        if is_last and self._thorough and not self._is_filled:
            self._is_filled = True
            self._fill(accounts, live)
            accounts = self._add_up(keys, live, ledger)
        whole = {k: a for k, a in accounts.items() if k in self._expected and self._tiles(k, a)}
        wrong = [key for key, account in whole.items() if account.crc != self._expected[key]]
        if doubted := [key for key in wrong if whole[key].unsettled]:
            if attempt > self._retries:
                raise self._blame.unsteady_object(self._locate(doubted[0]), attempt)
            self._read_runs_again(doubted, attempt)
            receipts = (receipt for key in doubted for receipt, _ in live.get(key, ()))
            return sorted({Chunk(*r[:3]) for r in receipts if ledger.is_unsettled(r)})
        if wrong:
            raise self._corruption(wrong)
        if any(account.misread for account in whole.values()):
            self._raise_misread(whole)
        self._close(whole, live)
        self._wanted_files.update(key[0] for key, account in accounts.items() if account.wanted)
        if is_last:
            self._conclude(accounts)
        return None

    def _parts_of(self, scope: Sequence[int]) -> list[Key]:
        spans = defaultdict(list)
        for record in (self._manifest.records[index] for index in scope):
            if record.file in self.checks:
                start = record.offset - record.lead_bytes
                spans[record.file].append((start, record.offset + record.nbytes))
        keys = (
            (f, part) for f, found in spans.items() for part in self.checks[f].parts_under(found)
        )
        return sorted(key for key in keys if key in self._open)

    @gc_paused()
    def _by_part(self, receipts: Iterable[Receipt]) -> Live:
        records, live = self._manifest.records, defaultdict(list)
        for receipt in receipts:
            for term in receipt.terms:
                live[records[receipt.record].file, term.part].append((receipt, term))
        return live

    def _terms(self, key: Key, live: Live) -> list[Term]:
        return [*(run.term for run in self._runs.get(key, ())), *(t for _, t in live.get(key, ()))]

    def _add_up(self, keys: list[Key], live: Live, ledger: Ledger) -> dict[Key, _Account]:
        counts = numpy.zeros((len(keys), len(_Account._fields) - 1), numpy.int64)
        crcs = numpy.zeros(len(keys), numpy.uint64)
        spans: list[tuple[int, int, int]] = []
        for row, key in enumerate(keys):
            runs, fresh = self._runs.get(key, ()), live.get(key, ())
            terms = self._terms(key, live)
            spans += ((row, term.start, term.stop) for term in terms)
            crcs[row] = self.checks[key[0]].total(terms)
            unsettled = sum(len(run.unsettled) for run in runs)
            counts[row, 2:] = (
                key in self._wanted,
                any(run.use == "description" for run in runs),
                unsettled + sum(ledger.is_unsettled(receipt) for receipt, _ in fresh),
                any(run.was_misread for run in runs),
            )
        rows, start, stop = ranges_of(spans).T
        numpy.add.at(counts[:, 0], rows, stop - start)
        numpy.add.at(counts[:, 1], rows, fingerprint(start, stop))
        counts[:, 1] &= FINGERPRINT_MASK
        sums = zip(
            self._channel.sum(counts).tolist(), self._channel.xor(crcs).tolist(), strict=True
        )
        return {
            key: _Account._make([*row, crc]) for key, (row, crc) in zip(keys, sums, strict=True)
        }

    def _tiles(self, key: Key, account: _Account) -> bool:
        start, stop, _ = self._open[key]
        if account.nbytes != stop - start:
            return False
        [whole] = fingerprint(numpy.array([start]), numpy.array([stop]))
        return account.edges & FINGERPRINT_MASK == whole

    def _needed(self, accounts: dict[Key, _Account]) -> list[Key]:
        """The parts with wanted data, and those that say what that data is."""
        files = self._wanted_files | {key[0] for key, a in accounts.items() if a.wanted}
        return [key for key, a in accounts.items() if a.wanted or (a.describes and key[0] in files)]

    def _fill(self, accounts: dict[Key, _Account], live: Live) -> None:
        """Read the rest of each needed part. One that has a hash is read whole, and in order."""
        channel, needed = self._channel, self._needed(accounts)
        keys = [k for k in needed if k not in self._expected or not self._tiles(k, accounts[k])]
        if not keys:
            return
        own = {
            key: merge_spans(((t.start, t.stop) for t in self._terms(key, live)), 0) for key in keys
        }
        found = channel.gather(own)
        holes = channel.broadcast(
            {key: _holes(self._open[key], (s for r in found for s in r[key])) for key in keys}
        )
        scans = [scan for key in keys for scan in self._scans_to_fill(key, holes[key])]
        hashed = self._scan_until_sound(_dealt(scans, channel.size)[channel.rank], holes)
        if any(scan.is_hashed for scan in scans):
            outcomes = dict(chain.from_iterable(channel.broadcast(channel.gather(hashed))))
            if wrong := [key for key, crc in outcomes.items() if crc is None]:
                raise self._corruption(sorted(wrong))
            self._expected |= {key: crc for key, crc in outcomes.items() if crc is not None}

    def _scans_to_fill(self, key: Key, holes: list[tuple[int, int]]) -> list[Scan]:
        if key not in self._expected:
            edges = {*self._open[key][:2], *chain.from_iterable(holes)}
            return [Scan(key[0], tuple(sorted(edges)), is_hashed=True)]
        return [
            Scan(key[0], (at, min(stop, at + _PIECE_BYTES)))
            for start, stop in holes
            for at in range(start, stop, _PIECE_BYTES)
        ]

    def _scan_until_sound(
        self, scans: list[Scan], holes: dict[Key, list[tuple[int, int]]]
    ) -> list[tuple[Key, int | None]]:
        """Returns the CRC of each hashed part, or None if it gave one wrong hash twice."""
        outcomes: list[tuple[Key, int | None]] = []
        seen: set[tuple[Key, bytes]] = set()
        for attempt in range(1, self._retries + 2):
            again = []
            for scan, terms, digest in self._run(scans):
                key, stored = (scan.file, terms[0].part), self.checks[scan.file]
                if scan.is_hashed and digest != self._open[key].digest:
                    if (key, digest) in seen:
                        outcomes.append((key, None))
                    else:
                        seen.add((key, digest))
                        again.append(scan._replace(skew=2 * attempt))
                    continue
                if scan.is_hashed:
                    outcomes.append((key, stored.total(terms)))
                    unread = set(holes[key])
                    terms = [term for term in terms if term[1:3] in unread]
                self._runs[key] += (_Run.of(term, "none") for term in terms)
            if not self._channel.vote(busy=bool(again)).busy:
                return outcomes
            scans = again
        if scans:
            file, edges = scans[0].file, scans[0].edges
            [part] = self.checks[file].parts_under([(edges[0], edges[-1])])
            raise self._blame.unsteady_object(self._locate((file, part)), attempt)
        self._channel.vote()  # another rank raises
        return outcomes

    def _run(self, scans: list[Scan]) -> list[Scanned]:
        return self._scan([(scan, self.checks[scan.file]) for scan in scans])

    def _read_runs_again(self, keys: list[Key], attempt: int) -> None:
        runs = [(k[0], run) for k in keys for run in self._runs.get(k, ()) if run.unsettled]
        scans = [
            Scan(file, term[1:3], skew=2 * attempt, by_request=True)
            for file, run in runs
            for term in run.unsettled
        ]
        scanned = iter(self._run(scans))
        for file, run in runs:
            readings = [term for own in islice(scanned, len(run.unsettled)) for term in own.terms]
            run.take(readings, self.checks[file])

    def _raise_misread(self, whole: dict[Key, _Account]) -> None:
        """The object is sound, so the bytes that were used are not the object's."""
        own = [(key[0], run) for key in whole for run in self._runs[key] if run.was_misread]
        channel = self._channel
        misread = list(chain.from_iterable(channel.broadcast(channel.gather(own))))
        if described := [file for file, run in misread if run.use == "description"]:
            raise self._blame.misread_header(described[0])
        raise self._blame.handed_over([(file, *run.term[1:3]) for file, run in misread])

    def _close(self, whole: dict[Key, _Account], live: Live) -> None:
        for key, account in whole.items():
            del self._open[key]
            self._runs.pop(key, None)
            if account.wanted:
                self.findings.add_verified(str(self.checks[key[0]]))
        for key in live.keys() & self._open.keys():
            terms = self.checks[key[0]].joined((term for _, term in live[key]), _PIECE_BYTES)
            self._runs[key] += (_Run.of(term, "tensors") for term in terms)

    def _conclude(self, accounts: dict[Key, _Account]) -> None:
        for file in {key[0] for key in self._needed(accounts) if key in self._open}:
            self.findings.add_partial(self._manifest.files[file].name, str(self.checks[file]))

    def _locate(self, key: Key) -> BadPart:
        return key[0], self.checks[key[0]], self._open[key]

    def _corruption(self, keys: list[Key]) -> Exception:
        return self._blame.object_corruption([self._locate(key) for key in keys])


def _holes(part: ObjectPart, spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    edges = [part.start, *chain.from_iterable(merge_spans(spans, 0)), part.stop]
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


def _dealt(scans: list[Scan], size: int) -> list[list[Scan]]:
    """Longest first, in turn."""
    ordered = sorted(scans, key=lambda scan: -scan.nbytes)
    return [ordered[rank::size] for rank in range(size)]

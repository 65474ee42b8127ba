"""Compares all that a session read with the checksums that cover it, and names what to read again.

Bytes that fail a check are damaged once they have read the same twice. Until then, the fault may
be the link's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy

from shardload._base.pausing import gc_paused
from shardload._distributed.channel import Channel
from shardload._formats.manifest_builder import ParseOptions
from shardload._planning.ranges import merged, ranges_of
from shardload._types.checksum import OWN_CRCS, ObjectCheck, PartialCrc
from shardload._types.geometry import merge_spans
from shardload._types.manifest import Manifest
from shardload._types.work import NOWHERE, Chunk, ReadItem
from shardload._verify.accounts import Account, LedgerEntry, own_account, shared_accounts
from shardload._verify.checks import Check, ObjectParts, record_check
from shardload._verify.diagnosis import Diagnosis
from shardload._verify.findings import Findings
from shardload._verify.receipts import Receipts
from shardload._verify.scanning import Scan, Scanned, scans_to_fill

Entries = dict[int, list[LedgerEntry]]  # by the number of the check


class Suspects(NamedTuple):
    """What this rank must read again."""

    chunks: list[Chunk]
    scans: list[Scan]
    check: int  # the first that they failed


class Ledger:
    """One rank's, over all transfers of a session. Every rank makes each call.

    A record's check is closed by its transfer. An object's part stays open until all of it has been
    read, and keeps what earlier transfers and the manifest read of it.
    """

    def __init__(
        self, channel: Channel, manifest: Manifest, reading: ParseOptions, scan_bytes: int
    ) -> None:
        self._channel, self._manifest, self._records = channel, manifest, manifest.records
        self._checksum, self._scan_bytes = reading.checksum, scan_bytes
        self.parts = ObjectParts(manifest, thorough=reading.thorough)
        self.diagnosis = Diagnosis(manifest, self.parts, channel.rank)
        self.findings = Findings() if reading.checksum else Findings.off()
        self._open = {
            n: check for n, check in self.parts.checks.items() if check.start < check.stop
        }
        self._kept: dict[int, dict[Scan, Scanned]] = defaultdict(dict)
        self._earlier: set[Scanned] = set()
        # What was parsed or handed over. It can be read again, but no longer put right.
        self._used: dict[Scan, Scanned] = {}
        self._wanted: set[int] = set()
        self._wanted_files: set[int] = set()
        self._headers: set[Scan] = set()
        self._with_headers: set[int] = set()
        for file, found in manifest.object_checks.items():
            if file in self.parts.stored and isinstance(found, ObjectCheck):
                crcs = found.description
                self._with_headers.update(self.parts.number_of(file, crc.part) for crc in crcs)
                self._headers.update(self._keep(file, crcs if channel.rank == 0 else ()))

    def _keep(self, file: int, crcs: Iterable[PartialCrc]) -> list[Scan]:
        used = [Scanned(Scan(file, *crc[:3]), (crc,)) for crc in crcs]
        self._used.update((scanned.scan, scanned) for scanned in used)
        self.enter_scans(used)
        return [scanned.scan for scanned in used]

    def enter_scans(self, readings: Iterable[Scanned]) -> None:
        for scanned in readings:
            scan = scanned.scan
            number = self.parts.number_of(scan.file, scan.part)
            if earlier := self._kept[number].get(scan):
                self._earlier.add(earlier)
            self._kept[number][scan] = scanned

    @gc_paused()
    def want(self, items: Sequence[ReadItem]) -> Sequence[ReadItem]:
        """Note what this rank wants. Returns the items that a transfer has to read."""
        manifest, records, stored = self._manifest, self._records, self.parts.stored
        if not manifest.object_checks:
            return items
        wanted = merged(ranges_of(items)).tolist()
        spans = [(i, a, b) for i, a, b in wanted if a < b and not records[i].has_crc]
        self._wanted |= self.parts.under(spans)
        for file in {records[index].file for index, _, _ in spans} - stored.keys():
            self.findings.add_unavailable(manifest.files[file].name, manifest.object_checks[file])
        if not (hashed := {file for file, found in stored.items() if not found.is_joinable}):
            return items
        # What goes nowhere is read by the hash's own pass.
        return [w for w in items if w.target != NOWHERE or records[w.record].file not in hashed]

    def unread(self, receipts: Receipts) -> list[Scan]:
        """This rank's scans of the rest of each needed part. Enter them before the next audit."""
        channel, entries = self._channel, self._part_entries(receipts, self._open)
        accounts = shared_accounts(channel, self._open, entries)
        needed = self._needed(self._wanted_by_any(list(self._open)))
        hashed = {number for number in needed if self._open[number].expected is None}
        unread = [n for n in needed if n in hashed or not accounts[n].is_tiled]
        own = {n: merge_spans((entry.crc[1:3] for entry in entries[n]), 0) for n in unread}
        of_ranks, scans = channel.gather(own), []
        for number in unread:
            file, start, stop, _, _ = self._open[number]
            whole = Scan(file, self.parts.part_of(number), start, stop)
            read = chain.from_iterable(spans[number] for spans in of_ranks)
            scans += scans_to_fill(whole, read, self._scan_bytes, is_hashed=number in hashed)
        for number in hashed:  # its pass cancels what the others read
            self._open[number] = self._open[number]._replace(expected=0)
        scans.sort(key=lambda scan: scan.start - scan.stop)  # longest first, in turn
        return channel.broadcast(scans)[channel.rank :: channel.size]

    def audit(self, receipts: Receipts, *, is_last: bool) -> Suspects | None:
        """None once all ranks' bytes have passed. Raises if some are damaged.

        Nothing is closed before then, since reading a chunk again overwrites all of it.
        """
        parts = self._open if is_last or receipts.scope is None else self._parts_in(receipts.scope)
        with gc_paused():
            records, entries, any_matched = self._record_entries(receipts)
            entries |= self._part_entries(receipts, parts)
            shared = {index: records[index] for index in sorted(receipts.crossing)} | parts
            accounts = {
                n: own_account(check, entries[n]) for n, check in records.items() if n not in shared
            }
        accounts |= shared_accounts(self._channel, shared, entries)
        doubted, damage, matched = self._judge(records | parts, accounts, entries, receipts)
        misread = [scan for n in matched & parts.keys() for scan in self._misread_in(n)]
        counts = numpy.array([len(doubted), len(damage), len(misread)])
        any_doubted, any_damaged, any_misread = self._channel.sum(counts).tolist()
        if any_doubted:
            return _suspects(doubted)
        if any_damaged:
            problems = self._channel.all_gather(list(damage.items()))
            raise self.diagnosis.damage(dict(chain.from_iterable(problems)))
        if any_misread:
            uses = self._channel.all_gather([(scan, scan in self._headers) for scan in misread])
            raise self.diagnosis.misread(dict(chain.from_iterable(uses)))
        self._close_records(records, matched, any_matched=any_matched)
        self._close_parts(list(parts), matched, entries, is_last=is_last)
        return None

    def _judge(
        self,
        checks: dict[int, Check],
        accounts: dict[int, Account],
        entries: Entries,
        receipts: Receipts,
    ) -> tuple[Entries, dict[int, str], set[int]]:
        """The checks that are in doubt, those that are damaged and why, and those that matched."""
        doubted: Entries = {}
        damage, matched = dict[int, str](), set[int]()
        for number, account in accounts.items():
            expected, is_whole, own = checks[number].expected, account.is_tiled, entries[number]
            if not is_whole and number < len(self._records) and number not in receipts.partial:
                raise self.diagnosis.untiled(number, account.nbytes)
            if digest := receipts.expected.get(number):
                expected, is_whole = digest.crc, account.nbytes == digest.nbytes
            if account.unsettled_flawed:
                doubted[number] = [entry for entry in own if entry.flaw]
            elif account.flawed:
                damage.update((number, entry.flaw) for entry in own if entry.flaw)
            elif expected is None or not is_whole:
                continue
            elif account.crc == expected:
                matched.add(number)
            elif account.unsettled:
                doubted[number] = own
            else:
                damage[number] = f"has CRC-32 {account.crc:08x}, where {expected:08x} was saved"
        return doubted, damage, matched

    def _parts_in(self, scope: Sequence[int]) -> dict[int, Check]:
        if not self._open:
            return {}
        spans = ((i, -self._records[i].lead_bytes, self._records[i].nbytes) for i in scope)
        return {n: self._open[n] for n in sorted(self.parts.under(spans) & self._open.keys())}

    def _record_entries(self, receipts: Receipts) -> tuple[dict[int, Check], Entries, bool]:
        """Small records are many, so those that plainly passed only say whether a CRC matched."""
        checks, entries, any_matched = {}, {}, False
        for index in sorted(receipts.crossing | receipts.planned.keys()):
            record, chunks = self._records[index], receipts.planned.get(index)
            if index not in receipts.crossing and chunks == [(index, 0, record.nbytes)]:
                receipt = receipts.latest.get(chunks[0])
                expected = record.expected_crc if self._checksum else None
                if receipt and not receipt.flaw and expected in (None, receipt.crc):
                    any_matched |= expected is not None
                    continue
            checks[index] = record_check(record, checksum=self._checksum)
            entries[index] = [
                LedgerEntry(Chunk(*r[:3]), PartialCrc(0, *r[1:4]), r.flaw, r in receipts.earlier)
                for r in receipts.of_record(index, record.nbytes)
            ]
        return checks, entries, any_matched

    def _part_entries(self, receipts: Receipts, parts: Iterable[int]) -> Entries:
        entries: Entries = {number: [] for number in parts}
        for number, found in entries.items():
            for scanned in self._kept.get(number, {}).values():
                is_settled = scanned.matches_hash or scanned in self._earlier
                found += (
                    LedgerEntry(scanned.scan, c, scanned.flaw, is_settled) for c in scanned.crcs
                )
        for chunk, receipt in receipts.latest.items() if self.parts.stored else ():
            file, is_settled = self._records[chunk.record].file, receipt in receipts.earlier
            for crc in receipt.object_crcs:
                if (number := self.parts.number_of(file, crc.part)) in entries:
                    entries[number].append(LedgerEntry(chunk, crc, "", is_settled))
                else:  # it is read a second time, and was judged the first
                    self._add_partial(file)
        return entries

    def _misread_in(self, number: int) -> list[Scan]:
        """Call for a sound part. What was used of it, and has since read otherwise, was wrong."""
        kept = self._kept.get(number, {})
        return [scan for scan, latest in kept.items() if self._used.get(scan, latest) != latest]

    def _close_records(
        self, checks: dict[int, Check], matched: set[int], *, any_matched: bool
    ) -> None:
        if any_matched or not matched.isdisjoint(checks):
            self.findings.add_verified(OWN_CRCS)
        unmatched = (check for number, check in checks.items() if number not in matched)
        for file in {check.file for check in unmatched if check.expected is not None}:
            self.findings.add_partial(self._manifest.files[file].name, "a record's CRC-32")

    def _close_parts(
        self, numbers: list[int], matched: set[int], entries: Entries, *, is_last: bool
    ) -> None:
        wanted = self._wanted_by_any(numbers)
        for number in numbers:
            stored = self.parts.stored[file := self._open[number].file]
            if number in matched:
                del self._open[number]
                for scan in self._kept.pop(number, ()):
                    self._used.pop(scan, None)
                if number in wanted:
                    self.findings.add_verified(str(stored))
            else:
                read = (e.crc for e in entries[number] if isinstance(e.reading, Chunk))
                self._keep(file, stored.joined(read, self._scan_bytes))
        for file in {self._open[number].file for number in self._needed(wanted) if is_last}:
            self._add_partial(file)

    def _wanted_by_any(self, numbers: list[int]) -> set[int]:
        """The parts in which some rank wants tensor data."""
        if not numbers:
            return set()
        own = numpy.array([number in self._wanted for number in numbers], numpy.int8)
        wanted = set(compress(numbers, self._channel.maximum(own)))
        self._wanted_files.update(self.parts.checks[number].file for number in wanted)
        return wanted

    def _needed(self, wanted: set[int]) -> list[int]:
        """The open parts with wanted data, and those that say what that data is."""
        return [
            number
            for number, check in self._open.items()
            if number in wanted
            or (number in self._with_headers and check.file in self._wanted_files)
        ]

    def _add_partial(self, file: int) -> None:
        self.findings.add_partial(self._manifest.files[file].name, str(self.parts.stored[file]))


def _suspects(doubted: Entries) -> Suspects:
    unsettled = {e.reading: n for n, own in doubted.items() for e in own if not e.is_settled}
    return Suspects(
        sorted(reading for reading in unsettled if isinstance(reading, Chunk)),
        [reading for reading in unsettled if isinstance(reading, Scan)],
        next(iter(unsettled.values()), -1),
    )

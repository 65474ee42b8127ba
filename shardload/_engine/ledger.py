"""Proves that every chunk arrived once, and that the chunks add up to the saved CRC-32s."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy
from zlib_ng import zlib_ng

from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._engine.blame import Blame
from shardload._planning.ranges import FINGERPRINT_MASK, fingerprint, ranges_of
from shardload._types.manifest import Mispredicted, Record
from shardload._types.work import Chunk, Receipt


class Digest(NamedTuple):
    """Of some bytes of a record. Those of parts add up, in any order, to that of the whole."""

    nbytes: int
    crc: int  # adds up by XOR


def digest_of(receipts: Iterable[Receipt], record_bytes: int) -> Digest:
    """A CRC is linear: moved to the end of its record, a part's is one term of the record's."""
    nbytes = total = 0
    for _, start, stop, crc, _, _ in receipts:
        nbytes += stop - start
        total ^= zlib_ng.crc32_combine(crc, 0, record_bytes - stop) if stop < record_bytes else crc
    return Digest(nbytes, total)


class _Account(NamedTuple):
    """Of a record, over all the ranks that read some of it."""

    nbytes: int
    crc: int
    flawed: int  # chunks
    # Chunks, and flawed ones, that have not yet read the same twice.
    unsettled: int
    unsettled_flawed: int


class Ledger:
    """One rank's receipts. No rank sees another's: for `crossing` records, only sums travel.

    `partial` records are read in part, and can be checked only if `expected` has their digest.
    `records` is read afresh each time, so its owner may correct an entry.
    """

    @gc_paused()
    def __init__(
        self,
        channel: Channel,
        blame: Blame,
        records: Sequence[Record],
        chunks: Iterable[Chunk],
        *,
        crossing: Collection[int],
        partial: Collection[int],
        expected: Mapping[int, Digest],
        checksum: bool,
    ) -> None:
        self._channel, self._blame, self._records = channel, blame, records
        self._crossing, self._partial = set(crossing), partial
        self._expected, self._checksum = expected, checksum
        self._chunks: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self._chunks[chunk.record].append(chunk)
        self._earlier: set[Receipt] = set()
        self._open = self._crossing | self._chunks.keys()
        self.receipts: dict[Chunk, Receipt] = {}
        # How far the records have been checked.
        self.statuses: set[str] = set() if checksum else {"off"}
        # By record, what is wrong with it although its bytes read the same twice.
        self.damage: dict[int, str] = {}

    @gc_paused()
    def enter(self, planned: Iterable[Chunk], receipts: Iterable[Receipt]) -> None:
        """Take the receipts of one pass. Raises unless they match its plan one to one."""
        due = {chunk[:2]: chunk for chunk in planned}
        seen: set[tuple[int, int]] = set()
        for receipt in receipts:
            key, stop = receipt[:2], receipt.stop
            if (chunk := due.pop(key, None)) is None:
                problem = "arrived twice" if key in seen else "arrived but was not planned"
                raise self._blame.incomplete(Chunk(*key, stop), problem)
            seen.add(key)
            if stop > chunk.stop:
                raise self._blame.incomplete(Chunk(*key, stop), "overlaps its neighbour")
            if stop < chunk.stop:
                problem = f"is short: only {stop - chunk.start} bytes arrived"
                raise self._blame.incomplete(chunk, problem)
            if chunk in self.receipts:
                self._earlier.add(self.receipts[chunk])
            self.receipts[chunk] = receipt
        for chunk in due.values():
            raise self._blame.incomplete(chunk, "is missing")

    def is_unsettled(self, receipt: Receipt) -> bool:
        """Whether its chunk has not yet read the same twice."""
        return receipt not in self._earlier

    def reopen(self, record: int) -> None:
        """The record's entry was corrected, so what was found of it no longer counts."""
        self.damage.pop(record, None)
        if record in self._crossing or record in self._chunks:
            self._open.add(record)
            self._earlier = {receipt for receipt in self._earlier if receipt.record != record}

    def suspects(self) -> list[Chunk]:
        """This rank's chunks to read again. Every rank calls it. It also fills `damage`."""
        with gc_paused():
            self._close_the_plainly_sound()
            own = {index: self._in_order(index) for index in sorted(self._open)}
            accounts = {index: self._account(index, found) for index, found in own.items()}
        if crossing := [index for index in own if index in self._crossing]:
            accounts.update(self._add_up(crossing, own, accounts))
        return [
            Chunk(*receipt[:3])
            for index, account in accounts.items()
            for receipt in self._judge(index, account, own[index])
            if receipt not in self._earlier
        ]

    def _close_the_plainly_sound(self) -> None:
        """A shortcut for small records, which are many: one whole chunk, with the saved CRC."""
        for index in self._open - self._crossing if self._checksum else ():
            record, chunks = self._records[index], self._chunks[index]
            whole = index, 0, record.nbytes
            if chunks == [whole] and self.receipts.get(chunks[0]) == (*whole, record.crc, "", ()):
                self.statuses.add("verified")
                self._open.remove(index)

    def _in_order(self, index: int) -> list[Receipt]:
        found, at = [], 0
        must_tile = index not in self._crossing and index not in self._partial
        for chunk in sorted(self._chunks.get(index, ())):
            if chunk.start < at:
                raise self._blame.incomplete(chunk, "overlaps its neighbour")
            if chunk.start > at and must_tile:
                raise self._blame.incomplete(Chunk(index, at, chunk.start), "is missing")
            if (receipt := self.receipts.get(chunk)) is None:
                raise self._blame.incomplete(chunk, "is missing")
            found.append(receipt)
            at = chunk.stop
        if must_tile and at != self._records[index].nbytes:
            raise self._blame.incomplete(
                Chunk(index, at, self._records[index].nbytes), "is missing"
            )
        return found

    def _account(self, index: int, receipts: list[Receipt]) -> _Account:
        flawed = unsettled = both = 0
        for receipt in receipts:
            is_new = receipt not in self._earlier
            unsettled += is_new
            if receipt.flaw:
                flawed, both = flawed + 1, both + is_new
        return _Account(*digest_of(receipts, self._records[index].nbytes), flawed, unsettled, both)

    def _add_up(
        self, crossing: list[int], own: dict[int, list[Receipt]], accounts: dict[int, _Account]
    ) -> dict[int, _Account]:
        table = numpy.array([accounts[index] for index in crossing], numpy.int64)
        crcs = self._channel.xor(table[:, 1].astype(numpy.uint32))
        record, start, stop = ranges_of(r for index in crossing for r in own[index]).T
        edges = numpy.zeros(len(crossing), numpy.int64)
        numpy.add.at(edges, numpy.searchsorted(crossing, record), fingerprint(start, stop))
        table[:, 1] = edges & FINGERPRINT_MASK
        table = self._channel.sum(table)
        sizes = numpy.array([self._records[index].nbytes for index in crossing])
        is_tiled = table[:, 1] & FINGERPRINT_MASK == fingerprint(numpy.zeros_like(sizes), sizes)
        for row in numpy.flatnonzero(~is_tiled | (table[:, 0] != sizes)).tolist():
            if crossing[row] not in self._partial:
                raise self._blame.untiled(crossing[row], int(table[row, 0]))
        table[:, 1] = crcs
        return dict(zip(crossing, map(_Account._make, table.tolist()), strict=True))

    def _judge(self, index: int, account: _Account, own: list[Receipt]) -> list[Receipt]:
        """Close the record's account, or return the receipts that could be at fault."""
        record = self._records[index]
        nbytes, crc = self._expected.get(index) or (record.nbytes, record.crc)
        crc = 0 if record.is_predicted else crc
        can_check = self._checksum and crc is not None and account.nbytes == nbytes
        if account.flawed:
            own = [receipt for receipt in own if receipt.flaw]
            if account.unsettled_flawed:
                return own
            if own:
                self.damage[index] = own[0].flaw
        elif can_check and account.crc != crc:
            if account.unsettled:
                return own
            if record.is_predicted:  # a second reading can tell damage from a CRC that is absent
                raise Mispredicted(f"record {quoted(record.name)} does not match the CRC after it")
            if self._channel.rank == 0 or index not in self._crossing:
                self.damage[index] = f"has CRC-32 {account.crc:08x}, where {crc:08x} was saved"
        elif can_check:
            self.statuses.add("verified")
        elif self._checksum and crc is not None:  # with none, the object ledger has the word
            self.statuses.add("partial")
        self._open.remove(index)
        return []

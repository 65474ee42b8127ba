"""Proves that every chunk of a transfer arrived once, and whole."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardload._base.pausing import gc_paused
from shardload._types.checksum import PartialCrc
from shardload._types.manifest import Record
from shardload._types.work import Chunk, Receipt
from shardload._verify.checks import record_check
from shardload._verify.diagnosis import Diagnosis


class Digest(NamedTuple):
    """Of some bytes of a record. Those of parts add up, in any order, to that of the whole."""

    nbytes: int
    crc: int  # adds up by XOR


def digest_of(receipts: Sequence[Receipt], record: Record) -> Digest:
    crc = record_check(record).total(PartialCrc(0, r.start, r.stop, r.crc) for r in receipts)
    return Digest(sum(receipt.stop - receipt.start for receipt in receipts), crc)


class Receipts:
    """One rank's, for one transfer. No rank sees another's.

    Args:
        diagnosis: Words the errors.
        chunks: All that this rank is to read.
        crossing: Records of which other ranks read some too. The same on all ranks.
        partial: Records that are read only in part.
        expected: By record, the digest of the part that is read, where it is known.
        scope: All records that any rank reads, if those are few.
    """

    @gc_paused()
    def __init__(
        self,
        diagnosis: Diagnosis,
        chunks: Iterable[Chunk],
        *,
        crossing: Collection[int] = (),
        partial: Collection[int] = (),
        expected: Mapping[int, Digest] | None = None,
        scope: Sequence[int] | None = None,
    ) -> None:
        self._diagnosis, self.crossing, self.partial = diagnosis, set(crossing), partial
        self.expected, self.scope = expected or {}, scope
        self.planned: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.planned[chunk.record].append(chunk)
        self.latest: dict[Chunk, Receipt] = {}
        self.earlier: set[Receipt] = set()

    @gc_paused()
    def enter(self, planned: Iterable[Chunk], receipts: Iterable[Receipt]) -> None:
        """Take the receipts of one pass. Raises unless they match its plan one to one."""
        due, incomplete = {chunk[:2]: chunk for chunk in planned}, self._diagnosis.incomplete
        seen: set[tuple[int, int]] = set()
        for receipt in receipts:
            key, stop = receipt[:2], receipt.stop
            if (chunk := due.pop(key, None)) is None:
                problem = "arrived twice" if key in seen else "arrived but was not planned"
                raise incomplete(Chunk(*key, stop), problem)
            seen.add(key)
            if stop > chunk.stop:
                raise incomplete(Chunk(*key, stop), "overlaps its neighbour")
            if stop < chunk.stop:
                raise incomplete(chunk, f"is short: only {stop - chunk.start} bytes arrived")
            if chunk in self.latest:
                self.earlier.add(self.latest[chunk])
            self.latest[chunk] = receipt
        for chunk in due.values():
            raise incomplete(chunk, "is missing")

    def of_record(self, index: int, nbytes: int) -> list[Receipt]:
        """In order. Raises if they overlap, or leave a gap that nothing else can fill."""
        found, at, incomplete = [], 0, self._diagnosis.incomplete
        must_tile = index not in self.crossing and index not in self.partial
        for chunk in sorted(self.planned.get(index, ())):
            if chunk.start < at:
                raise incomplete(chunk, "overlaps its neighbour")
            if chunk.start > at and must_tile:
                raise incomplete(Chunk(index, at, chunk.start), "is missing")
            if (receipt := self.latest.get(chunk)) is None:
                raise incomplete(chunk, "is missing")
            found.append(receipt)
            at = chunk.stop
        if must_tile and at != nbytes:
            raise incomplete(Chunk(index, at, nbytes), "is missing")
        return found

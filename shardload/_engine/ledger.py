"""Proves that every chunk arrived once, and that the chunks add up to the saved CRC-32s."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from zlib_ng import zlib_ng

from shardload._base.errors import CorruptCheckpointError, IncompleteLoadError, damaged
from shardload._base.text import listed, quoted
from shardload._types.manifest import Manifest, Record
from shardload._types.tree import pieces_of
from shardload._types.work import Chunk, Receipt

_ADVICE = "Nothing was handed over. Load it again, and report this if it recurs."


class Ledger:
    """`records` is read afresh each time, so its owner may correct an entry."""

    def __init__(
        self,
        manifest: Manifest,
        records: Sequence[Record],
        chunks: Sequence[Chunk],
        skipped: Collection[int],
        *,
        checksum: bool,
    ) -> None:
        self._manifest, self._records, self._chunks = manifest, records, chunks
        self._skipped, self._checksum = skipped, checksum
        self._receipts: dict[int, Receipt] = {}
        self._earlier: dict[int, list[Receipt]] = defaultdict(list)
        self._by_record: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self._by_record[chunk.record].append(chunk)
        self._open = set(self._by_record)
        self._verified: set[int] = set()
        # By record, what is wrong with it although its bytes read the same twice.
        self.damage: dict[int, str] = {}

    def enter(self, rank: int, planned: Iterable[Chunk], receipts: Iterable[Receipt]) -> None:
        """Take one rank's receipts for one pass. Raises unless they match its plan one to one."""
        due = {chunk.id: chunk for chunk in planned}
        seen: set[int] = set()
        for receipt in receipts:
            number, record, start, stop = receipt[:4]
            if number in seen:
                raise self._incomplete(record, start, stop, rank, "arrived twice")
            seen.add(number)
            chunk = due.pop(number, None)
            if chunk is None or chunk.record != record:
                raise self._incomplete(record, start, stop, rank, "arrived but was not planned")
            if start < chunk.start or stop > chunk.stop:
                raise self._incomplete(record, start, stop, rank, "overlaps its neighbour")
            if start != chunk.start or stop != chunk.stop:
                problem = f"is short: only {stop - start} bytes arrived"
                raise self._incomplete(record, chunk.start, chunk.stop, rank, problem)
            if number in self._receipts:
                self._earlier[number].append(self._receipts[number])
                self._open.add(record)
            self._receipts[number] = receipt
        for chunk in due.values():
            raise self._incomplete(chunk.record, chunk.start, chunk.stop, rank, "is missing")

    def forget(self, rank: int) -> None:
        """The rank's memory is gone, so its receipts no longer count."""
        for chunk in self._chunks:
            if chunk.rank == rank:
                self._receipts.pop(chunk.id, None)
                self._open.add(chunk.record)

    def reopen(self, record: int) -> None:
        """The record's entry was corrected, so its bytes must be read again."""
        del self.damage[record]
        self._open.add(record)
        for chunk in self._by_record[record]:
            self._earlier.pop(chunk.id, None)

    def suspects(self) -> list[Chunk]:
        """The chunks to read again, once all ranks have reported. It also fills `damage`."""
        again: list[Chunk] = []
        for index in sorted(self._open):
            self._verified.discard(index)
            problem, doubted = self._audit(index)
            unsettled = [c for c in doubted if self._receipts[c.id] not in self._earlier[c.id]]
            again += unsettled
            if not unsettled:
                self._open.remove(index)
                if problem:
                    self.damage[index] = problem
        return sorted(again)

    def _audit(self, index: int) -> tuple[str, list[Chunk]]:
        """What is wrong with a record, and the chunks that could be the cause."""
        record, chunks = self._records[index], self._by_record[index]
        whole, size_so_far, at, crc = index not in self._skipped, 0, 0, 0
        flawed, twins = [], []
        for chunk in chunks:
            if (receipt := self._receipts.get(chunk.id)) is None:
                raise self._incomplete(index, chunk.start, chunk.stop, chunk.rank, "is missing")
            if receipt.flaw:
                flawed.append(chunk)
            if chunk.twin_of is not None:
                if receipt.crc != self._receipts[chunk.twin_of].crc:
                    twins.append(chunk)
                continue
            start, stop = receipt.start, receipt.stop
            if start < at:
                raise self._incomplete(index, start, stop, chunk.rank, "overlaps its neighbour")
            if start > at and whole:
                raise self._incomplete(index, at, start, chunk.rank, "is missing")
            crc = zlib_ng.crc32_combine(crc, receipt.crc, stop - start) if at else receipt.crc
            size_so_far, at = size_so_far + stop - start, stop
        if whole and size_so_far != record.nbytes:
            raise self._incomplete(index, at, record.nbytes, chunks[-1].rank, "is missing")
        if flawed:
            return self._receipts[flawed[0].id].flaw, flawed
        if self._checksum and record.crc is not None and size_so_far == record.nbytes:
            if crc != record.crc:
                return f"has CRC-32 {crc:08x}, where {record.crc:08x} was saved", chunks
            self._verified.add(index)
        else:  # nothing says which of two copies is the right one
            twins += {self._chunks[c.twin_of] for c in twins if c.twin_of is not None}
        return "reads differently on different ranks" if twins else "", twins

    def statuses(self) -> set[str]:
        """How far each record that was read has been checked."""
        if not self._checksum:
            return {"off"}
        unchecked = self._by_record.keys() - self._verified
        found = {"unavailable" if self._records[i].crc is None else "partial" for i in unchecked}
        return found | {"verified"} if self._verified else found

    def corruption(self) -> CorruptCheckpointError:
        index, problem = min(self.damage.items())
        record, names = self._records[index], self._tensors_on(self.damage)
        cause = f"record {quoted(record.name)} {problem}"
        if len(self.damage) > 1:
            cause += f", and {len(self.damage) - 1} more records are bad"
        if all(self._records[i].crc == 0 for i in self.damage):
            cause += " (a CRC of 0 means that it was saved under skip_data, with no weights)"
        error = damaged(
            self._manifest.files[record.file].name, f"{cause}; this hits {listed(names)}"
        )
        error.tensors = tuple(names)
        return error

    def unsteady(self, chunk: Chunk, reads: int) -> IncompleteLoadError:
        problem = f"failed its check, and was not the same twice in {reads} reads"
        advice = "Check the network and this machine's memory, or raise Config.retries."
        return self._incomplete(chunk.record, chunk.start, chunk.stop, chunk.rank, problem, advice)

    def _incomplete(
        self, index: int, start: int, stop: int, rank: int, problem: str, advice: str = _ADVICE
    ) -> IncompleteLoadError:
        where, uri = f"an unknown record ({index})", self._manifest.uri
        if 0 <= index < len(self._records):
            record = self._records[index]
            uri = self._manifest.files[record.file].name
            where = f"record {quoted(record.name)} (tensor {listed(self._tensors_on({index}), 3)})"
        return IncompleteLoadError(
            f"{uri}: the chunk at bytes {start}-{stop} of {where}, on rank {rank}, {problem}. "
            + advice
        )

    def _tensors_on(self, records: Collection[int]) -> list[str]:
        return [
            name
            for name, info in self._manifest.tensors.items()
            if any(p.view.record in records for part in info.parts for p in pieces_of(part))
        ]

"""All that a checksum can confirm, under one numbering: the records, then the objects' parts."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shardload._base.checksums import CRCS, Crc
from shardload._types.checksum import ObjectCheck, ObjectPart, PartialCrc, StoredChecksum
from shardload._types.manifest import Manifest, Record

RECORD_CRC = CRCS["CRC-32"]


class Check(NamedTuple):
    """Bytes that one checksum covers. A record's offsets count from its own start."""

    file: int
    start: int
    stop: int
    algorithm: Crc
    expected: int | None  # what their partial CRCs must add up to

    def total(self, crcs: Iterable[PartialCrc]) -> int:
        """A CRC is linear: moved to the end of the range, partial ones add up by XOR."""
        join, total = self.algorithm.join, 0
        for _, _, stop, crc in crcs:
            total ^= join(crc, 0, self.stop - stop) if stop < self.stop else crc
        return total


def record_check(record: Record, *, checksum: bool = True) -> Check:
    expected = record.expected_crc if checksum else None
    return Check(record.file, 0, record.nbytes, RECORD_CRC, expected)


class ObjectParts:
    """The checks that stores' checksums give, of files whose records have none.

    A hash takes a pass of its own, so it is used only if the load is `thorough`.
    """

    def __init__(self, manifest: Manifest, *, thorough: bool) -> None:
        self._records = manifest.records
        self.stored: dict[int, StoredChecksum] = {}  # by file
        self.checks: dict[int, Check] = {}
        self._first: dict[int, int] = {}
        number = len(manifest.records)
        for file, found in sorted(manifest.object_checks.items()):
            if isinstance(found, ObjectCheck) and (thorough or found.stored.is_joinable):
                stored = self.stored[file] = found.stored
                self._first[file] = number
                for start, stop, digest in stored.parts:
                    expected = int.from_bytes(digest, "big") if stored.is_joinable else None
                    self.checks[number] = Check(file, start, stop, stored.crc, expected)
                    number += 1

    def number_of(self, file: int, part: int) -> int:
        return self._first[file] + part

    def part_of(self, number: int) -> int:
        return number - self._first[self.checks[number].file]

    def part(self, number: int) -> ObjectPart:
        return self.stored[self.checks[number].file].parts[self.part_of(number)]

    def under(self, spans: Iterable[tuple[int, int, int]]) -> set[int]:
        """Those that hold some of these bytes: each a record, a start and a stop."""
        by_file = defaultdict(list)
        for index, start, stop in spans:
            record = self._records[index]
            if record.file in self.stored:
                by_file[record.file].append((record.offset + start, record.offset + stop))
        return {
            self.number_of(file, part)
            for file, found in by_file.items()
            for part in self.stored[file].parts_under(found)
        }

"""The checksum that a store keeps for one version of an object, and the CRCs that add up to it."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from shardload._base.checksums import CRCS, Crc
from shardload._base.text import listed

OWN_CRCS = "the file's CRC-32s"
_STOP = attrgetter("stop")


class ObjectPart(NamedTuple):
    start: int
    stop: int
    digest: bytes  # of a CRC, big-endian


class PartialCrc(NamedTuple):
    """The CRC of some bytes within one part. Offsets are in the object."""

    part: int
    start: int
    stop: int
    crc: int


class StoredChecksum(NamedTuple):
    holder: str  # "S3", "GCS" or "the Hub"
    algorithm: str
    # They tile the object. S3's composite checksums have one for each part of the upload.
    parts: tuple[ObjectPart, ...]

    @classmethod
    def whole(cls, holder: str, algorithm: str, size: int, digest: bytes) -> "StoredChecksum":
        return cls(holder, algorithm, (ObjectPart(0, size, digest),))

    @property
    def is_joinable(self) -> bool:
        return self.algorithm in CRCS

    @property
    def crc(self) -> Crc:
        """For partial CRCs. A hash is checked by a pass of its own, which yields this CRC too."""
        return CRCS.get(self.algorithm) or CRCS["CRC-32C"]

    def add(self, crcs: list[PartialCrc], start: int, data: Any, known: int | None = None) -> None:
        """Take the CRC of bytes at `start`, going on with the last of `crcs` if they follow it.

        `known` is their own CRC, if it has been taken.
        """
        rest = memoryview(data)
        while rest:
            part = self._part_at(start)
            piece = rest[: self.parts[part].stop - start]
            first, crc = start, 0
            if crcs and crcs[-1].stop == start and crcs[-1].part == part:
                _, first, _, crc = crcs.pop()
            start, rest = start + len(piece), rest[len(piece) :]
            known = None if rest else known
            crcs.append(PartialCrc(part, first, start, self.crc.extend(crc, piece, known)))

    def parts_under(self, spans: Iterable[tuple[int, int]]) -> list[int]:
        found: set[int] = set()
        for start, stop in spans:
            found.update(range(self._part_at(start), self._part_at(stop - 1) + 1))
        return sorted(found)

    def _part_at(self, offset: int) -> int:
        return bisect_right(self.parts, offset, key=_STOP)

    def joined(self, crcs: Iterable[PartialCrc], most_bytes: int) -> list[PartialCrc]:
        """CRCs within one part, with neighbours made one."""
        joined: list[PartialCrc] = []
        for piece in sorted(crcs):
            if joined and joined[-1].stop == piece.start <= joined[-1].start + most_bytes:
                last = joined.pop()
                crc = self.crc.join(last.crc, piece.crc, piece.stop - piece.start)
                piece = piece._replace(start=last.start, crc=crc)
            joined.append(piece)
        return joined

    def __str__(self) -> str:
        return f"{self.holder}'s {self.algorithm}" + " of each part" * (len(self.parts) > 1)


class ObjectCheck(NamedTuple):
    """How an object whose format has no checksum can be checked all the same."""

    stored: StoredChecksum
    # Of the bytes outside its records, taken from the very copy that was parsed.
    description: tuple[PartialCrc, ...]


def uncovered(names: Collection[str], why: str) -> str:
    return f"No checksum covers {listed(sorted(names), 3)}: the file has none, and {why}."

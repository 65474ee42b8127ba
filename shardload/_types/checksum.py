"""The checksum that a store keeps for one version of an object."""

from typing import NamedTuple

from shardload._base.checksums import CRCS


class ObjectPart(NamedTuple):
    start: int
    stop: int
    digest: bytes  # of a CRC, big-endian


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

    def __str__(self) -> str:
        return f"{self.holder}'s {self.algorithm}" + " of each part" * (len(self.parts) > 1)

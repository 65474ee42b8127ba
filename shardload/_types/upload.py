"""A file on its way to a store. All of these pickle, and hold no credentials."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parts:
    """How a file is cut: all parts but the last are equal. An empty file has one."""

    size: int
    part_bytes: int

    @property
    def count(self) -> int:
        return max(1, -(-self.size // self.part_bytes))

    def span(self, index: int) -> tuple[int, int]:
        return index * self.part_bytes, min(self.size, (index + 1) * self.part_bytes)


@dataclass(frozen=True)
class Upload:
    name: str  # relative to the sink's location
    parts: Parts
    overwrite: bool
    id: str  # ours, and part of every temporary name
    store_id: str = ""


@dataclass(frozen=True)
class PartReceipt:
    index: int
    crc: int  # by the store's algorithm; 0 if it compares none
    tag: str  # what the store needs to be told of the part at the commit


Staged = tuple[Upload, list[PartReceipt]]

"""Where each byte of a file that is to be written comes from. Shapes alone decide it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

Key = Hashable  # what all ranks call a record: a tensor's name, or a tuple that is a path to it


class Extent(NamedTuple):
    """One record: a tensor's elements in row-major order, or a storage's bytes."""

    key: Key
    start: int
    nbytes: int


class Gap(NamedTuple):
    """Bytes between records: a header, a descriptor, a directory or a whole small file."""

    start: int
    data: bytes
    crcs: Sequence[tuple[int, int]] = ()  # where in `data` a CRC-32 goes, and its record's index


def little_endian(crc: int) -> bytes:
    return crc.to_bytes(4, "little")


class FileLayout(NamedTuple):
    """Records and gaps are each in file order, and together they tile the file."""

    name: str  # below the place that is saved to; "" for that place itself
    records: Sequence[Extent]
    gaps: Sequence[Gap]
    spell_crc: Callable[[int], bytes] = little_endian  # always to the same length

    @property
    def size(self) -> int:
        return sum(r.nbytes for r in self.records) + sum(len(gap.data) for gap in self.gaps)

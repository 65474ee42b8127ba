"""What a checkpoint holds and where, whatever its format."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardload._base.text import format_size
from shardload._types.checksum import OWN_CRCS, ObjectCheck, uncovered
from shardload._types.geometry import Shape
from shardload._types.tree import Dense, Global, inner_first

if TYPE_CHECKING:
    import torch

Path = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class File:
    """One version of one object."""

    path: str = field(repr=False)  # may hold a signature; show `name` instead
    name: str
    size: int
    version: str  # empty where the store gives none
    # Finer than `version`, but it means something on one host only.
    local_version: Any = field(default=None, repr=False)


class Record(NamedTuple):
    """One stored run of tensor bytes."""

    file: int
    name: str
    offset: int  # in the whole file
    nbytes: int
    crc: int | None = None
    # Bytes that must stand at `header_offset`, just before the data. They confirm `offset`.
    expected_header: bytes = b""
    header_offset: int = 0
    deflated_bytes: int | None = None
    swap_width: int = 1  # above 1 if stored in the other byte order
    location: str = "cpu"
    # Bytes just before the data that count towards the store's checksum of the object.
    lead_bytes: int = 0
    # Bytes just after the data, of which the last 4 are its CRC-32. Then `crc` is None.
    trailer_bytes: int = 0
    # Its format knows nothing of `crc`, so another tool may have changed the bytes and kept it.
    is_crc_in_metadata: bool = False

    @property
    def has_crc(self) -> bool:
        return self.crc is not None or self.trailer_bytes > 0

    @property
    def expected_crc(self) -> int | None:
        """What its receipts add up to. They take in a trailer's CRC, which cancels the data's."""
        return 0 if self.trailer_bytes else self.crc

    @property
    def is_predicted(self) -> bool:
        """Its description was not read, so its header must be, whichever bytes are wanted."""
        return self.trailer_bytes > 0

    @property
    def is_indivisible(self) -> bool:
        return self.is_predicted or self.deflated_bytes is not None


class StoreTraits(NamedTuple):
    """What a plan must know of where the files are."""

    is_local: bool
    buffers_reads: bool
    is_encrypted: bool
    latency_s: float
    has_cache: bool = False  # on each node's disk

    @property
    def involves_a_disk(self) -> bool:
        return self.is_local or self.has_cache


@dataclass(slots=True, eq=False, repr=False)
class TensorInfo:
    """One named tensor. Public: `name`, `shape`, `dtype`, `nbytes` and `kind`."""

    name: str
    path: Path
    node: Any
    kind: str
    shape: Shape
    dtype: torch.dtype | None
    parts: tuple[Dense, ...]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in self.parts)

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.kind}, shape={self.shape}, dtype={self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Manifest:
    """A checkpoint's contents.

    Public: `uri`, `format`, `byteorder`, `tensors`, `nbytes` and `checksums`.
    """

    uri: str
    format: str
    byteorder: str
    tensors: Mapping[str, TensorInfo]
    files: tuple[File, ...]
    records: tuple[Record, ...]
    root: Any
    globals: frozenset[Global]
    store: StoreTraits
    ends_at: int  # in the first file
    # What no checksum covers although the records have them, as sentences for the report.
    unchecked: tuple[str, ...] = ()
    # A phrase to follow "is", where the file that was named is only a part of a checkpoint.
    part_of: str | None = None
    # If not, what a load builds of `root` must first be held against the allow-list.
    all_is_allowed: bool = True
    # By name, tensors of which the ranks saved different values, with the error for wanting one.
    disputed: Mapping[str, str] = field(default_factory=dict)
    # By file whose records have no CRC: how its store's checksum can be used, or why not.
    object_checks: Mapping[int, ObjectCheck | str] = field(default_factory=dict)
    # Whether `root` may nest more deeply than pickle can recurse.
    may_be_deep: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # Pickle recurses only into what it has not met yet.
        return {"_branches": inner_first(self.root) if self.may_be_deep else [], **vars(self)}

    @property
    def checksums(self) -> tuple[str, ...]:
        """What a load could verify, in sentences."""
        said = [f"A load checks {OWN_CRCS}."] * any(r.has_crc for r in self.records)
        files: dict[str, list[str]] = defaultdict(list)
        for file, check in self.object_checks.items():
            if isinstance(check, str):
                files[check].append(self.files[file].name)
            elif check.stored.is_joinable:
                said.append(f"A load of whole objects checks {check.stored}.")
            else:
                said.append(f"Only verify and checksum='required' check {check.stored}.")
        return (*dict.fromkeys(said), *(uncovered(names, why) for why, names in files.items()))

    @property
    def nbytes(self) -> int:
        """Bytes of tensor data, counting shared memory once."""
        return sum(record.nbytes for record in self.records)

    def __repr__(self) -> str:
        size = format_size(self.nbytes)
        part = f"; {self.part_of}" if self.part_of else ""
        return f"Manifest({self.uri!r}, {self.format}, {len(self.tensors)} tensors, {size}{part})"

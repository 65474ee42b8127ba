"""A zip's central directory, and where each entry's bytes begin."""

import struct
from typing import NamedTuple

from zlib_ng import zlib_ng

from shardload._base.config import KIB
from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder

STORED, DEFLATED = 0, 8
MARK_AT = 26  # in a local header: the two lengths that give the data's offset, then the name

_END = struct.Struct("<4s4H2LH")
_LOCATOR = struct.Struct("<4sLQL")
_END_64 = struct.Struct("<4sQ2H2L4Q")
_ENTRY = struct.Struct("<4s4x2H4x3L3H8xL")
_LOCAL = struct.Struct("<4s22x2H")
_HOW_STORED = struct.Struct("<6x2H")
_LENGTHS = struct.Struct("<2H")
_OVERFLOW = 0xFFFFFFFF
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_BEST_DEFLATE_RATIO = 1032
# The longest comment, and padding that a block device or an uploader added.
_FURTHEST_END = 128 * KIB


class ZipEntry(NamedTuple):
    name: bytes
    header: int  # relative to the archive, like `room_end`
    room_end: int  # the next header, or the directory
    stored_bytes: int
    nbytes: int
    crc: int
    method: int
    flags: int


class Archive:
    """The zip at bytes `start` to `stop` of a file."""

    def __init__(
        self, builder: ManifestBuilder, cached: CachedFile, start: int, stop: int, tail_bytes: int
    ) -> None:
        self.cached, self.start, self.name = cached, start, cached.name
        self._builder, self._size = builder, stop - start
        count, first, size = self._find_directory(tail_bytes)
        builder.allow_bytes(self.name, "its zip directory", size, "max_directory_bytes")
        try:
            self.entries = self._parse(self._read(first, first + size), count, first)
        except struct.error:
            raise damaged(self.name, "its zip directory ends early") from None

    def _read(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self._size:
            raise damaged(self.name, "its zip directory points outside the archive")
        return self.cached.read(self.start + start, self.start + stop)

    def _find_directory(self, tail_bytes: int) -> tuple[int, int, int]:
        for reach in (tail_bytes, _FURTHEST_END):
            base = max(0, self._size - reach)
            tail = self._read(base, self._size)
            at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
            while at >= 0:  # a comment may hold the signature too
                if found := self._read_end(base + at):
                    return found
                at = tail.rfind(b"PK\5\6", 0, at)
        raise damaged(self.name, "it is truncated, for its zip directory is missing or broken")

    def _read_end(self, at: int) -> tuple[int, int, int] | None:
        *_, count, size, first, _ = _END.unpack(self._read(at, at + _END.size))
        if at >= _LOCATOR.size + _END_64.size:
            signature, _, at_64, _ = _LOCATOR.unpack(self._read(at - _LOCATOR.size, at))
            if signature == b"PK\6\7" and at_64 + _END_64.size <= at:
                at = at_64
                *_, count, size, first = _END_64.unpack(self._read(at, at + _END_64.size))
        return (count, first, size) if first + size == at else None

    @gc_paused()
    def _parse(self, directory: bytes, count: int, directory_at: int) -> dict[bytes, ZipEntry]:
        rows, at, unpack = [], 0, _ENTRY.unpack_from
        while at < len(directory):
            signature, flags, method, crc, stored, size, named, extra, comment, header = unpack(
                directory, at
            )
            if signature != b"PK\1\2":
                raise damaged(self.name, f"its zip directory is broken at byte {at}")
            at += _ENTRY.size + named
            if stored == _OVERFLOW or size == _OVERFLOW or header == _OVERFLOW:
                size, stored, header = _widen(directory[at : at + extra], size, stored, header)
            rows.append((header, directory[at - named : at], stored, size, crc, method, flags))
            at += extra + comment
        if at != len(directory) or len(rows) % 0x10000 != count % 0x10000:
            raise damaged(self.name, f"its zip directory has {len(rows)} entries, not {count}")
        rows.sort()
        ends = [*(row[0] for row in rows[1:]), directory_at]
        entries = {}
        for (header, name, stored, size, crc, method, flags), end in zip(rows, ends, strict=False):
            if header + _LOCAL.size + len(name) + stored > end:
                raise damaged(self.name, f"its record {shown(name)} overlaps the next")
            if name in entries:
                raise damaged(self.name, f"it has two records named {shown(name)}")
            entries[name] = ZipEntry(name, header, end, stored, size, crc, method, flags)
        return entries

    def require_readable(self, entry: ZipEntry) -> None:
        if entry.flags & _ENCRYPTED or entry.method not in (STORED, DEFLATED):
            # The directory has no checksum, but the local header has both again.
            flags, method = _HOW_STORED.unpack(
                self._read(entry.header, entry.header + _HOW_STORED.size)
            )
            if (flags & _ENCRYPTED, method) != (entry.flags & _ENCRYPTED, entry.method):
                raise self._contradiction(entry)
        if entry.flags & _ENCRYPTED:
            raise UnsupportedFormatError(f"{self.name} is an encrypted zip. Decrypt it first.")
        if entry.method not in (STORED, DEFLATED):
            raise UnsupportedFormatError(
                f"{self.name}: record {shown(entry.name)} uses zip compression method "
                f"{entry.method}. Zip it again, stored or deflated."
            )
        if entry.method == STORED:
            possible = entry.nbytes == entry.stored_bytes
        else:
            possible = entry.nbytes <= entry.stored_bytes * _BEST_DEFLATE_RATIO
            self._builder.inflated_bytes += entry.nbytes
            inflated = self._builder.inflated_bytes
            self._builder.allow_bytes(self.name, "inflating it", inflated, "max_inflated_bytes")
        if not possible:
            raise damaged(
                self.name,
                f"record {shown(entry.name)} claims {entry.nbytes} bytes in {entry.stored_bytes}",
            )

    def data_offsets(self, entries: list[ZipEntry], alignment: int) -> list[int]:
        """Derived where torch wrote the entry; read from local headers where another tool did."""
        derived = [_derive_offset(entry, alignment) for entry in entries]
        unknown = [entry for entry, at in zip(entries, derived, strict=True) if at is None]
        self._prefetch_headers(unknown)
        return [
            self.read_offset(entry) if at is None else at
            for entry, at in zip(entries, derived, strict=True)
        ]

    def confirm_names(self, entries: list[ZipEntry]) -> None:
        """The directory has no checksum, but each local header has the name again."""
        self._prefetch_headers(entries)
        for entry in entries:
            self.read_offset(entry)

    def _prefetch_headers(self, entries: list[ZipEntry]) -> None:
        heads = ((e.header, e.header + _LOCAL.size + len(e.name)) for e in entries)
        spans = [(self.start + start, self.start + stop) for start, stop in heads]
        self.cached.prefetch(spans, gap=self._builder.config.gap_bytes)

    def read_offset(self, entry: ZipEntry) -> int:
        header = self._read(entry.header, entry.header + _LOCAL.size + len(entry.name))
        signature, named, extra = _LOCAL.unpack_from(header)
        at = entry.header + _LOCAL.size + named + extra
        if (
            signature != b"PK\3\4"
            or (named, header[_LOCAL.size :]) != (len(entry.name), entry.name)
            or at + entry.stored_bytes > entry.room_end
        ):
            raise self._contradiction(entry)
        return at

    def _contradiction(self, entry: ZipEntry) -> Exception:
        return damaged(self.name, f"the header of {shown(entry.name)} contradicts the directory")

    def prefetch(self, entries: list[ZipEntry]) -> None:
        self.cached.prefetch((self.start + e.header, self.start + e.room_end) for e in entries)

    def contents(self, entry: ZipEntry, *, check: bool) -> bytes:
        self.require_readable(entry)
        at = self.read_offset(entry)
        data = self._read(at, at + entry.stored_bytes)
        if entry.method == DEFLATED:
            try:
                data = zlib_ng.decompressobj(-15).decompress(data, entry.nbytes + 1)
            except zlib_ng.error:  # type: ignore[misc]
                raise damaged(self.name, f"record {shown(entry.name)} does not inflate") from None
        crc = zlib_ng.crc32(data)
        if len(data) != entry.nbytes or (check and entry.crc and crc != entry.crc):
            raise damaged(
                self.name,
                f"record {shown(entry.name)} has CRC-32 {crc:08x}, where {entry.crc:08x} was saved",
            )
        return data


def mark_of(entry: ZipEntry, data_offset: int) -> bytes:
    """What the local header must say if the data really begins at `data_offset`."""
    named = len(entry.name)
    return _LENGTHS.pack(named, data_offset - entry.header - _LOCAL.size - named) + entry.name


def shown(name: bytes) -> str:
    return quoted(name.decode(errors="replace"))


def _derive_offset(entry: ZipEntry, alignment: int) -> int | None:
    """Torch pads the local header alone, so work forward and backward, and trust agreement."""
    large, far = entry.nbytes >= _OVERFLOW, entry.header >= _OVERFLOW
    if entry.method != STORED or not (entry.flags & _HAS_DESCRIPTOR or entry.nbytes == 0):
        return None
    zip64 = 4 + 16 * large + 8 * far if large or far else 0
    forward = entry.header + _LOCAL.size + len(entry.name) + 4 + zip64
    forward += -forward % alignment
    descriptor = 0 if entry.nbytes == 0 else 24 if large or far else 16
    return forward if forward == entry.room_end - descriptor - entry.nbytes else None


def _widen(extra: bytes, *fields: int) -> list[int]:
    """Replace each field that overflowed with its value in the zip64 extra."""
    at = 0
    while (block := _LENGTHS.unpack_from(extra, at))[0] != 1:
        at += _LENGTHS.size + block[1]
    wide = iter(struct.unpack_from(f"<{fields.count(_OVERFLOW)}Q", extra, at + _LENGTHS.size))
    return [next(wide) if value == _OVERFLOW else value for value in fields]

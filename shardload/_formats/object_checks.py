"""Finds the store's checksum for each file whose format has none, and accounts for its header."""

from collections import defaultdict
from collections.abc import Iterator

from shardload._base.config import KIB, MIB
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._storage.store import NoChecksum
from shardload._types.checksum import ObjectCheck, PartialCrc, StoredChecksum
from shardload._types.manifest import Record

# Unread bytes just before a record, such as a zip's local header, are read with the record.
_LONGEST_LEAD = 64 * KIB
# Others are fetched now, if few. If not, the object holds data that a load has no use for.
_MOST_STRAY_BYTES, _MOST_STRAY_RUNS = MIB, 32

Span = tuple[int, int]


def find(builder: ManifestBuilder) -> dict[int, ObjectCheck | str]:
    """By file, its check or why it has none. Sets the `lead_bytes` of the records."""
    records, by_file = builder.records, defaultdict(list)
    for index, record in enumerate(records):
        if not record.has_crc and record.nbytes:
            by_file[record.file].append(index)
    if not builder.reading.wants_stores_checksum or not by_file:
        return {}
    opened = builder.opened()

    def check(file: int) -> ObjectCheck | str:
        indexes = sorted(by_file[file], key=lambda index: records[index].offset)
        if any(records[index].deflated_bytes is not None for index in indexes):
            return "its records are compressed"
        try:
            stored = builder.source.checksum(builder.files[file])
        except NoChecksum as reason:
            return str(reason)
        return ObjectCheck(stored, _description(stored, opened[file], records, indexes))

    return dict(zip(by_file, in_parallel(builder.source, check, list(by_file)), strict=True))


def _description(
    stored: StoredChecksum, cached: CachedFile, records: list[Record], indexes: list[int]
) -> tuple[PartialCrc, ...]:
    gaps, at = [], 0
    for index in indexes:
        record = records[index]
        if at < record.offset:
            start, stop = (cached.missing(at, record.offset) or [(0, 0)])[-1]
            lead = stop - start if stop == record.offset and stop - start <= _LONGEST_LEAD else 0
            records[index] = record._replace(lead_bytes=lead)
            gaps.append((at, record.offset - lead))
        at = max(at, record.offset + record.nbytes)
    gaps.append((at, cached.size))
    stray = [span for gap in gaps for span in cached.missing(*gap)]
    if len(stray) <= _MOST_STRAY_RUNS and sum(b - a for a, b in stray) <= _MOST_STRAY_BYTES:
        cached.prefetch(stray)
    crcs: list[PartialCrc] = []
    for gap in gaps:
        for start, stop in _held(cached, *gap):
            stored.add(crcs, start, cached.read(start, stop))
    return tuple(crcs)


def _held(cached: CachedFile, start: int, stop: int) -> Iterator[Span]:
    for first, last in [*cached.missing(start, stop), (stop, stop)]:
        if start < first:
            yield start, first
        start = last

"""From a location to a Manifest: finds the format, and hands the file to its reader."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardload._base.config import Config
from shardload._base.errors import (
    CorruptCheckpointError,
    LimitError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._base.text import printable
from shardload._formats import contents, listing, object_checks, unused_records, whole_folder
from shardload._formats.contents import Contents
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._formats.naming import name_tensors
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import pieces_of

# Each can come from a bit flipped on the way, as well as from the file.
_BAD_CONTENT = (CorruptCheckpointError, UnsupportedFormatError, UnsafeCheckpointError, LimitError)


def read_manifest(
    location: Location, reading: ParseOptions, config: Config, skew: int = 0
) -> Manifest:
    with Source(location, config) as source:
        return read_manifest_from(source, reading, skew)


def read_manifest_from(source: Source, reading: ParseOptions, skew: int = 0) -> Manifest:
    """Leaves `source` open, so that the load can go on with its connections."""
    complaints: set[str] = set()
    while True:
        try:
            return _read(ManifestBuilder(source, reading, skew + 2 * len(complaints)))
        except _BAD_CONTENT as error:
            # The fault is the file's once two readings agree on it.
            spent = source.store.is_local or len(complaints) == source.config.retries
            if spent or str(error) in complaints:
                raise
            complaints.add(str(error))
            source.count(retries=1)


def _read(builder: ManifestBuilder) -> Manifest:
    source = builder.source
    try:
        found = _find(builder, source.location.path)
        tensors = name_tensors(found.name, found.root, builder.config)
        if builder.reading.folder == "all":
            tensors |= _tensors_set_aside(builder, _records_of(tensors.values()))
        elif builder.aside:
            unused_records.drop(builder, tensors.values())
        checks = object_checks.find(builder)
    finally:  # a replacement also explains bytes that make no sense
        for file in builder.files:
            source.confirm(file)
    disputed = builder.disputed
    return Manifest(
        uri=found.name,
        format=found.format,
        byteorder=builder.byteorder,
        tensors=tensors,
        files=tuple(builder.files),
        records=tuple(builder.records),
        root=found.root,
        globals=frozenset(builder.globals),
        is_local=source.store.is_local,
        buffers_reads=source.store.buffers_reads,
        is_encrypted=source.store.is_encrypted,
        ends_at=builder.ends_at or builder.files[0].size,
        retries=source.retries,
        latency_s=source.latency_s,
        unchecked=tuple(dict.fromkeys(builder.unchecked)),
        part_of=found.part_of,
        object_checks=checks,
        may_be_deep=builder.config.max_nesting > Config.max_nesting,
        disputed={
            name: disputed[part]
            for name, info in (tensors.items() if disputed else ())
            for part in info.parts
            if part in disputed
        },
    )


def _find(builder: ManifestBuilder, path: str) -> Contents:
    try:
        cached = builder.open(path)
    except (FileNotFoundError, PermissionError) as error:
        # Without the right to list, a store denies what does not exist, such as a folder's path.
        if matched := contents.of_rank_pattern(builder, path):
            return matched
        is_file = listing.looks_like_a_file(builder.source.store.split(path)[1])
        if isinstance(error, PermissionError) and is_file:
            raise
        if (folder := listing.of(builder, path)) is None:
            raise
    else:
        return contents.of_named_file(builder, cached)
    if builder.reading.folder == "all":
        return whole_folder.read(builder, folder)
    found = contents.of_folder(builder, folder)
    if builder.reading.folder == "main, naming the rest":
        whole_folder.note_what_is_left(builder, folder)
    return found


def _records_of(tensors: Iterable[TensorInfo]) -> set[int]:
    return {p.view.record for info in tensors for part in info.parts for p in pieces_of(part)}


def _tensors_set_aside(
    builder: ManifestBuilder, used: set[int]
) -> Iterator[tuple[str, TensorInfo]]:
    seen: Counter[str] = Counter()
    for label, root in builder.aside:
        seen[label] += 1  # two folders may each have a file of one name
        prefix = f"{label}#{seen[label]}" if seen[label] > 1 else label
        for name, info in name_tensors(printable(label), root, builder.config).items():
            if not _records_of([info]) <= used:
                yield f"{prefix}:{name}", replace(info, name=f"{prefix}:{name}")

"""From a location to a Manifest: finds the format, and hands the file to its reader."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardload._base.config import Config
from shardload._base.errors import (
    CorruptCheckpointError,
    LimitError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._formats import (
    dcp,
    diagnose,
    folder,
    hf_index,
    paddle,
    safetensors,
    torch_legacy,
    torch_zip,
)
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._formats.naming import name_tensors
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._types.manifest import Manifest

# Each can come from a bit flipped on the way, as well as from the file.
_BAD_CONTENT = (CorruptCheckpointError, UnsupportedFormatError, UnsafeCheckpointError, LimitError)


class _Format(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]
    read: Callable[[ManifestBuilder, CachedFile], Any]


_SINGLE_FILES = (
    _Format("torch", lambda head: head.startswith((b"PK\3\4", b"PK\5\6")), torch_zip.read),
    _Format("torch-legacy", torch_legacy.matches, torch_legacy.read),
    _Format("safetensors", safetensors.matches, safetensors.read),
    _Format("paddle", paddle.matches, paddle.read),
)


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
        cached = builder.open(source.location.path)
    except FileNotFoundError:
        if (found := folder.open_checkpoint_in(builder, source.location.path)) is None:
            raise
        cached = found
    try:
        root = _read_any(builder, cached)
        tensors = name_tensors(cached.name, root, builder.config)
    finally:  # a replacement also explains bytes that make no sense
        for file in builder.files:
            source.confirm(file)
    return Manifest(
        uri=cached.name,
        format=builder.format,
        byteorder=builder.byteorder,
        tensors=tensors,
        files=tuple(builder.files),
        records=tuple(builder.records),
        root=root,
        globals=frozenset(builder.globals),
        is_local=source.store.is_local,
        buffers_reads=source.store.buffers_reads,
        ends_at=builder.ends_at or cached.size,
        retries=source.retries,
        latency_s=source.latency_s,
    )


def _read_any(builder: ManifestBuilder, cached: CachedFile) -> Any:
    head = cached.head()
    if dcp.matches(head):
        builder.format = "dcp"
        return dcp.read(builder, cached)
    # Past a byte order mark, blank lines, and the zero bytes of UTF-16.
    is_json = head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{")
    if is_json and not any(known.matches(head) for known in _SINGLE_FILES):
        root = hf_index.read(builder, cached, _read_single_file)
        builder.format += "-shards"
        return root
    return _read_single_file(builder, cached)


def _read_single_file(builder: ManifestBuilder, cached: CachedFile) -> Any:
    head = cached.head()
    found = next((known for known in _SINGLE_FILES if known.matches(head)), None)
    if found is None:
        raise diagnose.what_it_is(cached.name, head)
    builder.format = found.name
    return found.read(builder, cached)

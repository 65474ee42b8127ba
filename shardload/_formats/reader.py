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
from shardload._formats.draft import Draft, Reading
from shardload._formats.naming import name_tensors
from shardload._formats.window import Window
from shardload._sources.location import Location
from shardload._sources.source import Source
from shardload._types.manifest import Manifest

# Each can come from a bit flipped on the way, as well as from the file.
_BAD_CONTENT = (CorruptCheckpointError, UnsupportedFormatError, UnsafeCheckpointError, LimitError)


class _Format(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]
    read: Callable[[Draft, Window], Any]


_SINGLE_FILES = (
    _Format("torch", lambda head: head.startswith((b"PK\3\4", b"PK\5\6")), torch_zip.read),
    _Format("torch-legacy", torch_legacy.matches, torch_legacy.read),
    _Format("safetensors", safetensors.matches, safetensors.read),
    _Format("paddle", paddle.matches, paddle.read),
)


def read_manifest(location: Location, reading: Reading, config: Config, skew: int = 0) -> Manifest:
    complaints: set[str] = set()
    with Source(location, config) as source:
        while True:
            try:
                draft = Draft(source, reading, skew + 2 * len(complaints))
                return _read(draft)
            except _BAD_CONTENT as error:
                # The fault is the file's once two readings agree on it.
                spent = source.store.is_local or len(complaints) == config.retries
                if spent or str(error) in complaints:
                    raise
                complaints.add(str(error))
                source.count(retries=1)


def _read(draft: Draft) -> Manifest:
    source = draft.source
    try:
        window = draft.open(source.location.path)
    except FileNotFoundError:
        if (found := folder.open_checkpoint_in(draft, source.location.path)) is None:
            raise
        window = found
    try:
        root = _read_any(draft, window)
        tensors = name_tensors(window.name, root, draft.config)
    finally:  # a replacement also explains bytes that make no sense
        for file in draft.files:
            source.confirm(file)
    return Manifest(
        uri=window.name,
        format=draft.format,
        byteorder=draft.byteorder,
        tensors=tensors,
        files=tuple(draft.files),
        records=tuple(draft.records),
        root=root,
        globals=frozenset(draft.globals),
        is_local=source.store.is_local,
        buffers_reads=source.store.buffers_reads,
        ends_at=draft.ends_at or window.size,
        retries=source.retries,
        latency_s=source.latency_s,
    )


def _read_any(draft: Draft, window: Window) -> Any:
    head = window.head()
    if dcp.matches(head):
        draft.format = "dcp"
        return dcp.read(draft, window)
    # Past a byte order mark, blank lines, and the zero bytes of UTF-16.
    is_json = head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{")
    if is_json and not any(known.matches(head) for known in _SINGLE_FILES):
        root = hf_index.read(draft, window, _read_single_file)
        draft.format += "-shards"
        return root
    return _read_single_file(draft, window)


def _read_single_file(draft: Draft, window: Window) -> Any:
    head = window.head()
    found = next((known for known in _SINGLE_FILES if known.matches(head)), None)
    if found is None:
        raise diagnose.what_it_is(window.name, head)
    draft.format = found.name
    return found.read(draft, window)

"""Compares the files that hold no tensors, such as indexes, with their store's checksum.

They decide what else is read, so this cannot wait for the ledger.
"""

import contextlib

from shardload._base.checksums import digest
from shardload._base.errors import damaged
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.torch import torch_zip
from shardload._storage.source import Source
from shardload._storage.store import NoChecksum
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File


def confirm_all(builder: ManifestBuilder) -> set[str]:
    """Of the files that were read whole and have no checksum of their own, the confirmed paths."""
    with_data = {record.file for record in builder.records if record.nbytes}
    small = [
        cached
        for cached in builder.seen()
        if builder.reading.checksum and cached.index not in with_data
        if cached.size and not cached.missing(0, cached.size)
        if not torch_zip.matches(cached.head())
    ]

    def confirmed_path(cached: CachedFile) -> str:
        data = cached.read(0, cached.size)
        return cached.file.path if confirm(builder.source, cached.file, data) else ""

    return set(in_parallel(builder.source, confirmed_path, small)) - {""}


def confirm(source: Source, file: File, data: bytes) -> bool:
    """False if the store has no checksum of it. Raises if it has another."""
    with contextlib.suppress(NoChecksum):
        compare(file, source.checksum(file), data)
        return True
    return False


def compare(file: File, stored: StoredChecksum, data: bytes | memoryview) -> None:
    for start, stop, saved in stored.parts:
        # The digest is in the message, by which two readings that agree can be told.
        if (found := digest(stored.algorithm, data[start:stop])) != saved:
            cause = f"its bytes give {found.hex()}, where {stored} is {saved.hex()}"
            raise damaged(file.name, cause)

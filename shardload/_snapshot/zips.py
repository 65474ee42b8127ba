"""A torch zip as records that tile the whole file, so that its own CRCs check the copy."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from zlib_ng import zlib_ng

from shardload._base.errors import CorruptCheckpointError, LimitError, damaged
from shardload._base.text import quoted
from shardload._formats import listing
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.torch import torch_zip
from shardload._formats.torch.zip_directory import MARK_AT, STORED, Archive, mark_of, shown
from shardload._types.manifest import Record

# These are not worth a request to find out.
_NO_ZIPS = (".safetensors", ".distcp", ".json", ".txt", ".md", ".py")


class TorchZip:
    def __init__(self, archive: Archive) -> None:
        self._cached, entries = archive.cached, list(archive.entries.values())
        for entry in entries:
            archive.require_readable(entry)
        self._entries = list(zip(entries, archive.data_offsets(entries, 64), strict=True))

    @classmethod
    def of(cls, builder: ManifestBuilder, cached: CachedFile) -> "TorchZip | None":
        """None for any other file, and for one that was saved without CRCs."""
        if cached.name.endswith(_NO_ZIPS) or not torch_zip.matches(
            cached.read(0, min(cached.size, 4))
        ):
            return None
        try:
            archive = Archive(builder, cached, 0, cached.size, PROBE_BYTES)
        except (CorruptCheckpointError, LimitError):
            if cached.name.endswith(listing.SUFFIXES):
                raise
            return None  # nothing says that it is torch's
        pickles = (e for name, e in archive.entries.items() if name.endswith(b"/data.pkl"))
        return cls(archive) if any(entry.crc for entry in pickles) else None

    def records(self) -> Iterator[Record]:
        cached, done = self._cached, 0
        for entry, at in self._entries:
            if entry.method == STORED and entry.nbytes:
                name = entry.name.partition(b"/")[2].decode(errors="replace")
                yield Record(cached.index, f"the header of {name}", done, at - done)
                yield Record(cached.index, name, at, entry.nbytes, entry.crc)
                done = at + entry.nbytes
        start = self._entries[-1][0].room_end
        if done < start:
            yield Record(cached.index, "the end of the last record", done, start - done)
        # The directory has no CRC, so its copy must equal the reading that these came from.
        crc = zlib_ng.crc32(cached.read(start, cached.size))
        yield Record(cached.index, "the directory", start, cached.size - start, crc)

    def check_the_rest(self, copy: Path) -> None:
        """What `records` cannot: the local headers, and the entries that are compressed."""
        name = self._cached.name
        with copy.open("rb") as file:
            for entry, at in self._entries:
                mark = mark_of(entry, at)
                header = os.pread(file.fileno(), MARK_AT + len(mark), entry.header)
                if not torch_zip.matches(header) or header[MARK_AT:] != mark:
                    cause = f"the header of {shown(entry.name)} contradicts the directory"
                    raise damaged(name, f"{cause} (CRC-32 {zlib_ng.crc32(header):08x})")
        if any(entry.method != STORED for entry, _ in self._entries):
            try:
                with zipfile.ZipFile(copy) as archive:
                    flaw = archive.testzip()
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                flaw = str(error)
            if flaw:
                raise damaged(name, f"a compressed record fails its check: {quoted(flaw)}")

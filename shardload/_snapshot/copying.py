"""Copies whole objects into files. To a session it is a load, whose records tile each object."""

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from shardload._base.errors import MismatchError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._formats import small_files
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._memory.allocation import Allocation
from shardload._read.checkpoint import Checkpoint
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._read.restarts import Restarts, doubting
from shardload._snapshot import headers
from shardload._snapshot.inventory import on_all_cores
from shardload._snapshot.writing import Files
from shardload._snapshot.zips import TorchZip
from shardload._storage.store import NoChecksum
from shardload._types.checksum import ObjectCheck, StoredChecksum
from shardload._types.manifest import File, Manifest, Record, StoreTraits
from shardload._types.work import Demand, Target


class Copied(NamedTuple):
    crc: int
    is_verified: bool


def copy(
    options: LoadOptions, source: HeadStartSource, files: Mapping[Path, File]
) -> dict[Path, Copied]:
    """Fill these files, which exist."""
    restarts, done = Restarts(options.config.retries), dict[Path, Copied]()

    def attempt() -> list[None]:
        builder = ManifestBuilder(source, restarts.reading(options.reading))
        left = [path for path in files if path not in done]  # a restart is only for these
        with doubting(source):
            copies = in_parallel(
                source, lambda n: _Copy(builder, n, left[n], files[left[n]]), [*range(len(left))]
            )
        manifest = _manifest(options, source, copies)
        restarts.compare(restarts.retries, manifest)
        into = Files(manifest.records, left)
        if manifest.records:
            _transfer(options, source, manifest, into)

        def finish(each: _Copy) -> None:
            with doubting(source):
                each.check_the_rest()
            done[each.path] = Copied(into.crc_of(each.path), each.is_verifiable)

        on_all_cores(finish, copies)
        return []

    list(restarts.repeat(attempt))
    return done


class _Copy:
    """One file, and how it is checked."""

    def __init__(self, builder: ManifestBuilder, index: int, path: Path, file: File) -> None:
        self.path, self.file, self._source = path, file, builder.source
        self._stored: StoredChecksum | None = None
        self._zip: TorchZip | None = None
        reading, why, own = builder.reading, "", list[Record]()
        if reading.checksum and file.size:
            try:
                self._stored = self._source.checksum(file)
            except NoChecksum as reason:
                why = str(reason)
            cached = CachedFile(self._source, file, index, b"", reading.fresh)
            self._zip = TorchZip.of(builder, cached)
            if self._zip:
                own = list(self._zip.records())
            elif not self._stored:
                own = headers.records_with_crcs(builder, cached)
        self.is_verifiable = bool(self._stored or own or not file.size)
        if reading.required and not self.is_verifiable and headers.holds_tensors(path.name):
            raise MismatchError(
                f"{file.name} cannot be verified: the file has no checksum, and {why}. Upload it "
                "to S3 or GCS with a CRC, or drop checksum='required'."
            )
        whole = [Record(index, path.name, 0, file.size)] if file.size else []
        self.records = own or whole
        stored = None if self._zip else self._stored
        # Checked as the bytes arrive, so that only what fails is read again.
        self.check = ObjectCheck(stored, ()) if stored and stored.is_joinable else None

    def check_the_rest(self) -> None:
        """On the copy, since a hash takes the bytes in order."""
        if self._zip:
            self._zip.check_the_rest(self.path)
        if self._stored and not self.check:
            with self.path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            small_files.compare(self.file, self._stored, data)


def _manifest(options: LoadOptions, source: HeadStartSource, copies: Sequence[_Copy]) -> Manifest:
    store = source.store
    return Manifest(
        uri=options.location.name,
        format="files",
        byteorder="little",
        tensors={},
        files=tuple(each.file for each in copies),
        records=tuple(record for each in copies for record in each.records),
        root={},
        globals=frozenset(),
        store=StoreTraits(
            store.is_local, store.buffers_reads, store.is_encrypted, source.latency_s
        ),
        ends_at=0,
        object_checks={n: each.check or "it is checked later" for n, each in enumerate(copies)},
    )


def _transfer(
    options: LoadOptions, source: HeadStartSource, manifest: Manifest, into: Files
) -> None:
    allocation = Allocation(manifest, Demand([Target(torch.uint8, (0,))], into.items), [CPU])
    allocation.destinations = into
    # `_Copy` sees to what those two would.
    options = replace(options, reading=replace(options.reading, thorough=False, required=False))
    with into.syncing():
        Checkpoint(options, Channel(), source, manifest).read(allocation, (), "cpu")

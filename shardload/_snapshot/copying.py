"""Copies whole objects into files. To a session it is a load, whose records tile each object."""

import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from shardload._base.errors import MismatchError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._formats import small_files
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._memory.allocation import Allocation
from shardload._memory.destinations import Destinations
from shardload._native.objects import bytes_of
from shardload._read.checkpoint import Checkpoint
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._read.restarts import Restarts, doubting
from shardload._snapshot import headers
from shardload._snapshot.inventory import on_all_cores
from shardload._snapshot.zips import TorchZip
from shardload._storage.store import NoChecksum
from shardload._types.checksum import ObjectCheck, StoredChecksum
from shardload._types.manifest import File, Manifest, Record, StoreTraits
from shardload._types.work import Demand, ReadItem, Target


def copy(options: LoadOptions, source: HeadStartSource, files: Mapping[Path, File]) -> set[Path]:
    """Fill these files, which exist. Returns those that no checksum covers."""
    restarts, left, unverified = Restarts(options.config.retries), dict(files), set[Path]()

    def attempt() -> list[None]:
        builder = ManifestBuilder(source, restarts.reading(options.reading))
        with doubting(source):
            copies = in_parallel(
                source, lambda pair: _Copy(builder, pair[0], *pair[1]), [*enumerate(left.items())]
            )
        manifest = _manifest(options, source, copies)
        restarts.compare(restarts.retries, manifest)
        _transfer(options, source, manifest, [each.path for each in copies])

        def finish(each: _Copy) -> None:
            with doubting(source):
                each.check_the_rest()
            del left[each.path]  # a restart is for the others
            unverified.update([] if each.is_verifiable else [each.path])

        on_all_cores(finish, copies)
        return []

    list(restarts.repeat(attempt))
    return unverified


class _Copy:
    """One file, and how it is checked."""

    def __init__(self, builder: ManifestBuilder, index: int, path: Path, file: File) -> None:
        self.path, self.file, self._source = path, file, builder.source
        self._stored: StoredChecksum | None = None
        self._zip: TorchZip | None = None
        reading, why = builder.reading, ""
        if reading.checksum and file.size:
            try:
                self._stored = self._source.checksum(file)
            except NoChecksum as reason:
                why = str(reason)
            self._zip = TorchZip.of(
                builder, CachedFile(self._source, file, index, b"", reading.fresh)
            )
        self.is_verifiable = bool(self._stored or self._zip or not file.size)
        if reading.required and not self.is_verifiable and headers.holds_tensors(path.name):
            raise MismatchError(
                f"{file.name} cannot be verified: the file has no checksum, and {why}. Upload it "
                "to S3 or GCS with a CRC, or drop checksum='required'."
            )
        whole = [Record(index, path.name, 0, file.size)] if file.size else []
        self.records = list(self._zip.records()) if self._zip else whole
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
    options: LoadOptions, source: HeadStartSource, manifest: Manifest, paths: list[Path]
) -> None:
    if not (records := manifest.records):
        return
    items = [ReadItem(n, 0, record.nbytes, 0, torch.uint8) for n, record in enumerate(records)]
    allocation = Allocation(manifest, Demand([Target(torch.uint8, (0,))], items), [CPU])
    allocation.destinations = _Files(allocation.targets, items, records, paths)
    options = replace(options, reading=replace(options.reading, thorough=False, required=False))
    Checkpoint(options, Channel(), source, manifest).read(allocation, (), "cpu")


class _Files(Destinations):
    """A record's bytes go to the same offset in the copy of its file."""

    def __init__(
        self,
        targets: Sequence[torch.Tensor],
        items: Sequence[ReadItem],
        records: Sequence[Record],
        paths: Sequence[Path],
    ) -> None:
        super().__init__(targets, items)
        self._records, self._paths = records, paths

    def host_memory(self, item: ReadItem, start: int, stop: int) -> None:
        return None

    def place(self, item: ReadItem, data: torch.Tensor, start: int) -> None:
        record, rest = self._records[item.record], bytes_of(data)
        fd, at = os.open(self._paths[record.file], os.O_WRONLY), record.offset + start
        try:
            while rest:
                count = os.pwrite(fd, rest, at)
                rest, at = rest[count:], at + count
        finally:
            os.close(fd)

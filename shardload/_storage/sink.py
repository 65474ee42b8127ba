"""Files that show whole or not at all, written in parts by any number of ranks.

One rank begins an upload, any rank writes parts of it, and the first commits it with the receipts.
"""

import logging
import posixpath
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

from shardload._base.config import MIB, Config
from shardload._base.errors import LimitError
from shardload._base.text import format_size
from shardload._storage.location import Location
from shardload._storage.source import Interrupted, Source
from shardload._storage.uploads.disk import DiskUploader
from shardload._storage.uploads.mount import InPlaceUploader
from shardload._storage.uploads.sequential import FileObjectUploader, FilesystemUploader
from shardload._storage.uploads.unmoving import InPlaceFilesystemUploader
from shardload._storage.uploads.uploader import Uploader
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Parts, Staged, Upload

log = logging.getLogger("shardload")

T = TypeVar("T")
U = TypeVar("U")

_PART_BYTES = 16 * MIB
_MOST_PARTS = 10_000


def _uploader(location: Location, config: Config, in_place: bool = False) -> Uploader:
    if location.scheme in ("http", "https", "hf"):
        raise ValueError(f"{location.name} cannot be written to; give a disk or a bucket")
    if cloud := location.cloud_module("uploads"):
        return cloud.connect(location, config)
    kinds = {"file": InPlaceUploader if in_place else DiskUploader, "handle": FileObjectUploader}
    other = InPlaceFilesystemUploader if in_place else FilesystemUploader
    return kinds.get(location.scheme, other)(Source(location, config))


class Sink:
    """Every `name` is relative to `location`, and "" is `location` itself. Thread-safe.

    Leaving it aborts the uploads that it began and did not commit. With `in_place`, a disk's
    files show as they are written, and so do those of a filesystem that cannot move them.
    """

    def __init__(self, location: Location, config: Config, *, in_place: bool = False) -> None:
        self.location, self.config = location, config
        self._uploader = uploader = _uploader(location, config, in_place)
        self.is_sequential = uploader.is_sequential
        self.concurrency = 1 if self.is_sequential else config.concurrency or uploader.concurrency
        # Parts have connections of their own, so that an interrupt spares commits and aborts.
        self._sender = uploader if self.is_sequential else _uploader(location, config)
        self._sources = {uploader.source, self._sender.source}
        self._root = location.path
        self._unfinished: dict[str, Upload] = {}
        self._not_aborted: set[str] = set()
        self._is_interrupted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for upload in list(self._unfinished.values()):
                self.abort(upload)
        finally:
            for source in self._sources:
                source.store.close()

    @property
    def bytes_written(self) -> int:
        return self._sender.bytes_sent

    @property
    def requests(self) -> int:
        return sum(source.requests for source in self._sources)

    @property
    def retries(self) -> int:
        return sum(source.retries for source in self._sources)

    def parts(self, size: int) -> Parts:
        uploader = self._uploader
        if uploader.most_bytes and size > uploader.most_bytes:
            raise LimitError(
                f"{self.location.name} would take {format_size(size)}, and the store's files end "
                f"at {format_size(uploader.most_bytes)}. Save it as shards, with "
                "format='safetensors' and max_shard_size."
            )
        part_bytes = max(self.config.chunk_bytes or _PART_BYTES, uploader.least_part_bytes)
        if size > part_bytes * _MOST_PARTS:
            part_bytes = -(-size // (_MOST_PARTS * MIB)) * MIB
        return Parts(size, min(part_bytes, uploader.most_part_bytes or part_bytes))

    def begin(self, name: str, size: int, *, overwrite: bool = False) -> Upload:
        upload = Upload(name, self.parts(size), overwrite, secrets.token_hex(8))
        self._unfinished[upload.id] = upload
        try:
            upload = replace(upload, store_id=self._uploader.begin(self._path(name), upload))
        except BaseException:
            self.abort(upload)
            raise
        self._unfinished[upload.id] = upload
        return upload

    def write(self, upload: Upload, index: int, views: Iterable[Any]) -> PartReceipt:
        """Store one part. `views` are not copied, and must not change until this returns."""
        if self._is_interrupted:
            raise Interrupted
        pieces = [view.cast("B") for each in views if (view := memoryview(each)).nbytes]
        start, stop = upload.parts.span(index)
        if not 0 <= index < upload.parts.count or sum(map(len, pieces)) != stop - start:
            raise ValueError(f"{self._name(upload)}: these are not the bytes of a part {index}")
        crc = 0
        if algorithm := self._sender.crc:
            for piece in pieces:
                crc = algorithm.update(piece, crc)
        tag = self._sender.write(self._path(upload.name), upload, index, pieces, crc)
        return PartReceipt(index, crc, tag)

    def commit(self, upload: Upload, receipts: Iterable[PartReceipt]) -> None:
        """Show the file under its name, or abort the upload and raise."""
        try:
            ordered, crc = self._in_order(upload, receipts), 0
            if algorithm := self._uploader.crc:
                for receipt in ordered:
                    start, stop = upload.parts.span(receipt.index)
                    crc = algorithm.join(crc, receipt.crc, stop - start)
            self._uploader.commit(self._path(upload.name), upload, ordered, crc)
        except BaseException:
            self.abort(upload)
            raise
        self._unfinished.pop(upload.id, None)

    def _in_order(self, upload: Upload, receipts: Iterable[PartReceipt]) -> list[PartReceipt]:
        ordered = sorted(receipts, key=lambda receipt: receipt.index)
        if [receipt.index for receipt in ordered] != list(range(upload.parts.count)):
            raise ValueError(f"{self._name(upload)}: not every part was written exactly once")
        return ordered

    def wrote(self, upload: Upload) -> bool:
        """Whether its name holds the file that it was committed as."""
        return self._uploader.wrote(self._path(upload.name), upload)

    def abort(self, upload: Upload) -> bool:
        """Remove the parts of an upload that this sink began. It never raises.

        If it returns False, a commit that seemed to fail may still be made.
        """
        if self._unfinished.pop(upload.id, None) is not None:
            try:
                self._uploader.abort(self._path(upload.name), upload)
            except Exception as error:
                log.warning("parts of %s may be left over: %s", self._name(upload), error)
                self._not_aborted.add(upload.id)
        return upload.id not in self._not_aborted

    def interrupt(self) -> None:
        """End the writes of parts, now and from now on."""
        self._is_interrupted = True
        if self._sender is not self._uploader:
            self._sender.source.interrupt()

    def stage(self, name: str, data: Any, *, overwrite: bool = False) -> Staged:
        """Write all of a small file, to be committed later."""
        view = memoryview(data)
        upload = self.begin(name, view.nbytes, overwrite=overwrite)
        view, parts = view.cast("B") if view.nbytes else memoryview(b""), upload.parts
        try:
            spans = map(parts.span, range(parts.count))
            return upload, [self.write(upload, n, [view[a:b]]) for n, (a, b) in enumerate(spans)]
        except BaseException:
            self.abort(upload)
            raise

    def put(self, name: str, data: Any, *, overwrite: bool = False) -> None:
        self.commit(*self.stage(name, data, overwrite=overwrite))

    def exists(self, name: str = "") -> bool:
        """Whether it is a file."""
        return self._uploader.exists(self._path(name))

    def names(self, name: str = "") -> list[str]:
        """What is directly in a folder, subfolders with a final "/"."""
        path = self._path(name)
        if self._uploader.exists(path):
            raise NotADirectoryError(f"{self._uploader.name(path)} is a file. Give a folder.")
        try:
            return self._uploader.source.names_in(path) or []
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        source = self._uploader.source
        file, head = source.stat(self._path(name), MIB)
        return head if len(head) == file.size else bytes(source.read(file, 0, file.size))

    def remove(self, name: str = "") -> None:
        self._uploader.remove(self._path(name))

    def move(self, file: File, new_name: str) -> None:
        """Rename this very version of a file. A bucket copies it first, on its own side."""
        self._uploader.require_unchanged(file)
        self._uploader.move(file, self._path(new_name))

    def abort_all(self, name: str) -> None:
        """Abort anyone's uploads to that name, of which the store keeps the parts out of sight."""
        self._uploader.abort_all(self._path(name))

    def each(self, action: Callable[[U], T], items: Iterable[U]) -> list[T]:
        """In parallel. After a failure, no more are started."""
        return self._uploader.each(action, items)

    def _path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{name!r} is not inside {self.location.name}")
        return posixpath.join(self._root, name) if name else self._root

    def _name(self, upload: Upload) -> str:
        return self._uploader.name(self._path(upload.name))

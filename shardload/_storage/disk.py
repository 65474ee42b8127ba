"""Local files, and file objects that the caller opened."""

import io
import os
import socket
import stat
import threading
from typing import IO

from shardload._base.errors import IncompleteLoadError, UnsupportedFormatError
from shardload._base.text import printable
from shardload._storage.store import Body, Store, changed, denied, not_found
from shardload._types.manifest import File


class DiskStore(Store):
    is_local = True

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(self.name(path)) from None
        if stat.S_ISDIR(status.st_mode):
            raise not_found(self.name(path))  # as in a bucket, a folder is no object
        if not stat.S_ISREG(status.st_mode):
            raise UnsupportedFormatError(
                f"{self.name(path)} is a pipe or a device, which cannot be read by ranges. "
                "Save it to a file first."
            )
        local = (socket.gethostname(), status.st_ino, status.st_ctime_ns)
        return File(path, self.name(path), status.st_size, str(status.st_mtime_ns), local), b""

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        return _DiskBody(file, start, stop)

    def name(self, path: str) -> str:
        return printable(path)

    def names_in(self, folder: str) -> list[str]:
        if not os.path.isdir(folder):
            raise not_found(self.name(folder))
        return [entry.name + "/" * entry.is_dir() for entry in os.scandir(folder)]


def open_pinned(file: File) -> io.FileIO:
    """Open the version of a local file that the manifest saw."""
    try:
        handle = io.FileIO(file.path)
    except FileNotFoundError:
        raise changed(file, "deleted") from None
    except PermissionError as error:
        raise denied(file.name, str(error.strerror)) from None
    try:
        _require_unchanged(file, handle)
    except BaseException:
        handle.close()
        raise
    return handle


def _require_unchanged(file: File, handle: io.FileIO) -> None:
    status = os.fstat(handle.fileno())
    here = (socket.gethostname(), status.st_ino, status.st_ctime_ns)
    same_host = file.local_version is not None and file.local_version[0] == here[0]
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version) or (
        same_host and file.local_version != here
    ):
        raise changed(file, "replaced" if same_host else "replaced, or differs between nodes,")


class _DiskBody(Body):
    def __init__(self, file: File, start: int, stop: int) -> None:
        self._file, self._handle = file, open_pinned(file)
        self.position, self._stop = start, stop

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        while buffer:
            try:
                count = os.preadv(self._handle.fileno(), [buffer], self.position)
            except OSError as error:
                raise IncompleteLoadError(
                    f"{self._file.name}: {error.strerror} at byte {self.position}. "
                    "Check the disk or the mount."
                ) from None
            if not count:
                raise changed(self._file, "truncated")
            self.position += count
            buffer = buffer[count:]
        if self.position == self._stop:  # a write in place may have begun since the open
            _require_unchanged(self._file, self._handle)

    def close(self) -> None:
        self._handle.close()


class FileObjectStore(Store):
    """A seekable binary file. As in torch, the checkpoint starts at its current position."""

    is_local = True

    def __init__(self, handle: IO[bytes], origin: int, name: str) -> None:
        self.handle, self.origin, self._name = handle, origin, name
        self.lock = threading.Lock()

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        if path:
            raise FileNotFoundError(
                f"{self._name} needs the files beside it. Pass its path, not an open file."
            )
        self.handle.seek(0, os.SEEK_END)
        return File("", self._name, max(0, self.handle.tell() - self.origin), ""), b""

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        return _FileObjectBody(self, file, start)

    def name(self, path: str) -> str:
        return self._name


class _FileObjectBody(Body):
    def __init__(self, store: FileObjectStore, file: File, start: int) -> None:
        self._store, self._file, self.position = store, file, start

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        with self._store.lock:
            self._store.handle.seek(self._store.origin + self.position)
            while buffer:
                if not (data := self._store.handle.read(len(buffer))):
                    raise changed(self._file, "truncated")
                buffer[: len(data)] = data
                self.position += len(data)
                buffer = buffer[len(data) :]

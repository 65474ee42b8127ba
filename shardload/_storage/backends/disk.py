"""Local files, and file objects that the caller opened."""

import io
import os
import socket
import stat
import threading
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

from shardload._base.config import KIB, MIB
from shardload._base.errors import IncompleteLoadError, UnsupportedFormatError
from shardload._base.text import printable
from shardload._native import page_cache
from shardload._native.direct_io import DirectReader
from shardload._native.page_cache import PageCache, is_on_local_disk
from shardload._storage.backends.presence import Presence
from shardload._storage.store import Body, Store, changed, denied, not_found
from shardload._types.manifest import File

# Smaller ranges go through the cache, whose read-ahead serves their neighbours too.
_LEAST_DIRECT_BYTES = 256 * KIB
# How much is read, from the cache or around it, before the cache is asked again.
_RUN_BYTES = 4 * MIB
_SAMPLE_BYTES = 4 * KIB
_CACHE_PROBES = 8


class _LocalVersion(NamedTuple):
    host: str
    stamp: tuple[int, int]  # inode and ctime
    # A link, a rename or a chmod moves ctime, and so does a rewrite that puts mtime back.
    # The file's first and last bytes tell these apart.
    sample: int


def _sample(handle: io.FileIO, size: int) -> int:
    ends = (0, max(0, size - _SAMPLE_BYTES))
    return zlib.crc32(b"".join(os.pread(handle.fileno(), _SAMPLE_BYTES, at) for at in ends))


class DiskStore(Store):
    is_local = True

    def __init__(self) -> None:
        self._caches: dict[File, PageCache | None] = {}  # None: read it through the cache
        self._bounce_buffers: list[memoryview] = []
        self._presence: Presence | None = None

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        name = self.name(path)
        try:
            mode = os.stat(path).st_mode
            if stat.S_ISDIR(mode):
                raise FileNotFoundError  # as in a bucket, a folder is no object
            if not stat.S_ISREG(mode):
                raise UnsupportedFormatError(
                    f"{name} is a pipe or a device, which cannot be read by ranges. "
                    "Save it to a file first."
                )
            with io.FileIO(path) as handle:
                status = os.fstat(handle.fileno())
                sample = _sample(handle, status.st_size)
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(name) from None
        except PermissionError as error:
            raise denied(name, str(error.strerror)) from None
        except OSError as error:
            raise _unreadable(name, str(error.strerror)) from None
        local = _LocalVersion(socket.gethostname(), (status.st_ino, status.st_ctime_ns), sample)
        return File(path, name, status.st_size, str(status.st_mtime_ns), local), b""

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        handle = open_pinned(file)
        if stop - start >= _LEAST_DIRECT_BYTES and (cache := self._cache_of(file, handle)):
            shared = self._bounce_buffers, self._presence
            return _BypassingBody(file, handle, start, stop, cache, *shared)
        return _DiskBody(file, handle, start, stop)

    def is_cached(self, file: File) -> bool | None:
        if file.size < _LEAST_DIRECT_BYTES:
            return None
        with open_pinned(file) as handle:
            if (cache := self._cache_of(file, handle)) is None:
                return None
            edges = [file.size * n // _CACHE_PROBES for n in range(_CACHE_PROBES + 1)]
            return all(cache.holds(handle.fileno(), *span) for span in pairwise(edges))

    def announce(self, file: File, load_id: int) -> None:
        if self._caches.get(file):
            self.announce_on(open_pinned(file), load_id)

    def announce_on(self, handle: io.FileIO, load_id: int) -> None:
        """`handle` stands for all files that the load reads, and is closed with the store."""
        if self._presence is None:
            self._presence = Presence(handle, load_id)
        else:
            handle.close()

    def forget(self, file: File) -> None:
        """Or its space could not be freed until the store is closed."""
        self._caches.pop(file, None)

    def read_ahead(self, file: File, starts: Iterator[int], nbytes: int) -> None:
        with open_pinned(file) as handle:
            cache, fd = self._cache_of(file, handle), handle.fileno()
            for start in starts:
                stop = min(file.size, start + nbytes)
                if cache is None or (start and cache.holds(fd, start, stop)):
                    return
                page_cache.fetch(fd, start, stop)

    def _cache_of(self, file: File, handle: io.FileIO) -> PageCache | None:
        if file not in self._caches:
            fd = handle.fileno()
            self._caches[file] = PageCache(fd, file.size) if is_on_local_disk(fd) else None
        return self._caches[file]

    def name(self, path: str) -> str:
        return printable(path)

    def names_in(self, folder: str) -> list[str]:
        try:
            return [entry.name + "/" * entry.is_dir() for entry in os.scandir(folder)]
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(self.name(folder)) from None
        except PermissionError as error:
            raise denied(self.name(folder), str(error.strerror)) from None
        except OSError as error:
            raise _unreadable(self.name(folder), str(error.strerror)) from None

    def files_under(self, folder: str) -> list[str]:
        files = []
        for name in self.names_in(folder):
            path = os.path.join(folder, name)
            if os.path.islink(link := path.rstrip("/")) and _leads_nowhere_or_up(link):
                raise UnsupportedFormatError(
                    f"{self.name(link)} is a link to nothing, or to a folder above it. Remove it."
                )
            files += [name + n for n in self.files_under(path)] if name[-1] == "/" else [name]
        return files

    def close(self) -> None:
        self._caches.clear()
        self._bounce_buffers.clear()
        presence, self._presence = self._presence, None
        if presence:
            presence.close()


def _leads_nowhere_or_up(link: str) -> bool:
    target = Path(os.path.realpath(link))
    return not target.exists() or any(up.resolve() == target for up in Path(link).parents)


def _unreadable(name: str, cause: str) -> IncompleteLoadError:
    return IncompleteLoadError(f"{name}: {cause}. Check the disk or the mount.")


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
    status, pinned = os.fstat(handle.fileno()), file.local_version
    same_host = pinned is not None and pinned.host == socket.gethostname()
    is_same = (status.st_size, str(status.st_mtime_ns)) == (file.size, file.version)
    if is_same and same_host and (status.st_ino, status.st_ctime_ns) != pinned.stamp:
        is_in_place = status.st_ino == pinned.stamp[0] and status.st_nlink > 0
        is_same = is_in_place and _sample(handle, file.size) == pinned.sample
    if not is_same:
        raise changed(file, "replaced" if same_host else "replaced, or differs between nodes,")


class _DiskBody(Body):
    def __init__(self, file: File, handle: io.FileIO, start: int, stop: int) -> None:
        self._file, self._handle = file, handle
        self.position, self._stop = start, stop

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        try:
            while buffer:
                if not (count := self._read(buffer)):
                    raise changed(self._file, "truncated")
                self.position += count
                buffer = buffer[count:]
            if self.position == self._stop:  # a write in place may have begun since the open
                _require_unchanged(self._file, self._handle)
        except OSError as error:
            cause = f"{error.strerror} at byte {self.position}"
            raise _unreadable(self._file.name, cause) from None

    def _read(self, buffer: memoryview) -> int:
        return os.preadv(self._handle.fileno(), [buffer], self.position)

    def close(self) -> None:
        self._handle.close()


class _BypassingBody(_DiskBody):
    """Reads what the page cache lacks with direct I/O, which is quicker than filling it.

    While another load reads the same file, it fills the cache, so that the disk is read once.
    """

    def __init__(
        self,
        file: File,
        handle: io.FileIO,
        start: int,
        stop: int,
        cache: PageCache,
        bounce_buffers: list[memoryview],
        presence: Presence | None,
    ) -> None:
        super().__init__(file, handle, start, stop)
        self._cache, self._bounce_buffers, self._presence = cache, bounce_buffers, presence
        self._run_stop, self._bypasses = start, False
        self._direct: DirectReader | None = None

    def _read(self, buffer: memoryview) -> int:
        fd = self._handle.fileno()
        if self.position >= self._run_stop:
            self._run_stop = min(self._stop, self.position + _RUN_BYTES)
            self._bypasses = not self._cache.holds(fd, self.position, self._run_stop)
            if self._bypasses and self._presence and self._presence.sees_others():
                page_cache.fetch(fd, self.position, self._run_stop)
                self._bypasses = False
        if self._bypasses:
            try:
                self._direct = self._direct or DirectReader(fd, self._stop, self._bounce_buffers)
                return self._direct.read(buffer, self.position)
            except OSError:
                # The filesystem refuses direct I/O, or this alignment, or this memory. If the
                # disk is at fault, the ordinary read will say so.
                self._run_stop, self._bypasses = self._stop, False
        return super()._read(buffer)

    def close(self) -> None:
        if self._direct:
            self._direct.close()
        super().close()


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

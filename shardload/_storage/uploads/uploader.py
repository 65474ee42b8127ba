"""What every store that can be written provides. `Sink` checks the arguments."""

import posixpath
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from shardload._base.checksums import Crc
from shardload._base.errors import IncompleteLoadError, ShardloadError, SourceChangedError
from shardload._base.threads import ThreadPool
from shardload._storage.source import Source
from shardload._storage.store import version_of
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Upload

T = TypeVar("T")
U = TypeVar("U")

TEMPORARY_SUFFIX, OLD_SUFFIX = ".shardload-tmp", ".shardload-old"
_TEMPORARY = re.compile(rf"\.(.+)\.[0-9a-f]{{16}}(?:-[0-9]+)*{re.escape(TEMPORARY_SUFFIX)}")


class Uploader(ABC):
    least_part_bytes = 1
    most_part_bytes: int | None = None
    most_bytes: int | None = None
    crc: Crc | None = None  # the one that the store compares
    is_sequential = False
    concurrency = 8

    def __init__(self, source: Source) -> None:
        self.source, self.bytes_sent = source, 0
        self._lock = threading.Lock()

    @abstractmethod
    def begin(self, path: str, upload: Upload) -> str:
        """Returns the upload's `store_id`."""

    @abstractmethod
    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        """Returns the receipt's tag."""

    @abstractmethod
    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        """`receipts` are in order, and `crc` is that of the whole file."""

    @abstractmethod
    def abort(self, path: str, upload: Upload) -> None:
        """Remove what is left of the upload, but never the file that it has become."""

    @abstractmethod
    def wrote(self, path: str, upload: Upload) -> bool:
        """Whether `path` holds the file that this upload was committed as."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """One file. It may be gone already."""

    def move(self, file: File, new_path: str) -> None:
        """Give this version of a file a name that is free."""
        raise ValueError(f"{file.name} cannot be moved")

    def abort_all(self, path: str) -> None:  # noqa: B027
        """Anyone's uploads to `path`, in a store where their parts are no files."""

    def require_free(self, path: str, upload: Upload) -> None:
        """For an upload whose parts are gone: whoever took its name may have removed them."""
        if not upload.overwrite and self.exists(path):
            raise already_exists(self.name(path)) from None

    def require_unchanged(self, file: File) -> None:
        now, _ = self.source.stat(file.path, 1)
        if version_of(now) != version_of(file):
            raise SourceChangedError(f"{file.name} was replaced by another job, so it stays.")

    def exists(self, path: str) -> bool:
        try:
            self.attempt(path, lambda: self.source.store.stat(path, 1, self.timeout_s))
        except FileNotFoundError:
            return False
        return True

    def name(self, path: str) -> str:
        return self.source.store.name(path)

    @property
    def timeout_s(self) -> float:
        return self.source.config.timeout_s

    def count_sent(self, views: Sequence[memoryview]) -> None:
        with self._lock:
            self.bytes_sent += sum(map(len, views))

    def attempt(self, path: str, action: Callable[[], T]) -> T:
        """Retry as reads do."""
        try:
            return self.source.attempt(self.name(path), lambda _: action())
        except IncompleteLoadError as error:
            raise ShardloadError(str(error)) from None

    def each(self, action: Callable[[U], T], items: Iterable[U], threads: int = 16) -> list[T]:
        """In parallel. After a failure, no more are started."""
        pool = ThreadPool(threads, "shardload-upload")
        try:
            return [future.result() for future in [pool.submit(partial(action, i)) for i in items]]
        finally:
            pool.close()


def hidden(path: str, unique: str, suffix: str = TEMPORARY_SUFFIX) -> str:
    """A name beside `path` that no reader takes for a checkpoint, and that fits in 255 bytes."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name[:50]}.{unique}{suffix}")


def name_behind(temporary: str) -> str | None:
    """The name, cut to 50 characters, that a temporary file was to get. None for other files."""
    return match[1] if (match := _TEMPORARY.fullmatch(temporary)) else None


def already_exists(name: str) -> FileExistsError:
    return FileExistsError(f"{name} exists already. Choose another name, or pass overwrite=True.")


def is_a_folder(name: str) -> IsADirectoryError:
    return IsADirectoryError(f"{name} is a folder. Give the name of a file.")


def may_not_write(name: str, cause: str) -> PermissionError:
    return PermissionError(f"{name}: access denied ({cause}). Check your right to write there.")

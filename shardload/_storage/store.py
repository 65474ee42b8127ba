"""What every kind of store provides. Stores try once; `Source` does the retrying."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from shardload._base.errors import IncompleteLoadError, SourceChangedError
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File


class Transient(Exception):
    """A failure worth another try, in no less than `wait_s`.

    `final` is the error to raise once tries run out.
    """

    def __init__(
        self, cause: str, final: type[Exception] = IncompleteLoadError, wait_s: float = 0.0
    ) -> None:
        super().__init__(cause)
        self.final, self.wait_s = final, wait_s


class Stalled(Transient):
    """The store was too slow. The next try gets more time."""


class NoChecksum(Exception):
    """The store has no checksum of an object that we could use. The message says why.

    It `is_lasting` if that is a fact about the object, whoever asks and whenever.
    """

    def __init__(self, reason: str, *, is_lasting: bool = False) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class Body(ABC):
    """The answer to one range request, consumed in order."""

    position: int  # in the file, of the next byte; right even after a failure

    @abstractmethod
    def fill(self, buffer: memoryview, patience_s: float) -> None:
        """Fill all of `buffer`, or raise."""

    def close(self) -> None:  # noqa: B027 - most bodies hold nothing
        pass


class BufferedBody(Body):
    """A body that has already arrived."""

    def __init__(self, data: bytes, start: int, stop: int) -> None:
        if len(data) < stop - start:
            raise Transient(f"got {len(data)} of {stop - start} bytes")
        self._data, self._start, self.position = memoryview(data), start, start

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        at = self.position - self._start
        buffer[:] = self._data[at : at + len(buffer)]
        self.position += len(buffer)


class Store(ABC):
    is_local = False
    # Whether a read is held whole in memory before it is placed.
    buffers_reads = False

    @property
    def is_encrypted(self) -> bool:
        """Whether what it has read so far came over TLS, as far as it knows."""
        return False

    @abstractmethod
    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        """The current version of `path`, and up to `head_bytes` of it if they come for free."""

    def stat_for_checksum(
        self, path: str, head_bytes: int, patience_s: float
    ) -> tuple[File, bytes]:
        """`stat`, in the way that spares a later `checksum` its request."""
        return self.stat(path, head_bytes, patience_s)

    def checksum(self, file: File) -> StoredChecksum:
        """What the store keeps for this very version of the object, or else NoChecksum."""
        raise NoChecksum("its store keeps none")

    @abstractmethod
    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        """Start to read a range that is not empty."""

    @abstractmethod
    def name(self, path: str) -> str:
        """`path` as it may be shown."""

    def address(self, path: str) -> str | None:
        """What names the object among all stores, without credentials. None if that is unknown."""
        return None

    def selectors(self, file: File, patience_s: float) -> list[str]:
        """What else may choose the object at its address. They may be secret."""
        return []

    def names_in(self, folder: str) -> list[str] | None:
        """What is directly in `folder`, subfolders with a final "/". None if it cannot list."""
        return None

    def files_under(self, folder: str) -> list[str] | None:
        """The relative paths of the files at any depth, unchecked. None if it cannot list."""
        files, folders = [], [""]
        while folders:
            below = folders.pop()
            if (names := self.names_in(self.join(folder, below[:-1]) if below else folder)) is None:
                return None
            for name in names:
                if name in ("/", "./", "../"):  # it would be listed without end
                    files.append(f"{below}{name}*")
                else:
                    (folders if name.endswith("/") else files).append(below + name)
        return files

    def require_bucket(self, path: str) -> None:  # noqa: B027 - most stores have none
        """Raises if the bucket of `path` does not exist, which `names_in` takes for no folder."""

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        """The folder and the name of `path`."""
        return posixpath.split(path)

    def confirm(self, file: File) -> None:  # noqa: B027 - only for stores that cannot pin a read
        """Raise if `file` may have changed under the reads so far."""

    def is_cached(self, file: File) -> bool | None:
        """Whether a local file is in the page cache, by a sample. None if that cannot be told."""
        return None

    def announce(self, file: File, load_id: int) -> None:  # noqa: B027
        """After `is_cached`: let other loads of this node see that this one reads `file`."""

    def read_ahead(self, file: File, starts: Iterator[int], nbytes: int) -> None:  # noqa: B027
        """Bring `nbytes` from each of `starts` into the page cache, unless the file is there."""

    def warm_up(self, connections: int) -> None:  # noqa: B027
        """Get ready for this many reads at once."""

    def interrupt(self) -> None:  # noqa: B027
        """Wake the threads that are waiting for this store."""

    def close(self) -> None:  # noqa: B027
        pass


def changed(file: File, how: str = "replaced") -> SourceChangedError:
    return SourceChangedError(
        f"{file.name} was {how} during the load. Load it again once its writer has finished."
    )


def version_of(file: File) -> str:
    """All that tells it from the object's other versions, as text."""
    local = file.local_version
    return f"{file.size} {file.version}" + (f" {local.stamp} {local.sample}" if local else "")


def require_version(file: File, versions: Mapping[str, str] | None) -> None:
    if versions is not None and versions.get(file.name) != version_of(file):
        how = "replaced" if file.name in versions else "added"
        raise SourceChangedError(
            f"{file.name} was {how} after the snapshot that stands in for it, or during the load. "
            "Load it again, from a new snapshot if you gave one."
        )


def not_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(f"{name} does not exist. Check the path.")


def no_bucket(name: str) -> FileNotFoundError:
    return FileNotFoundError(f"{name}: its bucket does not exist. Check the URI and the endpoint.")


def denied(name: str, cause: str) -> PermissionError:
    advice = "Check the credentials and their right to read it."
    if name.startswith(("s3", "gs", "gcs")):
        advice += " Check the path too: without the right to list, a missing object looks the same."
    return PermissionError(f"{name}: access denied ({cause}). {advice}")

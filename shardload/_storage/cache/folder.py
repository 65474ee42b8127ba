"""The cache's folder: private to its user, shared by processes, and kept under its limit.

    CACHE_DIR/v1/             its lock is held while room is made
        KIND-HASH/            an entry; its users share its lock, and its mtime is its last use
            tmp*              unfinished work, removed once nobody holds the entry
            tmp-OWNER-*       the same, removed once that reservation has ended. While it ends in
                              ".part", the reservation accounts for its size
        reserved-OWNER        locked by a writer; its length is what that has yet to write
        removed-RANDOM        on its way out

Nothing of any other name is touched.
The layout is a stored format: another one needs another version.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, Self

from shardload._base.config import Config
from shardload._storage.cache import locks

LAYOUT = "v1"
UNFINISHED = ".part"
_OWN_NAME = re.compile(r"(ranges|snapshot|reserved|removed)-[0-9a-f]{32}")
_OWNED = re.compile(r"tmp-([0-9a-f]{32})-")
# With no limit given, the cache may take this much of what is free or already its own.
_SHARE_OF_DISK = 0.8
_WAIT_S = 5.0
_MOST_LISTINGS = 16  # of a folder whose files keep being renamed
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def default_cache_dir() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardload")


class Entry:
    """A folder in the cache, which is not evicted until it is closed or its process ends."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def mark_used(self) -> None:
        os.utime(self.fd)

    def open(self, name: str, flags: int = os.O_RDWR | os.O_CREAT) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)

    @contextlib.contextmanager
    def writing(self, wait_s: float) -> Iterator[bool]:
        """Be the entry's only writer. Yields False if another still is after `wait_s`."""
        fd = self.open("lock")
        try:
            yield locks.acquire(fd, wait_s=wait_s)
        finally:
            locks.release(fd)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            locks.release(fd)


class Reservation:
    """Room that others leave free, until it is spent or closed or its process ends."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self._path, self.nbytes = path, nbytes
        self.owner = path.name.removeprefix("reserved-")
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            locks.acquire(self._fd)
            os.ftruncate(self._fd, nbytes)
        except OSError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def spend(self, nbytes: int) -> None:
        """Say that this much is now on the disk, so that it is not counted twice."""
        self.nbytes = max(0, self.nbytes - nbytes)
        os.ftruncate(self._fd, self.nbytes)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with contextlib.suppress(OSError):
                self._path.unlink()
            locks.release(fd)


class CacheFolder:
    """Any method may raise OSError: PermissionError for a folder that is not safe to use."""

    def __init__(self, config: Config) -> None:
        self.root = Path(os.path.expanduser(config.cache_dir or default_cache_dir()))
        self.path = self.root / LAYOUT
        self._cache_bytes = config.cache_bytes
        os.close(self._open())

    def entry(self, kind: Literal["ranges", "snapshot"], *key: str | int) -> Entry:
        """Hold the entry for `key`, and mark it as used. A new one is empty."""
        name = f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
        with self._opened() as folder:
            for _ in range(8):  # it may be evicted between any two of these steps
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=folder)
                with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                    entry = Entry(self.path / name, os.open(name, _FOLDER, dir_fd=folder))
                    undo.enter_context(entry)
                    if not locks.acquire(entry.fd, shared=True, wait_s=_WAIT_S):
                        break
                    if os.path.samestat(os.fstat(entry.fd), os.lstat(name, dir_fd=folder)):
                        entry.mark_used()
                        undo.pop_all()
                        return entry
        raise TimeoutError(f"another process keeps {self.path / name} locked")

    def reserve(
        self,
        nbytes: int,
        *,
        onto: Reservation | None = None,
        ahead: int = 0,
        keep: Collection[str] = (),
    ) -> Reservation | None:
        """Make room, by evicting entries that nobody holds, least recently used first.

        If that would not be enough, it evicts only what is over the limit anyway, and returns None.

        Args:
            nbytes: The room that is needed.
            onto: A reservation to add it to, in place of a new one.
            ahead: How much more to take, if others are left with plenty.
            keep: The names of entries to treat as held.
        """
        with self._opened() as folder:
            if not locks.acquire(folder, wait_s=_WAIT_S):
                raise TimeoutError(f"another process keeps {self.path} locked")
            held, idle = self._survey(folder, keep)
            used = held + sum(size for _, _, size in idle)
            most = used + shutil.disk_usage(self.path).free
            limit = min(self._cache_bytes or int(_SHARE_OF_DISK * most), most)
            wanted = nbytes if held + nbytes <= limit else 0
            if ahead and wanted and used + wanted > limit:
                wanted += limit // 100  # or each of the next few bytes would need another survey
            for _, name, size in sorted(idle):
                if used + wanted > limit and _evict(folder, name):
                    used -= size
            reservation = None
            if (spare := limit - used - nbytes) >= 0:
                room = nbytes + min(ahead, spare // 8)
                if reservation := onto:
                    reservation.spend(-room)
                else:
                    reservation = Reservation(self.path / _unique("reserved"), room)
        for removed in self.path.glob("removed-" + "[0-9a-f]" * 32):  # slow, so not under the lock
            with contextlib.suppress(OSError):
                removed.unlink()
            shutil.rmtree(removed, ignore_errors=True)
        return reservation

    def is_alive(self, owner: str) -> bool:
        """Whether the reservation of that `owner` is still open."""
        try:
            fd = os.open(self.path / f"reserved-{owner}", os.O_RDONLY | os.O_NOFOLLOW)
        except OSError:
            return False
        try:
            return not locks.acquire(fd, shared=True)
        finally:
            locks.release(fd)

    def _survey(self, folder: int, keep: Collection[str]) -> tuple[int, list[tuple[int, str, int]]]:
        """The bytes that are in use, and the last use, name and size of each idle entry."""
        held, idle, owners = 0, [], set()
        for name in _reservations_first(folder):
            if name.startswith("removed-") or not _OWN_NAME.fullmatch(name):
                continue
            try:
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            except OSError:  # gone since, or a link
                continue
            try:
                status = os.fstat(fd)
                if not stat.S_ISDIR(status.st_mode):
                    if locks.acquire(fd, shared=True):
                        (self.path / name).unlink(missing_ok=True)
                    else:
                        held += status.st_size
                        owners.add(name.removeprefix("reserved-"))
                    continue
                is_held = not locks.acquire(fd)
                _clear_unfinished(folder, fd, owners, is_held=is_held)
                size = _disk_bytes(self.path / name, set())
                if is_held or name in keep:
                    held += size
                else:
                    idle.append((status.st_mtime_ns, name, size))
            finally:
                locks.release(fd)
        return held, idle

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        fd = self._open()
        try:
            yield fd
        finally:
            locks.release(fd)

    def _open(self) -> int:
        """Checked each time, and made again if it was deleted."""
        os.makedirs(self.root, 0o700, exist_ok=True)
        if self.root.is_symlink() and self.root.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{self.root} is another user's link; name a folder of your own")
        _check_private(self.root, self.root.stat())
        self.path.mkdir(0o700, exist_ok=True)
        if self.path.is_symlink():
            raise PermissionError(f"{self.path} is a link; remove it")
        fd = os.open(self.path, _FOLDER)
        try:
            _check_private(self.path, os.fstat(fd))
            if os.fstat(fd).st_mode & 0o077:  # as Kubernetes' fsGroup leaves it
                if not all(map(_OWN_NAME.fullmatch, os.listdir(fd))):
                    raise PermissionError(
                        f"{self.path} has files that are not the cache's. Set cache_dir to a "
                        "folder that is for the cache alone."
                    )
                os.fchmod(fd, 0o700)
        except OSError:
            os.close(fd)
            raise
        return fd


def _reservations_first(folder: int) -> Iterator[str]:
    """So that bytes written meanwhile, even in a new entry, are counted twice and not missed."""
    yield from (name for name in os.listdir(folder) if name.startswith("reserved-"))
    yield from (name for name in os.listdir(folder) if not name.startswith("reserved-"))


def _check_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        cause = "belongs to another user"
    elif status.st_mode & stat.S_IWOTH:
        cause = "can be written by every user"
    else:
        return
    raise PermissionError(
        f"{path} {cause}, who could plant entries. Set cache_dir to a folder of your own, such as "
        "a new one inside it."
    )


def _unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def _evict(folder: int, name: str) -> bool:
    try:
        fd = os.open(name, _FOLDER, dir_fd=folder)
    except FileNotFoundError:
        return True
    try:
        if is_idle := locks.acquire(fd):
            os.rename(name, _unique("removed"), src_dir_fd=folder, dst_dir_fd=folder)
        return is_idle
    finally:
        locks.release(fd)


def _clear_unfinished(folder: int, entry: int, owners: set[str], *, is_held: bool) -> None:
    status = os.fstat(entry)
    for name in os.listdir(entry):
        owned = _OWNED.match(name)
        if owned[1] not in owners if owned else name.startswith("tmp") and not is_held:
            with contextlib.suppress(FileNotFoundError):
                os.rename(name, _unique("removed"), src_dir_fd=entry, dst_dir_fd=folder)
            os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))  # that was no use


def _disk_bytes(path: str | Path, inodes: set[int]) -> int:
    """Blocks, not lengths: files may have holes, or several names."""
    total = 0
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        total = os.lstat(path).st_blocks * 512
        for _ in range(_MOST_LISTINGS):
            nbytes, is_complete = _uncounted_bytes(path, inodes)
            total += nbytes
            if is_complete:
                break
    return total


def _uncounted_bytes(path: str | Path, inodes: set[int]) -> tuple[int, bool]:
    """And whether all that was listed was still there. A load renames what it publishes."""
    total, is_complete = 0, True
    with os.scandir(path) as found:
        for item in found:
            is_reserved = item.name.endswith(UNFINISHED) and _OWNED.match(item.name)
            if is_reserved or item.inode() in inodes:
                continue
            try:
                if item.is_dir(follow_symlinks=False):
                    total += _disk_bytes(item.path, inodes)
                    os.lstat(item.path)  # a snapshot is published by renaming its folder
                else:
                    total += item.stat(follow_symlinks=False).st_blocks * 512
                inodes.add(item.inode())
            except FileNotFoundError:
                is_complete = False
    return total, is_complete

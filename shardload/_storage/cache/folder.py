"""The cache's folder: private to its user, shared by processes, and kept under its limit.

    CACHE_DIR/v1/             its lock is held while room is made
        KIND-HASH/            an entry; its users share its lock, and its mtime is its last use
            tmp*              unfinished work, removed once nobody holds the entry
        reserved-RANDOM       locked by a writer; its length is what that has yet to write
        removed-RANDOM/       an entry on its way out

The layout is a stored format: another one needs another version.
"""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from shardload._base.config import Config
from shardload._storage.cache import locks

LAYOUT = "v1"
# With no limit given, the cache may take this much of what is free or already its own.
_SHARE_OF_DISK = 0.8
_WAIT_S = 5.0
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

    def entry(self, kind: str, *key: str | int) -> Entry:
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

    def reserve(self, nbytes: int, *, at_least: int | None = None) -> Reservation | None:
        """Make room for `nbytes`, by evicting entries that nobody holds, least recently used first.

        With `at_least`, as much of `nbytes` as can be had. If there is too little, it evicts only
        what is over the limit anyway, and returns None.
        """
        with self._opened() as folder:
            if not locks.acquire(folder, wait_s=_WAIT_S):
                raise TimeoutError(f"another process keeps {self.path} locked")
            held, idle = self._survey(folder)
            used = held + sum(size for _, _, size in idle)
            free = shutil.disk_usage(self.path).free
            limit = min(self._cache_bytes or int(_SHARE_OF_DISK * (used + free)), used + free)
            needed = nbytes if at_least is None else at_least
            wanted = min(nbytes, limit - held) if needed <= limit - held else 0
            for _, name, size in sorted(idle):
                if used + wanted > limit and _evict(folder, name):
                    used -= size
            room = min(wanted, limit - used)
            reservation = (
                Reservation(self.path / _unique("reserved"), room) if room >= needed else None
            )
        for removed in self.path.glob("removed-*"):  # slow, so the lock is not held
            shutil.rmtree(removed, ignore_errors=True)
        return reservation

    def _survey(self, folder: int) -> tuple[int, list[tuple[int, str, int]]]:
        """The bytes that are in use, and the last use, name and size of each idle entry."""
        held, idle = 0, []
        # Reservations first: bytes written meanwhile are then counted twice, and not missed.
        for name in sorted(os.listdir(folder), key=lambda name: not name.startswith("reserved-")):
            if name.startswith("removed-"):
                continue
            try:
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            except OSError:  # gone since, or a link
                continue
            try:
                status, in_use = os.fstat(fd), not locks.acquire(fd)
                if not stat.S_ISDIR(status.st_mode):
                    held += status.st_size if in_use else 0
                    if not in_use:
                        (self.path / name).unlink(missing_ok=True)
                elif in_use:
                    held += _disk_bytes(self.path / name)
                else:
                    _clear_unfinished(folder, fd, status)
                    idle.append((status.st_mtime_ns, name, _disk_bytes(self.path / name)))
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
                os.fchmod(fd, 0o700)
        except OSError:
            os.close(fd)
            raise
        return fd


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


def _clear_unfinished(folder: int, entry: int, status: os.stat_result) -> None:
    for name in os.listdir(entry):
        if name.startswith("tmp"):
            if stat.S_ISDIR(os.lstat(name, dir_fd=entry).st_mode):
                os.rename(name, _unique("removed"), src_dir_fd=entry, dst_dir_fd=folder)
            else:
                os.unlink(name, dir_fd=entry)
            os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))  # that was no use


def _disk_bytes(path: str | Path) -> int:
    """Blocks, not lengths: files have holes."""
    total = 0
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as found:
        total += os.lstat(path).st_blocks * 512
        for item in found:
            with contextlib.suppress(FileNotFoundError):
                if item.is_dir(follow_symlinks=False):
                    total += _disk_bytes(item.path)
                else:
                    total += item.stat(follow_symlinks=False).st_blocks * 512
    return total

"""A local or shared disk: all ranks write into one hidden file, which is then renamed."""

import errno
import os
import socket
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardload._base.config import KIB
from shardload._base.errors import ShardloadError
from shardload._base.text import format_size, printable
from shardload._storage.source import Source
from shardload._storage.store import Transient
from shardload._storage.uploads.uploader import Uploader, already_exists, hidden, is_a_folder
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Upload

_MOST_VIEWS = os.sysconf("SC_IOV_MAX")
_ZEROS = bytes(64 * KIB)
_SAMPLE_BYTES = 16
# From a folder that cannot be flushed: by its filesystem, or because we may only write to it.
_UNFLUSHABLE = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EACCES}
_MOUNTED = "If this is a mounted bucket, give the bucket's URI."
_ADVICE = {
    errno.ENOSPC: "Free some space, or save elsewhere.",
    errno.EDQUOT: "Free some of your quota, or save elsewhere.",
    errno.EFBIG: "Save to a filesystem that takes larger files.",
    errno.EACCES: "Check your right to write the file and its folder.",
    errno.ENOSYS: _MOUNTED,
    errno.ENOTSUP: _MOUNTED,
    errno.EPERM: f"Check your right to write there. {_MOUNTED}",
    errno.ENOTDIR: "A part of the path is a file; choose another.",
}


class DiskUploader(Uploader):
    concurrency = 4

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._committed: dict[str, tuple[int, int]] = {}  # by upload
        self._begun: dict[str, int] = {}  # the size of each temporary file

    def _target(self, path: str) -> str:
        """A link that the caller named stays. One in a folder may lead to another model's file."""
        return os.path.realpath(path) if path == self.source.location.path else path

    def exists(self, path: str) -> bool:
        return os.path.lexists(path) and not os.path.isdir(path)

    def _temporary(self, path: str, upload: Upload) -> str:
        return hidden(self._target(path), upload.id)

    def begin(self, path: str, upload: Upload) -> str:
        with self._translating(path):
            old = self._replaced(path, upload.overwrite)
            temporary = self._temporary(path, upload)
            make_folder(Path(temporary).parent)
            self._begun[temporary] = upload.parts.size
            _require_space(os.path.dirname(temporary), self._begun.copy())
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with _opened(temporary, flags, 0o600 if old else 0o666) as fd:
                if old:
                    _inherit(fd, old)
                os.ftruncate(fd, upload.parts.size)
        return ""

    def _replaced(self, path: str, overwrite: bool) -> os.stat_result | None:
        try:
            old = os.stat(path)
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(old.st_mode):
            raise is_a_folder(self.name(path))
        if not stat.S_ISREG(old.st_mode):
            raise ValueError(f"{self.name(path)} is a pipe or a device. Give the name of a file.")
        if not overwrite:
            raise already_exists(self.name(path))
        if os.path.islink(self._target(path)):
            return None
        if not os.access(path, os.W_OK):  # a rename would not ask
            raise OSError(errno.EACCES, "it is read-only")
        return old

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        start, _ = upload.parts.span(index)
        try:
            self.attempt(path, lambda: self._write(path, upload, start, views))
        except _Unseen:
            raise self._not_shared(
                path, f"{printable(socket.gethostname())} cannot see the file that was begun"
            ) from None
        return _sample(start, views)

    def _write(self, path: str, upload: Upload, start: int, views: Sequence[memoryview]) -> None:
        temporary = self._temporary(path, upload)
        with self._translating(path):
            try:
                with _opened(temporary, os.O_WRONLY) as fd:
                    self.source.count(requests=1)
                    self.count_sent(views)
                    _write_all(fd, list(views), start)
                    os.fsync(fd)  # on a shared disk, only this node can flush what it wrote
            except FileNotFoundError:
                self.require_free(path, upload)
                for folder in reversed(Path(temporary).parents):
                    with suppress(OSError):  # opening it ends NFS's memory of missing names
                        os.scandir(folder).close()
                raise Transient("the file that was begun is not there", _Unseen) from None

    def _not_shared(self, path: str, cause: str) -> ShardloadError:
        return ShardloadError(
            f"{self.name(path)} cannot be written: {cause}. Either it was removed, or the ranks "
            "do not share this disk. Save to a bucket, or to a disk that all nodes mount."
        )

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        temporary, target = self._temporary(path, upload), self._target(path)
        with self._translating(path), self._unless_taken(path, upload):
            with _opened(temporary, os.O_RDWR) as fd:
                # A mount that gives each node a copy of its own would leave holes.
                for receipt in receipts:
                    at, _, sample = receipt.tag.partition(":")
                    if sample and os.pread(fd, len(sample) // 2, int(at)).hex() != sample:
                        raise self._not_shared(path, f"part {receipt.index} did not arrive")
                os.fsync(fd)
                status = os.fstat(fd)
            if status.st_size != upload.parts.size:
                raise self._not_shared(path, "the file that was begun has changed its size")
            sync_folder(os.path.dirname(target))  # if this can fail, let it be before the rename
            if upload.overwrite:
                _rename_over(temporary, target, status)
            elif not _rename_unless_taken(temporary, target):
                raise already_exists(self.name(path))
            self._committed[upload.id] = _stamp(status)  # no sooner: a rival's may have the same
        self._begun.pop(temporary, None)
        with suppress(OSError):  # some mounts rename by copying
            self._committed[upload.id] = _stamp(os.stat(target))
        with self._translating(path, "is in place, but may not outlast a crash"):
            sync_folder(os.path.dirname(target))

    @contextmanager
    def _unless_taken(self, path: str, upload: Upload) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self.require_free(path, upload)
            raise

    def wrote(self, path: str, upload: Upload) -> bool:
        with self._translating(path), suppress(FileNotFoundError):
            return self._committed.get(upload.id) == _stamp(os.stat(path))
        return False

    def abort(self, path: str, upload: Upload) -> None:
        self._begun.pop(temporary := self._temporary(path, upload), None)
        if os.path.lexists(temporary):
            self.remove(temporary)

    def remove(self, path: str) -> None:
        with self._translating(path, "cannot be removed"), suppress(FileNotFoundError):
            os.unlink(path)
            sync_folder(os.path.dirname(path))

    def move(self, file: File, new_path: str) -> None:
        with self._translating(file.path, "cannot be moved"):
            if os.path.lexists(new_path):
                raise already_exists(self.name(new_path))
            os.rename(file.path, new_path)
            sync_folder(os.path.dirname(new_path))

    @contextmanager
    def _translating(self, path: str, what: str = "cannot be written") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            advice = _ADVICE.get(error.errno, "Check the disk or the mount.")
            message = f"{self.name(path)} {what}: {error.strerror}. {advice}"
            raise OSError(error.errno, message) from None


class _Unseen(Exception):
    pass


@contextmanager
def _opened(path: str, flags: int, mode: int = 0o666) -> Iterator[int]:
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        with suppress(FileExistsError):  # if it is a file, the next step says so
            folder.mkdir()
        sync_folder(str(folder.parent))


def sync_folder(folder: str) -> None:
    try:
        with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as fd:
            os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNFLUSHABLE:
            raise


def _require_space(folder: str, sizes: dict[str, int]) -> None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    if not disk.f_blocks or (needed := sum(sizes.values())) <= free:  # some mounts give no figures
        return
    for path in sizes:
        with suppress(OSError):
            needed -= os.stat(path).st_blocks * 512  # what is written already
    if needed > free:
        cause = f"the save needs {format_size(needed)}, and {format_size(free)} are free"
        raise OSError(errno.ENOSPC, cause)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns  # FUSE may give a file another inode at any time


def _inherit(fd: int, old: os.stat_result) -> None:
    """As far as we may: only root gives files away, and some mounts have no modes."""
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(fd, *owner)
    with suppress(OSError):
        os.fchmod(fd, old.st_mode & 0o777)


def _write_all(fd: int, views: list[memoryview], start: int) -> None:
    first, at = 0, start
    while first < len(views):
        count = os.pwritev(fd, views[first : first + _MOST_VIEWS], at)
        at += count
        while first < len(views) and count >= len(views[first]):
            count -= len(views[first])
            first += 1
        if count:
            views[first] = views[first][count:]


def _sample(start: int, views: Sequence[memoryview]) -> str:
    """The offset and the value of the first bytes that a hole would not have."""
    for view in views:
        for at in range(0, len(view), len(_ZEROS)):
            block = bytes(view[at : at + len(_ZEROS)])
            if not _ZEROS.startswith(block):
                rest = block.lstrip(b"\0")
                return f"{start + at + len(block) - len(rest)}:{rest[:_SAMPLE_BYTES].hex()}"
        start += len(view)
    return ""


def _rename_over(path: str, new_path: str, status: os.stat_result) -> None:
    try:
        os.replace(path, new_path)
    except OSError:
        # A network filesystem may lose the answer to a request that worked, and repeat it.
        with suppress(OSError):
            if not os.path.lexists(path) and _stamp(os.stat(new_path)) == _stamp(status):
                return
        raise


def _rename_unless_taken(path: str, new_path: str) -> bool:
    try:
        os.link(path, new_path, follow_symlinks=False)  # unlike a rename, it never replaces
    except FileExistsError:
        # NFS says so too when it has repeated a request that worked.
        if not os.path.samestat(os.lstat(path), os.lstat(new_path)):
            return False
    except OSError:  # a filesystem has many ways to say that it has no hard links
        if os.path.lexists(new_path):  # without them, a race cannot be told
            return False
        os.rename(path, new_path)
        return True
    with suppress(FileNotFoundError):
        os.unlink(path)
    return True

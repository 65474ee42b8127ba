"""Stores that take a file only as one stream: any other fsspec filesystem, and an open file."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from shardload._base.errors import ShardloadError
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.source import Source
from shardload._storage.store import not_found
from shardload._storage.uploads.uploader import (
    OLD_SUFFIX,
    Uploader,
    already_exists,
    hidden,
    is_a_folder,
    may_not_write,
)
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Upload


class _SequentialUploader(Uploader):
    is_sequential = True
    concurrency = 1

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._files: dict[str, IO[bytes]] = {}
        self._next: dict[str, int] = {}

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        # After a failure nothing may follow, since it is not known how much was written.
        if upload.id not in self._files or self._next.pop(upload.id, None) != index:
            raise ValueError(f"{self.name(path)} takes its parts in order, from one writer")
        self.count_sent(views)
        for view in views:
            self._append(path, self._files[upload.id], view)
        self._next[upload.id] = index + 1
        return ""

    def _append(self, path: str, file: IO[bytes], view: memoryview) -> None:
        while view:  # a raw file may take less, and some objects do not say how much they took
            count: int | None = file.write(view)
            view = view[len(view) if count is None else count :]


class FilesystemUploader(_SequentialUploader):
    """Writes under a hidden name and then moves it, because some stores write in place."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        assert isinstance(source.store, FilesystemStore)
        self._store, self._fs = source.store, source.store.fs
        self._committed: dict[str, File | None] = {}
        self._can_move = False

    def begin(self, path: str, upload: Upload) -> str:
        self._require_room(path, upload)
        temporary = hidden(path, upload.id)
        with self._translating(path):
            if not self._can_move:  # find out before the work is done
                self._try_moving(hidden(path, f"{upload.id}-0"), temporary)
            self._files[upload.id], self._next[upload.id] = self._fs.open(temporary, "wb"), 0
        return ""

    def _require_room(self, path: str, upload: Upload) -> None:
        if not upload.overwrite and self.exists(path):
            raise already_exists(self.name(path))
        with self._translating(path):
            is_folder = self._fs.isdir(path)
        if is_folder:
            raise is_a_folder(self.name(path))
        with self._translating(path):
            if (folder := posixpath.dirname(path)) and not self._fs.isdir(folder):
                self._fs.makedirs(folder, exist_ok=True)

    def _try_moving(self, path: str, new_path: str) -> None:
        kind = type(self._fs)
        if (kind.mv, kind.cp_file) == (AbstractFileSystem.mv, AbstractFileSystem.cp_file):
            raise NotImplementedError("it cannot move files")  # nor, perhaps, remove a trial
        self._fs.open(path, "wb").close()
        try:
            self._move(path, new_path)
        except BaseException:
            with suppress(Exception):
                self._fs.rm_file(path)
            raise
        self._can_move = True

    def _append(self, path: str, file: IO[bytes], view: memoryview) -> None:
        with self._translating(path):
            file.write(bytes(view))  # not every filesystem takes a view, or is done with it

    def _close(self, path: str, upload: Upload, written: str) -> None:
        with self._translating(path):
            self._files[upload.id].close()
        del self._files[upload.id]
        if not (stored := self._stat(written)) or stored.size != upload.parts.size:
            raise ShardloadError(
                f"{self.name(path)} cannot be written: the store did not keep all of its "
                f"{upload.parts.size} bytes. Check its free space."
            )

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        self._close(path, upload, temporary := hidden(path, upload.id))
        if (old := self._stat(path)) and not upload.overwrite:
            raise already_exists(self.name(path))
        try:
            with self._translating(path):
                self._move(temporary, path)
        except (ShardloadError, PermissionError):
            if not self.exists(temporary):  # then only the answer may have been lost
                if not (new := self._stat(path)) or new == old or new.size != upload.parts.size:
                    raise
            elif upload.overwrite and self.exists(path):
                self._replace_in_two_steps(temporary, path, hidden(path, upload.id, OLD_SUFFIX))
            else:
                raise
        with suppress(Exception):
            self._committed[upload.id] = self._stat(path)

    def _replace_in_two_steps(self, temporary: str, path: str, aside: str) -> None:
        """For a store that, like SMB, renames only to a free name."""
        self._move_to_free_name(path, aside)
        try:
            self._move_to_free_name(temporary, path)
        except BaseException as error:
            try:
                self._move_to_free_name(aside, path)
            except Exception:
                error.add_note(f"The old file is kept as {self.name(aside)}.")
            raise
        with suppress(Exception):
            self.remove(aside)

    def _stat(self, path: str) -> File | None:
        try:
            return self.attempt(path, lambda: self._store.stat(path, 0, self.timeout_s))[0]
        except FileNotFoundError:
            return None

    def wrote(self, path: str, upload: Upload) -> bool:
        return upload.id in self._committed and self._committed[upload.id] == self._stat(path)

    def abort(self, path: str, upload: Upload) -> None:
        file: Any = self._files.pop(upload.id, None)
        with suppress(Exception), self._translating(path):
            if isinstance(file, AbstractBufferedFile):
                file.closed = True  # or collecting it would upload what it holds
                file.discard()
            elif file is not None:
                file.close()
        self.remove(hidden(path, upload.id))

    def remove(self, path: str) -> None:
        if self.exists(path):
            with self._translating(path, "removed"):
                self._fs.rm_file(path)

    def move(self, file: File, new_path: str) -> None:
        self._move_to_free_name(file.path, new_path)

    def _move_to_free_name(self, path: str, new_path: str) -> None:
        if not self.exists(path):
            raise not_found(self.name(path))
        if self.exists(new_path):
            raise already_exists(self.name(new_path))
        with self._translating(path, "moved"):
            self._move(path, new_path)

    def _move(self, path: str, new_path: str) -> None:
        if type(self._fs).mv is AbstractFileSystem.mv:  # which takes a path for a pattern
            self._fs.cp_file(path, new_path)
            self._fs.rm_file(path)
        else:
            self._fs.mv(path, new_path)

    @contextmanager
    def _translating(self, path: str, verb: str = "written") -> Iterator[None]:
        failure = None
        with self._store.translating(path):  # for its lock; its words are a reader's
            try:
                yield
            except Exception as error:
                failure = error
        if failure is not None:
            cause = self._store.scrub(f"{type(failure).__name__}: {failure}")
            if isinstance(failure, PermissionError):
                raise may_not_write(self.name(path), cause) from None
            raise ShardloadError(
                f"{self.name(path)} cannot be {verb} ({cause}). Check that the store has space, "
                "and lets you write, move and remove files."
            ) from None


class FileObjectUploader(_SequentialUploader):
    """As in torch, it writes at the file's position. Nothing can be undone."""

    def begin(self, path: str, upload: Upload) -> str:
        handle = self.source.location.handle
        assert handle is not None
        if path or not getattr(handle, "writable", lambda: True)():
            raise ValueError(f"{self.name(path)} cannot take this; pass a path, or mode 'wb'")
        self._files[upload.id], self._next[upload.id] = handle, 0
        return ""

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        self._files.pop(upload.id).flush()

    def abort(self, path: str, upload: Upload) -> None:
        self._files.pop(upload.id, None)

    def exists(self, path: str) -> bool:
        return False

    def wrote(self, path: str, upload: Upload) -> bool:
        return False

    def remove(self, path: str) -> None:
        raise ValueError(f"{self.name(path)} is an open file; pass its path")

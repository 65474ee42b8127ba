"""A folder to write new files into, on a disk or in a bucket. It never replaces a file."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from shardload._base.errors import ShardloadError
from shardload._base.text import printable
from shardload._storage.location import Location
from shardload._storage.secrets import scrub


def _filesystem(location: Location) -> tuple[Any, str]:
    if location.is_parsed_by_fsspec:
        return fsspec.url_to_fs(location.uri, **location.options)
    # R2 wants all parts but the last to be equal.
    defaults = {"fixed_upload_size": True} if location.scheme in ("s3", "s3a") else {}
    return fsspec.filesystem(location.scheme, **{**defaults, **location.options}), location.path


def _is_written_in_place(file: Any) -> bool:
    """Whether what was written shows already, as in a zonal GCS bucket once its writer is open."""
    return not isinstance(file, AbstractBufferedFile) or getattr(file, "aaow", None) is not None


class Destination:
    def __init__(self, location: Location) -> None:
        if location.scheme in ("http", "https", "hf"):
            raise ValueError(f"{location.name} cannot be written to; give a disk or a bucket")
        self._location, self.name = location, location.name
        self._is_local = location.scheme == "file"
        self._created: list[str] = []
        with self._translating(self.name):
            self._fs, self._path = _filesystem(location)

    def names(self) -> list[str]:
        """What is in the folder already."""
        with self._translating(self.name):
            self._fs.invalidate_cache()
            if self._fs.isfile(self._path):
                raise NotADirectoryError("it is a file, not a folder")
            with suppress(FileNotFoundError):
                return [posixpath.basename(p) for p in self._fs.ls(self._path, detail=False)]
        return []

    def create(self, name: str, blocks: Iterable[Any]) -> None:
        """Write a new file from blocks of bytes. An error in `blocks` passes through as it is."""
        path, shown = posixpath.join(self._path, name), f"{self.name}/{printable(name)}"
        with self._translating(shown):
            file = self._open(path)
        try:
            for block in blocks:
                with self._translating(shown):
                    file.write(block)
            with self._translating(shown):
                if self._is_local:  # so that after a crash no later file is there without this one
                    file.flush()
                    os.fsync(file.fileno())
                file.close()
        except BaseException:
            with suppress(Exception):
                self._abandon(file, path)
            raise
        self._created.append(path)

    def remove_created(self) -> None:
        """As far as the store allows, the last first."""
        while self._created:
            with suppress(Exception):
                self._fs.rm_file(self._created.pop())

    def _open(self, path: str) -> Any:
        if not self._is_local:
            return self._fs.open(path, "xb")
        os.makedirs(self._path, exist_ok=True)
        return open(path, "xb")

    def _abandon(self, file: Any, path: str) -> None:
        if _is_written_in_place(file):
            try:
                file.close()
            finally:
                self._fs.rm_file(path)
        else:
            file.closed = True  # or collecting it would upload what it holds
            file.discard()

    @contextmanager
    def _translating(self, shown: str) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:
            location = self._location
            cause = scrub(f"{type(error).__name__}: {error}", location.uri, location.options)
            raise ShardloadError(
                f"{shown} cannot be written ({cause}). Check the folder, its free space and your "
                "right to write there."
            ) from None

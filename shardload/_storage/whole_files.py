"""What a host that used to write through fsspec needs besides a `Sink`."""

import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem

from shardload._base.config import Config
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.uploads.disk import sync_folder
from shardload._storage.uploads.mount import may_be_bucket
from shardload._storage.uploads.uploader import hidden


def has_sink(location: Location) -> bool:
    """Not the Hub, nor a filesystem that cannot move a file to its name, as a mount may not."""
    if location.scheme == "file":
        return not may_be_bucket(location.path)
    if not location.is_parsed_by_fsspec:
        return location.scheme not in ("hf", "http", "https")
    kind = type(_filesystem(location)[0])

    def has(*names: str) -> bool:
        stubs = [getattr(base, n, None) for base in _BASES for n in names]
        return any(getattr(kind, name, None) not in (None, *stubs) for name in names)

    return has("mv", "cp_file", "_cp_file") and has("rm_file", "_rm_file", "_rm")


_BASES = fsspec.AbstractFileSystem, AsyncFileSystem


def _filesystem(location: Location) -> tuple[Any, str]:
    return fsspec.url_to_fs(location.uri, **location.options)


def write(location: Location, data: memoryview, config: Config) -> None:
    """Replace a file. Without a sink, that is as atomic as its filesystem's transactions."""
    if has_sink(location):
        with Sink(location, config) as sink:
            sink.put("", data, overwrite=True)
        return
    fs, path = _filesystem(location)
    fs.makedirs(posixpath.dirname(path), exist_ok=True)
    with fs.transaction, fs.open(path, "wb") as file:
        file.write(bytes(data))


@contextmanager
def sparing_link_target(location: Location) -> Iterator[Location]:
    """Where to write so that a symbolic link is itself replaced."""
    if location.scheme != "file" or not os.path.islink(location.path):
        yield location
        return
    beside = hidden(location.path, secrets.token_hex(8))
    try:
        yield Location.of(beside)
        os.replace(beside, location.path)
    finally:
        if os.path.lexists(beside):
            os.unlink(beside)
    sync_folder(os.path.dirname(beside))


def remove(location: Location, config: Config) -> None:
    """A file, or a folder with all that is in it. The name is never taken for a pattern."""
    if location.scheme == "file" and os.path.isdir(location.path):
        (os.unlink if os.path.islink(location.path) else shutil.rmtree)(location.path)
    elif location.is_parsed_by_fsspec or not has_sink(location):
        fs, path = _filesystem(location)
        if has_sink(location) and fs.isfile(path):
            fs.rm_file(path)
        elif fs.exists(path):
            fs.rm(path, recursive=True)
    else:
        with Sink(location, config) as sink:
            for name in [""] if sink.exists() else list(_files_in(sink, "")):
                sink.remove(name)


def _files_in(sink: Sink, folder: str) -> Iterator[str]:
    for name in sink.names(folder.rstrip("/")):
        if name.endswith("/"):
            yield from _files_in(sink, folder + name)
        elif name:
            yield folder + name


def forget_listings(location: Location) -> None:
    """This process's s3fs and gcsfs answer `exists` from listings that our requests outdate."""
    if location.scheme != "hf" and location.cloud_module("uploads"):
        # Those that exist already: a new one would look for credentials.
        for fs in list(fsspec.get_filesystem_class(location.scheme)._cache.values()):
            fs.invalidate_cache()

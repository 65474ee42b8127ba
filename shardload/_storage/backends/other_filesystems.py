"""Filesystems with no module of their own. Only those known to be safe are read in parallel."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fsspec.implementations.cached import CachingFileSystem

from shardload._base.errors import ShardloadError
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.chained import layers
from shardload._storage.secrets import shown_uri
from shardload._storage.store import Transient

# By the module of the class itself, since a subclass may add state of its own.
_THREAD_SAFE = (
    *(f"fsspec.implementations.{name}." for name in ("arrow", "dirfs", "http", "local", "memory")),
    *("adlfs.", "gcsfs.", "huggingface_hub.", "pyarrow.", "s3fs."),
)
# One for each class, since loads share instances, and instances may share a connection.
_locks: dict[type, AbstractContextManager[Any]] = {}
os.register_at_fork(after_in_child=_locks.clear)


def connect(fs: Any, uri: str, options: Mapping[str, Any], **read_options: Any) -> FilesystemStore:
    for layer in layers(fs):
        if isinstance(layer, CachingFileSystem):
            raise ShardloadError(
                f"{shown_uri(uri)} is behind fsspec's {type(layer).__name__}, which may give an "
                "older version's bytes. Pass the filesystem or the URI that it caches."
            )
    unsafe = [layer for layer in layers(fs) if not _is_thread_safe(layer)]
    if not unsafe:
        return FilesystemStore(fs, uri, options, **read_options)
    lock = _locks.setdefault(type(unsafe[-1]), threading.RLock())
    return _SerialStore(lock, fs, uri, options, **read_options)


def _is_thread_safe(layer: Any) -> bool:
    # A pyarrow filesystem that is written in Python is as safe as its handler.
    kinds = type(layer), type(getattr(layer, "handler", layer))
    return all(f"{kind.__module__}.".startswith(_THREAD_SAFE) for kind in kinds)


class _SerialStore(FilesystemStore):
    """Makes one call at a time."""

    def __init__(
        self, lock: AbstractContextManager[Any], *arguments: Any, **read_options: Any
    ) -> None:
        super().__init__(*arguments, **read_options)
        self._lock, self._is_interrupted = lock, False

    @contextmanager
    def translating(self, path: str) -> Iterator[None]:
        with self._lock, super().translating(path):
            if self._is_interrupted:  # or every reader in line would still have its turn
                raise Transient("interrupted")
            yield

    def interrupt(self) -> None:
        self._is_interrupted = True

"""Any fsspec filesystem, through `cat_file` calls."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from fsspec.core import OpenFile

from shardload._base.errors import IncompleteLoadError, ShardloadError
from shardload._storage.backends.web import ignores_range
from shardload._storage.chained import layers
from shardload._storage.http.refusal import asked_wait_s
from shardload._storage.secrets import scrub, selectors, shown_uri, unsigned
from shardload._storage.store import (
    Body,
    BufferedBody,
    Store,
    Transient,
    changed,
    denied,
    no_bucket,
    not_found,
)
from shardload._types.manifest import File

# In order of trust. Filesystems name their version in different ways.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "sha", "mtime"),
    *("LastModified", "Last-Modified", "last_modified", "modificationTime", "created"),
)
_WITH_BUCKETS = ("abfs://", "abfss://", "az://")
_SENT_OPTIONS = ("headers", "auth", "cookies", "params")
_MISTAKES = (ValueError, TypeError, ImportError, NotImplementedError, AttributeError, KeyError)


def _version(fs: Any, info: Mapping[str, Any]) -> str:
    # An archive's index is read once, and its members' times are often all the same.
    if isinstance(archive := getattr(fs, "of", None), OpenFile):
        return _version(archive.fs, archive.fs.info(archive.path))
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


class FilesystemStore(Store):
    """With no way to pin a read, it checks after the reads that the version still stands."""

    buffers_reads = True
    # False where the SDK retries by itself and cannot be told not to.
    retried_by_us = True
    # Whether it has only keys, which one listing gives at every depth, and as they are spelled.
    is_flat = False

    def __init__(self, fs: Any, uri: str, options: Mapping[str, Any], **read_options: Any) -> None:
        self.fs, self.uri, self._options, self._read_options = fs, uri, options, read_options
        self.described: dict[File, Mapping[str, Any]] = {}  # what `stat` was told of each

    @contextmanager
    def translating(self, path: str) -> Iterator[None]:
        """Turn the filesystem's errors into ours, with credentials taken out."""
        try:
            yield
        except (ShardloadError, Transient):
            raise
        except Exception as error:
            raise self.translate(self.name(path), error) from None

    def scrub(self, text: str) -> str:
        return scrub(text, self.uri, self._options)

    def translate(self, name: str, error: Exception) -> Exception:
        cause = self.scrub(f"{type(error).__name__}: {error}")
        # fsspec's HTTP filesystem reports every failure as a missing file.
        reason = error.__cause__ or error
        response = getattr(reason, "response", None)
        status = getattr(reason, "status", None) or getattr(reason, "code", None)
        status = getattr(response, "status_code", status)
        if "expired" in cause.lower() and self.retried_by_us:
            return Transient(cause, PermissionError)
        if (
            isinstance(error, PermissionError)
            or status in (401, 403)
            or "Forbidden" in cause
            or "Credential" in type(error).__name__
        ):
            return denied(name, cause)
        absent = FileNotFoundError | IsADirectoryError | NotADirectoryError
        unwell = isinstance(status, int) and (status == 429 or status >= 500)
        if isinstance(error, absent) and not unwell:
            return not_found(name)
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):  # no SDK retries these
            return Transient(f"the reply is garbled ({cause})")
        if isinstance(error, _MISTAKES):
            return ShardloadError(f"{name}: {cause}. Check the URI and storage_options.")
        if self.retried_by_us:
            headers = getattr(response, "headers", None) or getattr(reason, "headers", None)
            return Transient(cause, wait_s=asked_wait_s(headers or {}))
        return IncompleteLoadError(f"{name}: {cause}. Check the store, then load again.")

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        with self.translating(path):
            self._forget_listings()
            info = self.fs.info(path)
            if info["type"] == "directory":
                raise FileNotFoundError(path)
            if info["size"] is None:
                raise ignores_range(self.name(path))
            file = File(path, self.name(path), int(info["size"]), _version(self.fs, info))
        self.described[file] = info
        return file, b""

    def _forget_listings(self) -> None:
        for layer in layers(self.fs):  # a wrapper does not pass this on
            if hasattr(layer, "invalidate_cache"):
                layer.invalidate_cache()

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        try:
            with self.translating(file.path):
                data = self.fetch(file, start, stop)
            if len(data) > stop - start:
                raise ignores_range(file.name)
            return BufferedBody(data, start, stop)
        except FileNotFoundError:
            raise changed(file, "replaced or deleted") from None
        except (Transient, IncompleteLoadError):
            self.confirm(file)  # a range past the end of a shorter replacement fails in many ways
            raise

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        return self.fs.cat_file(file.path, start=start, end=stop, **self._read_options)

    def confirm(self, file: File) -> None:
        try:
            now, _ = self.stat(file.path, 0, 0.0)
        except FileNotFoundError:
            raise changed(file, "deleted") from None
        if now != file:
            raise changed(file)

    def name(self, path: str) -> str:
        return shown_uri(self.fs.unstrip_protocol(path))

    def address(self, path: str) -> str | None:
        return unsigned(path) if self._is_web else None

    def selectors(self, file: File, patience_s: float) -> list[str]:
        if not self._is_web:
            return []
        if file not in self.described:  # another rank has pinned it
            self.confirm(file)
        options = {**(self._options.get("client_kwargs") or {}), **self._options}
        sent = {key: options[key] for key in _SENT_OPTIONS if options.get(key)}
        return selectors(file.path, self.described[file].get("url", file.path), sent)

    @property
    def _is_web(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    def names_in(self, folder: str) -> list[str] | None:
        if "http" in self.fs.protocol:  # its listing scrapes links out of a page
            return None
        with self.translating(folder):
            self._forget_listings()
            entries = self.fs.ls(folder, detail=True)
            paths = [(entry["name"].strip("/"), entry["type"] == "directory") for entry in entries]
        if not paths:
            raise not_found(self.name(folder))
        return [
            path.rpartition("/")[2] + "/" * is_folder
            for path, is_folder in paths
            if path != folder.strip("/")  # the empty object that a console makes for a folder
        ]

    def require_bucket(self, path: str) -> None:
        try:
            with self.translating(path):
                self.touch_bucket(path)
        except FileNotFoundError:
            raise no_bucket(self.name(path)) from None

    def touch_bucket(self, path: str) -> None:
        """A call that raises FileNotFoundError only if the bucket is missing."""
        if self.uri.startswith(_WITH_BUCKETS):
            # A container's own signature may list it, but never read its properties.
            with suppress(PermissionError), self.translating(path):
                self.fs.info(path.partition("/")[0])

    def files_under(self, folder: str) -> list[str] | None:
        if not self.is_flat:
            return super().files_under(folder)
        with self.translating(folder):
            paths = self.fs.find(folder)
        return [path[len(folder) + 1 :] for path in paths if path.startswith(f"{folder}/")]

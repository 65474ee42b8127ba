"""Where a checkpoint is. It pickles, so that each worker builds its own connection."""

import importlib
import io
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any

import fsspec

from shardload._base.config import Config
from shardload._base.errors import ShardloadError
from shardload._storage import arrow, chained
from shardload._storage.backends import other_filesystems
from shardload._storage.backends.disk import DiskStore, FileObjectStore
from shardload._storage.backends.web import WebStore
from shardload._storage.http.transport import Transport
from shardload._storage.secrets import scrub, shown_uri
from shardload._storage.store import Store, Transient

# By scheme: our module, and what to install for it. Imported on use, because each takes a while.
_CLOUDS = {
    "s3": ("s3", "s3fs"),
    "s3a": ("s3", "s3fs"),
    "gs": ("gcs", "gcsfs (shardload's 'gcs' extra)"),
    "gcs": ("gcs", "gcsfs (shardload's 'gcs' extra)"),
    "hf": ("hub", "huggingface_hub (shardload's 'hf' extra)"),
}


def _name_of(handle: Any) -> str:
    return shown_uri(str(getattr(handle, "name", f"<{type(handle).__name__}>")))


@dataclass(frozen=True, repr=False)
class Location:
    scheme: str  # "file", "handle", "arrow", or fsspec's protocol
    uri: str
    options: Mapping[str, Any] = field(default_factory=dict)
    handle: IO[bytes] | None = None
    origin: int = 0  # where the checkpoint starts in `handle`
    arrow_filesystem: Any = None
    # If it was seen before, as by a snapshot: the only files that may be read, and their versions.
    versions: Mapping[str, str] | None = None

    @classmethod
    def of(cls, uri: Any, storage_options: Mapping[str, Any] | None = None) -> "Location":
        """From a URI, a path, a seekable binary file or a `ray.train.Checkpoint`."""
        if isinstance(uri, cls):
            return replace(uri, options={**uri.options, **(storage_options or {})})
        if hasattr(uri, "read"):
            return cls._of_handle(uri)
        if hasattr(uri, "filesystem") and hasattr(uri, "path"):
            if native := arrow.as_uri(uri.filesystem, uri.path):
                return cls.of(native.uri, {**native.options, **(storage_options or {})})
            return cls("arrow", uri.path, arrow_filesystem=uri.filesystem)
        if hasattr(uri, "storage_options"):  # a universal_pathlib path
            return cls.of(str(uri), {**uri.storage_options, **(storage_options or {})})
        text, options = chained.without_caches(os.fsdecode(uri), storage_options or {})
        scheme, separator, rest = text.partition("://")
        if not separator or scheme.lower() in ("file", "local"):
            # Absolute, because workers run in other directories.
            return cls("file", os.path.abspath(os.path.expanduser(rest if separator else text)))
        return cls(scheme.lower(), f"{scheme.lower()}://{rest}", options)

    @classmethod
    def to_write(cls, uri: Any, storage_options: Mapping[str, Any] | None) -> "Location":
        """The same, but an open file need neither seek nor read."""
        if not hasattr(uri, "flush"):
            return cls.of(uri, storage_options)
        if isinstance(uri, io.TextIOBase):
            raise ValueError(f"{_name_of(uri)} is open as text; open it with mode 'wb'")
        return cls("handle", _name_of(uri), handle=uri)

    @classmethod
    def _of_handle(cls, handle: Any) -> "Location":
        name = _name_of(handle)
        if isinstance(handle, io.TextIOBase):
            raise ValueError(f"{name} is open as text; open it with mode 'rb'")
        if hasattr(handle, "seekable") and not handle.seekable():
            raise ValueError(f"{name} cannot seek; read it into an io.BytesIO first")
        return cls("handle", name, handle=handle, origin=handle.tell())

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    @property
    def name(self) -> str:
        return shown_uri(self.uri)

    @property
    def path(self) -> str:
        """The path as the store knows it."""
        if self.scheme == "handle":
            return ""
        if self.scheme in _CLOUDS:
            return self.uri.partition("://")[2].rstrip("/")
        if not self.is_parsed_by_fsspec:
            return self.uri
        return fsspec.url_to_fs(self.uri, **self.options)[1]

    @property
    def is_parsed_by_fsspec(self) -> bool:
        """Whether the URI may name a host or an account, and "::" in it makes a chain."""
        return self.scheme not in ("file", "handle", "arrow", "http", "https", *_CLOUDS)

    @property
    def realm(self) -> str:
        """What tells apart two stores that have objects of the same name."""
        client = self.options.get("client_kwargs") or {}
        named = self.options.get("endpoint_url") or client.get("endpoint_url")
        return f"{named} {self.uri if self.is_parsed_by_fsspec or '?' in self.uri else self.scheme}"

    def child(self, name: str) -> "Location":
        if self.scheme in ("http", "https"):
            folder, mark, query = self.uri.partition("?")
            return replace(self, uri=posixpath.join(folder, name) + mark + query)
        first, *rest = self.uri.split("::") if self.is_parsed_by_fsspec else [self.uri]
        return replace(self, uri="::".join([posixpath.join(first, name), *rest]))

    def cloud_module(self, folder: str) -> Any:
        """Our module for its cloud, in "backends" or "uploads". None if it has none."""
        if self.scheme not in _CLOUDS:
            return None
        module, package = _CLOUDS[self.scheme]
        try:
            return importlib.import_module(f"shardload._storage.{folder}.{module}")
        except ModuleNotFoundError as error:
            raise ImportError(f"to use {self.scheme}:// URIs, install {package}") from error

    def connect(self, config: Config) -> Store:
        try:
            return self._connect(config)
        except (ShardloadError, FileNotFoundError, PermissionError, ImportError, Transient):
            raise
        except Exception as error:
            cause = scrub(f"{type(error).__name__}: {error}", self.uri, self.options)
            raise ShardloadError(
                f"{self.name}: {cause}. Check the URI and storage_options."
            ) from None

    def _connect(self, config: Config) -> Store:
        if self.scheme == "file":
            return DiskStore()
        if self.handle is not None:
            return FileObjectStore(self.handle, self.origin, self.uri)
        if self.scheme == "arrow":
            from fsspec.implementations.arrow import ArrowFSWrapper

            fs = ArrowFSWrapper(self.arrow_filesystem, skip_instance_cache=True)
            return other_filesystems.connect(fs, self.uri, {}, seekable=True)
        if cloud := self.cloud_module("backends"):
            return cloud.connect(self.uri, self.options, config)
        options = dict(self.options)
        if self.scheme in ("http", "https"):
            if config.transport == "auto" and set(options) <= {"headers"}:
                return WebStore(Transport(), options.get("headers"))
            # Quoting a signed URL again would break its signature.
            fs = fsspec.filesystem(self.scheme, **{"encoded": "%" in self.uri, **options})
        else:
            fs, _ = fsspec.url_to_fs(self.uri, **options)
        return other_filesystems.connect(fs, self.uri, options)

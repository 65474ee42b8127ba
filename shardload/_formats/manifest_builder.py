"""A manifest in the making. Each format's reader adds its files and records to one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardload._base.config import Config
from shardload._base.errors import past_limit
from shardload._formats.cached_file import PROBE_BYTES, CachedFile, in_parallel
from shardload._storage.source import Source
from shardload._types.manifest import File, Record
from shardload._types.tree import Dense, Global

_WITHOUT_CHECKSUMS = (".safetensors", ".pdiparams", ".pdtensor")
_SMALL_FILES = (".metadata", ".json", "/latest", ".pdmodel", ".pdiparams.info")


@dataclass(frozen=True)
class ParseOptions:
    """How the caller wants a checkpoint understood."""

    weights_only: bool = True
    encoding: str = "utf-8"
    byteorder: str | None = None
    checksum: bool = True
    errors: str = "strict"  # with `encoding`, how Python 2's strings are decoded
    # Allow predicted records. Only for a caller that can start again on `Restart`.
    predict: bool = False
    fresh: bool = False  # an earlier reading is in doubt
    # What to take of a folder. For "all", the tensors of its other files are named "FILE:NAME".
    folder: Literal["main", "main, naming the rest", "all"] = "main"
    # Read whatever more it takes to verify; and, if required, refuse a load that nothing can.
    thorough: bool = False
    required: bool = False
    # No tensor will be read with this manifest, so the store's checksums would go unused.
    names_only: bool = False

    @property
    def wants_stores_checksum(self) -> bool:
        return self.checksum and not self.names_only

    @property
    def checksum_keyword(self) -> bool | str:
        return "required" if self.required else self.checksum


@dataclass
class ManifestBuilder:
    source: Source
    reading: ParseOptions
    format: str = ""
    byteorder: str = "little"
    files: list[File] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    globals: set[Global] = field(default_factory=set)
    all_is_allowed: bool = True
    unchecked: list[str] = field(default_factory=list)
    # By path, what to add to `unchecked` unless the store's checksum confirms that small file.
    unless_confirmed: dict[str, str] = field(default_factory=dict)
    # Labelled trees that were read, but of which the checkpoint is only a part, or none.
    aside: list[tuple[str, Any]] = field(default_factory=list)
    disputed: dict[Dense, str] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)  # paths that `unchecked` accounts for
    saves: dict[str, str] = field(default_factory=dict)  # by a shard's path, the mark of its save
    inflated_bytes: int = 0
    inflated_opcodes: int = 0  # those past what the pickles' stored bytes account for
    ends_at: int | None = None  # where the format allows other data to follow
    _seen: dict[str, CachedFile] = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.source.config

    def open(self, path: str) -> CachedFile:
        return self.open_all([path])[0]

    def open_all(self, paths: list[str], head_bytes: int = PROBE_BYTES) -> list[CachedFile]:
        """Add files to the manifest, which pins their versions for the load."""
        cached_files = self.peek_all(paths, head_bytes)
        for cached in cached_files:
            if cached.index < 0:
                cached.index = len(self.files)
                self.files.append(cached.file)
        return cached_files

    def peek(self, path: str) -> CachedFile:
        """A file that is read now, but is no part of the manifest."""
        return self.peek_all([path])[0]

    def peek_all(self, paths: list[str], head_bytes: int = PROBE_BYTES) -> list[CachedFile]:
        source, fresh = self.source, self.reading.fresh

        def stat(path: str) -> None:
            for_checksum = self._needs_stores_checksum(path)
            file, head = source.stat(path, head_bytes, for_checksum=for_checksum, fresh=fresh)
            self._seen[path] = CachedFile(source, file, -1, head, fresh)

        in_parallel(source, stat, [path for path in dict.fromkeys(paths) if path not in self._seen])
        return [self._seen[path] for path in paths]

    def _needs_stores_checksum(self, path: str) -> bool:
        """A guess, from the name. If it is wrong, that costs a request or a connection."""
        name = path.partition("?")[0]
        if name.endswith(_SMALL_FILES):
            return self.reading.checksum
        return self.reading.wants_stores_checksum and name.endswith(_WITHOUT_CHECKSUMS)

    def seen(self) -> list[CachedFile]:
        """Every file of which something was read."""
        return list(self._seen.values())

    def opened(self) -> dict[int, CachedFile]:
        """By their place in `files`."""
        return {cached.index: cached for cached in self._seen.values() if cached.index >= 0}

    def exists(self, path: str) -> bool:
        try:
            self.peek(path)
        except (FileNotFoundError, PermissionError):  # without the right to list, they look alike
            return False
        return True

    def is_open(self, path: str) -> bool:
        return path in self._seen and self._seen[path].index >= 0

    def inside(self, folder: str, name: str) -> str:
        return self.source.store.join(folder, name)

    def beside(self, cached: CachedFile, name: str) -> str:
        """The path of another file in the same folder."""
        return self.inside(self.source.store.split(cached.file.path)[0], name)

    def set_aside(self, label: str, root: Any) -> None:
        self.aside.append((label, root))

    @contextmanager
    def without_allowlist(self) -> Iterator[None]:
        """For pickles whose objects will not be built, so that their classes do not matter."""
        reading, used = self.reading, set(self.globals)
        self.reading = replace(reading, weights_only=False)
        try:
            yield
        finally:
            self.reading, self.globals = reading, used

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        files, records, aside = len(self.files), len(self.records), len(self.aside)
        try:
            yield
        except Exception:
            del self.files[files:], self.records[records:], self.aside[aside:]
            for cached in self._seen.values():
                cached.index = cached.index if cached.index < files else -1
            raise

    def allow_tensors(self, name: str, count: int) -> None:
        if count > self.config.max_tensors:
            what = f"it holds at least {count} tensors"
            raise past_limit(name, what, "max_tensors", self.config.max_tensors)

    def allow_bytes(self, name: str, what: str, nbytes: int, setting: str) -> None:
        limit = getattr(self.config, setting)
        if nbytes > limit:
            raise past_limit(name, f"{what} takes at least {nbytes} bytes", setting, limit)

"""A manifest in the making. Each format's reader adds its files and records to one."""

from dataclasses import dataclass, field

from shardload._base.config import Config
from shardload._base.errors import past_limit
from shardload._formats.cached_file import PROBE_BYTES, CachedFile, in_parallel
from shardload._storage.source import Source
from shardload._types.manifest import File, Record
from shardload._types.tree import Global


@dataclass(frozen=True)
class ParseOptions:
    """How the caller wants a checkpoint understood."""

    weights_only: bool = True
    encoding: str = "utf-8"
    byteorder: str | None = None
    checksum: bool = True
    errors: str = "strict"  # with `encoding`, how Python 2's strings are decoded
    # Allow predicted records. Only for a caller that can start again on `Mispredicted`.
    predict: bool = False


@dataclass
class ManifestBuilder:
    source: Source
    reading: ParseOptions
    skew: int = 0
    format: str = ""
    byteorder: str = "little"
    files: list[File] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    globals: set[Global] = field(default_factory=set)
    unchecked: list[str] = field(default_factory=list)
    inflated_bytes: int = 0
    inflated_opcodes: int = 0  # those past what the pickles' stored bytes account for
    ends_at: int | None = None  # where the format allows other data to follow

    @property
    def config(self) -> Config:
        return self.source.config

    def open(self, path: str) -> CachedFile:
        return self.open_all([path])[0]

    def open_all(self, paths: list[str], head_bytes: int = PROBE_BYTES) -> list[CachedFile]:
        cached_files = []
        size = head_bytes + self.skew
        for file, head in in_parallel(self.source, lambda p: self.source.stat(p, size), paths):
            cached_files.append(CachedFile(self.source, file, len(self.files), head, self.skew))
            self.files.append(file)
        return cached_files

    def beside(self, cached: CachedFile, name: str) -> str:
        """The path of another file in the same folder."""
        store = self.source.store
        return store.join(store.split(cached.file.path)[0], name)

    def allow_tensors(self, name: str, count: int) -> None:
        if count > self.config.max_tensors:
            what = f"it holds at least {count} tensors"
            raise past_limit(name, what, "max_tensors", self.config.max_tensors)

    def allow_bytes(self, name: str, what: str, nbytes: int, setting: str) -> None:
        limit = getattr(self.config, setting)
        if nbytes > limit:
            raise past_limit(name, f"{what} takes at least {nbytes} bytes", setting, limit)

"""What the caller asked for, whichever world carries it out."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._base.switching import quick_thread_switches
from shardload._engine.allocation import CacheUse
from shardload._engine.cache import TensorCache
from shardload._engine.head_start import HeadStartSource
from shardload._engine.progress import ProgressOption
from shardload._formats.manifest_builder import ParseOptions
from shardload._formats.reader import read_manifest, read_manifest_from
from shardload._planning.checking import require_checksums
from shardload._planning.selection import Selected, Selection, select
from shardload._storage.location import Location
from shardload._types.manifest import Manifest, Mispredicted, Misread

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    location: Location
    reading: ParseOptions
    selection: Selection
    config: Config
    cache: TensorCache | None = None
    progress: ProgressOption = False
    began: float = field(default_factory=time.perf_counter)
    source: HeadStartSource | None = None  # if None, each step connects for itself

    @property
    def keeps_all(self) -> bool:
        """Whether it needs about as much new memory as its files are large."""
        return self.cache is None and self.selection == Selection()

    def connect(self) -> HeadStartSource:
        return HeadStartSource(self.location, self.config)

    @contextmanager
    def connected(self) -> Iterator["Job"]:
        """The same job, with one client and one set of connections for all its steps."""
        with self.connect() as source:
            yield replace(self, source=source)

    def tries(self) -> Iterator["Job"]:
        """First with predicted records, which saves requests; after `Mispredicted`, without."""
        for predict in (True, False):
            yield replace(self, reading=replace(self.reading, predict=predict))

    @quick_thread_switches()
    def run(self, load: Callable[["Job"], T]) -> T:
        """Call `load` with this job connected. It must be able to start again from the manifest."""
        hopeful, careful = self.tries()
        with suppress(Mispredicted), hopeful.connected() as job:
            return job.again_if_misread(load)
        with careful.connected() as job:
            return job.again_if_misread(load)

    def again_if_misread(self, load: Callable[["Job"], T]) -> T:
        """Start again whenever a store's checksum shows that a header was damaged on the way."""
        for _ in range(self.config.retries):
            with suppress(Misread):
                return load(self)
            if self.source is not None:
                self.source.count(retries=1)
        return load(self)

    def read_manifest(self, skew: int = 0) -> Manifest:
        with gc_paused():
            if self.source is not None:
                return read_manifest_from(self.source, self.reading, skew)
            return read_manifest(self.location, self.reading, self.config, skew)

    @gc_paused()
    def select(self, manifest: Manifest) -> Selected:
        selected = select(manifest, self.selection, self.config)
        if self.reading.required:
            require_checksums(selected)
        return selected

    def cache_use(self, manifest: Manifest) -> CacheUse | None:
        if self.cache is None:
            return None
        context = self.location.realm, self.reading.checksum_keyword
        return CacheUse(self.cache, manifest.files, manifest.records, context)

"""What the caller asked for, whichever world carries it out."""

import time
from dataclasses import dataclass, field

from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._engine.allocation import CacheUse
from shardload._engine.cache import TensorCache
from shardload._engine.progress import ProgressOption
from shardload._formats.manifest_builder import ParseOptions
from shardload._formats.reader import read_manifest
from shardload._planning.selection import Selected, Selection, select
from shardload._storage.location import Location
from shardload._types.manifest import Manifest


@dataclass(frozen=True)
class Job:
    location: Location
    reading: ParseOptions
    selection: Selection
    config: Config
    cache: TensorCache | None = None
    progress: ProgressOption = False
    began: float = field(default_factory=time.perf_counter)

    def read_manifest(self, skew: int = 0) -> Manifest:
        with gc_paused():
            return read_manifest(self.location, self.reading, self.config, skew)

    def select(self, manifest: Manifest) -> Selected:
        return select(manifest, self.selection, self.config)

    def cache_use(self, manifest: Manifest) -> CacheUse | None:
        if self.cache is None:
            return None
        context = self.location.realm, self.reading.checksum
        return CacheUse(self.cache, manifest.files, manifest.records, context)

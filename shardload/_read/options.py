"""What the caller asked for, whichever world carries it out."""

import time
from dataclasses import dataclass, field

from shardload._base.config import Config
from shardload._formats.manifest_builder import ParseOptions
from shardload._memory.cache import TensorCache
from shardload._planning.selection import Selection
from shardload._read.progress import ProgressOption
from shardload._storage.location import Location


@dataclass(frozen=True)
class LoadOptions:
    location: Location
    reading: ParseOptions
    selection: Selection
    config: Config
    cache: TensorCache | None = None
    progress: ProgressOption = False
    began: float = field(default_factory=time.perf_counter)

    @property
    def keeps_all(self) -> bool:
        """Whether it needs about as much new memory as its files are large."""
        return self.cache is None and self.selection == Selection()

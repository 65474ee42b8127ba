"""Reads what describes a step, and tells the step's own faults from all other errors."""

from collections.abc import Callable
from typing import TypeVar

from shardload._base.errors import CorruptCheckpointError
from shardload._formats import small_files
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._read.restarts import Restarts, doubting
from shardload._storage.source import Source

T = TypeVar("T")

FAULTS = CorruptCheckpointError, FileNotFoundError
# No object is built, so no code runs, whatever classes a file names.
_READING = ParseOptions(weights_only=False, names_only=True)


def read(source: Source, action: Callable[[ManifestBuilder], T]) -> T:
    """As in a load, damage is the file's own once two readings agree."""
    restarts = Restarts(source.config.retries)

    def attempt() -> list[T]:
        builder = ManifestBuilder(source, restarts.reading(_READING))
        with doubting(source):
            result = action(builder)
            small_files.confirm_all(builder)
        return [result]

    [result] = restarts.repeat(attempt)
    return result

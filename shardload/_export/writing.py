"""An export's side of the writer: a folder whose tensors are read as its parts need them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from shardload._base.config import Config
from shardload._base.errors import ShardloadError
from shardload._base.text import listed
from shardload._formats import listing
from shardload._formats.discovery.folder import INDEX
from shardload._formats.hugging_face.hf_shards import ShardEntry
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.uploads.mount import may_be_bucket
from shardload._types.file_layout import FileLayout, Key
from shardload._write import saving
from shardload._write.contents import Arriving
from shardload._write.shares import Share
from shardload._write.tensor_files import TensorFolder

_PARTS_IN_FLIGHT = 4  # each holds a copy of its bytes

Shards = dict[str, list[ShardEntry]]


class ExportFolder:
    """It may hold other files, but no checkpoint. Every failure to write is a `ShardloadError`."""

    def __init__(self, location: Location, config: Config) -> None:
        self._location, self.name = location, location.name
        # The caller's are tuned for reading, and here they would decide how much memory is held.
        self._config = replace(config, concurrency=_PARTS_IN_FLIGHT, chunk_bytes=None)
        self._has_read_failed = False
        with self._translating(), Sink(location, self._config) as sink:
            self.present = [name.removesuffix("/") for name in sink.names()]
        self._require_no_checkpoint()

    def _require_no_checkpoint(self) -> None:
        """Not only our own names: beside another, it is unclear which one a loader takes."""
        known, suffixes = (*listing.WELL_KNOWN, listing.LATEST), (*listing.SUFFIXES, ".distcp")
        found = [
            n for n in self.present if n in known or n.endswith(suffixes) or INDEX.fullmatch(n)
        ]
        if found:
            raise FileExistsError(
                f"{self.name} already holds {listed(found, 3)}, and export never overwrites. "
                "Give a new folder, or remove those files."
            )

    def write(
        self,
        shards: Shards,
        small_files: Mapping[str, bytes],
        arriving: Arriving,
        interrupt: Callable[[], None],
    ) -> None:
        def noting_failures(files: Sequence[FileLayout]) -> Generator[torch.Tensor, None, None]:
            try:
                yield from arriving(files)
            except OSError:
                self._has_read_failed = True
                raise

        contents = _PlannedShards(self.name, shards, small_files, noting_failures, interrupt)
        in_place = self._location.scheme != "file" or may_be_bucket(self._location.path)
        job = saving.Job(self._location, self._config, False, contents, in_place)
        with self._translating():
            saving.save(lambda: job, False)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._has_read_failed:
                raise
            raise ShardloadError(
                f"{self.name} cannot be written ({type(error).__name__}: {error})"
            ) from None


class _PlannedShards(TensorFolder):
    def __init__(
        self,
        uri: str,
        shards: Shards,
        small_files: Mapping[str, bytes],
        arriving: Arriving,
        interrupt: Callable[[], None],
    ) -> None:
        entries = (entry for shard in shards.values() for entry in shard)
        shares: dict[Key, Share] = {e.name: Share(e.shape, e.dtype, []) for e in entries}
        super().__init__(uri, shares, 0, small_files=small_files, arriving=arriving)
        self._shards, self._interrupt = shards, interrupt

    def shards(self, entries: list[ShardEntry]) -> Shards:
        return self._shards

    def interrupt(self) -> None:
        self._interrupt()

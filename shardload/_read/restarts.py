"""When a load starts again from its manifest, and when an error stands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from shardload._base.errors import (
    CorruptCheckpointError,
    IncompleteLoadError,
    LimitError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
    release_frames,
)
from shardload._formats import small_files
from shardload._formats.manifest_builder import ParseOptions
from shardload._storage.source import Source
from shardload._storage.store import changed
from shardload._types.manifest import File, Manifest
from shardload._types.restart import Restart

T = TypeVar("T")

# Each can come from a bit flipped on the way, as well as from the file.
_BAD_CONTENT = (CorruptCheckpointError, UnsupportedFormatError, UnsafeCheckpointError, LimitError)


@contextmanager
def doubting(source: Source) -> Iterator[None]:
    """Around a reading of a description, whose faults are the file's once two readings agree."""
    try:
        yield
    except _BAD_CONTENT as error:
        if source.store.is_local:
            raise
        raise Restart(error, crcs=source.crcs.copy()) from None


class Restarts:
    """Those of one call. Every rank has the same."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._earlier: list[Restart] = []
        self._files: dict[int, tuple[File, ...]] = {}

    @property
    def retries(self) -> int:
        """A wrong prediction is no fault of the store's."""
        return sum(not restart.is_mispredicted for restart in self._earlier)

    def reading(self, asked: ParseOptions) -> ParseOptions:
        """Predicted records save requests, until one turns out wrong."""
        predict = self.retries == len(self._earlier)
        return replace(asked, predict=predict, fresh=bool(self._earlier))

    def repeat(self, attempt: Callable[[], Iterable[T]]) -> Iterator[T]:
        """Yield what `attempt` yields, and call it again after each restart that is allowed."""
        while True:
            try:
                yield from attempt()
                return
            except Restart as restart:
                release_frames(restart)
                error = None if self._allows(restart) else restart.error
            if error:  # out here, or the channel would take it for one that all ranks have had
                raise error

    def _allows(self, restart: Restart) -> bool:
        is_confirmed = not restart.is_misread and any(map(restart.repeats, self._earlier))
        if not restart.is_mispredicted and (is_confirmed or self.retries == self._most):
            return False
        self._earlier.append(restart)
        return True

    def compare(self, number: int, manifest: Manifest) -> None:
        """Raises if a new reading is of other files, or shows that the one before was right.

        `number` counts an attempt's checkpoints. Their names would not do: two open files may
        share one, and a folder's changes when its "latest" moves on.
        """
        if (files := self._files.setdefault(number, manifest.files)) != manifest.files:
            raise changed(next((f for f in files if f not in manifest.files), files[0]))
        for restart in self._earlier:
            if restart.is_confirmed_by(manifest):
                raise restart.error


def read_confirmed(source: Source, file: File, head: bytes = b"") -> bytes:
    """All of a small file that is no part of a manifest, checked if its store has a checksum."""
    restarts = Restarts(source.config.retries)

    def attempt() -> list[bytes]:
        known = b"" if restarts.retries else head
        data = known + source.read(file, len(known), file.size, fresh=restarts.retries > 0)
        source.confirm(file)
        with doubting(source):
            small_files.confirm(source, file, data)
        return [data]

    [data] = restarts.repeat(attempt)
    return data


def require_same_listing(earlier: Manifest, now: Manifest) -> None:
    """For a caller that cannot undo what it planned from an earlier attempt's manifest."""

    def listing(manifest: Manifest) -> list[tuple[object, ...]]:
        return [(t.name, t.shape, t.dtype, len(t.parts)) for t in manifest.tensors.values()]

    if listing(now) != listing(earlier):
        raise IncompleteLoadError(f"{now.uri}: its header was damaged on the way. Load it again.")

"""An entry that holds ranges of one version of an object. The folder's listing is its index.

    START-STOP                  published: a load has validated it
    tmp-OWNER-START-STOP        downloaded by a load that has not ended, and shared with others
    tmp-OWNER-START-STOP.part   being downloaded
    lock                        a downloader locks its offsets in this, and keeps its mtime moving
    checksum                    what the store keeps for the object

A name may claim less than its file holds. OWNER is that of the load's reservation.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardload._base.config import KIB
from shardload._storage.backends.disk import DiskStore
from shardload._storage.cache import locks
from shardload._storage.cache.folder import UNFINISHED, CacheFolder
from shardload._storage.cache.range_file import RangeFileReader

_NAME = re.compile(r"(?:tmp-([0-9a-f]+)-)?([0-9]{1,18})-([0-9]{1,18})")
# Less than this between two gaps is not worth the second request.
_LEAST_ISLAND = 256 * KIB
_FIRST_POLL_S, _LONGEST_POLL_S = 0.002, 0.04
_HEARTBEAT_S = 0.25


class Range(NamedTuple):
    start: int
    stop: int
    owner: str = ""  # empty once it is published

    @property
    def name(self) -> str:
        return f"tmp-{self.owner}-" * bool(self.owner) + f"{self.start}-{self.stop}"


class Piece(NamedTuple):
    """Bytes of a read, and the range that holds them, if one does."""

    start: int
    stop: int
    held_in: Range | None = None


class Claim:
    """The right to download some offsets. Others who want them wait until it is closed."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._beat = time.monotonic()

    def acquire(
        self, start: int, stop: int, patience_s: float, sleep: Callable[[float], None]
    ) -> bool:
        """False once no downloader has shown progress for `patience_s`."""
        seen, since, pause_s = 0, 0.0, _FIRST_POLL_S
        while not locks.acquire_range(self._fd, start, stop):
            if (beat := os.fstat(self._fd).st_mtime_ns) != seen:
                seen, since = beat, time.monotonic()
            if time.monotonic() - since >= patience_s:
                return False
            sleep(pause_s)
            pause_s = min(_LONGEST_POLL_S, 1.5 * pause_s)
        return True

    def show_progress(self) -> None:
        if (now := time.monotonic()) - self._beat > _HEARTBEAT_S:
            self._beat = now
            with contextlib.suppress(OSError):
                os.utime(self._fd)

    def close(self) -> None:
        locks.release_ranges(self._fd)


class RangeEntry:
    """Any thread may use it. Only `claim` and `open` raise OSError."""

    def __init__(self, folder: CacheFolder, path: Path, disk: DiskStore) -> None:
        self._folder, self.path, self._disk = folder, path, disk
        self._ranges: list[Range] = []  # as last listed, in order
        self.refresh()

    @property
    def published_bytes(self) -> int:
        return sum(held.stop - held.start for held in self._ranges if not held.owner)

    def refresh(self) -> None:
        found = self._list()
        owners = {held.owner for held in found} - {""}
        if ended := {owner for owner in owners if not self._folder.is_alive(owner)}:
            # Listed again, since one may have published on its way out.
            found = [held for held in self._list() if held.owner not in ended]
        self._ranges = found

    def _list(self) -> list[Range]:
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        except OSError:
            return []
        return sorted(Range(int(match[2]), int(match[3]), match[1] or "") for match in matches)

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """They tile the span. It is as last listed, so it may miss what has come since."""
        pieces, at = list[Piece](), start
        for held in self._ranges:
            if held.start >= stop or at == stop:
                break
            if held.stop <= at:
                continue
            if held.start > at:
                _add_gap(pieces, at, held.start)
            pieces.append(Piece(max(at, held.start), at := min(stop, held.stop), held))
        if at < stop:
            _add_gap(pieces, at, stop)
        return pieces

    def claim(self) -> Claim:
        return Claim(self.path / "lock")

    def open(self, piece: Piece) -> RangeFileReader:
        start, stop, held = piece
        assert held is not None
        try:
            return RangeFileReader(self.path / held.name, start, stop, self._disk)
        except FileNotFoundError:  # it may have been published since
            published = self.path / held._replace(owner="").name
            return RangeFileReader(published, start, stop, self._disk)

    def paths_for(self, new: Range) -> tuple[Path, Path]:
        """While it is written, and after."""
        return self.path / (new.name + UNFINISHED), self.path / new.name

    def remove(self, held: Range) -> None:
        for name in (held.name, held._replace(owner="").name):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
        self.refresh()

    def forget(self, start: int, stop: int) -> None:
        """No name will cover these bytes. The rest of their files stays, under other names."""
        for _ in range(2):  # one may be published, and so renamed, meanwhile
            for held in self._list():
                if held.start < stop and start < held.stop:
                    self._cut(held, start, stop)
        self.refresh()

    def _cut(self, held: Range, start: int, stop: int) -> None:
        for rest in (held._replace(stop=start), held._replace(start=stop)):
            with contextlib.suppress(OSError):
                if rest.start < rest.stop:
                    os.link(self.path / held.name, self.path / rest.name, follow_symlinks=False)
        with contextlib.suppress(OSError):
            (self.path / held.name).unlink()

    def publish(self, owner: str) -> None:
        for held in self._list():
            with contextlib.suppress(OSError):
                if held.owner == owner:
                    (self.path / held.name).rename(self.path / held._replace(owner="").name)

    def discard(self, owner: str) -> None:
        for held in self._list():
            with contextlib.suppress(OSError):
                if held.owner == owner:
                    (self.path / held.name).unlink()


def _add_gap(pieces: list[Piece], start: int, stop: int) -> None:
    if len(pieces) > 1 and not pieces[-2].held_in and start - pieces[-1].start < _LEAST_ISLAND:
        start = pieces[-2].start
        del pieces[-2:]
    pieces.append(Piece(start, stop))

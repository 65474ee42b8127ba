"""A source with the node's disk cache in front of its store.

Loads that run at once share their downloads before any has validated them, as they would share a
wire: each validates for itself, so none waits for another's ranks. Only `publish` keeps them.
"""

import contextlib
from collections.abc import Iterable, Iterator

from shardload._base.checksums import Crc
from shardload._base.config import KIB, MIB, Config
from shardload._base.errors import ShardloadError
from shardload._storage.cache import saved_checksum
from shardload._storage.cache.lease import Identity, Lease
from shardload._storage.cache.range_file import Damaged
from shardload._storage.cache.ranges import Claim, Piece, RangeEntry
from shardload._storage.cache.reader import CachedRangeReader, Step
from shardload._storage.location import Location
from shardload._storage.source import CRC_32, Interrupted, RangeReader, Source
from shardload._storage.store import NoChecksum
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

# How long a downloader may show no progress before it is taken to be stopped.
_PATIENCE_S = 5.0
_CHECKSUM_ROOM = 12 * KIB  # beyond its length

Span = tuple[File, int, int]


class CachingSource(Source):
    """`checksum` is the load's. One that checks nothing reads the cache, and adds nothing to it."""

    def __init__(self, location: Location, config: Config, checksum: bool | str = True) -> None:
        super().__init__(location, config)
        self._lease = Lease(config, may_write=bool(checksum))
        self._needs_checksum = checksum == "required"
        self._patience_for_others_s = min(_PATIENCE_S, config.timeout_s)
        self._identities: dict[File, Identity | None] = {}
        self._doubted: set[File] = set()
        self._answers: dict[RangeEntry, saved_checksum.Answer] = {}  # not yet published
        self.has_cache = bool(config.cache_dir) and self.store.address(location.path) is not None

    def __exit__(self, *details: object) -> None:
        try:
            super().__exit__(*details)
        finally:
            self._lease.close()

    def _identity(self, file: File) -> Identity | None:
        if self.has_cache and file not in self._identities:
            self._identities[file] = self.identity(file)
        return self._identities.get(file)

    def _first_entry(self, file: File) -> RangeEntry | None:
        identity = self._identity(file)
        return self._lease.entry(identity, 0) if identity else None

    def stat(
        self, path: str, head_bytes: int, *, for_checksum: bool = False, fresh: bool = False
    ) -> tuple[File, bytes]:
        if not self.has_cache:
            return super().stat(path, head_bytes, for_checksum=for_checksum, fresh=fresh)
        file, head = super().stat(path, 1, fresh=fresh)
        if fresh:
            self._doubted.add(file)
        if head and head_bytes > 1:
            head = bytes(self.read(file, 0, min(file.size, head_bytes), fresh=fresh))
        return file, head[:head_bytes]

    def checksum(self, file: File) -> StoredChecksum:
        if (entry := self._first_entry(file)) is None:
            return super().checksum(file)
        path = entry.path / saved_checksum.NAME
        if file in self._doubted:
            with contextlib.suppress(OSError):
                path.unlink()
        answer = None if file in self._doubted else saved_checksum.read(path)
        # An object can gain a checksum and keep its version.
        if answer is None or (isinstance(answer, str) and self._needs_checksum):
            try:
                answer = super().checksum(file)
            except NoChecksum as reason:
                if not reason.is_lasting:
                    raise
                answer = str(reason)
            self._answers[entry] = answer
        if isinstance(answer, str):
            raise NoChecksum(answer, is_lasting=True)
        return answer

    def readers(
        self, file: File, start: int, stop: int, *, fresh: bool = False, algorithm: Crc = CRC_32
    ) -> Iterator[RangeReader]:
        # The first try removes what is damaged, so only a failing disk spoils the second.
        for _ in range(2 if start < stop and self._identity(file) else 0):
            steps = self._steps(file, start, stop, fresh=fresh)
            reader = CachedRangeReader(self, self._lease, file, steps, algorithm, fresh=fresh)
            yield reader
            if not reader.is_spoiled:
                return
        yield from super().readers(file, start, stop, fresh=fresh)

    def _entries(self, span: Span) -> Iterable[tuple[RangeEntry | None, int, int]]:
        file, start, stop = span
        identity = self._identity(file)
        return self._lease.entries(identity, start, stop) if identity else [(None, start, stop)]

    def _steps(self, file: File, start: int, stop: int, *, fresh: bool) -> list[Step]:
        """All waiting is done here, in order of offset and with no buffer in hand: no deadlock."""
        steps: list[Step] = []
        with contextlib.ExitStack() as undo:
            for entry, first, last in self._entries((file, start, stop)):
                claim, pieces = None, [Piece(first, last)]
                if entry and fresh:
                    entry.forget(first, last)
                elif entry:
                    claim, pieces = self._claim_missing(entry, first, last)
                if claim:
                    undo.callback(claim.close)
                steps += (Step(piece, entry, claim) for piece in pieces)
            undo.pop_all()
        return steps

    def _claim_missing(
        self, entry: RangeEntry, start: int, stop: int
    ) -> tuple[Claim | None, list[Piece]]:
        """Waits for whoever is downloading some of it."""
        pieces = entry.pieces(start, stop)
        if not (gaps := [piece for piece in pieces if not piece.held_in]):
            return None, pieces
        with contextlib.ExitStack() as undo:
            claim = None
            with contextlib.suppress(OSError):
                undo.callback((claim := entry.claim()).close)
                patience_s = self._patience_for_others_s
                if not claim.acquire(gaps[0].start, gaps[-1].stop, patience_s, self._sleep):
                    self._patience_for_others_s = 0.0
            entry.refresh()
            pieces = entry.pieces(start, stop)
            if self._lease.may_write and not all(p.held_in for p in pieces):
                undo.pop_all()
                return claim, pieces
        return None, pieces

    def _sleep(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted

    def announce(self, file: File, load_id: int) -> None:
        """As `Store.announce`."""
        if entry := self._first_entry(file):
            self._lease.announce(entry, load_id)
        else:
            self.store.announce(file, load_id)

    def has_some_of(self, file: File) -> bool:
        """Whether earlier loads left more than its header."""
        entry = self._first_entry(file)
        return entry is not None and entry.published_bytes > MIB

    def has_all(self, spans: Iterable[Span]) -> bool:
        return self.has_cache and all(
            entry and all(piece.held_in for piece in entry.pieces(start, stop))
            for span in spans
            for entry, start, stop in self._entries(span)
        )

    def is_in_page_cache(self, span: Span) -> bool | None:
        """By a sample. None if that cannot be told."""
        for entry, start, stop in self._entries(span):
            for piece in entry.pieces(start, stop)[-1:] if entry else ():
                with contextlib.suppress(OSError, Damaged, ShardloadError):
                    if entry and piece.held_in:
                        with contextlib.closing(entry.open(piece)) as cached:
                            return cached.is_in_page_cache()
        return None

    def forget(self, spans: Iterable[Span]) -> None:
        """For bytes that have failed a check, and will not be read again."""
        for span in spans:
            for entry, start, stop in self._entries(span):
                if entry:
                    entry.forget(start, stop)

    def publish(self) -> None:
        """Keep all that has been read. Call once it has passed validation."""
        lease = self._lease
        while self._answers:
            entry, answer = self._answers.popitem()
            data = saved_checksum.encoded(path := entry.path / saved_checksum.NAME, answer)
            if lease.take_room(entry, room := len(data) + _CHECKSUM_ROOM):
                saved_checksum.write(path, data, lease.owner)
                lease.settle(room)
        lease.publish()

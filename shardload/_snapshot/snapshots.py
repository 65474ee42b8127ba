"""A folder's snapshot in the cache: found, or else made once and published by one rename.

snapshot-HASH/            one for each set of versions, so a path never changes its meaning
    copy/NAME/            the files
    copy/.inventory.json
"""

import errno
import hashlib
import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Final, NamedTuple

from shardload._base.errors import LimitError, ShardloadError
from shardload._base.text import format_size, printable
from shardload._base.threads import join
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._snapshot import headers, inventory, tree
from shardload._snapshot.draft import Draft
from shardload._snapshot.tree import Tree
from shardload._storage import origin
from shardload._storage.cache.folder import CacheFolder, Entry, Reservation
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._storage.store import version_of
from shardload._types.manifest import File

_KIND: Final = "snapshot"
_COPY = "copy"
_HEARTBEAT_S = 0.2
_MOST_HELD = 64  # each takes a file descriptor
# What this process was given, the oldest first. No other process evicts these.
_held: dict[Path, Entry] = {}
os.register_at_fork(after_in_child=_held.clear)  # a child would unlock them for its parent too


class Snapshot(NamedTuple):
    path: Path
    source: Location  # whose loads fail unless they find the versions that were seen
    files: Tree
    stand_ins: frozenset[str]


def take(
    options: LoadOptions,
    is_stand_in: Callable[[str, int], bool] | None = None,
    *,
    names: Collection[str] | None = None,
    placeholders: Collection[str] = (),
) -> Snapshot:
    """This process's snapshot of `options.location`.

    Args:
        options: Its selection is ignored.
        is_stand_in: Given a file's relative path and size, whether only its header is wanted.
        names: Take those of these relative paths that exist, and list nothing.
        placeholders: Further relative paths, which become empty files with no request.
    """
    location, cache = options.location, CacheFolder(options.config)
    if location.handle is not None:
        raise ValueError(f"{location.name} is an open file; a snapshot is of a folder")
    is_around_cache = cache.path.resolve().is_relative_to(os.path.realpath(location.uri))
    if location.scheme == "file" and names is None and is_around_cache:
        raise ValueError(f"{location.name} holds the cache itself; set Config.cache_dir elsewhere")
    for name in placeholders:
        tree.require_inside(location.name, name)
    config = replace(options.config, cache_dir=None)  # or each byte would be kept twice
    with HeadStartSource(location, config) as source:
        if not is_stand_in and not _copies_named(cache, _name_of(source)):
            source.expect_load()
        files = tree.read(source, names)
        stand_ins = frozenset(n for n, f in files.items() if is_stand_in and is_stand_in(n, f.size))
        wanted = _Wanted(names, files, stand_ins, sorted({*placeholders} - files.keys()))
        with _naming(cache, location):
            path = _Maker(replace(options, config=config), source, cache, wanted).find_or_make()
    versions = {file.name: version_of(file) for file in files.values()}
    return Snapshot(path, replace(location, versions=versions), files, stand_ins)


def _name_of(source: HeadStartSource) -> str:
    """Some tools go by the folder's name."""
    own = source.store.split(source.location.path.rstrip("/"))[1]
    return re.sub(r"[^\w.@+-]", "_", own, flags=re.ASCII).lstrip(".")[:100] or "files"


def _copies_named(cache: CacheFolder, name: str) -> list[Path]:
    return list(cache.path.glob(f"{_KIND}-*/{_COPY}/{name}"))


class _Wanted(NamedTuple):
    names: Collection[str] | None
    files: Tree
    stand_ins: frozenset[str]
    placeholders: list[str]


class _Maker:
    def __init__(
        self, options: LoadOptions, source: HeadStartSource, cache: CacheFolder, wanted: _Wanted
    ) -> None:
        self._options, self._source, self._cache, self._wanted = options, source, cache, wanted
        self._keys = {name: self._key_of(file) for name, file in wanted.files.items()}
        self._name = _name_of(source)

    def _key_of(self, file: File) -> str:
        """With no version, nothing shows that a copy still holds, so none is ever found."""
        options = self._options
        location = options.location
        store = location.realm, origin.public_options(location.options)
        identity = self._source.address(file) or (store, file.name)
        version = version_of(file) if file.version or not file.size else uuid.uuid4().hex
        key = json.dumps([identity, version, options.reading.checksum], sort_keys=True)
        return hashlib.sha256(key.encode()).hexdigest()

    def find_or_make(self) -> Path:
        wanted, location = self._wanted, self._options.location
        known = [location.name, origin.public_options(location.options)] * bool(wanted.stand_ins)
        contents = [self._keys, sorted(wanted.stand_ins), wanted.placeholders, known]
        key = json.dumps([self._name, contents], sort_keys=True)
        with ExitStack() as undo:
            entry = undo.enter_context(self._cache.entry(_KIND, key))
            path = entry.path / _COPY / self._name
            if not self._can_serve(path):
                with _as_only_writer(entry, self._options.config.timeout_s):
                    if not self._can_serve(path):
                        self._make(entry, path)
            undo.pop_all()
        _release(entry.path)
        _held[entry.path] = entry
        for oldest in list(_held)[:-_MOST_HELD]:
            _release(oldest)
        return path

    def _can_serve(self, path: Path) -> bool:
        required = self._options.reading.required
        if required:
            items = inventory.read(path.parent).items()
            if any(headers.holds_tensors(n) and i.key and not i.is_verified for n, i in items):
                return False
        is_followed = not self._wanted.stand_ins or origin.was_made_in(path)
        return is_followed and inventory.is_intact(path, thorough=required)

    def _make(self, entry: Entry, path: Path) -> None:
        options, source = self._options, self._source
        _, files, stand_ins, placeholders = self._wanted
        work = _new_work_folder(entry)
        try:
            whole = {name: key for name, key in self._keys.items() if name not in stand_ins}
            draft = Draft(work / self._name, files, whole, placeholders)
            draft.link(_copies_named(self._cache, self._name), required=options.reading.required)
            with self._reserve(sum(file.size for file in draft.missing.values())) as room:
                if draft.allocate():
                    room.close()  # or others would count those bytes twice
                if stand_ins:
                    draft.add_stand_ins(options, source, stand_ins)
                draft.copy(options, source)
            with ThreadPoolExecutor(1, thread_name_prefix="shardload") as pool:
                finished = pool.submit(draft.finish)
                tree.require_same(options.location.name, files, self._files_now())
                finished.result()
            self._publish(work, path)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def _files_now(self) -> Tree:
        location, names = self._options.location, self._wanted.names
        if location.scheme not in ("hf", "http", "https"):
            return tree.read(self._source, names)
        # These keep each file's redirect, which would still lead to the old version.
        with Source(location, self._options.config) as source:
            return tree.read(source, names)

    def _reserve(self, nbytes: int) -> Reservation:
        """This process gives up its own earlier snapshots, but only if the cache is full."""
        cache = self._cache
        if nbytes <= (self._options.config.cache_bytes or shutil.disk_usage(cache.path).total):
            own = [path for path in list(_held) if path.parent == cache.path]
            while (room := cache.reserve(nbytes)) is None and own:
                _release(own.pop(0))
            if room:
                return room
        raise LimitError(
            f"{self._options.location.name} needs {format_size(nbytes)}, and the cache in "
            f"{printable(str(cache.root))} has no room for that. Raise Config.cache_bytes, free "
            "some space, or set Config.cache_dir to a larger disk."
        )

    def _publish(self, work: Path, path: Path) -> None:
        final, damaged = path.parent, work.with_name(f"{work.name}-damaged")
        if final.exists():
            if self._can_serve(path):  # a writer that was stopped for a while has finished
                return
            final.rename(damaged)
        work.rename(final)
        for folder in (final.parent, self._cache.path):
            inventory.sync(folder)
        shutil.rmtree(damaged, ignore_errors=True)


def _new_work_folder(entry: Entry) -> Path:
    return entry.path / f"tmp-{uuid.uuid4().hex}"


def _release(path: Path) -> None:
    if entry := _held.pop(path, None):
        entry.close()


@contextmanager
def _as_only_writer(entry: Entry, patience_s: float) -> Iterator[None]:
    """Waits for another writer for as long as that is running, and goes on if it is stopped."""
    while True:
        beat = os.fstat(entry.fd).st_mtime_ns
        with entry.writing(max(patience_s, 5 * _HEARTBEAT_S)) as is_alone:
            if is_alone or beat == os.fstat(entry.fd).st_mtime_ns:
                for left in list(entry.path.glob("tmp*")) if is_alone else ():
                    with suppress(OSError):  # in one step, so that nobody can publish half of it
                        shutil.rmtree(left.rename(_new_work_folder(entry)))
                with _heartbeat(entry):
                    yield
                return


@contextmanager
def _heartbeat(entry: Entry) -> Iterator[None]:
    def beat() -> None:
        with suppress(OSError):
            while not is_done.wait(_HEARTBEAT_S):
                entry.mark_used()

    is_done = threading.Event()
    thread = threading.Thread(target=beat, name="shardload-heartbeat", daemon=True)
    try:
        thread.start()
        yield
    finally:
        is_done.set()
        join(thread)


@contextmanager
def _naming(cache: CacheFolder, location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # one of ours, about the store
            raise
        kind = LimitError if error.errno in (errno.ENOSPC, errno.EDQUOT) else ShardloadError
        raise kind(
            f"The snapshot of {location.name} cannot be written in {printable(str(cache.root))} "
            f"({printable(str(error))}). Check that folder and its free space, or set "
            "Config.cache_dir to another."
        ) from None

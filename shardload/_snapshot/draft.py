"""A snapshot in the making. Once `finish` returns, all of it is on the disk."""

import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from zlib_ng import zlib_ng

from shardload._formats.cached_file import in_parallel
from shardload._native.page_cache import is_on_local_disk
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._snapshot import copying, headers, inventory
from shardload._snapshot.inventory import Inventory, Item
from shardload._snapshot.tree import Tree
from shardload._storage import origin

_PARALLEL_SYNCS = 16


class Draft:
    """`keys` has, for each file that is copied whole, what another copy of it must have too."""

    def __init__(
        self, folder: Path, tree: Tree, keys: Mapping[str, str], placeholders: Collection[str]
    ) -> None:
        self._folder, self._tree, self._keys = folder, tree, keys
        self._items: Inventory = {}
        self._folders = {
            folder / up for name in (*tree, *placeholders) for up in Path(name).parents
        }
        for path in sorted({folder.parent, *self._folders}):
            path.mkdir(0o700)
        for name in placeholders:
            self._add(name, b"")

    @property
    def missing(self) -> Tree:
        return {name: self._tree[name] for name in self._keys if name not in self._items}

    def link(self, copies: Iterable[Path], *, required: bool) -> None:
        """Take the files that have not changed from earlier copies."""
        found = {
            name: (other / name, item)
            for other in copies
            for name, item in inventory.read(other.parent).items()
            if item.key and item.key == self._keys.get(name) and (item.is_verified or not required)
        }

        def link(name: str) -> None:
            path, (other, item) = self._folder / name, found[name]
            with suppress(OSError):
                os.link(other, path, follow_symlinks=False)
                stamp = inventory.stamp_of(path)
                if stamp[:1] == item.stamp[:1] and inventory.crc_of(path) == item.crc:
                    self._items[name] = item._replace(stamp=stamp)
                    return
            path.unlink(missing_ok=True)

        inventory.on_all_cores(link, found)

    def allocate(self) -> bool:
        """Create the missing files. Returns whether they have taken all their room on the disk."""
        is_all = True
        for name, file in self.missing.items():
            with self._create(name, b"").open("r+b", buffering=0) as created:
                # It halves the cost of the writes. Elsewhere the C library may write every block.
                if is_on_local_disk(created.fileno()) and file.size:
                    os.posix_fallocate(created.fileno(), 0, file.size)
                else:
                    is_all &= not file.size
        return is_all

    def copy(self, options: LoadOptions, source: HeadStartSource) -> None:
        missing = self.missing
        files = {self._folder / name: file for name, file in missing.items()}
        copied = copying.copy(options, source, files)
        for name in missing:
            crc, is_verified = copied[path := self._folder / name]
            self._items[name] = Item(self._keys[name], is_verified, crc, inventory.stamp_of(path))

    def add_stand_ins(
        self, options: LoadOptions, source: HeadStartSource, names: Collection[str]
    ) -> None:
        def add(name: str) -> None:
            file, checksum = self._tree[name], options.reading.checksum
            self._add(name, headers.stand_in_for(source, file, checksum=checksum))

        in_parallel(source, add, list(names))
        described = origin.Origin.of(options.location, self._tree, sorted(names), self._folder)
        self._add(origin.FILE_NAME, described.to_bytes())

    def finish(self) -> None:
        paths = [*(self._folder / name for name in self._items), *self._folders]
        # Together, so that they share the disk's flushes.
        with ThreadPoolExecutor(_PARALLEL_SYNCS, thread_name_prefix="shardload") as pool:
            synced = pool.map(inventory.sync, paths)
            inventory.write(self._folder.parent, self._items)
            list(synced)
        inventory.sync(self._folder.parent)

    def _add(self, name: str, data: bytes) -> None:
        """A file that is no copy."""
        stamp = inventory.stamp_of(self._create(name, data))
        self._items[name] = Item("", False, zlib_ng.crc32(data), stamp)

    def _create(self, name: str, data: bytes) -> Path:
        path = self._folder / name
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        return path

"""A snapshot in the making. Once `finish` returns, all of it is on the disk."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from shardload._formats.cached_file import in_parallel
from shardload._read.head_start import HeadStartSource
from shardload._read.options import LoadOptions
from shardload._snapshot import copying, headers, inventory
from shardload._snapshot.inventory import Inventory, Item
from shardload._snapshot.tree import Tree
from shardload._storage import origin


class Draft:
    """`keys` has, for each file that is copied whole, what another copy of it must have too."""

    def __init__(
        self, folder: Path, tree: Tree, keys: Mapping[str, str], placeholders: Collection[str]
    ) -> None:
        self._folder, self._tree, self._keys = folder, tree, keys
        self._items: Inventory = {}
        self._verified: set[str] = set()
        self._folders = {
            folder / up for name in (*tree, *placeholders) for up in Path(name).parents
        }
        for path in sorted({folder.parent, *self._folders}):
            path.mkdir(0o700)
        self._created: list[str] = []
        for name in placeholders:
            self._create(name, b"")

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

    def copy(self, options: LoadOptions, source: HeadStartSource) -> None:
        files = {self._create(name, b""): file for name, file in self.missing.items()}
        unverified = copying.copy(options, source, files)
        self._verified = {name for name in self.missing if self._folder / name not in unverified}

    def add_stand_ins(
        self, options: LoadOptions, source: HeadStartSource, names: Collection[str]
    ) -> None:
        def add(name: str) -> None:
            file, checksum = self._tree[name], options.reading.checksum
            self._create(name, headers.stand_in_for(source, file, checksum=checksum))

        in_parallel(source, add, list(names))
        described = origin.Origin.of(options.location, self._tree, sorted(names), self._folder)
        self._create(origin.FILE_NAME, described.to_bytes())

    def finish(self) -> None:
        def enter(name: str) -> None:
            path = self._folder / name
            crc = inventory.crc_of(path)
            inventory.sync(path)
            key, stamp = self._keys.get(name, ""), inventory.stamp_of(path)
            self._items[name] = Item(key, name in self._verified, crc, stamp)

        inventory.on_all_cores(enter, self._created)
        inventory.write(self._folder.parent, self._items)
        for path in (*self._folders, self._folder.parent):
            inventory.sync(path)

    def _create(self, name: str, data: bytes) -> Path:
        path = self._folder / name
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        self._created.append(name)
        return path

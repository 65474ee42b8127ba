"""What a finished copy holds, by which it is known to be intact."""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from zlib_ng import zlib_ng

from shardload._base.config import MIB
from shardload._distributed.node import this_node

T = TypeVar("T")
R = TypeVar("R")

_FILE_NAME = ".inventory.json"  # beside the copy


class Item(NamedTuple):
    key: str  # of the object and version that it is a whole copy of, or else empty
    is_verified: bool
    crc: int
    stamp: list[int]  # while this holds, nothing has written to the file


Inventory = dict[str, Item]  # by relative path


def on_all_cores(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(this_node().cores, thread_name_prefix="shardload")
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(cancel_futures=True)


def stamp_of(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def crc_of(path: Path) -> int:
    crc, block = 0, memoryview(bytearray(MIB))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            crc = zlib_ng.crc32(block[:count], crc)
    return crc


def sync(path: Path) -> None:
    """Of a file or a folder."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write(parent: Path, inventory: Inventory) -> None:
    draft = parent / f"{_FILE_NAME}.{os.urandom(8).hex()}"
    draft.write_text(json.dumps(inventory))
    sync(draft)
    draft.replace(parent / _FILE_NAME)


def read(parent: Path) -> Inventory:
    """Empty if there is none that makes sense."""
    try:
        return {
            n: Item(*item) for n, item in json.loads((parent / _FILE_NAME).read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def is_intact(folder: Path, *, thorough: bool) -> bool:
    """Whether it has the very files that it was made with. If `thorough`, all are read again."""
    inventory = read(folder.parent)

    def checked(name: str) -> Item | None:
        item, stamp = inventory[name], stamp_of(folder / name)
        if stamp == item.stamp and not thorough:
            return item
        is_same = stamp[:1] == item.stamp[:1] and crc_of(folder / name) == item.crc
        return item._replace(stamp=stamp) if is_same else None

    try:
        if not inventory or _without_bytecode(_files_in(folder)) != _without_bytecode(inventory):
            return False
        items = on_all_cores(checked, inventory)
    except OSError:
        return False
    now = {name: item for name, item in zip(inventory, items, strict=True) if item}
    if len(now) == len(inventory) and now != inventory:  # after a chmod, or a new link
        with suppress(OSError):
            write(folder.parent, now)
    return len(now) == len(inventory)


def _files_in(folder: Path) -> Iterable[str]:
    return (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _without_bytecode(names: Iterable[str]) -> set[str]:
    """Python adds some when it imports a model's code."""
    return {name for name in names if "__pycache__" not in name.split("/")}

"""Files in place of a session's tensors: a record's bytes go to the same offset in a copy."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from zlib_ng import zlib_ng

from shardload._base.config import MIB
from shardload._memory.destinations import Destinations
from shardload._native import direct_io
from shardload._native.objects import bytes_of
from shardload._snapshot import inventory
from shardload._types.manifest import Record
from shardload._types.work import ReadItem

_SYNC_EVERY_S = 0.02


class Files(Destinations):
    """`paths` are by the index of the file, and exist. `items` are whole records."""

    is_for_any_thread = True

    def __init__(self, records: Sequence[Record], paths: Sequence[Path]) -> None:
        self.items = [ReadItem(n, 0, r.nbytes, 0, torch.uint8) for n, r in enumerate(records)]
        super().__init__([torch.empty(0, dtype=torch.uint8, device="cpu")], self.items)
        self._records, self._paths = records, paths
        self._blocks: dict[Path, dict[int, tuple[int, int]]] = defaultdict(dict)
        self._unsynced: set[Path] = set()

    def host_memory(self, item: ReadItem, start: int, stop: int) -> None:
        return None

    def place(self, item: ReadItem, data: torch.Tensor, start: int) -> None:
        record, block = self._records[item.record], bytes_of(data)
        path, at = self._paths[record.file], record.offset + start
        self._blocks[path][at] = len(block), zlib_ng.crc32(block)
        fd = os.open(path, os.O_WRONLY)
        try:
            direct_io.write(fd, block, at)
        finally:
            os.close(fd)
        if len(block) >= MIB:
            self._unsynced.add(path)

    def crc_of(self, path: Path) -> int:
        """Of the finished file. It is read only if a repair has cut it into other blocks."""
        crc = end = 0
        for at, (nbytes, block) in sorted(self._blocks[path].items()):
            if at != end:
                return inventory.crc_of(path)
            crc, end = zlib_ng.crc32_combine(crc, block, nbytes), at + nbytes
        return crc

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Keeps the disk busy, or all of its time would come after the download's."""

        def sync() -> None:
            while not is_done.wait(_SYNC_EVERY_S):
                for _ in range(len(self._unsynced)):
                    inventory.sync(self._unsynced.pop())

        is_done = threading.Event()
        with ThreadPoolExecutor(1, thread_name_prefix="shardload") as pool:
            try:
                synced = pool.submit(sync)
                yield
            finally:
                is_done.set()
        synced.result()  # the kernel reports a failed write only once

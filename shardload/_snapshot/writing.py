"""Files in place of a session's tensors: a record's bytes go to the same offset in a copy."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from shardload._distributed.devices import CPU
from shardload._memory.allocator import free_bytes
from shardload._memory.destinations import Destinations
from shardload._native import direct_io
from shardload._native.objects import bytes_of
from shardload._snapshot import inventory
from shardload._storage.source import CRC_32
from shardload._types.manifest import Record
from shardload._types.work import ReadItem


class Files(Destinations):
    """`paths` are by the index of the file, and exist. `items` are whole records."""

    is_for_any_thread = True

    def __init__(self, records: Sequence[Record], paths: Sequence[Path]) -> None:
        self.items = [ReadItem(n, 0, r.nbytes, 0, torch.uint8) for n, r in enumerate(records)]
        super().__init__([torch.empty(0, dtype=torch.uint8, device="cpu")], self.items)
        self._records, self._paths = records, paths
        self._blocks: dict[Path, dict[int, tuple[int, int]]] = defaultdict(dict)
        # What fits stays in the page cache, for the tool that reads it next.
        self._is_direct = sum(record.nbytes for record in records) > (free_bytes(CPU) or 0) // 2
        self._turns = {path: threading.Lock() for path in paths}

    def host_memory(self, item: ReadItem, start: int, stop: int) -> None:
        return None

    def place(self, item: ReadItem, data: torch.Tensor, start: int) -> None:
        record, block = self._records[item.record], bytes_of(data)
        path, at = self._paths[record.file], record.offset + start
        self._blocks[path][at] = len(block), CRC_32.update(block, 0)
        fd = os.open(path, os.O_WRONLY)
        try:
            if self._is_direct:
                direct_io.write(fd, block, at)
            else:
                with self._turns[path]:  # the kernel's own lock of the file makes its waiters spin
                    direct_io.write_through_cache(fd, block, at)
        finally:
            os.close(fd)

    def crc_of(self, path: Path) -> int:
        """Of the finished file. It is read only if a repair has cut it into other blocks."""
        crc = end = 0
        for at, (nbytes, block) in sorted(self._blocks[path].items()):
            if at != end:
                return inventory.crc_of(path)
            crc, end = CRC_32.join(crc, block, nbytes), at + nbytes
        return crc

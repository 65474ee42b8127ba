"""A bucket that is mounted as a disk. It may only take new files in order, and have no rename."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from shardload._storage.source import Source
from shardload._storage.uploads.disk import DiskUploader, make_folder, sync_folder
from shardload._types.upload import PartReceipt, Upload


def may_be_bucket(path: str) -> bool:
    """Whether it is on FUSE, which does not tell what is behind it."""
    real = Path(os.path.realpath(path))
    with suppress(OSError):
        kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
        kind = next((kinds[str(at)] for at in (real, *real.parents) if str(at) in kinds), "")
        return kind.partition(".")[0] == "fuse"
    return False


class InPlaceUploader(DiskUploader):
    """New files under their own names, so only for shards that an index then shows to be whole."""

    is_sequential = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._made: dict[str, BinaryIO] = {}  # by upload

    def begin(self, path: str, upload: Upload) -> str:
        with self._translating(path):
            self._replaced(path, overwrite=False)
            make_folder(Path(path).parent)
        return ""

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        self.count_sent(views)
        with self._translating(path):
            if not index:
                self._made[upload.id] = open(path, "xb")  # noqa: SIM115
            file = self._made[upload.id]
            file.writelines(views)
            if index == upload.parts.count - 1:  # once: a mount may upload all of it each time
                file.flush()
                os.fsync(file.fileno())
                file.close()
                sync_folder(os.path.dirname(path))
        return ""

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        pass

    def wrote(self, path: str, upload: Upload) -> bool:
        return upload.id in self._made

    def abort(self, path: str, upload: Upload) -> None:
        if file := self._made.pop(upload.id, None):
            with suppress(OSError):
                file.close()
            self.remove(path)

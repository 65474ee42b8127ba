"""An fsspec filesystem that may take new files, but be unable to move or copy them."""

from collections.abc import Sequence

from shardload._base.errors import ShardloadError
from shardload._storage.source import Source
from shardload._storage.uploads.sequential import FilesystemUploader
from shardload._types.upload import PartReceipt, Upload


class InPlaceFilesystemUploader(FilesystemUploader):
    """Where it cannot move, it writes new files under their own names, as on a mounted bucket."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._is_in_place = False
        self._made: set[str] = set()  # by upload

    def begin(self, path: str, upload: Upload) -> str:
        if not self._is_in_place:
            try:
                return super().begin(path, upload)
            except (ShardloadError, PermissionError):
                if self._can_move:
                    raise
                self._is_in_place = True
        self._require_room(path, upload)
        return ""

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        if self._is_in_place and not index:  # no sooner, since the index must show last
            with self._translating(path):
                self._files[upload.id], self._next[upload.id] = self._fs.open(path, "xb"), 0
            self._made.add(upload.id)
        tag = super().write(path, upload, index, views, crc)
        if self._is_in_place and index == upload.parts.count - 1:
            self._close(path, upload, path)
        return tag

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        if not self._is_in_place:
            super().commit(path, upload, receipts, crc)

    def wrote(self, path: str, upload: Upload) -> bool:
        return upload.id in self._made or super().wrote(path, upload)

    def abort(self, path: str, upload: Upload) -> None:
        super().abort(path, upload)
        if upload.id in self._made:
            self._made.remove(upload.id)
            self.remove(path)

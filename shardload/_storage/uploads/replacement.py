"""Several files committed as one, on stores that can only commit one file at a time.

The old files leave before the first new one shows, so a reader may find a file missing, but never
old and new together. The index leaves first and comes last, also when the old files are put back.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardload._storage.uploads.uploader import OLD_SUFFIX, Uploader, hidden
from shardload._types.upload import PartReceipt, Upload

log = logging.getLogger("shardload")

Commit = Callable[[Upload, Sequence[PartReceipt]], None]


class Replacement:
    def __init__(
        self, uploader: Uploader, new: dict[str, tuple[Upload, Sequence[PartReceipt]]]
    ) -> None:
        """`new` is by path, with the index last."""
        self._uploader, self._new = uploader, new
        self._aside: dict[str, str] = {}  # where each old file is, or is on its way to
        self._tried: list[str] = []

    def run(self, commit: Commit, others: Sequence[str]) -> None:
        """`others` are old files that no new one replaces."""
        uploader = self._uploader
        replaced = [uploader.resolve(p) for p, (upload, _) in self._new.items() if upload.overwrite]
        old = [*reversed(replaced), *others]
        # An index of another name is among the others.
        indexes = [path for at, path in enumerate(old) if not at or path.endswith(".index.json")]
        try:
            for path in indexes:
                self._set_aside(path)
            uploader.each(self._set_aside, [path for path in old if path not in indexes])
            for path, (upload, receipts) in self._new.items():
                if len(self._tried) == len(self._new) - 1:
                    uploader.each(self._require_ours, self._tried)
                self._tried.append(path)
                # Whatever has the name by now is another saver's.
                commit(replace(upload, overwrite=False), receipts)
        except BaseException as error:
            self._undo(indexes, error)
            raise
        uploader.each(self._discard, list(self._aside.values()))

    def _set_aside(self, path: str) -> None:
        if self._uploader.exists(path):
            self._aside[path] = hidden(path, secrets.token_hex(8), OLD_SUFFIX)
            self._uploader.move(path, self._aside[path])

    def _require_ours(self, path: str) -> None:
        try:
            is_ours = self._uploader.wrote(path, self._new[path][0])
        except PermissionError:  # a saver need not have the right to read
            return
        if not is_ours:
            raise FileExistsError(
                f"{self._uploader.name(path)} was replaced or removed by another saver meanwhile. "
                "Give each saver a folder of its own."
            )

    def _discard(self, path: str) -> None:
        try:
            self._uploader.remove(path)
        except Exception as error:
            log.warning("%s is left over, and can be removed: %s", self._uploader.name(path), error)

    def _undo(self, indexes: list[str], error: BaseException) -> None:
        uploader = self._uploader
        try:
            for path in reversed(self._tried):
                if uploader.wrote(path, self._new[path][0]):
                    uploader.remove(uploader.resolve(path))
            uploader.each(self._put_back, [path for path in self._aside if path not in indexes])
            for path in reversed(indexes):
                self._put_back(path)
        except Exception as second:
            error.add_note(
                f"The folder could not be put back as it was: {second} Its old files are kept in "
                f"it, under hidden names that end in {OLD_SUFFIX}."
            )

    def _put_back(self, path: str) -> None:
        if path in self._aside and self._uploader.exists(self._aside[path]):
            self._uploader.move(self._aside[path], path)

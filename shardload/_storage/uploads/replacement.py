"""Several files committed as one, on stores that can only commit one file at a time.

The old files leave before the first new one shows, so a reader may find a file missing, but never
old and new together. The index leaves first and comes last, also when the old files are put back.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from shardload._base.threads import ThreadPool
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
        self._unique = next(iter(new.values()))[0].id
        self._aside: dict[str, str] = {}  # where each old file is, or is on its way to
        self._tried: list[str] = []

    def run(self, commit: Commit, others: Sequence[str]) -> None:
        """`others` are old files that no new one replaces."""
        uploader = self._uploader
        replaced = [uploader.resolve(p) for p, (upload, _) in self._new.items() if upload.overwrite]
        old = [*reversed(replaced), *(path for path in others if path not in self._new)]
        # An index of another name is among the others.
        indexes = [path for at, path in enumerate(old) if not at or path.endswith(".index.json")]
        try:
            for path in indexes:
                self._set_aside(path)
            self._each(self._set_aside, [path for path in old if path not in indexes])
            for path, (upload, receipts) in self._new.items():
                self._tried.append(path)
                # Whatever has the name by now is another saver's.
                commit(replace(upload, overwrite=False), receipts)
        except BaseException as error:
            self._undo(indexes, error)
            raise
        self._each(self._discard, list(self._aside.values()))

    def _set_aside(self, path: str) -> None:
        if self._uploader.exists(path):
            self._aside[path] = hidden(path, f"{self._unique}-{id(path):x}", OLD_SUFFIX)
            self._uploader.move(path, self._aside[path])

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
            self._each(self._put_back, [path for path in self._aside if path not in indexes])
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

    def _each(self, action: Callable[[str], None], paths: list[str]) -> None:
        """A bucket moves a file by copying it, which takes a while."""
        pool = ThreadPool(self._uploader.concurrency, "shardload-move")
        try:
            for future in [pool.submit(partial(action, path)) for path in dict.fromkeys(paths)]:
                future.result()
        finally:
            pool.close()

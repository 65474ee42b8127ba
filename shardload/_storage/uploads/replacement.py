"""Several files committed as one, on stores that can only commit one file at a time.

The old files leave before the first new one shows, so a reader may find a file missing, but never
old and new together. An index leaves first and comes last, also when the old files are put back.
"""

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from shardload._storage.uploads.uploader import OLD_SUFFIX, Uploader, hidden
from shardload._types.upload import PartReceipt, Staged, Upload

log = logging.getLogger("shardload")

Commit = Callable[[Upload, Sequence[PartReceipt]], None]


class Replacement:
    def __init__(self, uploader: Uploader, new: dict[str, Staged], others: Sequence[str]) -> None:
        """`new` is by path, with the index last. `others` are old files that none replaces."""
        self._uploader, self._new = uploader, new
        replaced = [path for path, (upload, _) in new.items() if upload.overwrite]
        self._old = list(dict.fromkeys([*replaced, *others]))
        self._indexes = {next(reversed(new))}
        self._indexes |= {path for path in [*new, *self._old] if path.endswith(".index.json")}
        self._aside: dict[str, str] = {}  # where each old file is, or is on its way to
        self._leaving: dict[str, Callable[[], None]] = {}  # how to end each move
        self._gone: set[str] = set()
        self._in_doubt: set[str] = set()  # a request that seemed to fail may still arrive
        self._tried: list[str] = []

    def run(self, commit: Commit) -> None:
        each = self._uploader.each

        def add(path: str) -> None:
            upload, receipts = self._new[path]
            self._tried.append(path)
            commit(replace(upload, overwrite=False), receipts)  # what is there now is another's

        try:
            each(self._start_leaving, self._old)  # the slow step, while the folder is still whole
            for paths in self._indexes_first(self._leaving):
                each(self._leave, paths)
            indexes, shards = self._indexes_first(self._new)
            each(add, shards)
            each(self._require_ours, shards)
            for path in indexes:
                add(path)
        except BaseException as error:
            self._undo(error)
            raise
        each(self._discard, self._aside.values())

    def _indexes_first(self, paths: Iterable[str]) -> tuple[list[str], list[str]]:
        indexes = [path for path in paths if path in self._indexes]
        return indexes, [path for path in paths if path not in self._indexes]

    def _start_leaving(self, path: str) -> None:
        if self._uploader.exists(path):
            self._aside[path] = hidden(path, secrets.token_hex(8), OLD_SUFFIX)
            self._leaving[path] = self._uploader.start_move(path, self._aside[path])

    def _leave(self, path: str) -> None:
        self._in_doubt.add(path)
        try:
            self._leaving[path]()
        except PermissionError:
            self._in_doubt.remove(path)
            raise
        self._gone.add(path)
        self._in_doubt.remove(path)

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

    def _undo(self, error: BaseException) -> None:
        each = self._uploader.each
        try:
            for paths in self._indexes_first(self._tried):
                each(self._withdraw, paths)
            for paths in reversed(self._indexes_first(self._aside)):
                each(self._put_back, paths)
        except Exception as second:
            kept = f" Old files that it lacks are in it, under names that end in {OLD_SUFFIX}."
            error.add_note(
                f"The folder could not be put back as it was: {second}{kept * bool(self._aside)}"
            )

    def _withdraw(self, path: str) -> None:
        if self._uploader.wrote(path, self._new[path][0]):
            self._uploader.remove(path)

    def _put_back(self, path: str) -> None:
        uploader, aside = self._uploader, self._aside[path]
        if path in self._gone or not uploader.exists(path):
            if uploader.exists(aside):
                uploader.move(aside, path)
        elif path not in self._in_doubt:
            self._discard(aside)
        elif uploader.exists(aside):
            log.warning("%s is kept, in case the old file is still removed", uploader.name(aside))

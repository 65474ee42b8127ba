"""Commits the files of a folder, on stores that can only commit one file at a time.

Loaders start from one file, the head: an index, or weights that have none. No shard is ever
replaced and no index removed, so the head's commit takes the folder from one whole checkpoint to
the next, whatever other savers do.
"""

import json
import logging
from collections.abc import Iterable, Sequence

from shardload._formats.hugging_face.hf_shards import INDEX, LONE_FILE, SHARD
from shardload._storage.sink import Sink
from shardload._types.upload import Staged, Upload

log = logging.getLogger("shardload")


class FolderCommit:
    """The last of `files` is the head. Files that may replace others wait until it is in place."""

    def __init__(self, sink: Sink, files: Sequence[Staged], overwrite: bool) -> None:
        self._sink, self._overwrite, self._uri = sink, overwrite, sink.location.name
        *others, self._head = files
        self._new = [file for file in others if not file[0].overwrite]
        self._replacing = [file for file in others if file[0].overwrite]
        self._tried: list[Upload] = []

    def run(self) -> None:
        sink, head = self._sink, self._head[0]
        try:
            self._add_new_files()
            old = named_by_index(sink) if head.name == INDEX and head.overwrite else set()
            sink.commit(*self._head)
        except BaseException as error:
            self._withdraw(error)
            if self._overwrite and isinstance(error, FileExistsError):
                raise self._lost_race() from None
            raise
        try:
            if self._overwrite and head.name == INDEX and sink.exists(LONE_FILE):
                sink.remove(LONE_FILE)  # until now, loaders have taken it before the index
            sink.each(lambda file: sink.commit(*file), self._replacing)
        except BaseException as error:
            error.add_note(f"{self._uri} has the new weights beside some old files. Save again.")
            raise
        finally:
            self._remove_unused(filter(SHARD.fullmatch, old))

    def _add_new_files(self) -> None:
        sink = self._sink

        def add(file: Staged) -> None:
            self._tried.append(file[0])
            sink.commit(*file)

        sink.each(add, self._new[:1])  # of two savers that want the same names, one stops here
        sink.each(add, self._new[1:])
        if not all(sink.each(self._is_still_ours, self._tried)):  # some stores cannot refuse
            raise self._lost_race()
        other_head = {INDEX: LONE_FILE, LONE_FILE: INDEX}.get(self._head[0].name)
        if other_head and not self._overwrite and sink.exists(other_head):
            raise self._lost_race()

    def _is_still_ours(self, upload: Upload) -> bool:
        try:
            return self._sink.wrote(upload)
        except PermissionError:  # a saver need not have the right to read
            return True

    def _lost_race(self) -> FileExistsError:
        return FileExistsError(
            f"{self._uri} was written by another saver meanwhile. Give each a folder of its own."
        )

    def _withdraw(self, error: BaseException) -> None:
        """Remove the new files, unless the head is in place or may still arrive."""
        sink, head = self._sink, self._head[0]
        try:
            if sink.abort(head) and not sink.wrote(head):
                self._remove_unused(upload.name for upload in self._tried if sink.wrote(upload))
        except Exception as second:
            error.add_note(f"Files of this save may be left over in {self._uri}: {second}")

    def _remove_unused(self, names: Iterable[str]) -> None:
        sink = self._sink
        try:
            if candidates := set(names):
                sink.each(sink.remove, sorted(candidates - named_by_index(sink)))
        except Exception as error:
            log.warning("shards that no index names may be left over in %s: %s", self._uri, error)


def named_by_index(sink: Sink) -> set[str]:
    """Nothing, if the index is missing or damaged."""
    try:
        text = sink.read(INDEX)
    except FileNotFoundError:
        return set()
    try:
        return {name for name in json.loads(text)["weight_map"].values() if isinstance(name, str)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()

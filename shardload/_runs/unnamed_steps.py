"""A folder with no steps is a new run only if it has no progress under another name."""

import contextlib
import posixpath
import re

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import quoted
from shardload._formats.listing import SUFFIXES
from shardload._runs.end_marks import TRAINING_ARGS
from shardload._storage.source import Source

_MOST_LISTED = 16
# Unlike the names of first weights, of data, and of a final model's shards.
_PROGRESS = re.compile(
    r"(?i)(?<![a-z])(checkpoint|ckpt|step|epoch|iter(ation)?|last|latest|best|optim(izer)?|distcp)"
    r"s?(?![a-z])|^[0-9]+/|^([^/]*(?<!-of)[-_])?[0-9]+\.(?!bin)[^/]*$"
)


def require_none(source: Source, names: list[str]) -> None:
    """`names` are those in the run's folder."""
    if TRAINING_ARGS not in names and (path := _first_of(source, names)):  # not a final model
        raise UnsupportedFormatError(
            f"{source.location.name} holds {quoted(path)}, but nothing that is named as a step, "
            "such as 'step-100.pt' or 'checkpoint-100'. Pass the folder that holds the steps, load "
            "the checkpoint by its name or, to start the run anew, use another folder."
        )


def _first_of(source: Source, paths: list[str]) -> str | None:
    folders: list[str] = []
    for _ in range(_MOST_LISTED):
        paths = [p for p in paths if not posixpath.basename(p.removesuffix("/")).startswith(".")]
        for path in paths:
            if path.endswith((*SUFFIXES, ".distcp")) and _PROGRESS.search(path):
                return path
        folders += (path for path in paths if path.endswith("/"))
        if not folders:
            break
        folders.sort(key=lambda path: not _PROGRESS.search(path))
        below, paths = folders.pop(0), []
        with contextlib.suppress(FileNotFoundError, PermissionError):  # such as "lost+found"
            names = source.names_in(source.store.join(source.location.path, below[:-1]))
            paths = [below + name for name in sorted(names or ())]
    return None

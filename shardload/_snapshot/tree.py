"""The files under a folder, each at its current version. No name leads outside the folder."""

from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from shardload._base.errors import (
    ShardloadError,
    SourceChangedError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._base.text import quoted
from shardload._formats.cached_file import in_parallel
from shardload._storage import origin
from shardload._storage.source import Source
from shardload._storage.store import not_found, require_version
from shardload._types.manifest import File

Tree = dict[str, File]  # by relative path


def read(source: Source, given: Collection[str] | None = None) -> Tree:
    """All that the folder lists, or else those of the `given` names that exist."""
    location, store, root = source.location, source.store, source.location.path
    names = sorted(set(_listed(source) if given is None else given))
    for name in names:
        require_inside(location.name, name)
    folders = {str(parent) for name in names for parent in PurePosixPath(name).parents}

    def stat(name: str) -> File | None:
        try:
            return source.stat(store.join(root, name), 1)[0]
        except (FileNotFoundError, PermissionError) as error:
            if given is not None:  # without the right to list, the two look alike
                return None
            if isinstance(error, PermissionError):
                raise
            raise _changed(location.name, name, "deleted") from None

    tree = {n: f for n, f in zip(names, in_parallel(source, stat, names), strict=True) if f}
    for name in folders & tree.keys():
        if tree.pop(name).size:  # if empty, it is Hadoop's mark of a folder
            raise UnsupportedFormatError(
                f"{location.name} has both a file and a folder named {quoted(name)}, which no disk "
                "can hold. Rename or delete one."
            )
    if not tree:
        raise _no_files(source)
    for file in tree.values():
        require_version(file, location.versions)
    return tree


def _listed(source: Source) -> list[str]:
    name, root = source.location.name, source.location.path
    try:
        listed = source.attempt(name, lambda _: source.store.files_under(root))
    except FileNotFoundError:
        return []
    except PermissionError as error:
        raise PermissionError(
            f"{name} cannot be listed, and a snapshot must know every file. {error}"
        ) from None
    if listed is None:
        raise UnsupportedFormatError(
            f"{name} cannot be listed, and a snapshot must know every file. Pass a folder in a "
            "bucket, on the Hub or on a disk."
        )
    return [path for path in listed if path[-1:] not in "/"]  # a console marks folders so


def require_same(name: str, before: Mapping[str, File], now: Mapping[str, File]) -> None:
    for path in sorted(before.keys() | now.keys()):
        if before.get(path) != now.get(path):
            how = "added" if path not in before else "replaced" if path in now else "deleted"
            raise _changed(name, path, how)


def _changed(folder: str, name: str, how: str) -> SourceChangedError:
    return SourceChangedError(
        f"In {folder}, {quoted(name)} was {how} during the snapshot. Take it again once the "
        "folder's writer has finished."
    )


def require_inside(folder: str, name: str) -> None:
    parts = name.split("/")
    if "\0" in name or {"", ".", ".."}.intersection(parts):
        raise UnsafeCheckpointError(
            f"{folder} lists {quoted(name)}, which is no path inside a folder. Rename or delete "
            "that object."
        )
    if parts[-1] == origin.FILE_NAME:
        raise UnsupportedFormatError(
            f"{folder} has {quoted(name)}, so it holds stand-ins from a snapshot without weights. "
            "Pass the folder that this file names."
        )


def _no_files(source: Source) -> Exception:
    name = source.location.name
    try:
        source.stat(source.location.path, 1)
    except (OSError, ShardloadError):
        return not_found(f"A folder with files at {name}")
    return NotADirectoryError(f"{name} is a file. Pass the folder that holds it.")

"""Where the tensors of a folder of stand-ins are, and the way from that folder to them."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import printable
from shardload._storage.location import Location
from shardload._storage.secrets import shown_uri
from shardload._storage.store import version_of
from shardload._types.manifest import File

FILE_NAME = ".shardload-origin.json"
_FORMAT_VERSION = 1
# The options that say which store it is. Any other may be a credential.
_ADDRESSES = ("endpoint_url", "endpoint", "account_name", "host", "port")
_SETTINGS = ("anon", "profile", "project", "region_name", "requester_pays", "verify")


@dataclass(frozen=True)
class Origin:
    """A stored format, in the top folder of a snapshot that has no weights."""

    uri: str
    options: dict[str, Any]
    versions: dict[str, str]  # of every file, by its name in the store
    stand_ins: dict[str, int]  # their own sizes, by relative path
    indexes: list[str]  # the whole files that may name a stand-in
    # A folder from elsewhere cannot know it, so it cannot send credentials to a host of its choice.
    inode: int

    @classmethod
    def of(
        cls, location: Location, files: Mapping[str, File], stand_ins: list[str], folder: Path
    ) -> "Origin":
        return cls(
            location.name,
            public_options(location.options),
            {file.name: version_of(file) for file in files.values()},
            {name: (folder / name).stat().st_size for name in stand_ins},
            [name for name in files if name.endswith((".json", ".metadata", "latest"))],
            0 if location.scheme == "arrow" else folder.stat().st_ino,  # that has no URI
        )

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": _FORMAT_VERSION, **asdict(self)}, indent=1).encode()


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        key: shown_uri(value) if isinstance(value, str) else value
        for key, value in options.items()
        if isinstance(value, str | int)
        if key in (*_ADDRESSES, *_SETTINGS) or (key, value) == ("token", "anon")
    }
    client = options.get("client_kwargs")
    return kept | ({"client_kwargs": public_options(client)} if client else {})


def followed(location: Location, storage_options: Mapping[str, Any] | None = None) -> Location:
    """`location`, or what it stands in for, at the versions that its snapshot saw."""
    if location.scheme != "file" or not (found := _origin_of(location.uri)):
        return location
    folder, origin, relative = found
    if origin.inode != folder.stat().st_ino:
        raise _refusal(location.name, origin, relative)
    given = {**location.options, **(storage_options or {})}
    source = Location.of(origin.uri, _merged(origin.options, given))
    return replace(source.child(relative) if relative else source, versions=origin.versions)


def was_made_in(folder: Path) -> bool:
    origin = _read(folder / FILE_NAME)
    return origin is not None and origin.inode in (0, folder.stat().st_ino)


def source_name(path: str) -> str | None:
    """What a file or a folder stands in for, as it may be shown."""
    found = _origin_of(path)
    return _name(*found[1:]) if found else None


def refuse_stand_in(path: str) -> None:
    """For a file that was reached in a way that cannot be followed, such as an open file."""
    if (found := _origin_of(path)) and found[2] in found[1].stand_ins:
        raise _refusal(printable(path), *found[1:])


def _name(origin: Origin, relative: str) -> str:
    root = Location.of(origin.uri)
    return (root.child(relative) if relative else root).name


def _refusal(name: str, origin: Origin, relative: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{name} has no tensor data: it stands in for {_name(origin, relative)}. Pass that, or "
        "the very path that snapshot(weights=False) gave, and not a copy, a link or an open file."
    )


def _merged(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    client = given.get("client_kwargs") or {}
    named = {*given, *client, *["anon"] * ("key" in given)}
    kept = {key: value for key, value in recorded.items() if key not in named}
    own = {k: v for k, v in recorded.get("client_kwargs", {}).items() if k not in named}
    return kept | given | ({"client_kwargs": own | client} if own else {})


def _origin_of(path: str) -> tuple[Path, Origin, str] | None:
    """If reading `path` would reach a stand-in: the top folder, its origin, and the way down."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        if origin := _read(folder / FILE_NAME):
            relative = "/".join(real.relative_to(folder).parts)
            scope = os.path.dirname(relative) if relative in origin.indexes else relative
            for name, size in origin.stand_ins.items():
                is_below = not scope or f"{name}/".startswith(f"{scope}/")
                if is_below and _size(folder / name) == size:  # else real weights were put there
                    return folder, origin, relative
            return None
    return None


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _read(path: Path) -> Origin | None:
    try:
        if not path.is_file() or path.stat().st_uid not in (0, os.geteuid()):
            return None
        fields = json.loads(path.read_bytes())
        if fields.pop("format_version") != _FORMAT_VERSION:
            return None
        origin = Origin(**fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    kinds = [type(value) for value in vars(origin).values()]
    return origin if kinds == [str, dict, dict, dict, list, int] else None

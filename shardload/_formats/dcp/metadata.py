"""A Distributed Checkpoint's `.metadata`, checked against itself, since it has no checksum.

It lists each entry in `state_dict_metadata`, each stored piece in `storage_data`, and each
entry's place in the nested state dict in `planner_data`.
"""

from typing import Any, NamedTuple

from shardload._base.errors import (
    CorruptCheckpointError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
    damaged,
)
from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.naming import plain_shape
from shardload._formats.pickles.machine import Contradiction, Machine, Truncated
from shardload._formats.pickles.tensors import is_shape, named_dtype, parsing
from shardload._types.geometry import Box, Shape
from shardload._types.manifest import Path
from shardload._types.tree import Tiled

_PACKAGE = "torch.distributed.checkpoint"
_METADATA_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
)
_ALLOWED = {
    *(f"{_PACKAGE}.metadata.{name}" for name in _METADATA_CLASSES),
    f"{_PACKAGE}.filesystem._StorageInfo",
    *("torch.Size", "torch.serialization._get_layout", "collections.OrderedDict"),
}
# The path that it was saved to may be pickled too.
_ALLOWED_PACKAGES = {"pathlib", "upath", "cloudpathlib"}


class Item(NamedTuple):
    """One stored piece of an entry."""

    file: str
    start: int
    stop: int
    box: Box | None  # None for a value that is not a tensor


class Entry(NamedTuple):
    name: str
    path: Path
    items: list[Item]
    whole: Tiled | None  # without its pieces
    is_named_twice: bool


class _MetadataMachine(Machine):
    def set_items(self, target: Any, flat: list[Any]) -> None:
        # One wrong memo index repeats a key, whose second value would silently replace the first.
        before = len(target) if type(target) is dict else None
        super().set_items(target, flat)
        if before is not None and len(target) != before + len(flat) // 2:
            raise Contradiction("it has a key twice")


def matches(head: bytes) -> bool:
    return head.startswith(b"\x80") and f"{_PACKAGE}.metadata".encode() in head[:128]


def fetch(builder: ManifestBuilder, metadata: CachedFile) -> bytes:
    builder.allow_bytes(metadata.name, "its pickle", metadata.size, "max_pickle_bytes")
    return metadata.read(0, metadata.size)


def parse(builder: ManifestBuilder, metadata: CachedFile) -> list[Entry]:
    return parse_with_fields(builder, metadata)[0]


def parse_with_fields(
    builder: ManifestBuilder, metadata: CachedFile
) -> tuple[list[Entry], dict[str, Any]]:
    """Its entries, and all its fields as inert trees."""
    name, machine = metadata.name, _MetadataMachine("utf-8")
    data = fetch(builder, metadata)
    with parsing(name, "it", unless_checked=CorruptCheckpointError):
        try:
            root, _ = machine.run(data)
        except Truncated:
            raise damaged(name, "it is truncated") from None
    with parsing(name, "it"):
        for found in sorted(machine.globals, key=lambda g: g.path):
            if not (
                found.path in _ALLOWED
                or found.module.partition(".")[0] in _ALLOWED_PACKAGES
                or (found.module == "torch" and found.name.islower() and "." not in found.name)
                or not builder.reading.weights_only
            ):
                raise UnsafeCheckpointError(
                    f"{name} refers to {quoted(found.path)}, which a Distributed Checkpoint has "
                    "no use for. To ignore it, pass weights_only=False."
                )
        return _entries(name, _fields(root)), _fields(root)


def _fields(node: Any) -> dict[str, Any]:
    [state] = node.states
    if type(state) is not dict:
        raise ValueError("an object has no fields")
    return state


@gc_paused()
def _entries(name: str, metadata: dict[str, Any]) -> list[Entry]:
    places, paths = _Places(name, metadata["storage_data"]), _paths(name, metadata["planner_data"])
    entries = []
    for fqn, described in metadata["state_dict_metadata"].items():
        path = paths.get(fqn, (fqn,))
        if not path or not all(type(key) in (str, int) for key in path):
            raise ValueError("it has a bad key")
        whole = None
        if described.path.endswith("BytesStorageMetadata"):
            items = [places.take(fqn, None)]
        else:
            fields = _fields(described)
            properties = fields["properties"].states[0]
            dtype = named_dtype(properties["dtype"] if type(properties) is dict else properties[0])
            whole = Tiled(dtype, plain_shape(fields["size"]), ())
            chunks = map(_fields, fields["chunks"])
            boxes = [Box(plain_shape(c["offsets"]), plain_shape(c["sizes"])) for c in chunks]
            items = [places.take(fqn, box) for box in boxes]
        # Pickle writes one string object once, however often it is used.
        is_named_twice = path[0] is not fqn or places.spellings.get(fqn, fqn) is not fqn
        entries.append(Entry(fqn, path, items, whole, is_named_twice))
    places.require_all_taken()
    return entries


def _paths(name: str, planner_data: Any) -> dict[str, Path]:
    """Only the default planner's paths are known. Another may keep anything here, or nothing."""
    if type(planner_data) is not dict:
        return {}
    paths = {fqn: tuple(path) for fqn, path in planner_data.items() if type(path) in (tuple, list)}
    for fqn, path in paths.items():
        if all(type(key) in (str, int) for key in path):
            joined = ".".join(map(str, path))
            if joined != fqn:
                raise damaged(name, f"it calls one entry both {quoted(fqn)} and {quoted(joined)}")
    return paths


class _Places:
    """`storage_data`. Each of its items must belong to exactly one entry."""

    def __init__(self, name: str, storage_data: dict[Any, Any]) -> None:
        self._name = name
        self._places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
        self.spellings: dict[str, str] = {}
        for key, value in storage_data.items():
            index = _fields(key)
            offset = None if index.get("offset") is None else plain_shape(index["offset"])
            if type(fqn := index["fqn"]) is not str:
                raise ValueError("it has a bad key")
            if (fqn, offset) in self._places:
                raise damaged(name, f"it stores a piece of {quoted(fqn)} twice")
            self._places[fqn, offset] = _fields(value)
            self.spellings[fqn] = fqn

    def take(self, fqn: str, box: Box | None) -> Item:
        if (place := self._places.pop((fqn, box and box.origin), None)) is None:
            raise damaged(self._name, f"it lists {quoted(fqn)}, but not where all of it is stored")
        if place.get("transform_descriptors"):
            raise UnsupportedFormatError(
                f"{self._name}: its items are compressed or encrypted. "
                "Save it with a FileSystemWriter that has no extensions."
            )
        start, length = place["offset"], place["length"]
        if not is_shape((start,)) or not is_shape((length,)):
            raise Contradiction("an item has a bad offset")
        if type(place["relative_path"]) is not str:
            raise ValueError("an item has a bad file name")
        return Item(place["relative_path"], start, start + length, box)

    def require_all_taken(self) -> None:
        for fqn, _ in self._places:
            raise damaged(self._name, f"it stores a piece of {quoted(fqn)} that it does not list")

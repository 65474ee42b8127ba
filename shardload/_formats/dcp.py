"""A Distributed Checkpoint: `.metadata` says where each item is, and each is a torch.save zip."""

import itertools
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from shardload._base.config import KIB
from shardload._base.errors import UnsafeCheckpointError, UnsupportedFormatError, damaged
from shardload._base.text import quoted
from shardload._formats import shard_files, torch_zip
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.naming import plain_shape
from shardload._formats.pickles.machine import Machine, Truncated
from shardload._formats.pickles.tensors import is_shape, named_dtype, parsing
from shardload._types.geometry import Box, Shape, add
from shardload._types.tree import Call, Piece, Tiled, View, dense_in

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
# An item's pickle and its directory each take under 1 KiB.
_ITEM_END_BYTES = 2 * KIB
_MOST_CUT_DIMS = 8


class _Item(NamedTuple):
    file: Any
    start: int
    stop: int
    box: Box | None  # None for a value that is not a tensor


class _Entry(NamedTuple):
    path: tuple[Any, ...]
    items: list[_Item]
    whole: Tiled | None


def matches(head: bytes) -> bool:
    return head.startswith(b"\x80") and f"{_PACKAGE}.metadata".encode() in head[:128]


def read(builder: ManifestBuilder, metadata: CachedFile) -> Any:
    name = metadata.name
    entries = _parse(builder, metadata)
    items = [item for entry in entries for item in entry.items]
    builder.allow_tensors(name, len(items))
    cached_files = shard_files.open_named(
        builder, metadata, (i.file for i in items), _ITEM_END_BYTES
    )
    _prefetch_ends(builder, cached_files, items)
    values = []
    for entry in entries:
        parts = [_read_item(builder, cached_files[item.file], item) for item in entry.items]
        values.append(_assemble(name, entry, parts) if entry.whole else parts[0])
    with parsing(name, "it"):
        return _nest([entry.path for entry in entries], values)


def _parse(builder: ManifestBuilder, metadata: CachedFile) -> list[_Entry]:
    name, machine = metadata.name, Machine("utf-8")
    builder.allow_bytes(name, "its pickle", metadata.size, "max_pickle_bytes")
    with parsing(name, "it"):
        try:
            root, _ = machine.run(metadata.read(0, metadata.size))
        except Truncated:
            raise damaged(name, "it is truncated") from None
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
        return _entries(name, _fields(root))


def _fields(node: Any) -> dict[str, Any]:
    [state] = node.states
    if type(state) is not dict:
        raise ValueError("an object has no fields")
    return state


def _entries(name: str, metadata: dict[str, Any]) -> list[_Entry]:
    places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
    for key, value in metadata["storage_data"].items():
        index = _fields(key)
        offset = None if index.get("offset") is None else plain_shape(index["offset"])
        places[str.__str__(index["fqn"]), offset] = _fields(value)

    def item(fqn: str, box: Box | None) -> _Item:
        place = places.pop((fqn, box and box.origin))
        if place.get("transform_descriptors") or place["relative_path"].endswith(".safetensors"):
            raise UnsupportedFormatError(
                f"{name}: its items are compressed, encrypted or in safetensors form. "
                "Save it with the default FileSystemWriter."
            )
        if not is_shape((place["offset"],)) or not is_shape((place["length"],)):
            raise ValueError("an item has a bad offset")
        return _Item(
            place["relative_path"], place["offset"], place["offset"] + place["length"], box
        )

    paths = metadata.get("planner_data")
    entries = []
    for fqn, described in metadata["state_dict_metadata"].items():
        path = tuple(paths.get(fqn, (fqn,))) if type(paths) is dict else (fqn,)
        if not path or not all(type(key) in (str, int) for key in path):
            raise ValueError("it has a bad key")
        if described.path.endswith("BytesStorageMetadata"):
            entries.append(_Entry(path, [item(fqn, None)], None))
            continue
        fields = _fields(described)
        properties = fields["properties"].states[0]
        dtype = named_dtype(properties["dtype"] if type(properties) is dict else properties[0])
        chunks = map(_fields, fields["chunks"])
        boxes = [Box(plain_shape(c["offsets"]), plain_shape(c["sizes"])) for c in chunks]
        items = [item(fqn, box) for box in boxes if 0 not in box.shape]
        entries.append(_Entry(path, items, Tiled(dtype, plain_shape(fields["size"]), ())))
    return entries


def _prefetch_ends(
    builder: ManifestBuilder, cached_files: dict[str, CachedFile], items: list[_Item]
) -> None:
    spans: dict[CachedFile, list[tuple[int, int]]] = defaultdict(list)
    for item in items:
        spans[cached_files[item.file]].append((item.start, item.stop))

    def fetch(cached: CachedFile) -> None:
        ordered = sorted(spans[cached])
        if any(a[1] > b[0] for a, b in itertools.pairwise(ordered)):
            raise damaged(cached.name, "its items overlap")
        # One item's directory and the next one's pickle are neighbours, and share a request.
        cached.prefetch(
            span
            for start, stop in ordered
            for span in (
                (start, min(stop, start + _ITEM_END_BYTES)),
                (max(start, stop - _ITEM_END_BYTES), stop),
            )
        )

    files = list(spans)
    for at in range(0, len(files), 4):  # each fetch is itself parallel
        in_parallel(builder.source, fetch, files[at : at + 4])


def _read_item(builder: ManifestBuilder, cached: CachedFile, item: _Item) -> Any:
    return torch_zip.read_embedded(builder, cached, item.start, item.stop, _ITEM_END_BYTES)


def _assemble(name: str, entry: _Entry, parts: list[Any]) -> Any:
    whole, label = entry.whole, quoted(".".join(map(str, entry.path)))
    assert whole is not None
    pieces = []
    for item, part in zip(entry.items, parts, strict=True):
        views = dense_in(part) if type(part) in (View, Call) else []
        view = views[0] if len(views) == 1 else None
        if not (
            isinstance(view, View)
            and item.box is not None
            and (view.shape, view.dtype) == (item.box.shape, whole.dtype)
            and len(item.box.origin) == len(view.shape) == len(whole.shape)
            and (math.prod(view.shape) <= view.region.reach or len(parts) == 1)
        ):
            raise damaged(name, f"a stored piece of {label} is not what it describes")
        pieces.append(Piece(item.box, view))
    if not _tiles(whole.shape, [piece.box for piece in pieces]):
        raise damaged(name, f"the pieces of {label} leave a gap or overlap")
    return parts[0] if len(parts) == 1 else Tiled(whole.dtype, whole.shape, tuple(pieces))


def _tiles(shape: Shape, boxes: list[Box]) -> bool:
    """Boxes tile a shape exactly when their corners, with alternating signs, add up to its own."""
    if 0 in shape:
        return not boxes
    dims = range(len(shape))
    cut = [d for d in dims if any((b.origin[d], b.shape[d]) != (0, shape[d]) for b in boxes)]
    if len(cut) > _MOST_CUT_DIMS:
        return False
    corners: Counter[Shape] = Counter()
    for sign, box in [(-1, Box.whole(shape)), *((1, box) for box in boxes)]:
        ends = box.origin, add(box.origin, box.shape)
        for sides in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(ends[side][d] for side, d in zip(sides, cut, strict=True))
            corners[corner] += sign * (-1) ** sum(sides)
    return not any(corners.values())


def _nest(paths: list[tuple[Any, ...]], values: list[Any]) -> dict[Any, Any]:
    """Undo DCP's flattening, in which an integer key stands for a position in a list."""
    root: dict[Any, Any] = {}
    made = {id(root)}
    slots: list[tuple[dict[Any, Any], Any]] = []
    for path, value in zip(paths, values, strict=True):
        node = root
        for key in path[:-1]:
            if key not in node:
                node[key] = {}
                made.add(id(node[key]))
                slots.append((node, key))
            if id(node := node[key]) not in made:
                raise ValueError("one key is both a value and a container")
        if path[-1] in node:
            raise ValueError("it has a key twice")
        node[path[-1]] = value
    for parent, key in reversed(slots):
        node = parent[key]
        if all(type(k) is int and 0 <= k < 2 * len(node) + 16 for k in node):
            parent[key] = [node.get(position) for position in range(max(node) + 1)]
    return root

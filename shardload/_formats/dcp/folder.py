"""A Distributed Checkpoint: metadata says where each piece of each tensor is stored."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import listed, quoted
from shardload._formats import shard_files
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.dcp import items, metadata
from shardload._formats.dcp.items import Stored
from shardload._formats.dcp.metadata import Entry
from shardload._formats.listing import Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.machine import Contradiction
from shardload._formats.pickles.tensors import parsing
from shardload._formats.ranks import membership, merge
from shardload._formats.ranks.membership import Saved
from shardload._formats.tiling import tiles
from shardload._types.geometry import Box
from shardload._types.tree import SUBCLASS, WRAPPER, Call, Piece, Tiled, View, dense_in

DATA_FILE = re.compile(r"__([0-9]{1,7})_\d+\.distcp")
# With use_collectives=False there is no `.metadata`, and each rank describes its own pieces.
RANK_METADATA = re.compile(r"__([0-9]{1,7})\.metadata")


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    entries = metadata.parse(builder, cached)
    [values] = _read_entries(builder, {cached: entries})
    for entry, value in zip(entries, values, strict=True):
        if type(value) is Tiled and not tiles(value.shape, [piece.box for piece in value.pieces]):
            raise damaged(cached.name, f"the pieces of {quoted(entry.name)} leave a gap or overlap")
    with parsing(cached.name, "it"):
        return _nest([entry.path for entry in entries], values)


def read_of_each_rank(builder: ManifestBuilder, folder: Listing) -> Any:
    name_of = "__{}.metadata".format
    found = (RANK_METADATA.fullmatch(name) or DATA_FILE.fullmatch(name) for name in folder.files)
    world = max(int(match[1]) for match in found if match) + 1
    while not folder.is_complete and builder.exists(builder.inside(folder.path, name_of(world))):
        world += 1
    names = membership.require_ranks(builder, folder, world, name_of)
    cached_files = builder.open_all([builder.inside(folder.path, name) for name in names])
    in_parallel(builder.source, lambda cached: metadata.fetch(builder, cached), cached_files)
    described = {cached: metadata.parse(builder, cached) for cached in cached_files}
    ranks = []
    for name, cached, values in zip(
        names, described, _read_entries(builder, described), strict=True
    ):
        own = dict(zip((entry.name for entry in described[cached]), values, strict=True))
        ranks.append(Saved(name, cached.name, own))
        builder.set_aside(name, own)
    paths = {entry.name: entry.path for entries in described.values() for entry in entries}
    flat = merge.merge(builder, folder.name, ranks, name_of(world))
    with parsing(folder.name, "its metadata"):
        return _nest([paths[name] for name in flat], list(flat.values()))


def _read_entries(
    builder: ManifestBuilder, described: dict[CachedFile, list[Entry]]
) -> Iterator[list[Any]]:
    """For each metadata file, its entries' values. A `Tiled` among them may be incomplete."""
    first, entries = next(iter(described)), [e for own in described.values() for e in own]
    builder.allow_tensors(first.name, sum(len(entry.items) for entry in entries))
    names = (item.file for entry in entries for item in entry.items)
    files = shard_files.open_named(builder, first, names, items.END_BYTES)
    stored = [Stored(entry, item, files[item.file]) for entry in entries for item in entry.items]
    # The copies of a tensor that is not sharded are compared by their CRCs, so those must be read.
    copies = Counter(entry.name for entry in entries if _is_whole(entry))
    nodes = iter(items.read(builder, stored, {name for name, n in copies.items() if n > 1}))
    builder.format = "dcp"
    # A safetensors header holds the names again, and so does another rank's metadata.
    confirmed = {each.entry.name for each in stored if each.is_bare}
    confirmed |= {name for name, n in Counter(entry.name for entry in entries).items() if n > 1}
    if once := [e.name for e in entries if not (e.is_named_twice or e.name in confirmed)]:
        builder.unless_confirmed[first.file.path] = (
            f"{first.name} has no checksum and holds the names {listed(once, 3)} only once, so "
            "damage to one of them cannot be noticed."
        )
    for cached, own in described.items():
        yield [_value(cached.name, e, list(islice(nodes, len(e.items)))) for e in own]


def _is_whole(entry: Entry) -> bool:
    boxes = [item.box for item in entry.items]
    return entry.whole is not None and boxes == [Box.whole(entry.whole.shape)]


def _value(name: str, entry: Entry, parts: list[Any]) -> Any:
    if (whole := entry.whole) is None:
        return parts[0]
    pieces, is_whole = [], _is_whole(entry)
    for item, part in zip(entry.items, parts, strict=True):
        assert item.box is not None
        if part is None and 0 in item.box.shape and 0 not in whole.shape:
            continue
        views = dense_in(part) if type(part) is Call else [part]
        view = views[0] if len(views) == 1 else None
        if not (
            isinstance(view, View)
            and (view.shape, view.dtype) == (item.box.shape, whole.dtype)
            and len(item.box.origin) == len(view.shape) == len(whole.shape)
            and (0 in view.shape or is_whole or math.prod(view.shape) <= view.region.reach)
        ):
            if type(part) is Call and (part.func == SUBCLASS or part.path == WRAPPER):
                raise UnsupportedFormatError(
                    f"{name}: {quoted(entry.name)} is a tensor subclass that does not store its "
                    "values as one plain tensor. Load it with torch.distributed.checkpoint."
                )
            raise damaged(name, f"a stored piece of {quoted(entry.name)} is not what it describes")
        if 0 not in view.shape:
            pieces.append(Piece(item.box, view))
    return parts[0] if is_whole else Tiled(whole.dtype, whole.shape, tuple(pieces))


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
            raise Contradiction("it has a key twice")
        node[path[-1]] = value
    for parent, key in reversed(slots):
        node = parent[key]
        if all(type(k) is int and 0 <= k < 2 * len(node) + 16 for k in node):
            parent[key] = [node.get(position) for position in range(max(node) + 1)]
    return root

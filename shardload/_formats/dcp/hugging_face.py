"""What `HuggingFaceStorageWriter(save_distributed=True)` leaves: safetensors files of pieces.

Each header says where its pieces start. Nothing says a tensor's size, or how many ranks saved.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import listed, quoted
from shardload._formats import json_text, single_file
from shardload._formats.cached_file import CachedFile
from shardload._formats.hugging_face import safetensors
from shardload._formats.listing import Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import is_shape
from shardload._formats.ranks import membership, merge
from shardload._formats.ranks.membership import Saved
from shardload._types.geometry import Box, Shape, add
from shardload._types.tree import Piece, Tiled, View

SHARD = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
_SHARDING = "DCP_SHARDING_INFO"


def read(builder: ManifestBuilder, folder: Listing) -> dict[str, Any]:
    matches = [match for match in map(SHARD.fullmatch, folder.files) if match]
    cached_files = builder.open_all([builder.inside(folder.path, match[0]) for match in matches])
    single_file.prefetch(builder, cached_files)
    files = [
        Saved(match[0], cached.name, read_pieces(builder, cached, 0))
        for match, cached in zip(matches, cached_files, strict=True)
    ]
    membership.require_same(files, [int(match[3]) for match in matches], "its number of files")
    held = {(int(m[1]), int(m[2])): file.root for m, file in zip(matches, files, strict=True)}
    _require_all_files(folder, held, int(matches[0][3]))

    shapes: dict[str, Shape] = {}
    for file in files:
        for name, (box, _) in file.root.items():
            reach = add(box.origin, box.shape)
            known = shapes.setdefault(name, reach)
            if len(known) != len(reach) or not is_shape(reach := tuple(map(max, known, reach))):
                raise membership.foreign(file.name, f"its {quoted(name)} has another shape")
            shapes[name] = reach

    def parts(pieces: dict[str, Piece]) -> dict[str, Tiled]:
        return {
            name: Tiled(piece.view.dtype, shapes[name], (piece,) * (0 not in piece.box.shape))
            for name, piece in pieces.items()
        }

    ranks = [file._replace(root=parts(file.root)) for file in files]
    world = max(rank for rank, _ in held)
    root = merge.merge(builder, folder.name, ranks, _name(world + 1, None, int(matches[0][3])))
    builder.unchecked.append(
        f"{folder.name} does not say how many ranks saved it, or how large its tensors are. It has "
        f"the files of {world} ranks; if a later rank's are missing, tensors are cut short."
    )
    indexes = {index for _, index in held}
    if unused := [index for index in range(1, int(matches[0][3]) + 1) if index not in indexes]:
        builder.unchecked.append(f"No rank has a file numbered {listed(unused)} in {folder.name}.")
    builder.format = "dcp-safetensors"
    return root


def read_pieces(builder: ManifestBuilder, cached: CachedFile, offset: int) -> dict[str, Piece]:
    views, metadata = safetensors.read_embedded(builder, cached, offset)
    origins = _origins(cached, metadata)
    if origins is None:
        raise damaged(cached.name, "its header does not say where its pieces belong")
    return {name: Piece(_box(cached, origins, name, view), view) for name, view in views.items()}


def require_whole_tensors(
    builder: ManifestBuilder, index: CachedFile, parsed: dict[str, Any], shards: set[CachedFile]
) -> None:
    """Without `save_distributed`, the ranks all write to one name, and one rank's pieces remain."""
    stored = 0
    for cached in shards:
        if not safetensors.matches(cached.head()):
            return
        header = safetensors.header_of(builder, cached)
        if _SHARDING.encode() not in header:
            return
        stored += cached.size - 8 - len(header)
    metadata = parsed.get("metadata")
    total = metadata.get("total_size") if type(metadata) is dict else None
    if type(total) is int and stored < total:
        raise UnsupportedFormatError(
            f"{index.name} counts {total} bytes of tensors, but its files hold {stored}: ranks "
            "wrote their parts over each other. Save it again with "
            "HuggingFaceStorageWriter(save_distributed=True)."
        )


def _origins(cached: CachedFile, metadata: Any) -> dict[str, Any] | None:
    text = metadata.get(_SHARDING) if type(metadata) is dict else None
    if type(text) is not str:
        return None
    return json_text.parse_object(cached.name, _SHARDING, text.encode(errors="surrogatepass"))


def _box(cached: CachedFile, origins: dict[str, Any], name: str, view: View) -> Box:
    origin = origins[name].get("saved_offsets") if type(origins.get(name)) is dict else None
    if type(origin) is not list or len(origin) != len(view.shape) or not is_shape(tuple(origin)):
        raise damaged(cached.name, f"its header does not say where {quoted(name)} belongs")
    return Box(tuple(origin), view.shape)


def _name(rank: int, index: int | None, count: int) -> str:
    number = f"{index or 1:05}" if index or count == 1 else "*"
    return f"shard-{rank:05}-model-{number}-of-{count:05}.safetensors"


def _require_all_files(
    folder: Listing, held: dict[tuple[int, int], dict[str, Piece]], count: int
) -> None:
    """A rank writes no file where it has no piece, so a gap in the names is not enough to go by."""
    ranks = {rank for rank, _ in held}
    if absent := [_name(rank, None, count) for rank in range(1, max(ranks)) if rank not in ranks]:
        raise membership.missing(folder.name, absent)
    sizes: dict[tuple[int, str], list[Shape]] = defaultdict(list)
    for (_, index), pieces in held.items():
        for name, piece in pieces.items():
            sizes[index, name].append(piece.box.shape)
    if all(len(shapes) < len(ranks) for shapes in sizes.values()):
        return
    # Some tensor is cut over all ranks, so one that is cut over all but one has lost a piece.
    short = {index for (index, _), shapes in sizes.items() if _lacks_one(shapes, len(ranks))}
    lost = [(rank, index) for index in sorted(short) for rank in ranks if (rank, index) not in held]
    if lost:
        raise membership.missing(folder.name, [_name(rank, index, count) for rank, index in lost])


def _lacks_one(shapes: Collection[Shape], world: int) -> bool:
    return len(shapes) == world - 1 and all(0 not in shape for shape in shapes)

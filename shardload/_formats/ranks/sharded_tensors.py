"""A pickled DTensor or ShardedTensor, as the pieces of the whole that one rank holds."""

import math
from typing import Any

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import printable, quoted
from shardload._formats.naming import plain_shape, plain_view
from shardload._formats.pickles.tensors import is_shape, named_dtype
from shardload._types import mesh_cuts, tree
from shardload._types.geometry import Box, Shape
from shardload._types.mesh_cuts import Placement, Spec
from shardload._types.tree import Call, Global, Piece, Tiled, View


def is_sharded_class(node: Any) -> bool:
    return (
        type(node) is Global
        and node.module.startswith("torch.distributed.")
        and node.name in ("DTensor", "ShardedTensor")
    )


def is_sharded(node: Any) -> bool:
    return type(node) is Call and node.func == tree.SUBCLASS and is_sharded_class(node.args[1])


def local_pieces(file: str, name: str, node: Call) -> Tiled:
    """Its pieces need not tile it."""
    try:
        return _local_pieces(node)
    except NotImplementedError as error:
        cause = f"{error}, so its part is not a plain slice of its values"
    # The pickle is sound. What it holds is private to torch, and changes between versions.
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        detail = printable(str(error)[:200])
        cause = f"is sharded in a way that this version of shardload cannot read ({detail})"
    raise UnsupportedFormatError(
        f"{file}: {quoted(name)} {cause}. Save full_tensor() of it, or use a Distributed "
        "Checkpoint."
    )


def _local_pieces(node: Call) -> Tiled:
    wrapper, kind, state = node.args
    dtype, shape = named_dtype(wrapper.args[1]), plain_shape(wrapper.args[2])
    pieces = _of_dtensor(shape, _merged(state)) if kind.name == "DTensor" else _of_shards(state)
    for box, view in pieces:
        if (view.dtype, len(box.origin), len(box.shape)) != (dtype, len(shape), len(shape)):
            raise ValueError("a shard does not fit its tensor")
        if math.prod(view.shape) > view.region.reach:  # it repeats a few stored elements
            raise ValueError("a shard is larger than its storage")
    return Tiled(dtype, shape, tuple(pieces))


def _merged(state: Any) -> dict[str, Any]:
    """An object's `__dict__` and slots."""
    if type(state) is tuple:
        fields, slots = state
        return {**(fields or {}), **(slots or {})}
    return {**state}


def _fields(node: Any) -> dict[str, Any]:
    return _merged(node.states[0])


def _local_view(node: Any) -> View:
    if (view := plain_view(node)) is None:
        raise NotImplementedError("holds a tensor subclass, or a sparse or quantized tensor")
    return view


def _of_shards(state: Any) -> list[Piece]:
    pieces = []
    for shard in map(_fields, state[0]):
        view, described = _local_view(shard["tensor"]), _fields(shard["metadata"])
        box = Box(*(plain_shape(tuple(described[key])) for key in ("shard_offsets", "shard_sizes")))
        if box.shape != view.shape:
            raise ValueError("a shard is not the size that it says")
        if 0 not in box.shape:
            pieces.append(Piece(box, view))
    return pieces


def _of_dtensor(shape: Shape, fields: dict[str, Any]) -> list[Piece]:
    if (spec := _spec(shape, _fields(fields["_spec"]))).coordinate is None:
        return []
    local, pieces = _local_view(fields["_local_tensor"]), []
    for box, origin in mesh_cuts.local_boxes(spec, local.shape):
        region = local.region.part(Box(origin, box.shape))
        pieces.append(Piece(box, View(local.record, local.dtype, *region, bits=local.bits)))
    return pieces


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:  # torch 2.8 and before
        return mesh["mesh"].shape
    layout = _fields(mesh["_layout"])
    axes = [_fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else None
    # An axis that was flattened out of several has a tuple of sizes.
    sizes = (size if type(size) is not int else (size,) for size in axes or _items(layout["shape"]))
    return plain_shape(tuple(math.prod(plain_shape(size)) for size in sizes))


def _items(node: Any) -> Any:
    """Of a tuple or a `torch.Size`. Torch has either, depending on how the mesh was made."""
    return plain_shape(node) if type(node) is Call else node


def _spec(shape: Shape, fields: dict[str, Any]) -> Spec:
    mesh = _fields(fields["mesh"])
    sizes, coordinate = _mesh_shape(mesh), mesh["_coordinate_on_dim"]
    if coordinate is not None:
        coordinate = plain_shape(tuple(coordinate))
        if any(position >= ranks for position, ranks in zip(coordinate, sizes, strict=True)):
            raise ValueError("a rank does not fit its mesh")
    return Spec(
        shape,
        sizes,
        coordinate,
        list(map(_placement, fields["placements"])),
        dict(entry.args for entry in fields.get("shard_order") or ()),
        fields.get("use_strided_shard_as_shard_order") is not False,
    )


def _placement(node: Any) -> Placement:
    if (kind := node.func.name) not in ("Shard", "_StridedShard"):
        return Placement(kind)
    fields = _fields(node)
    factor = fields.get("split_factor", 1)
    if not (is_shape((factor,)) and factor):
        raise ValueError("a placement does not fit its mesh")
    return Placement(kind, fields["dim"], factor)

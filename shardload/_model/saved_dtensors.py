"""A pickled DTensor has the whole tensor's shape, but only the values of the rank that saved it."""

from typing import Any

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._model.layout import is_dtensor, local_of
from shardload._types import tree
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Call, View, mapping_of

_MESH_POSITION = ("_flatten_rank_map", "_coordinate_on_dim")


def usable(uri: str, info: TensorInfo, live: Any) -> TensorInfo:
    """`info`, as a dense tensor if it is a DTensor that holds all its values.

    One that holds a part passes only if that is the very part which this rank has of `live`.
    """
    node = info.node
    if not (type(node) is Call and node.func == tree.SUBCLASS and _is_dtensor_class(node.args[1])):
        return info
    fields = _fields(node.args[2])
    local, spec = fields.get("_local_tensor"), _fields(fields.get("_spec"))
    saved = spec.get("placements")
    placements = list(map(_placement, saved)) if isinstance(saved, list | tuple) else [("", {})]
    is_slice = all(kind in ("Shard", "_StridedShard", "Replicate") for kind, _ in placements)
    if is_slice and type(local) is View and local.shape == info.shape:
        return TensorInfo(info.name, info.path, local, "dense", local.shape, local.dtype, (local,))
    if is_slice and is_dtensor(live) and _is_same_part(local, spec, placements, live):
        return info
    raise MismatchError(
        f"{uri} holds only one rank's part of {quoted(info.name)}, a DTensor of the shape "
        f"{info.shape}, and this rank needs other values. Load the folder that has every rank's "
        "file, or save the whole model with torch.distributed.checkpoint or full_tensor()."
    )


def _is_dtensor_class(node: Any) -> bool:
    return type(node) is tree.Global and (
        node.name == "DTensor" and node.module.startswith("torch.distributed.")
    )


def _fields(node: Any) -> dict[Any, Any]:
    """The attributes in a pickled object, or in its state: a dict, or a dict and the slots."""
    state = node.states[0] if type(node) is Call and node.states else node
    halves = state if type(state) is tuple else (state,)
    return {name: value for half in halves for name, value in (mapping_of(half) or {}).items()}


def _placement(node: Any) -> tuple[str, dict[Any, Any]]:
    return (node.path.rpartition(".")[2], _fields(node)) if type(node) is Call else ("", {})


def _is_same_part(
    local: Any, spec: dict[Any, Any], placements: list[tuple[str, dict[Any, Any]]], live: Any
) -> bool:
    mesh = _fields(spec.get("mesh"))
    return (
        all(name in mesh and mesh[name] == vars(live.device_mesh)[name] for name in _MESH_POSITION)
        and (type(local) is not View or local.shape == local_of(live).shape)
        and len(placements) == len(live.placements)
        and all(
            kind == type(own).__name__
            and all(getattr(own, str(name), None) == value for name, value in fields.items())
            for (kind, fields), own in zip(placements, live.placements, strict=True)
        )
    )

"""A pickled DTensor has the whole tensor's shape, but only the values of the rank that saved it."""

from dataclasses import replace
from typing import Any

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._formats.ranks.sharded_tensors import is_sharded, local_pieces
from shardload._model.layout import Layouts, is_dtensor
from shardload._types.geometry import Box
from shardload._types.manifest import TensorInfo


def usable(uri: str, info: TensorInfo, live: Any, layouts: Layouts) -> TensorInfo:
    """`info`, as a dense tensor if it is a DTensor that holds all its values.

    One that holds a part passes only if that is the very part which this rank has of `live`.
    """
    if not is_sharded(info.node):
        return info
    pieces = local_pieces(uri, info.name, info.node).pieces
    boxes = [piece.box for piece in pieces]
    if boxes == [Box.whole(info.shape)]:
        return replace(info, node=pieces[0].view, kind="dense", parts=(pieces[0].view,))
    if is_dtensor(live) and boxes == [box for box, _ in layouts.of(info.name, live).boxes]:
        return info
    raise MismatchError(
        f"{uri} holds only one rank's part of {quoted(info.name)}, a sharded tensor of the shape "
        f"{info.shape}, and this rank needs other values. Load the folder that has every rank's "
        "file, or save the whole model with torch.distributed.checkpoint or full_tensor()."
    )

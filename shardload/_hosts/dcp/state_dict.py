"""Refuses a tensor of `dcp.load`'s state dict that its plan would not fill rightly."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlanner, ReadItem

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU
from shardload._model import writable
from shardload._model.layout import Layouts, is_dtensor, local_of
from shardload._types.geometry import Box


def tensors_of(planner: LoadPlanner, items: Sequence[ReadItem]) -> dict[str, torch.Tensor]:
    """Those that the items are for, if the planner shows its state dict as torch's do."""
    state: Any = getattr(planner, "state_dict", None)
    names = (item.dest_index.fqn for item in items) if isinstance(state, dict) else ()
    return {name: state[name] for name in names if isinstance(state.get(name), torch.Tensor)}


def require_fillable(uri: str, tensors: dict[str, torch.Tensor], items: Sequence[ReadItem]) -> None:
    writable.require_unmanaged(uri, None, tensors)
    origins = defaultdict(set)
    for item in items:
        origins[item.dest_index.fqn].add(item.dest_index.offset)
    for name, tensor in tensors.items():
        writable.require_memory(uri, name, tensor)
        # A local tensor with a chunk list of its own says for itself where its parts are.
        if is_dtensor(tensor) and not hasattr(local_of(tensor), "__create_chunk_list__"):
            _require_planned_rightly(uri, name, tensor, origins[name])


def _require_planned_rightly(uri: str, name: str, dtensor: Any, origins: set[Any]) -> None:
    """Torch plans every shard as one box, and takes no notice of `shard_order`."""
    [chunk] = dtensor.__create_chunk_list__()
    if origins != {chunk.offsets}:  # the planner has a geometry of its own
        return
    held = [box for box, _ in Layouts(uri, None, CPU).of(name, dtensor).boxes]
    planned = [] if 0 in chunk.sizes else [Box((*chunk.offsets,), (*chunk.sizes,))]
    if held != planned:
        raise MismatchError(
            f"{uri}: dcp.load plans other elements of {quoted(name)} than this rank holds, as it "
            "does for a strided shard or an unusual shard order. Redistribute it to Shard or "
            "Replicate, or fill it with shardload.load_into."
        )

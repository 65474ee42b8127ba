"""Tensors for Transformers to convert, which only follow where this rank's elements end up."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._write import share_views
from shardload._write.shares import Share, share_of

aten: Any = torch.ops.aten
# They leave the elements in their row-major order.
_RESHAPES = {aten.alias, aten.clone, aten.detach, aten.squeeze, aten.unsqueeze}
_RESHAPES |= {aten._unsafe_view, aten.view.default}
_SPLITS = {aten.split, aten.split_with_sizes, aten.unbind}


class TracedTensor(torch.Tensor):
    """It has the whole tensor's shape. `share` has its elements in order, in any shape."""

    share: Share
    meta: torch.Tensor  # with the strides and the storage that a whole tensor would have
    subject: str  # for errors

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, share: Share, meta: torch.Tensor, subject: str) -> "TracedTensor":
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.share, self.meta, self.subject = share, meta, subject
        return self

    @classmethod
    def of(cls, uri: str, name: str, tensor: torch.Tensor) -> "TracedTensor":
        share = share_of(uri, name, tensor)
        meta = torch.empty(share.shape, dtype=share.dtype, device="meta")
        return cls(share, meta, f"{uri}: {quoted(name)}")

    def shaped(self) -> Share:
        return share_views.reshaped(self.share, tuple(self.shape))

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        traced = [value for value in tree_leaves(given) if isinstance(value, cls)]
        if _can_follow(op, given):
            meta_args, meta_kwargs = tree_map_only(cls, lambda t: t.meta, (args, kwargs))
            result = op(*meta_args, **meta_kwargs)
            is_one = isinstance(result, torch.Tensor)
            metas = [result] if is_one else result
            shares = _follow(op, given, metas)
            results = [cls(*pair, traced[0].subject) for pair in zip(shares, metas, strict=True)]
            return results[0] if is_one else results
        is_changed = op._schema.is_mutable and isinstance(given.get("out", args[0]), cls)
        if is_changed or any(tensor.share.mesh for tensor in traced):
            raise MismatchError(
                f"{traced[0].subject} gets its original format from {op}, which needs all of it "
                "in one place. Pass save_original_format=False, which Transformers loads too."
            )
        args, kwargs = tree_map_only(cls, _whole, (args, kwargs))
        return op(*args, **kwargs)


def _can_follow(op: Any, given: dict[str, Any]) -> bool:
    kind = op.overloadpacket
    if kind in (aten.cat, aten.stack):
        tensors = given["tensors"]
        if "out" in given or not all(isinstance(t, TracedTensor) for t in tensors):
            return False
        places = {t.share.mesh and t.share.mesh._replace(cuts=None) for t in tensors}
        return len(places) == len({(t.dtype, t.dim()) for t in tensors}) == 1
    if kind is aten.slice:
        return given.get("step", 1) == 1
    others = aten.select, aten.permute, aten.t, aten.transpose
    return op in _RESHAPES or kind in (*_RESHAPES, *_SPLITS, *others)


def _follow(op: Any, given: dict[str, Any], results: Sequence[torch.Tensor]) -> list[Share]:
    kind, rank = op.overloadpacket, results[0].dim()
    if kind in (aten.cat, aten.stack):
        dim, shares = given.get("dim", 0) % rank, []
        for tensor in given["tensors"]:
            shares.append((tensor.unsqueeze(dim) if kind is aten.stack else tensor).shaped())
        return [share_views.concatenated(shares, dim)]
    if op in _RESHAPES or kind in _RESHAPES or not given["self"].dim():
        return [given["self"].share]
    share = given["self"].shaped()
    if kind in (aten.permute, aten.t, aten.transpose):
        dims = [dim % rank for dim in given.get("dims", range(rank))]
        if kind is not aten.permute:
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            dims[first], dims[second] = dims[second], dims[first]
        return [share_views.permuted(share, dims)]
    dim = given.get("dim", 0) % len(share.shape)
    first = slice(given.get("start", given.get("index")), None).indices(share.shape[dim])[0]
    sizes = [result.shape[dim] if rank == len(share.shape) else 1 for result in results]
    starts = itertools.accumulate(sizes, initial=first)
    return [share_views.narrowed(share, dim, *span) for span in zip(starts, sizes, strict=False)]


def _whole(tensor: TracedTensor) -> torch.Tensor:
    """Of one that no mesh cuts."""
    share = tensor.share
    if len(share.blocks) == 1:
        return share.blocks[0][1].reshape(tensor.shape)
    device = share.blocks[0][1].device if share.blocks else "cpu"
    whole = torch.empty(share.shape, dtype=share.dtype, device=device)
    for box, block in share.blocks:
        whole[box.slices] = block
    return whole.view(tensor.shape)

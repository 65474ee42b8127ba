"""A tensor that holds no values, only where in the checkpoint each of them is.

Stacking, joining, slicing, transposing and reshaping such tensors gives a `Tiled` node, so that the
engine can read any part of the result straight from the file. Anything else is `Inexpressible`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._types.geometry import Box, Shape, subtract
from shardload._types.tree import Dense, Piece, Tiled, pieces_of

aten = torch.ops.aten

# Interleaving the rows of the largest real layers takes a few thousand.
_MOST_PIECES = 1 << 16


class Inexpressible(Exception):
    pass


class Tiling(torch.Tensor):
    pieces: list[Piece]
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, pieces: list[Piece]) -> "Tiling":
        if len(pieces) > _MOST_PIECES:
            raise Inexpressible(f"it cuts a tensor into more than {_MOST_PIECES} pieces")
        tiling = torch_internals.valueless_tensor(cls, shape, dtype)
        tiling.pieces = [piece for piece in pieces if 0 not in piece.box.shape]
        return tiling

    @classmethod
    def of(cls, dense: Dense, dtype: torch.dtype) -> "Tiling":
        """`dtype` is the one that it claims. The pieces keep theirs, and are cast as they land."""
        return cls(dense.shape, dtype, list(pieces_of(dense)))

    def node(self) -> Tiled:
        stored = {torch.float32 if view.scaling else view.dtype for _, view in self.pieces}
        dtype = stored.pop() if len(stored) == 1 else self.dtype
        return Tiled(dtype, tuple(self.shape), tuple(self.pieces))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Tiling({tuple(self.shape)}, {len(self.pieces)} pieces)"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (rule := _RULES.get(func)) is None:
            raise Inexpressible(f"it computes new values, with {func}")
        # Torch itself checks the arguments.
        func(*_on_meta(args), **(kwargs or {}))
        return rule(*args)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(element) for element in value]
    if isinstance(value, Tiling):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, torch.Tensor):
        raise Inexpressible("it adds values that are not in the checkpoint")
    return value


def _piece(piece: Piece, origin: Shape, shape: Shape, stride: Shape, skip: int = 0) -> Piece:
    view = replace(piece.view, offset=piece.view.offset + skip, shape=shape, stride=stride)
    return Piece(Box(origin, shape), view)


def _put(values: Sequence[int], dim: int, count: int, *new: int) -> Shape:
    """`values`, with `new` in place of `count` of them."""
    return (*values[:dim], *new, *values[dim + count :])


def _narrow(tiling: Tiling, dim: int, start: int, size: int) -> Tiling:
    shape = _put(tiling.shape, dim, 1, size)
    window, pieces = Box(_put((0,) * tiling.dim(), dim, 1, start), shape), []
    for piece in tiling.pieces:
        if common := window.overlap(piece.box):
            stride = piece.view.stride
            skip = (common.origin[dim] - piece.box.origin[dim]) * stride[dim]
            origin = subtract(common.origin, window.origin)
            pieces.append(_piece(piece, origin, common.shape, stride, skip))
    return Tiling(shape, tiling.dtype, pieces)


def _permute(tiling: Tiling, dims: Sequence[int]) -> Tiling:
    def turned(values: Sequence[int]) -> Shape:
        return tuple(values[dim] for dim in dims)

    pieces = [_piece(p, *map(turned, (*p.box, p.view.stride))) for p in tiling.pieces]  # type: ignore[arg-type]
    return Tiling(turned(tiling.shape), tiling.dtype, pieces)


def _transpose(tiling: Tiling, first: int = 0, second: int = -1) -> Tiling:
    dims = list(range(tiling.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(tiling, dims)


def _cat(tilings: Sequence[Tiling], dim: int = 0) -> Tiling:
    dim, at, pieces = dim % tilings[0].dim(), 0, []
    for tiling in tilings:
        for (origin, shape), view in tiling.pieces:
            pieces.append(Piece(Box(_put(origin, dim, 1, origin[dim] + at), shape), view))
        at += tiling.shape[dim]
    return Tiling(_put(tilings[0].shape, dim, 1, at), tilings[0].dtype, pieces)


def _merged(piece: Piece, dim: int, inner: int) -> Iterator[Piece]:
    """The piece, once `dim` and the next dimension, which has `inner` elements, are one."""
    (origin, shape), stride = piece.box, piece.view.stride
    (rows, columns), (row_step, step) = shape[dim : dim + 2], stride[dim : dim + 2]
    step = row_step if inner == 1 else step
    if columns == inner and row_step == step * inner:
        rows, columns = 1, rows * columns
    if rows > _MOST_PIECES:
        raise Inexpressible(f"it cuts a tensor into more than {_MOST_PIECES} pieces")
    for row in range(rows):
        start = _put(origin, dim, 2, (origin[dim] + row) * inner + origin[dim + 1])
        sizes, steps = _put(shape, dim, 2, columns), _put(stride, dim, 2, step)
        yield _piece(piece, start, sizes, steps, row * row_step)


def _divided(piece: Piece, dim: int, inner: int) -> Iterator[Piece]:
    """The piece, once `dim` is rows of `inner` elements: a part of a row, rows, and a part."""
    (origin, shape), stride = piece.box, piece.view.stride
    at, stop, step = origin[dim], origin[dim] + shape[dim], stride[dim]
    while at < stop:
        row, column = divmod(at, inner)
        rows = 0 if column else (stop - at) // inner
        sizes = (rows, inner) if rows else (1, min(inner - column, stop - at))
        start, steps = _put(origin, dim, 1, row, column), _put(stride, dim, 1, step * inner, step)
        yield _piece(piece, start, _put(shape, dim, 1, *sizes), steps, (at - origin[dim]) * step)
        at += math.prod(sizes)


def _reshape(tiling: Tiling, wanted: Sequence[int]) -> Tiling:
    """Merges dimensions only as far as it must, since that is what multiplies the pieces."""
    target = tuple(_on_meta(tiling).view(wanted).shape)
    if not tiling.numel():
        return Tiling(target, tiling.dtype, [])
    # A last dimension of 1 takes in what is left over on either side.
    shape = [*tiling.shape, 1]
    pieces = [
        _piece(p, (*p.box.origin, 0), (*p.box.shape, 1), (*p.view.stride, 1)) for p in tiling.pieces
    ]
    for dim, size in enumerate((*target, 1)):
        while shape[dim] % size or (dim == len(target) and len(shape) > dim + 1):
            pieces = [part for piece in pieces for part in _merged(piece, dim, shape[dim + 1])]
            shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
        if dim < len(target) and (shape[dim] > size or dim == len(shape) - 1):
            inner = shape[dim] // size
            pieces = [part for piece in pieces for part in _divided(piece, dim, inner)]
            shape[dim : dim + 1] = size, inner
    pieces = [_piece(p, p.box.origin[:-1], p.box.shape[:-1], p.view.stride[:-1]) for p in pieces]
    return Tiling(target, tiling.dtype, pieces)


def _like(operator: Any) -> Callable[..., Tiling]:
    """The rule of an operator that changes only the shape."""
    return lambda tiling, *args: _reshape(tiling, operator(_on_meta(tiling), *args).shape)


def _slice(tiling: Tiling, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    if step != 1:
        raise Inexpressible("it slices with a step")
    kept = range(tiling.shape[dim])[start:stop]
    return _narrow(tiling, dim % tiling.dim(), kept.start, len(kept))


def _split(tiling: Tiling, sizes: int | Sequence[int], dim: int = 0) -> list[Tiling]:
    parts, at = [], 0
    for part in _on_meta(tiling).split(sizes, dim):
        parts.append(_narrow(tiling, dim % tiling.dim(), at, part.shape[dim]))
        at += part.shape[dim]
    return parts


def _select(tiling: Tiling, dim: int, index: int) -> torch.Tensor:
    return _narrow(tiling, dim % tiling.dim(), index % tiling.shape[dim], 1).squeeze(dim)


def _same(tiling: Tiling) -> Tiling:
    return Tiling(tiling.shape, tiling.dtype, tiling.pieces)


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.alias.default, aten.clone.default, aten.detach.default), _same),
    **dict.fromkeys((aten.view.default, torch_internals.UNTRACKED_VIEW), _reshape),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    **dict.fromkeys((aten.transpose.int, aten.t.default), _transpose),
    **{op: _like(op) for op in (aten.squeeze.default, aten.squeeze.dim, aten.unsqueeze.default)},
    aten.permute.default: _permute,
    aten.cat.default: _cat,
    aten.stack.default: lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: lambda t, dim=0: [_select(t, dim, index) for index in range(t.shape[dim])],
}

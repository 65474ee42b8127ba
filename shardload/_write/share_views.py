"""A rank's share of a slice, permutation, reshape or concatenation. No element is copied."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from shardload._types.geometry import Box, Shape
from shardload._write.shares import Share

_Block = tuple[Shape, torch.Tensor]  # by its origin


def _blocks(share: Share) -> list[_Block]:
    return [(box.origin, tensor) for box, tensor in share.blocks]


def _with(share: Share, shape: Sequence[int], blocks: Iterable[_Block]) -> Share:
    boxed = [(Box(origin, tuple(tensor.shape)), tensor) for origin, tensor in blocks]
    return replace(share, shape=tuple(shape), blocks=boxed)


def _put(values: Shape, dim: int, *new: int, count: int = 1) -> Shape:
    return (*values[:dim], *new, *values[dim + count :])


def narrowed(share: Share, dim: int, start: int, size: int) -> Share:
    blocks = []
    for origin, tensor in _blocks(share):
        low, high = max(start, origin[dim]), min(start + size, origin[dim] + tensor.shape[dim])
        if low < high:
            part = tensor.narrow(dim, low - origin[dim], high - low)
            blocks.append((_put(origin, dim, low - start), part))
    return _with(share, _put(share.shape, dim, size), blocks)


def permuted(share: Share, dims: list[int]) -> Share:
    blocks = ((tuple(at[d] for d in dims), tensor.permute(dims)) for at, tensor in _blocks(share))
    return _with(share, [share.shape[d] for d in dims], blocks)


def concatenated(shares: Sequence[Share], dim: int) -> Share:
    """They must have one dtype, and the same ranks as replicas."""
    blocks, start = [], 0
    for share in shares:
        blocks += [(_put(at, dim, at[dim] + start), tensor) for at, tensor in _blocks(share)]
        start += share.shape[dim]
    return _with(shares[0], _put(shares[0].shape, dim, start), blocks)


def reshaped(share: Share, shape: Shape) -> Share:
    """A block that is no box of the new shape, or no view in it, becomes several."""
    if share.shape == shape or not share.blocks:
        return _with(share, shape, _blocks(share))
    kept = [d for d, size in enumerate(share.shape) if size != 1]
    sizes = tuple(share.shape[d] for d in kept)
    blocks = [
        (tuple(at[d] for d in kept), tensor.view([tensor.shape[d] for d in kept]))
        for at, tensor in _blocks(share)
    ]
    for dim, size in enumerate(shape):
        if size == 1:
            blocks = [(_put(at, dim, 0, count=0), tensor.unsqueeze(dim)) for at, tensor in blocks]
            sizes = _put(sizes, dim, 1, count=0)
            continue
        while sizes[dim] % size:
            blocks = [new for old in blocks for new in _flattened(*old, dim, sizes[dim + 1])]
            sizes = _put(sizes, dim, sizes[dim] * sizes[dim + 1], count=2)
        if (inner := sizes[dim] // size) > 1:
            blocks = [new for old in blocks for new in _unflattened(*old, dim, inner)]
            sizes = _put(sizes, dim, size, inner)
    return _with(share, shape, blocks)


def _flattened(origin: Shape, tensor: torch.Tensor, dim: int, inner: int) -> Iterator[_Block]:
    """`dim` and the next, whose whole size is `inner`, as one."""
    is_run = tensor.shape[dim + 1] == inner and tensor.stride(dim) == tensor.stride(dim + 1) * inner
    for row, run in enumerate([tensor.flatten(dim, dim + 1)] if is_run else tensor.unbind(dim)):
        yield _put(origin, dim, (origin[dim] + row) * inner + origin[dim + 1], count=2), run


def _unflattened(origin: Shape, tensor: torch.Tensor, dim: int, inner: int) -> Iterator[_Block]:
    """The end of a row, whole rows, and the start of one."""
    start, stop = origin[dim], origin[dim] + tensor.shape[dim]
    cuts = [at for at in (start + -start % inner, stop - stop % inner) if start < at < stop]
    for low, high in itertools.pairwise(sorted({start, *cuts, stop})):
        part = tensor.narrow(dim, low - start, high - low)
        rows = part.unflatten(dim, (-1, min(high - low, inner)))
        yield _put(origin, dim, *divmod(low, inner)), rows

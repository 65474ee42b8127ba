"""Sparse and nested tensors keep positions in their data. Torch trusts them; we do not."""

import torch

from shardload._base import torch_internals

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def stays_in_bounds(tensor: torch.Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.is_nested:
        sizes, strides, offsets = (t.double() for t in torch_internals.nested_layout(tensor))
        if sizes.dim() < 2:
            return True
        last = offsets + ((sizes - 1) * strides).sum(1)
        room = tensor.untyped_storage().nbytes() // tensor.element_size()
        positive = all(_within(t, float("inf")) for t in (sizes, strides, offsets))
        return positive and _within(last[sizes.prod(1) > 0], room)
    if tensor.layout == torch.sparse_coo:
        indices = torch_internals.coo_indices(tensor)
        return all(_within(row, size) for row, size in zip(indices, tensor.shape, strict=False))
    by_row = tensor.layout in _BY_ROW
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    indices = tensor.col_indices() if by_row else tensor.row_indices()
    batch, values = starts.dim() - 1, tensor.values()
    block = values.shape[batch + 1 : batch + 3] if tensor.layout in _BLOCKED else (1, 1)
    rows, columns = (n // b for n, b in zip(tensor.shape[batch : batch + 2], block, strict=True))
    lines, width = (rows, columns) if by_row else (columns, rows)
    return (
        starts.shape[-1] == lines + 1
        and indices.shape == values.shape[: batch + 1]
        and _within(starts, indices.shape[-1] + 1)
        and _within(starts.diff(), float("inf"))
        and _within(indices, width)
    )


def _within(positions: torch.Tensor, stop: float) -> bool:
    return not positions.numel() or (positions.min().item() >= 0 and positions.max().item() < stop)

"""Turns the inert tree into the saved object. The only place where a pickle's calls are made."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import ShardloadError, UnsupportedFormatError, damaged
from shardload._base.pausing import gc_paused
from shardload._base.text import printable
from shardload._rebuild.resolver import Resolver
from shardload._types import tree
from shardload._types.recursion import Recursive, evaluate
from shardload._types.tree import Call, Dense, Global, Tiled, View
from shardload._types.work import Slot

_UNBUILT = object()
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


class Builder:
    """Shared nodes give shared objects, across calls to `build` too."""

    def __init__(
        self,
        resolver: Resolver,
        slots: Mapping[Dense, Slot],
        targets: Sequence[torch.Tensor] | Mapping[int, torch.Tensor],
        map_location: Any,
    ) -> None:
        self._resolver, self._slots, self._targets = resolver, slots, targets
        self._map_location = map_location
        self._made: dict[int, Any] = {}
        self._roots: list[Any] = []  # keeps the ids in `_made` from being reused
        self._handed_out: set[int] = set()

    def substitute(self, node: Any, value: Any) -> None:
        self._roots.append(node)
        self._made[id(node)] = value

    @gc_paused()
    def build(self, node: Any) -> Any:
        self._roots.append(node)
        try:
            with torch_internals.rebuilding_on(self._map_location):
                return evaluate(self._build_all([node]))[0]
        except ShardloadError:
            raise
        except Exception as error:
            cause = printable(f"{type(error).__name__}: {error}"[:300])
            raise UnsupportedFormatError(
                f"{self._resolver.name}: an object cannot be rebuilt ({cause}). If torch.load "
                "fails too, the file is damaged, or needs the library versions that saved it."
            ) from error

    def _at_once(self, node: Any) -> Any:
        """A leaf, or a branch that was built before; otherwise `_UNBUILT`."""
        kind = type(node)
        if kind in tree.BRANCHES:
            return () if kind is tuple and not node else self._made.get(id(node), _UNBUILT)
        if kind is View or kind is Tiled:
            if (key := id(node)) not in self._made:
                self._made[key] = self._tensor(node)
            return self._made[key]
        return self._resolver.find(node) if kind is Global else node

    def _build_all(self, nodes: Iterable[Any]) -> Recursive[list[Any]]:
        built = []
        for node in nodes:
            value = self._at_once(node)
            built.append((yield self._branch(node)) if value is _UNBUILT else value)
        return built

    def _branch(self, node: Any) -> Recursive[Any]:
        made, key, kind = self._made, id(node), type(node)
        if kind is Call:
            yield from self._call(node)
        elif kind is dict:
            yield from self._set_items(made.setdefault(key, {}), node)
        elif kind is list:
            made.setdefault(key, []).extend((yield from self._build_all(node)))
        else:  # a cycle may have built it meanwhile
            made.setdefault(key, kind((yield from self._build_all(node))))
        return made[key]

    def _set_items(self, target: Any, items: dict[Any, Any]) -> Recursive[None]:
        at_once = self._at_once
        for key, node in items.items():
            if type(key) is not str:
                [key] = yield from self._build_all([key])
            value = at_once(node)
            target[key] = (yield self._branch(node)) if value is _UNBUILT else value

    def _tensor(self, node: Dense) -> Any:
        index, dtype, (offset, shape, stride), bits = self._slots[node]
        tensor = self._targets[index]
        if isinstance(node, View) and node.is_storage:
            storage, size = tensor.untyped_storage(), dtype.itemsize
            if shape[0] * size != storage.nbytes():
                storage = storage[offset * size : (offset + shape[0]) * size]
            return torch_internals.typed_storage(storage, dtype)
        is_target = (dtype, 0, shape, stride) == (
            tensor.dtype,
            offset,
            tensor.shape,
            tensor.stride(),
        )
        if is_target and not bits and index not in self._handed_out:
            self._handed_out.add(index)
        else:
            blank = torch.empty(0, dtype=dtype, device=tensor.device)
            tensor = blank.set_(tensor.untyped_storage(), offset, shape, stride)
            if bits:
                torch_internals.set_view_bits(tensor, bits)
        if isinstance(node, View) and node.requires_grad:
            tensor.requires_grad_()
        return tensor

    def _call(self, call: Call) -> Recursive[None]:
        func, *args = yield from self._build_all((call.func, *call.args))
        keywords: dict[str, Any] = {}
        if call.kwargs:
            yield from self._set_items(keywords, call.kwargs)
        if id(call) in self._made:
            return
        made: Any
        if call.func == tree.SUBCLASS:
            made = torch_internals.as_saved_subclass(*args)
        else:
            made = func.__new__(func, *args, **keywords) if call.is_new else func(*args)
        self._made[id(call)] = made
        if call.path in (tree.SPARSE, tree.NESTED) and not _stays_in_bounds(made):
            raise damaged(self._resolver.name, "a sparse or nested tensor points outside itself")
        if call.elements:
            elements = yield from self._build_all(call.elements)
            if hasattr(made, "extend"):
                made.extend(elements)
            else:
                for element in elements:
                    made.append(element)
        if call.items:
            yield from self._set_items(made, call.items)
        for state in call.states:
            self._resolver.require_state_allowed(made)
            _set_state(made, *(yield from self._build_all([state])))
        if call.after:
            yield from self._build_all(call.after)


def _set_state(instance: Any, state: Any) -> None:
    """Pickle's BUILD."""
    if setter := getattr(instance, "__setstate__", None):
        setter(state)
        return
    fields, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if fields:
        instance.__dict__.update(fields)
    for name, value in (slots or {}).items():
        setattr(instance, name, value)


def _stays_in_bounds(tensor: torch.Tensor) -> bool:
    """Sparse and nested tensors keep positions in their data. Torch trusts them; we do not."""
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

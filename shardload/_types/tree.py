"""The saved object as an inert tree: builtin containers and scalars, plus the nodes below.

Nothing here can run. Nodes compare by identity, so shared objects stay shared.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardload._types.geometry import Box, Region, Shape

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name."""

    module: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(slots=True, eq=False)
class View:
    """A dense tensor over one record or, with `is_storage`, a bare storage."""

    record: int
    dtype: torch.dtype
    offset: int  # in elements
    shape: Shape
    stride: Shape
    requires_grad: bool = False
    bits: dict[str, bool] | None = None  # torch's lazy "conj" and "neg"
    is_storage: bool = False
    scaling: Scaling | None = None  # only in a `Tiled`, whose dtype is that of the products

    @property
    def region(self) -> Region:
        return Region(self.offset, self.shape, self.stride)


class Scaling(NamedTuple):
    """What a view's FP8 codes are to be multiplied by. It holds for any part of that view too."""

    scales: Dense
    shape: Shape  # of the tensor of codes
    block: Shape  # how many of them share a scale, along each dimension
    origin: Shape  # in that tensor, of the piece that was saved at `region`
    region: Region
    unused: tuple[Dense, ...]  # scales of activations, which a store's checksum covers too


class Piece(NamedTuple):
    box: Box
    view: View


@dataclass(slots=True, eq=False)
class Tiled:
    """A dense tensor stored as pieces that tile it, as a Distributed Checkpoint does.

    A piece may be stored in another dtype, and may share its record with other tensors' pieces.
    """

    dtype: torch.dtype
    shape: Shape
    pieces: tuple[Piece, ...]


@dataclass(slots=True, eq=False)
class Call:
    """An object that a pickle makes by calling `func`, and then fills."""

    func: Any
    args: tuple[Any, ...]
    is_new: bool = False  # made by func.__new__
    kwargs: dict[str, Any] | None = None
    items: dict[Any, Any] | None = None
    elements: list[Any] | None = None
    states: list[Any] = field(default_factory=list)
    after: list[Call] = field(default_factory=list)  # called for their effect on this object

    @property
    def path(self) -> str:
        return self.func.path if type(self.func) is Global else ""


Dense = View | Tiled
BRANCHES = frozenset({dict, list, tuple, set, frozenset, Call})

ORDERED_DICT = Global("collections", "OrderedDict")
# The parser rewrites this call's arguments to (tensor, subclass, state).
SUBCLASS = Global("torch._tensor", "_rebuild_from_type_v2")
QUANTIZED = "torch._utils._rebuild_qtensor"
SPARSE = "torch._utils._rebuild_sparse_tensor"
NESTED = "torch._utils._rebuild_nested_tensor"
WRAPPER = "torch._utils._rebuild_wrapper_subclass"
META = "torch._utils._rebuild_meta_tensor_no_storage"


def children(node: Any) -> Iterable[Any]:
    """Everything that a branch refers to."""
    if type(node) is dict:
        return [*node, *node.values()]
    if type(node) is Call:
        return [*own_parts(node), *children(node.items or {})]
    return node


def own_parts(call: Call) -> list[Any]:
    """What a call refers to besides its items."""
    keywords = (call.kwargs or {}).values()
    return [call.func, *call.args, *keywords, *(call.elements or ()), *call.states, *call.after]


def mapping_of(node: Any) -> dict[Any, Any] | None:
    """The items of a dict or of a dict subclass."""
    if type(node) is Call:
        return node.items
    return node if type(node) is dict else None


def dense_in(node: Any, *, skip: Iterable[str] = ()) -> list[Dense]:
    """Each dense tensor under `node`, once, leaving out those inside the calls in `skip`."""
    found: list[Dense] = []
    seen: set[int] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        kind = type(node)
        if id(node) in seen:
            continue
        seen.add(id(node))
        if kind is View or kind is Tiled:
            found.append(node)
        elif kind in BRANCHES and not (kind is Call and node.path in skip):
            pending += children(node)
    return found


def nodes_in(root: Any) -> Iterator[Any]:
    """`root` and all that is under it, each branch once."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if type(node) in BRANCHES:
            if id(node) in seen:
                continue
            seen.add(id(node))
            pending += children(node)
        yield node


def inner_first(root: Any) -> list[Any]:
    """The branches of a tree, each after those that it holds."""
    found: list[Any] = []
    seen: set[int] = set()
    pending = [(root, False)]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            found.append(node)
        elif type(node) in BRANCHES and id(node) not in seen:
            seen.add(id(node))
            pending += [(node, True), *((child, False) for child in children(node))]
    return found


def pieces_of(dense: Dense) -> tuple[Piece, ...]:
    return dense.pieces if isinstance(dense, Tiled) else (Piece(Box.whole(dense.shape), dense),)

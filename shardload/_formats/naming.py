"""Finds the tensors in a tree, names and describes them, and bounds the tree's depth and size."""

from collections.abc import Iterable
from typing import Any

import torch

from shardload._base.config import Config
from shardload._base.errors import past_limit
from shardload._base.pausing import gc_paused
from shardload._formats.pickles.tensors import is_shape, named_dtype, parsing
from shardload._types import tree
from shardload._types.geometry import Shape
from shardload._types.manifest import Path, TensorInfo
from shardload._types.recursion import Recursive, evaluate
from shardload._types.tree import BRANCHES, Call, Tiled, View

_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_TENSOR_TYPE = tree.Global("torch", "Tensor")
_JAGGED = "torch.nested._internal.nested_tensor._rebuild_njt"
_FROM_DEVICE = "torch._utils._rebuild_device_tensor_from_cpu_tensor"


@gc_paused()
def name_tensors(name: str, root: Any, config: Config) -> dict[str, TensorInfo]:
    walk = _Walk(name, config)
    if evaluate(walk.survey(root, 1)).holds_tensors:
        with parsing(name, "its description of a tensor"):
            evaluate(walk.visit(root, (), ""))
    return walk.tensors


class _Summary:
    __slots__ = ("height", "holds_tensors", "size")

    def __init__(self, holds_tensors: bool) -> None:
        self.holds_tensors, self.height, self.size = holds_tensors, 0, 1


_TENSOR, _SCALAR = _Summary(True), _Summary(False)


class _Walk:
    def __init__(self, name: str, config: Config) -> None:
        self._name, self._config = name, config
        self._summaries: dict[int, _Summary] = {}
        self._open: set[int] = set()
        self._repeats: dict[str, int] = {}
        self._name_bytes = 0
        self.tensors: dict[str, TensorInfo] = {}

    def _too_deep(self) -> Exception:
        limit = self._config.max_nesting
        return past_limit(self._name, "its objects nest too deeply", "max_nesting", limit)

    def _too_large(self, what: str) -> Exception:
        return past_limit(self._name, what, "max_pickle_bytes", self._config.max_pickle_bytes)

    def survey(self, node: Any, depth: int) -> Recursive[_Summary]:
        kind = type(node)
        if kind not in BRANCHES:
            return _TENSOR if kind is View or kind is Tiled else _SCALAR
        if (summary := self._summaries.get(id(node))) is None:
            if depth > self._config.max_nesting:
                raise self._too_deep()
            summary = self._summaries[id(node)] = _Summary(kind is Call and node.path == tree.META)
            # Written to the summary at the end, so that a cycle back to this node adds nothing.
            height, size = 0, 1
            for child in tree.children(node):
                if type(child) in BRANCHES and not child:
                    height, size = max(height, 1), size + 1
                elif type(child) in BRANCHES:
                    below = yield self.survey(child, depth + 1)
                    summary.holds_tensors |= below.holds_tensors
                    height, size = max(height, below.height), size + below.size
                elif type(child) is View or type(child) is Tiled:
                    summary.holds_tensors = True
                    size += 1
                else:  # a call may copy a string each time that it is given it
                    size += len(child) if kind is Call and type(child) in (str, bytes) else 1
            summary.height, summary.size = height + 1, size
            if size > self._config.max_pickle_bytes:
                raise self._too_large("it repeats its objects so often that it is too large")
        if depth + summary.height - 1 > self._config.max_nesting:
            raise self._too_deep()
        return summary

    def _holds_tensors(self, node: Any) -> bool:
        if type(node) is View or type(node) is Tiled:
            return True
        return self._summaries.get(id(node), _SCALAR).holds_tensors

    def _members(self, node: Any) -> Iterable[tuple[Any, Any]] | None:
        """The keys and values of a container whose tensors can be taken out one by one."""
        if type(node) in (list, tuple):
            return enumerate(node)
        items = tree.mapping_of(node)
        if items is None or any(self._holds_tensors(k) for k in items if type(k) is not str):
            return None
        if type(node) is Call and any(map(self._holds_tensors, tree.own_parts(node))):
            return None
        return items.items()

    def visit(self, node: Any, path: Path, name: str) -> Recursive[None]:
        if (members := self._members(node)) is None:
            self._add(node, path, name)
        elif id(node) not in self._open:
            self._open.add(id(node))
            prefix = f"{name}." if path else ""
            for key, child in members:
                if type(child) is View or self._holds_tensors(child):
                    label = key if type(key) is str else _label(key)
                    if type(child) is View:
                        self._add(child, (*path, key), prefix + label)
                    else:
                        yield self.visit(child, (*path, key), prefix + label)
            self._open.remove(id(node))

    def _add(self, node: Any, path: Path, name: str) -> None:
        if len(self.tensors) >= self._config.max_tensors:
            limit = self._config.max_tensors
            raise past_limit(self._name, "it holds too many tensors", "max_tensors", limit)
        self._name_bytes += len(name)
        if self._name_bytes > self._config.max_pickle_bytes:
            raise self._too_large("its tensors' names are too long")
        plain = name
        while name in self.tensors:  # {"a.b": x} and {"a": {"b": y}} are both "a.b"
            self._repeats[plain] = self._repeats.get(plain, 1) + 1
            name = f"{plain}#{self._repeats[plain]}"
        parts = (node,) if type(node) is View else tuple(tree.dense_in(node))
        kind, shape, dtype = _describe(node)
        if kind == "dense" and len(parts) > 1:
            kind = "subclass"  # it carries other tensors as attributes
        self.tensors[name] = TensorInfo(name, path, node, kind, shape, dtype, parts)


def _label(key: Any, depth: int = 128) -> str:
    if type(key) is tuple:
        return f"({', '.join(_label(part, depth - 1) for part in key)})" if depth else "(...)"
    if type(key) is Call:
        return f"<{key.path}>"
    if type(key) is bytes:  # keys of Python 2, read with encoding="bytes"
        return key[:1000].decode(errors="backslashreplace")
    return "<set>" if type(key) is frozenset else str(key)[:1000]


def plain_shape(node: Any) -> Shape:
    """A shape from a tuple, or from a pickled `torch.Size`."""
    shape = node.args[0] if type(node) is Call and node.path == "torch.Size" else node
    if not is_shape(shape):
        raise ValueError("it has a bad shape")
    return shape


def plain_view(node: Any) -> View | None:
    """The view of a dense tensor or Parameter, without the attributes that were set on it."""
    for _ in range(2):
        is_tensor = (
            type(node) is Call and node.func == tree.SUBCLASS and node.args[1] == _TENSOR_TYPE
        )
        if is_tensor or (type(node) is Call and node.path in _PARAMETERS and node.args):
            node = node.args[0]
    return node if type(node) is View and not node.is_storage else None


def _describe(node: Any, depth: int = 128) -> tuple[str, Shape, torch.dtype | None]:
    if not depth:
        raise ValueError("a tensor is wrapped without end")
    if type(node) is View or type(node) is Tiled:
        is_storage = type(node) is View and node.is_storage
        return "storage" if is_storage else "dense", node.shape, node.dtype
    path, args = (node.path, node.args) if type(node) is Call else ("", ())
    if path in _PARAMETERS or path == tree.SUBCLASS.path:
        return _describe(args[0], depth - 1)
    if path == _FROM_DEVICE:
        return "subclass", _describe(args[0], depth - 1)[1], named_dtype(args[1])
    if path == tree.QUANTIZED:
        return "quantized", args[2], args[0].dtype
    if path == tree.SPARSE:
        at = 1 if args[0].args == ("torch.sparse_coo",) else 2
        return "sparse", plain_shape(args[1][at + 1]), _describe(args[1][at], depth - 1)[2]
    if path == tree.WRAPPER:
        return "subclass", plain_shape(args[2]), named_dtype(args[1])
    if path == tree.META:
        return "meta", plain_shape(args[1]), named_dtype(args[0])
    if path == tree.NESTED:
        return "nested", (), _describe(args[0], depth - 1)[2]
    return "nested" if path == _JAGGED else "object", (), None

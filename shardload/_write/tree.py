"""Names what is in a saved object, so that ranks can compare it and join their dicts."""

import io
import pickle
from collections import OrderedDict, defaultdict
from hashlib import blake2b
from typing import Any

import torch

from shardload._model.layout import is_dtensor, is_strided
from shardload._write.contents import Leaf, form_of

Path = tuple[Any, ...]

_SCALARS = {str, int, float, bool, bytes, type(None)}
# These pickle a dict's items as items, so that more can be added.
_DICT_REDUCERS = object.__reduce__, OrderedDict.__reduce__, defaultdict.__reduce__


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "the object"


def is_container(value: object) -> bool:
    """Whether it may be gone into. Other objects are saved whole, with the tensors in them."""
    kind = type(value)
    if not isinstance(value, dict):
        return kind in (list, tuple)
    is_usual = kind.__reduce__ in _DICT_REDUCERS and kind.__reduce_ex__ is object.__reduce_ex__
    return is_usual and all(map(_is_name, value))


def _is_name(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_name, key))
    return type(key) in _SCALARS and type(key) is not bytes  # which are pickled as a call


def walk(obj: object) -> list[tuple[Path, Any, bool]]:
    """Each node with its path and whether it was gone into, parents first, in pickle's order.

    A list without tensors is one value.
    """
    nodes: list[tuple[Path, Any, bool]] = []
    above: set[int] = set()

    def visit(path: Path, value: Any) -> bool:
        at, is_dict = len(nodes), isinstance(value, dict)
        is_entered = is_container(value) and id(value) not in above
        if is_entered and not is_dict and _SCALARS.issuperset(map(type, value)):
            is_entered = False
        nodes.append((path, value, is_entered))
        if not is_entered:
            return isinstance(value, torch.Tensor)
        above.add(id(value))
        has_tensors = False
        for key, child in value.items() if is_dict else enumerate(value):
            has_tensors |= visit((*path, key), child)
        above.remove(id(value))
        if not (is_dict or has_tensors):
            nodes[at:] = [(path, value, False)]
        return has_tensors

    visit((), obj)
    return nodes


def leaf_of(value: Any, is_entered: bool, entered: set[int]) -> Leaf:
    """`entered` has the ids of the containers that have names of their own."""
    if is_entered:
        return Leaf("a dict" if isinstance(value, dict) else f"a list of {len(value)} with tensors")
    if isinstance(value, torch.Tensor):
        return _tensor_leaf(value)
    digest = _Digest(entered)
    if type(value) in _SCALARS:
        digest.persistent_id(value)
    else:
        digest.dump(value)
    if digest.has_dtensors:  # they are told apart by their order alone
        kind, found = type(value).__name__, digest.hash.hexdigest()
        return Leaf(f"a {kind} with DTensors and other contents ({found})", digest.views.digest())
    return Leaf("a value", digest.hash.digest() + digest.views.digest())


def _tensor_leaf(tensor: torch.Tensor) -> Leaf:
    if tensor.is_nested:
        return Leaf("a nested tensor")
    if torch.nn.parameter.is_lazy(tensor):
        return Leaf("an uninitialized tensor")
    has_place = not is_dtensor(tensor) and is_strided(tensor) and not tensor.is_meta
    place = (tensor.storage_offset(), tensor.stride()) if has_place and tensor.numel() else None
    return Leaf(form_of(tensor.shape, tensor.dtype), place)


class _Digest(pickle.Pickler):
    """Of all that pickle would write but tensors' values, however strings and sets are kept."""

    def __init__(self, entered: set[int]) -> None:
        super().__init__(io.BytesIO(), 4)
        self.hash, self.has_dtensors, self._entered = blake2b(digest_size=8), False, entered
        self.views = blake2b(digest_size=8)  # how the tensors lie in their storages

    def persistent_id(self, obj: Any) -> int | None:
        kind, is_whole = type(obj), True
        if kind is bytes:
            self.hash.update(obj)
        elif kind in _SCALARS:
            self.hash.update((hex(obj) if kind is int else ascii(obj)).encode() + b",")
        elif kind in (set, frozenset) and _SCALARS.issuperset(map(type, obj)):
            self.hash.update(ascii(sorted(map(ascii, obj))).encode())
        else:
            self.hash.update(kind.__name__.encode())
            self.has_dtensors |= is_dtensor(obj)
            if isinstance(obj, torch.Tensor):
                self.views.update(repr(_tensor_leaf(obj)).encode())
            is_tensor = isinstance(obj, torch.Tensor) or torch.is_storage(obj)
            is_whole = is_tensor or id(obj) in self._entered
        return 0 if is_whole else None

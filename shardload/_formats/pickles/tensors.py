"""What torch's pickles mean: storages, and views of them, each checked against its bounds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardload._base import torch_internals
from shardload._base.errors import ShardloadError, UnsupportedFormatError, damaged
from shardload._base.text import printable, quoted
from shardload._formats.pickles.machine import Contradiction, Machine
from shardload._types.tree import QUANTIZED, SUBCLASS, Global, View

_MOST_DIMS = 64
# What code raises on meeting a value that it did not expect. A store raises none of these.
_FAILURES = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError)
_LARGEST = 2**63 - 1
_PACKED = {torch.quint4x2: 2, torch.quint2x4: 4}  # elements in a byte
# Where each function takes its dtype and its conj and neg bits.
_REBUILDS = {
    Global("torch._utils", "_rebuild_tensor"): (None, None),
    Global("torch._utils", "_rebuild_tensor_v2"): (None, 6),
    Global("torch._utils", "_rebuild_tensor_v3"): (6, 7),
}


class Storage(NamedTuple):
    record: int
    nbytes: int
    dtype: torch.dtype
    location: str


@dataclass(slots=True)
class _CheckedStrides:
    """A checked shape and stride."""

    elements_spanned: int
    keep: tuple[Any, ...]  # holds the tuples, so that their ids stay theirs


@contextmanager
def parsing(
    name: str,
    what: str,
    *,
    is_checked: bool = False,
    unless_checked: type[ShardloadError] = UnsupportedFormatError,
) -> Iterator[None]:
    """Name the file in any failure to interpret it. Only a `Contradiction` proves damage.

    `is_checked` says that the bytes passed a checksum. Otherwise the error gives both causes, and
    `unless_checked` is the likelier: bytes that are not even a pickle are mostly damaged.
    """
    try:
        yield
    except Contradiction as error:
        raise damaged(name, f"{what} contradicts itself ({_cause(error)})") from None
    except UnicodeDecodeError as error:
        raise UnsupportedFormatError(
            f"{name}: {what} has text that is not {error.encoding}. "
            f"{'It' if is_checked else 'It is damaged or it'} needs another encoding: "
            "if Python 2 wrote it, pass encoding='latin1'."
        ) from None
    except _FAILURES as error:
        failure = f"{name}: {what} cannot be interpreted ({_cause(error)})."
        advice = "open it with the library that wrote it, and save a plain state dict."
        if is_checked:
            raise UnsupportedFormatError(
                f"{failure} It matches its checksum, so it is in a form that shardload does not "
                f"know: {advice}"
            ) from None
        raise unless_checked(
            f"{failure} Either it is damaged, or it is in a form that shardload does not know. "
            f"Copy it again from its origin; if that does not help, {advice}"
        ) from None


def _cause(error: Exception) -> str:
    text = printable(str(error)[:300])
    return f"it lacks {text}" if type(error) is KeyError else text


def named_dtype(node: Any) -> torch.dtype:
    found = vars(torch).get(node.name) if type(node) is Global and node.module == "torch" else None
    if not isinstance(found, torch.dtype):
        raise ValueError("it has a tensor of an unknown dtype")
    return found


def is_shape(node: Any) -> bool:
    return (
        type(node) is tuple
        and len(node) <= _MOST_DIMS
        and all(type(n) is int and 0 <= n <= _LARGEST for n in node)
        and math.prod(n or 1 for n in node) <= _LARGEST
    )


class TensorMachine(Machine):
    """Numbers the storages that it meets from `first_record` on."""

    def __init__(self, encoding: str, errors: str, first_record: int) -> None:
        super().__init__(encoding, errors)
        self._first_record = first_record
        self.storages: dict[str, Storage] = {}
        self.views: list[View] = []
        self._dtypes: dict[Global, torch.dtype] = {}
        self._layouts: dict[tuple[int, int], _CheckedStrides] = {}

    def persistent(self, key: Any) -> Any:
        if type(key) is not tuple:
            raise ValueError("it has a persistent id that is not a tuple")
        if self._encoding == "bytes":
            key = tuple(x.decode("ascii") if type(x) is bytes else x for x in key[:6])
        if key[0] == "module":  # the legacy format stored each class's source code beside it
            return key[1]
        tag, kind, name, location, numel, *part = key
        if not (
            tag == "storage"
            and type(kind) is Global
            and type(name) is type(location) is str
            and type(numel) is int
            and numel >= 0
        ):
            raise ValueError("it has a persistent id that is not a storage")
        dtype = self._dtypes.get(kind) or self._storage_dtype(kind)
        nbytes = numel * dtype.itemsize
        if (storage := self.storages.get(name)) is None:
            record = self._first_record + len(self.storages)
            storage = self.storages[name] = Storage(record, nbytes, dtype, location)
        elif storage.nbytes != nbytes:
            raise Contradiction(f"it gives storage {quoted(name)} two sizes")
        offset = 0
        if part and part[0] is not None:  # before torch 1.0, a storage could be a slice
            _, offset, size = part[0]
            if not is_shape((offset, size)) or offset + size > numel:
                raise Contradiction(f"a slice reaches outside storage {quoted(name)}")
            numel = size
        return View(storage.record, dtype, offset, (numel,), (1,), False, None, True)

    def another_like(self, model: tuple[str, View], key: str) -> View | None:
        if key in self.storages:
            return None
        like, record = model[1], self._first_record + len(self.storages)
        self.storages[key] = Storage(record, *self.storages[model[0]][1:])
        view = View(record, like.dtype, like.offset, like.shape, like.stride, like.requires_grad)
        self.views.append(view)
        return view

    def _storage_dtype(self, kind: Global) -> torch.dtype:
        known = torch_internals.default_globals().get(f"torch.{kind.name}")
        if kind.name in ("UntypedStorage", "_UntypedStorage"):
            self._dtypes[kind] = torch.uint8
        elif isinstance(known, torch.serialization.StorageType):
            self._dtypes[kind] = known.dtype
        else:
            raise ValueError(f"it has the unknown storage type {quoted(kind.path)}")
        return self._dtypes[kind]

    def reduce(self, func: Any, args: tuple[Any, ...]) -> Any:
        if type(func) is not Global:
            return super().reduce(func, args)
        if positions := _REBUILDS.get(func):
            return self._view(args, *positions)
        if func == SUBCLASS:
            inner, kind, inner_args, state = args
            if inner == SUBCLASS or type(inner_args) is not tuple:
                raise ValueError("it has a malformed tensor subclass")
            args = self.reduce(inner, inner_args), kind, state
        elif func.path == QUANTIZED:
            storage, offset, shape, stride = args[:4]
            room = storage.shape[0] * _PACKED.get(storage.dtype, 1)
            # torch allocates the whole shape first, so it must be backed by the storage too.
            if max(self._reach(storage, offset, shape, stride), math.prod(shape)) > room:
                raise Contradiction("a quantized tensor reaches outside its storage")
        return super().reduce(func, args)

    def _view(self, args: tuple[Any, ...], dtype_at: int | None, bits_at: int | None) -> View:
        storage, offset, shape, stride = args[:4]
        reach = self._reach(storage, offset, shape, stride)
        dtype = storage.dtype if dtype_at is None else named_dtype(args[dtype_at])
        if reach * dtype.itemsize > storage.shape[0] * storage.dtype.itemsize:
            raise Contradiction(f"a tensor of shape {shape} reaches outside its storage")
        if storage.offset and dtype != storage.dtype:
            raise ValueError("a tensor's dtype differs from that of its storage slice")
        bits = args[bits_at] if bits_at is not None and len(args) > bits_at else None
        if bits is not None:
            if type(bits) is not dict or not set(bits) <= {"conj", "neg"}:
                raise ValueError("a tensor has unknown flags")
            bits = dict.fromkeys(bits, True) or None  # torch looks at the keys alone
        requires_grad = len(args) > 4 and args[4] is True
        offset += storage.offset
        view = View(storage.record, dtype, offset, shape, stride, requires_grad, bits)
        self.views.append(view)
        return view

    def _reach(self, storage: Any, offset: Any, shape: Any, stride: Any) -> int:
        """One past the last element of a view; 0 if it is empty."""
        if type(storage) is not View or not storage.is_storage:
            raise ValueError("a tensor has no storage")
        if type(offset) is not int or not 0 <= offset <= _LARGEST >> 5:
            raise Contradiction("a tensor has a bad offset")
        # The shortcut hands over the same tuples for equal layouts, so most are checked once.
        if (layout := self._layouts.get((id(shape), id(stride)))) is None:
            if not (is_shape(shape) and _is_stride(stride, len(shape))):
                raise Contradiction("a tensor has a bad shape or stride")
            last = sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
            layout = _CheckedStrides(0 if 0 in shape else last + 1, (shape, stride))
            self._layouts[id(shape), id(stride)] = layout
        return layout.elements_spanned and offset + layout.elements_spanned


def _is_stride(node: Any, ndim: int) -> bool:
    return type(node) is tuple and len(node) == ndim and all(is_shape((n,)) for n in node)

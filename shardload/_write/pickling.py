"""Pickles as `torch.save` does, by torch's own reducers, with records in place of storages."""

import copyreg
import functools
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from shardload._base import torch_internals
from shardload._formats.torch.zip_writer import PROTOCOL, Stored, reference
from shardload._types.file_layout import Key
from shardload._types.geometry import contiguous_stride


class Pickled(NamedTuple):
    data: bytes
    storages: list[Stored]  # in the order of torch's keys


class Call:
    """What a pickle would build, kept as the call that builds it, and pickled as that again."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.appended: list[Any] = []

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # pickle holds it against the class that `__newobj__` gets
        return self.arguments[0] if self.function is _NEW_OBJECT else Call

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, values: Sequence[object]) -> None:
        self.appended += values

    def append(self, value: object) -> None:
        self.appended.append(value)

    def __reduce_ex__(self, protocol: object) -> Any:
        parts = self.state, iter(self.appended), iter(self.items.items())
        return self.function, self.arguments, *parts


_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


def whole_tensor(like: torch.Tensor, key: Key) -> tuple[Any, tuple[Any, ...]]:
    """How torch pickles a contiguous CPU tensor of that shape and dtype, over a record."""
    is_parameter, shape = isinstance(like, torch.nn.Parameter), tuple(like.shape)
    function, storage_dtype, rest = _when_empty(like.dtype, like.requires_grad and not is_parameter)
    stored = Stored(key, math.prod(shape) * like.dtype.itemsize, storage_dtype, "cpu")
    own: Any = (OrderedDict() if isinstance(value, dict) else value for value in rest)  # its hooks
    arguments = stored, 0, shape, contiguous_stride(shape), *own
    if is_parameter:
        return torch_internals.as_saved_parameter(Call(function, arguments), like.requires_grad)
    return function, arguments


@functools.cache
def _when_empty(dtype: torch.dtype, requires_grad: bool) -> tuple[Any, torch.dtype | None, Any]:
    """Torch's function, its storage's dtype, and its arguments after the strides."""
    empty: Any = torch.empty(0, dtype=dtype, device="cpu", requires_grad=requires_grad)
    function, (storage, _, _, _, *rest) = empty.__reduce_ex__(PROTOCOL)
    return function, dtype_of(storage), rest


def dtype_of(storage: object) -> torch.dtype | None:
    return storage.dtype if isinstance(storage, torch.storage.TypedStorage) else None


class Pickler(pickle.Pickler):
    """For one object, in which a `Stored` stands for a storage."""

    def __init__(self) -> None:
        self._file, self._storages = io.BytesIO(), list[Stored]()
        self._numbers: dict[tuple[Key, torch.dtype], int] = {}
        super().__init__(self._file, PROTOCOL)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is not Stored:
            return None
        number = self._numbers.setdefault((obj.key, obj.dtype or torch.uint8), len(self._storages))
        if number == len(self._storages):
            self._storages.append(obj)
        return reference(number, obj)

    def pickled(self, obj: object) -> Pickled:
        self.dump(obj)
        return Pickled(self._file.getvalue(), self._storages)


class _InertUnpickler(pickle._Unpickler):
    """It calls nothing, since an object's own code could not do without its tensors' values."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = Call(self.stack[-1], arguments)

    def _new_object(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = Call(_NEW_OBJECT, (self.stack[-1], *arguments))

    def _build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def _pop(self) -> None:
        raise pickle.PicklingError(
            "an object that is restored by a function of its own, or contains itself through a "
            "tuple, cannot be saved where ranks have different names. Save its state_dict()."
        )

    dispatch[pickle.REDUCE[0]], dispatch[pickle.NEWOBJ[0]] = _reduce, _new_object
    dispatch[pickle.BUILD[0]], dispatch[pickle.POP[0]] = _build, _pop


def unpickled(source: Pickled) -> Any:
    """Plain containers and values, a `Call` for any other object, and a `Stored` for a storage."""
    unpickler = _InertUnpickler(io.BytesIO(source.data))
    unpickler.persistent_load = lambda saved: source.storages[int(saved[2])]  # type: ignore[method-assign,assignment]
    return unpickler.load()

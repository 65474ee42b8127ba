"""`weights_only=True`: torch's rules, applied to a pickle before anything is built from it.

Stricter than torch in one way: a call that torch allows, but which could allocate whatever the
file asks for, must have the arguments that `torch.save` gives it.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from shardload._base import torch_internals
from shardload._base.errors import UnsafeCheckpointError
from shardload._base.text import listed, quoted
from shardload._formats.pickles.machine import Machine, hashable
from shardload._types.tree import SUBCLASS, Call, Global, View, nodes_in

_OPT_IN = "If you trust the file, pass weights_only=False, which lets it run any code."
_MAPPINGS = {"collections.OrderedDict", "collections.Counter"}
_MOST_NAMED = 500
_REBUILD = "torch._utils._rebuild_"
# Importing these adds their classes to torch's allow-list.
_SELF_LISTING = {
    "torch.distributed.": ("torch.distributed.tensor",),
    "torch.nested.": ("torch.nested._internal.nested_tensor", "torch._dynamo"),
    "torch._dynamo.": ("torch._dynamo",),
}


def _types(args: tuple[Any, ...]) -> list[type]:
    return [type(arg) for arg in args]


def _is_encoded_text(args: tuple[Any, ...]) -> bool:
    return _types(args) == [str, str] and args[1] in ("latin1", "latin-1")


def _is_bytes(args: tuple[Any, ...]) -> bool:
    wraps_bytes = _types(args) == [Call] and args[0].path == "_codecs.encode"
    return wraps_bytes or _types(args) in ([], [bytes]) or _is_encoded_text(args)


def _is_small_set(args: tuple[Any, ...]) -> bool:
    return _types(args) == [list] and all(hashable(x) is x for x in args[0])


def _is_backed_by_its_record(args: tuple[Any, ...]) -> bool:
    if not args or type(args[0]) is not View:
        return False
    return all(step or n <= 1 for n, step in zip(args[0].shape, args[0].stride, strict=True))


_ARGUMENT_RULES: dict[str, Callable[[tuple[Any, ...]], bool]] = {
    "_codecs.encode": _is_encoded_text,
    "builtins.bytearray": _is_bytes,
    "builtins.complex": lambda args: _types(args) == [float, float],
    "builtins.set": _is_small_set,
    "collections.Counter": lambda args: _types(args) == [dict],
    "collections.OrderedDict": lambda args: not args,
    "torch.Size": lambda args: _types(args) == [tuple] and set(_types(args[0])) <= {int},
    "torch.device": lambda args: _types(args) in ([str], [str, int]),
    "torch.nn.parameter.Parameter": lambda args: _types(args) in ([], [View], [View, bool]),
    "torch.serialization._get_layout": lambda args: _types(args) == [str],
    SUBCLASS.path: lambda args: len(args) == 3 and type(args[1]) is Global,
    f"{_REBUILD}device_tensor_from_cpu_tensor": _is_backed_by_its_record,
}


def find_allowed(name: str, wanted: Global) -> Any:
    """The object that `wanted` names, if it is on the allow-list."""
    if (found := _look_up(wanted)) is None:
        raise _refusal(name, [wanted.path])
    return found


def _look_up(wanted: Global) -> Any:
    path, defaults = wanted.path, torch_internals.default_globals()
    if path in defaults or wanted.module in torch_internals.BLOCKED_MODULES:
        return defaults.get(path)
    for prefix, modules in _SELF_LISTING.items():
        if path.startswith(prefix):
            for module in modules:
                importlib.import_module(module)
    return torch_internals.user_globals().get(path)


def _refusal(name: str, paths: list[str]) -> UnsafeCheckpointError:
    return UnsafeCheckpointError(
        f"{name} refers to {listed(paths, _MOST_NAMED)}, which weights_only=True does not allow. "
        "Pass those that you trust to torch.serialization.add_safe_globals, or leave out what "
        f"holds them with exclude=. {_OPT_IN}"
    )


def require_protocol(name: str, machine: Machine) -> None:
    if machine.protocol not in (2, 3):
        used = machine.protocol or "0 or 1"
        raise UnsafeCheckpointError(
            f"{name} uses pickle protocol {used}; as in torch, weights_only=True takes only "
            f"protocols 2 and 3. Save it with the default protocol. {_OPT_IN}"
        )


def screen(name: str, used: Iterable[Global], calls: Iterable[Call]) -> bool:
    """Whether all is allowed. If not, a load may still leave the rest out.

    A file that names the operating system is refused whatever a load takes of it.
    """
    used = list(used)
    if blocked := sorted(g.path for g in used if g.module in torch_internals.BLOCKED_MODULES):
        raise UnsafeCheckpointError(
            f"{name} refers to {listed(blocked)}, which weights_only=True never allows. {_OPT_IN}"
        )
    return _first_refusal(name, used, list(calls)) is None


def uses_in(root: Any) -> tuple[set[Global], list[Call]]:
    nodes = list(nodes_in(root))
    return {n for n in nodes if type(n) is Global}, [n for n in nodes if type(n) is Call]


def refusal_of(name: str, root: Any) -> UnsafeCheckpointError | None:
    """Of a tree that is to be built. It names every class that would have to be allowed."""
    return _first_refusal(name, *uses_in(root))


def _first_refusal(
    name: str, used: Iterable[Global], calls: list[Call]
) -> UnsafeCheckpointError | None:
    needed = {*used, *_numpy_dtype_classes(calls)}
    if refused := sorted(wanted.path for wanted in needed if _look_up(wanted) is None):
        return _refusal(name, refused)
    defaults = torch_internals.default_globals()
    for call in calls:
        if not _is_allowed(call, is_default=call.path in defaults):
            callee = quoted(call.path) if call.path else "a computed function"
            return UnsafeCheckpointError(
                f"{name} uses {callee} in a way that weights_only=True does not allow. {_OPT_IN}"
            )
    return None


def _numpy_dtype_classes(calls: list[Call]) -> set[Global]:
    """The pickle sets their state without naming them, and torch wants them allowed too."""
    found = set()
    for call in calls:
        if call.path == "numpy.dtype" and call.states and _types(call.args[:1]) == [str]:
            with contextlib.suppress(TypeError, ValueError):
                if call.args[0].isalnum() and len(call.args[0]) < 20:
                    kind = type(numpy.dtype(call.args[0]))
                    found.add(Global(kind.__module__, kind.__qualname__))
    return found


def _is_allowed(call: Call, *, is_default: bool) -> bool:
    path = call.path
    if not path or call.after or call.kwargs or call.elements:
        return False
    if call.items is not None and path not in _MAPPINGS:
        return False
    if not is_default:
        return True
    if call.states and path not in ("collections.OrderedDict", "torch.nn.parameter.Parameter"):
        return False
    if path == "torch.nn.parameter.Parameter" and call.states:
        # A state of 4 items would go to `set_`, unchecked.
        return all(type(s) is tuple and len(s) != 4 for s in call.states) and not call.args
    if rule := _ARGUMENT_RULES.get(path):
        return rule(call.args)
    return path.startswith(_REBUILD) and not call.is_new

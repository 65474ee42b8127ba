"""Runs `load_state_dict` on stand-ins, to learn what would be copied where, and changes nothing.

Modules and their hooks do the matching themselves, so renames and version upgrades keep working.
A hook that computes with a stand-in gets the real tensor, read there and then.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shardload._base import torch_internals
from shardload._engine.memory import CPU
from shardload._model.names import canonical
from shardload._types.manifest import TensorInfo

_MARK = "_shardload_stands_for"
_NEEDS_NO_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "__hash__", "layout", "requires_grad"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "is_quantized", "is_sparse"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_leaf", "grad_fn"),
}


class Copy(NamedTuple):
    name: str
    destination: torch.Tensor
    source: TensorInfo | torch.Tensor


class DryRun(TorchFunctionMode):
    def __init__(
        self, read_now: Callable[[TensorInfo], torch.Tensor], copy_now: Callable[[Copy], None]
    ) -> None:
        super().__init__()
        self._read_now, self._copy_now = read_now, copy_now
        self._stand_ins: list[weakref.ref[torch.Tensor]] = []
        self._module: torch.nn.Module | None = None
        self._prefix = ""
        self.copies: list[Copy] = []
        self._pending: set[int] = set()
        self.copied: set[int] = set()  # the ids of all destinations
        self.extra_states: list[tuple[torch.nn.Module, Any]] = []
        self.modules: list[torch.nn.Module] = []  # in the order of their post hooks
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.errors: list[str] = []

    def stand_in(self, info: TensorInfo) -> torch.Tensor:
        stride = (0,) * len(info.shape)
        tensor = torch.empty_strided(info.shape, stride, dtype=info.dtype, device=CPU)
        setattr(tensor, _MARK, info)
        self._stand_ins.append(weakref.ref(tensor))
        return tensor

    def kept_stand_ins(self) -> list[tuple[torch.Tensor, TensorInfo]]:
        """Those that a hook or an extra state still holds. Each needs `make_real`."""
        alive = (reference() for reference in self._stand_ins)
        return [(t, getattr(t, _MARK)) for t in alive if t is not None and hasattr(t, _MARK)]

    @staticmethod
    def make_real(stand_in: torch.Tensor, values: torch.Tensor) -> None:
        stand_in.data = values.detach()
        delattr(stand_in, _MARK)

    def run_on_tensors(self, model: dict[str, torch.Tensor], state: dict[str, Any]) -> None:
        self.missing += (key for key in model if key not in state)
        self.unexpected += (key for key in state if key not in model)
        for key, value in state.items():
            if key not in model:
                continue
            if isinstance(value, torch.Tensor) and value.shape == model[key].shape:
                self._note(key, model[key], value)
            else:
                saved = tuple(value.shape) if isinstance(value, torch.Tensor) else "no tensor"
                own = tuple(model[key].shape)
                self.errors.append(
                    f"size mismatch for {key}: the checkpoint has {saved}, not {own}."
                )

    def run_on_module(
        self, model: torch.nn.Module, state: dict[str, Any], versions: dict[str, Any]
    ) -> None:
        with _copying_in_place(), self:
            self._visit(model, state, "", versions)

    def _visit(
        self, module: torch.nn.Module, state: dict[str, Any], prefix: str, versions: dict[str, Any]
    ) -> None:
        self._module, self._prefix = module, prefix
        version = versions.get(canonical(prefix.removesuffix(".")))
        problems = self.missing, self.unexpected, self.errors
        module.__dict__["set_extra_state"] = partial(self._defer_extra_state, module)
        try:
            torch_internals.load_own_state(module, state, prefix, dict(version or {}), problems)
        finally:
            del module.__dict__["set_extra_state"]
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in state.items():
            child, dot, _ = key.removeprefix(prefix).partition(".")
            if dot and key.startswith(prefix):
                by_child[child][key] = value
        for name, inner in torch_internals.child_modules(module).items():
            self._visit(inner, by_child[name], f"{prefix}{name}.", versions)
        self.modules.append(module)

    def _defer_extra_state(self, module: torch.nn.Module, state: Any) -> None:
        self.extra_states.append((module, state))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property
            name = getattr(func.__self__, "__name__", "")
        if name == "copy_" and (key := self._own_name(*args[:2])):
            self._note(key, *args[:2])
            return args[0]
        if name not in _NEEDS_NO_VALUES:
            for tensor in torch_internals.tensors_in((args, kwargs)):
                self._bring_up_to_date(tensor)
        return func(*args, **(kwargs or {}))

    def _own_name(self, destination: torch.Tensor, source: Any = None) -> str | None:
        module = self._module
        if module is None or getattr(source, "shape", None) != destination.shape:
            return None
        owned = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        return next((self._prefix + name for name, own in owned if own is destination), None)

    def _note(self, key: str, destination: torch.Tensor, source: torch.Tensor) -> None:
        self.copies.append(Copy(canonical(key), destination, getattr(source, _MARK, source)))
        self._pending.add(id(destination))
        self.copied.add(id(destination))

    def _bring_up_to_date(self, tensor: torch.Tensor) -> None:
        if info := getattr(tensor, _MARK, None):
            self.make_real(tensor, self._read_now(info))
        elif id(tensor) in self._pending:  # a module goes on to use the weight that it just loaded
            self._pending.remove(id(tensor))
            self._copy_now([copy for copy in self.copies if copy.destination is tensor][-1])
            self.copies = [copy for copy in self.copies if copy.destination is not tensor]


@contextmanager
def _copying_in_place() -> Iterator[None]:
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)

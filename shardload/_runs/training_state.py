"""The live objects whose state a step holds."""

import inspect
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from shardload._base.text import quoted
from shardload._model.layout import accelerator_of, is_dtensor
from shardload._runs import loaders

# In a state dict, `{_METHOD: name}` stands for that method of the object itself.
_METHOD = "shardload.method"


class TrainingState:
    def __init__(self, model: Any, optimizer: Any, state: Any, rank_state: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self.optimizers: list[torch.optim.Optimizer] = [] if optimizer is None else list(given)
        for each in self.optimizers:
            if not isinstance(each, torch.optim.Optimizer):
                raise TypeError(
                    f"optimizer= takes torch optimizers, not {type(each).__name__}. Pass any "
                    "other object in state= or rank_state=."
                )
        self.state = _stateful("state", state)
        self.rank_state = _stateful("rank_state", rank_state)

    @property
    def device(self) -> torch.device | None:
        """The model's accelerator. A model on `meta` has one only once it is loaded."""
        return accelerator_of(self.model)


def _stateful(keyword: str, objects: Any) -> dict[str, Any]:
    if objects is None:
        return {}
    if not isinstance(objects, Mapping) or not all(type(name) is str for name in objects):
        raise TypeError(f"{keyword}= takes a dict from names to objects, like {{'name': object}}")
    objects = {
        name: _GeneratorState(each) if isinstance(each, torch.Generator) else each
        for name, each in objects.items()
    }
    for name, each in objects.items():
        if not all(callable(getattr(each, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"{keyword}[{quoted(name)}] is a {type(each).__name__}, which lacks state_dict or "
                "load_state_dict. Keep the value in an object that has both."
            )
        groups = each.param_groups if isinstance(each, torch.optim.Optimizer) else ()
        if any(is_dtensor(param) for group in groups for param in group["params"]):
            raise TypeError(
                f"{keyword}[{quoted(name)}] is an optimizer of sharded parameters. Pass it in "
                "optimizer=, which takes a list."
            )
    return objects


class _GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {loaders.GENERATOR: self._generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state[loaders.GENERATOR].clone())  # torch ignores a view's offset


def state_of(stateful: Any) -> Any:
    """A scheduler's state is its `__dict__`, where it may keep one of its own methods."""
    state = stateful.state_dict()
    if isinstance(stateful, torch.optim.lr_scheduler.LRScheduler):
        state = with_python_numbers(state)
    if type(state) is not dict:
        return state
    if isinstance(stateful, DataLoader):
        state = state | loaders.missing_state(stateful)
    return {
        key: {_METHOD: value.__name__} if _is_method_of(stateful, value) else value
        for key, value in state.items()
    }


def with_python_numbers(value: Any) -> Any:
    """A schedule is often computed with NumPy, whose scalars `weights_only` refuses.

    A narrower float stays, since Python's would round differently.
    """
    if isinstance(value, numpy.float64 | numpy.integer):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(with_python_numbers, value))
    if type(value) in (dict, Counter):
        return type(value)(dict(map(with_python_numbers, value.items())))
    return value


def _is_method_of(stateful: Any, value: Any) -> bool:
    return inspect.ismethod(value) and getattr(stateful, value.__name__, None) == value


def load_state(stateful: Any, state: Any) -> None:
    for key, value in state.items() if type(state) is dict else ():
        if type(value) is dict and value.keys() == {_METHOD}:
            state[key] = getattr(stateful, value[_METHOD])
            if not inspect.ismethod(state[key]):
                raise TypeError(f"{quoted(value[_METHOD])} is no longer one of its methods")
    with loaders.restoring(stateful, state) if isinstance(stateful, DataLoader) else nullcontext():
        stateful.load_state_dict(state)
        # A StatefulDataLoader takes its state in only when it is next used, and draws a random
        # number as it does. That must happen before the generators are restored.
        stateful.state_dict()

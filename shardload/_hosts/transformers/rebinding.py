"""Private copies of Transformers' functions and classes, so that the shared ones stay untouched."""

import types
from collections.abc import Callable
from typing import Any

import transformers
from transformers import PreTrainedModel

from shardload._base.errors import ShardloadError


def uses(function: Any, name: str) -> bool:
    return name in getattr(getattr(function, "__code__", None), "co_names", ())


def rebound(function: Any, **replacements: Any) -> Callable[..., Any]:
    """The same code, to which these names of its module mean something else."""
    if absent := [name for name in replacements if not uses(function, name)]:
        raise ShardloadError(
            f"In Transformers {transformers.__version__}, {function.__qualname__} does not call "
            f"{absent[0]}, so shardload cannot handle its tensors. Upgrade shardload, or use "
            "Transformers alone, with a local folder such as shardload.snapshot returns."
        )
    names = function.__globals__ | replacements
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def redirected(cls: Any, from_pretrained: Callable[..., Any], load: Callable[..., Any]) -> Any:
    """A subclass to call `from_pretrained` on. The models that it builds are of `cls` itself.

    Where that call, through any overrides, would reach `PreTrainedModel`'s, it reaches ours.
    """
    base = type("Base", (PreTrainedModel,), {"from_pretrained": classmethod(from_pretrained)})
    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__new__": lambda _, *args, **options: cls(*args, **options),
        "_load_pretrained_model": staticmethod(load),
    }
    return type(cls)(cls.__name__, (cls, base), members)

"""Refuses, when it is saved, what `weights_only` would refuse when it is needed."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from shardload._base.errors import MismatchError, ShardloadError, UnsafeCheckpointError
from shardload._base.text import printable, quoted
from shardload._formats.pickles import allowlist
from shardload._formats.pickles.tensors import TensorMachine
from shardload._model.layout import is_dtensor
from shardload._write.torch_file import TorchFile
from shardload._write.tree import Path, name_of

_SCALARS = {str, int, float, bool, type(None)}


def require_loadable(uri: str, obj: object) -> None:
    for path, value in _unusual((), obj, set()):
        try:
            machine = TensorMachine("utf-8", "strict", 0)
            machine.run(TorchFile(uri, value, is_alone=True).pickle)
            if allowlist.screen(uri, machine.globals, machine.calls):
                continue
            cause = "which weights_only=True would not load back"
        except UnsafeCheckpointError:
            cause = "which weights_only=True never loads"
        except ShardloadError:
            continue  # the save itself refuses it, by its name
        except Exception as error:
            cause = f"which cannot be pickled ({printable(str(error)[:200])})"
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise MismatchError(
            f"{uri}: {quoted(name_of(path))} holds a {kind}, {cause}. Make it tensors, numbers, "
            "text, lists or dicts, or pass its classes to torch.serialization.add_safe_globals."
        )


def _unusual(path: Path, value: Any, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """All but the few types that nearly everything is made of, and that are known to load."""
    kind = type(value)
    if kind in _SCALARS or id(value) in seen or is_dtensor(value):
        return
    if kind in (torch.Tensor, torch.nn.Parameter) and not vars(value):
        return
    if kind in (list, tuple):
        members = [] if _SCALARS.issuperset(map(type, value)) else list(enumerate(value))
    elif kind in (dict, OrderedDict, Counter):
        members = [*value.items(), *getattr(value, "__dict__", {}).items()]
        members += [(key, key) for key in value if type(key) not in _SCALARS]
    else:
        yield path, value
        return
    seen.add(id(value))
    for key, member in members:
        yield from _unusual((*path, key), member, seen)

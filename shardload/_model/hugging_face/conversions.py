"""A Transformers model's files are not its state dict: it renames and fuses them as it loads.

This runs the model's own conversions, on tensors that only say where their values are saved.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from shardload._base import hosts
from shardload._base.errors import MismatchError
from shardload._base.text import printable, quoted
from shardload._model.hugging_face.tiling import Tiling
from shardload._model.names import ModelNames, canonical
from shardload._types.manifest import TensorInfo

OLDEST_TRANSFORMERS = "5.27"

_SAVE_PRETRAINED_FILE = re.compile(r"(^|/)(model\.|pytorch_model\.)(\w+\.)?(safetensors|bin|index)")
# Buffers that models used to save, which `from_pretrained` passes over.
_ONCE_SAVED = ("rotary_emb.inv_freq", "position_ids")


def pretrained_in(model: Any) -> Any:
    """The Transformers model that `model` is or only wraps, if any."""
    module = sys.modules.get("transformers.modeling_utils")
    if module is None or not isinstance(model, torch.nn.Module):
        return None
    for path, inner in model.named_modules():
        if canonical(path):
            break
        if isinstance(inner, module.PreTrainedModel):
            return inner if hosts.installed("transformers", OLDEST_TRANSFORMERS) else None
    return None


def converted(
    uri: str,
    model: Any,
    names: ModelNames,
    entries: Mapping[str, Any],
    infos: Mapping[str, TensorInfo],
) -> dict[str, Any] | None:
    """`entries` as `from_pretrained` would see them. None if they are the model's state dict."""
    from transformers import core_model_loading as loading

    own = {canonical(key): tensor for key, tensor in names.tensors.items()}
    converters, key_of = renaming_of(model, own)
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}

    targets: dict[str, tuple[str, str | None]] = {}
    for name in sorted(infos, key=loading.dot_natural_key):
        found = key_of(canonical(name))
        if found[0] in own:
            targets[name] = found
    # Some conversions keep the name, so where none is new, only the file's can tell.
    if all(canonical(name) in own for name in targets) and not _SAVE_PRETRAINED_FILE.search(uri):
        return None

    ignored = _ignored(model, entries)
    result = {k: node for k, node in entries.items() if k not in targets and k not in ignored}
    fusions: dict[str, Any] = {}
    for name, (target, pattern) in targets.items():
        if pattern is None:
            _add(uri, result, target, entries[name])
            continue
        if infos[name].kind != "dense":
            raise _refusal(uri, target, by_pattern[pattern], f"{quoted(name)} is no dense tensor")
        if target not in fusions:
            fusions[target] = copy.deepcopy(by_pattern[pattern])
        tiling = Tiling.of(infos[name].parts[0], own[target].dtype)
        fusions[target].add_tensor(target, name, pattern, lambda tiling=tiling: tiling)
    for target, converter in fusions.items():
        for name, node in _fused(uri, model, target, converter):
            _add(uri, result, name, node)
    return result


def _fused(uri: str, model: Any, target: str, converter: Any) -> list[tuple[str, Any]]:
    try:
        made = converter.convert(target, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made
        tensors = {name: v[0] if isinstance(v, list) else v for name, v in made.items()}
    except Exception as error:
        raise _refusal(uri, target, converter, printable(str(error)[:200])) from error
    if not all(isinstance(tensor, Tiling) for tensor in tensors.values()):
        raise _refusal(uri, target, converter, "it computes new values")
    return [(name, tiling.node()) for name, tiling in tensors.items()]


def _add(uri: str, entries: dict[str, Any], name: str, node: Any) -> None:
    if entries.setdefault(name, node) is not node:
        raise MismatchError(
            f"{uri} is ambiguous: Transformers would make {quoted(name)} of two of its entries. "
            "Leave one out with exclude=."
        )


def _refusal(uri: str, target: str, converter: Any, cause: str) -> MismatchError:
    steps = ", ".join(type(operation).__name__ for operation in converter.operations)
    return MismatchError(
        f"{uri}: Transformers makes {quoted(target)} with {steps}, which load_into cannot do here "
        f"({cause}). Load it with shardload.transformers.from_pretrained."
    )


def _ignored(model: Any, names: Iterable[str]) -> set[str]:
    """The names that `from_pretrained` does not call unexpected."""
    buffers = [name for name, _ in model.named_buffers()]
    stale = tuple(end for end in _ONCE_SAVED if any(name.endswith(end) for name in buffers))
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    return {n for n in names if n.endswith(stale) or any(re.search(p, n) for p in patterns)}


def unsharded_class(module: torch.nn.Module) -> type:
    """The class that it had before `fully_shard`."""
    fsdp, kind = sys.modules.get("torch.distributed.fsdp"), type(module)
    return kind.__bases__[-1] if fsdp and isinstance(module, fsdp.FSDPModule) else kind


@contextmanager
def _without_fsdp_classes(model: torch.nn.Module) -> Iterator[None]:
    """`fully_shard` gives a module a new class, for which Transformers knows no conversions."""
    sharded = [(m, type(m)) for m in model.modules() if unsharded_class(m) is not type(m)]
    try:
        for module, _ in sharded:
            module.__class__ = unsharded_class(module)
        yield
    finally:
        for module, kind in sharded:
            module.__class__ = kind


def renaming_of(
    model: Any, own: dict[str, Any]
) -> tuple[list[Any], Callable[[str], tuple[str, str | None]]]:
    """The model's converters, and from a saved name to its key and its converter's pattern."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    with _without_fsdp_classes(model):
        transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    prefix = model.base_model_prefix

    def key_of(name: str) -> tuple[str, str | None]:
        found = loading.rename_source_key(name, renamings, converters, prefix, own)
        return found if found[0] in own else loading.rename_source_key(name, [], [], prefix, own)

    return converters, key_of

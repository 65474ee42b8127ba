"""Works out, from names and shapes alone, what `load_state_dict` would do. Changes nothing.

That is known only for modules that load as torch's own do. The saved entries of any other module
are left to its code. The differential test holds these rules to torch's.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._model.custom_code import custom_code
from shardload._model.names import canonical
from shardload._model.writable import other_kind
from shardload._types.manifest import TensorInfo
from shardload._types.tree import mapping_of

# Their shapes are known only once they are built.
_SHAPELESS_KINDS = ("object", "nested")


class Assignment(NamedTuple):
    key: str
    destination: torch.Tensor
    source: TensorInfo


@dataclass
class Match:
    # What torch would copy before any custom code runs, and after. Such code can reach any part of
    # the model, so only the first kind may be written ahead of its turn.
    early: list[Assignment] = field(default_factory=list)
    late: list[Assignment] = field(default_factory=list)
    for_custom_code: list[str] = field(default_factory=list)  # saved keys
    defaulted: list[torch.Tensor] = field(default_factory=list)  # on `meta`; torch gives them zero
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by key
    has_custom_code: bool = False
    may_excuse_names: bool = False


def match_tensors(
    tensors: Mapping[str, torch.Tensor], saved: Mapping[str, TensorInfo | None]
) -> Match:
    """`saved` has None for each entry that is no tensor."""
    match = Match(unexpected=[key for key in saved if key not in tensors])
    for key, tensor in tensors.items():
        if key not in saved:
            match.missing.append(key)
        elif (source := saved[key]) and source.dtype and _fits_exactly(tensor, source):
            match.early.append(Assignment(key, tensor, source))
        else:
            match.errors[key] = _misfit(key, tensor, source)
    return match


def match_module(
    model: torch.nn.Module, saved: Mapping[str, TensorInfo | None], versions: Mapping[str, Any]
) -> Match:
    """`versions` holds the nodes of the state dict's `_metadata`, by the model's own paths."""
    matcher = _ModuleMatcher(model, saved, versions)
    matcher.visit(model, list(saved), "", "")
    matcher.match.may_excuse_names = any(map(torch_internals.has_custom_post_hook, model.modules()))
    return matcher.match


class _ModuleMatcher:
    def __init__(
        self,
        root: torch.nn.Module,
        saved: Mapping[str, TensorInfo | None],
        versions: Mapping[str, Any],
    ) -> None:
        self._root, self._saved, self._versions = root, saved, versions
        self.match = Match()

    def visit(self, module: torch.nn.Module, keys: list[str], prefix: str, path: str) -> None:
        """`prefix` starts the module's keys. Its `path` also names activation wrappers."""
        match, code = self.match, custom_code(module, module is self._root)
        if code.before_tensors:
            match.has_custom_code = True
            match.for_custom_code += keys
            return
        children = torch_internals.child_modules(module)
        by_child: dict[str, list[str]] = defaultdict(list)
        left = dict.fromkeys(keys)
        hides = torch_internals.is_activation_wrapper(module)
        self._match_own(module, {} if hides else left, prefix, path)
        if code.before_children:
            match.has_custom_code = True
            match.for_custom_code += left
            return
        for key in left:
            child, dot, _ = key[len(prefix) :].partition(".")
            if hides or (dot and child in children):
                by_child[next(iter(children)) if hides else child].append(key)
            else:
                match.unexpected.append(key)
        for name, inner in children.items():
            inner_prefix = prefix if hides else f"{prefix}{name}."
            self.visit(inner, by_child[name], inner_prefix, f"{path}.{name}" if path else name)
        match.has_custom_code |= code.after_children

    def _match_own(self, module: Any, left: dict[str, None], prefix: str, path: str) -> None:
        """Takes the keys of the module's own tensors out of `left`."""
        match, step = self.match, torch_internals.load_step(module)
        version = (mapping_of(self._versions.get(path)) or {}).get("version")
        optional = None
        if step is not torch_internals.PLAIN_STEP:
            if module.track_running_stats and not (type(version) is int and version >= 2):
                optional = "num_batches_tracked"  # version 2 added it
            elif step is torch_internals.INSTANCE_NORM_STEP and version is None:
                for key in (f"{prefix}running_mean", f"{prefix}running_var"):
                    if key in left:
                        match.errors[key] = f"{key} is saved, but the model tracks no statistics."
        for name, tensor in torch_internals.own_tensors(module).items():
            if (key := prefix + name) in left:
                del left[key]
                if (source := self._saved[key]) and _fits(tensor, source):
                    copies = match.late if match.has_custom_code else match.early
                    copies.append(Assignment(key, tensor, source))
                else:
                    match.errors[key] = _misfit(key, tensor, source)
            elif name != optional:
                match.missing.append(key)
            elif tensor.is_meta:
                match.defaulted.append(tensor)


def _fits_exactly(tensor: torch.Tensor, source: TensorInfo) -> bool:
    return not is_lazy(tensor) and source.shape == tensor.shape and _fits(tensor, source)


def _fits(tensor: torch.Tensor, source: TensorInfo) -> bool:
    if source.kind == "storage" or other_kind(tensor, source):
        return False
    if source.kind in _SHAPELESS_KINDS or is_lazy(tensor):
        return True
    # Torch before 0.4 had no scalars.
    return source.shape == tensor.shape or (source.shape, tensor.dim()) == ((1,), 0)


def _misfit(key: str, tensor: torch.Tensor, source: TensorInfo | None) -> str:
    if source is None or source.kind in ("storage", "object"):
        return f"{canonical(key)} is no tensor in the checkpoint."
    if kind := other_kind(tensor, source):
        return f"{canonical(key)} is {source.kind} in the checkpoint, not {kind}."
    if is_lazy(tensor):
        return f"{canonical(key)} has no shape yet, so only its module can load it."
    shapes = f"the checkpoint has {source.shape}, not {tuple(tensor.shape)}"
    return f"size mismatch for {canonical(key)}: {shapes}."

"""Pairs the parameters of a live optimizer with those of a saved one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from shardload._base.text import listed, nearest, quoted
from shardload._model.names import ModelNames, canonical
from shardload._model.optimizer.saved_optimizers import SavedOptimizer
from shardload._types.manifest import TensorInfo
from shardload._types.tree import BRANCHES, Tiled, View, mapping_of

# Torch's optimizers keep these with one value for each element of the parameter.
ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
# A saved group that lacks one of these, which the live optimizer needs, is of another kind.
_TELLING_SETTINGS = ("betas", "momentum", "alpha", "rho", "lr_decay")


class OptimizerMismatch(Exception):
    pass


class Pairing(NamedTuple):
    """A state dict for the live optimizer, as nodes: its groups, with parameters in its order."""

    saved: SavedOptimizer
    groups: list[dict[Any, Any]]
    entries: list[tuple[Any, Any, dict[Any, Any]]]  # parameter, its key, its state
    loose: dict[Any, Any]  # state that belongs to no parameter
    is_by_name: bool


class Matcher:
    """`saved_order` lists the model's parameters as the checkpoint does, where that is known."""

    def __init__(
        self,
        names: ModelNames,
        model_prefix: str,
        saved_order: Sequence[Any],
        infos: Mapping[int, TensorInfo],
        saved_shape: Callable[[torch.Tensor, str | None], tuple[int, ...] | None],
    ) -> None:
        self._names, self._prefix, self.infos = names, canonical(model_prefix), infos
        self._saved_shape = saved_shape
        self._saved_place = {id(p): at for at, p in reversed(list(enumerate(saved_order)))}
        self._own_name = {id(value): name for name, value in reversed(names.tensors.items())}
        self._own_place = {id(p): -at for at, p in enumerate(reversed(names.tensors.values()))}

    def name(self, param: Any) -> str:
        return self._own_name.get(id(param), "(outside the model)")

    def pair(self, saved: SavedOptimizer, optimizer: torch.optim.Optimizer) -> Pairing:
        if not all(type(group.get("params")) is list for group in saved.groups):
            raise OptimizerMismatch("one of its groups lists no parameters")
        # A Distributed Checkpoint turns indices into text.
        states = {str(key): mapping_of(node) or {} for key, node in saved.states.items()}
        keys = [key for group in saved.groups for key in group["params"]]
        if not all(type(key) in (int, str) for key in keys):
            raise OptimizerMismatch("its groups list neither indices nor names")
        live = optimizer.param_groups
        is_by_name = bool(keys) and all(type(key) is str for key in keys)
        groups = self._by_name(saved, live) if is_by_name else self._by_group(saved, live, states)
        entries = []
        for group, own in zip(groups, live, strict=True):
            if lacking := [name for name in _TELLING_SETTINGS if name in own and name not in group]:
                raise OptimizerMismatch(
                    f"it lacks {listed(lacking)}, so it is another kind of optimizer"
                )
            if problem := self._wrong_shape(own["params"], group["params"], states):
                raise OptimizerMismatch(problem)
            pairs = zip(own["params"], group["params"], strict=True)
            entries += [(param, key, states.get(str(key), {})) for param, key in pairs]
        known = set(map(str, keys))
        loose = {key: node for key, node in saved.states.items() if str(key) not in known}
        if lost := [key for key in loose if str(key).isdigit() or self._names.has(str(key))]:
            raise OptimizerMismatch(f"it has state for {listed(lost)}, which no group lists")
        return Pairing(saved, groups, entries, loose, is_by_name)

    def _by_name(self, saved: SavedOptimizer, live: list[Any]) -> list[dict[Any, Any]]:
        """Such a state may be of several optimizers, or of all of a pipeline's stages."""
        group_of = {label: group for group in saved.groups for label in group["params"]}
        label_of = self._labels([param for own in live for param in own["params"]], group_of)
        groups = []
        for number, own in enumerate(live):
            labels = [label_of[id(param)] for param in own["params"]]
            empty = (group for group in saved.groups if not group["params"])
            first = group_of[labels[0]] if labels else next(empty, own)
            for label in labels:
                other = group_of[label]
                if other is not first and not (saved.is_flat and _same_settings(first, other)):
                    raise OptimizerMismatch(
                        f"group {number} has {quoted(labels[0])} and {quoted(label)}, which were "
                        "saved in different groups"
                    )
            settings = {key: value for key, value in first.items() if key != "param_names"}
            groups.append({**settings, "params": labels})
        return groups

    def _labels(self, params: list[Any], labels: Iterable[str]) -> dict[int, str]:
        """Each parameter's saved name. All may start at a module further out, as Lightning's do."""
        wanted, labels = set(map(id, params)), list(labels)
        by_prefix: dict[str, dict[int, str]] = defaultdict(dict)
        for label in labels:
            if id(param := self._names.tensors.get(label)) in wanted:
                by_prefix[""][id(param)] = label
                continue
            parts = canonical(label).split(".")
            for depth in range(len(parts)):
                if id(param := self._names.find(".".join(parts[depth:]))) in wanted:
                    prefix = "".join(f"{part}." for part in parts[:depth])
                    by_prefix[prefix].setdefault(id(param), label)
        best = max(by_prefix.values(), key=len, default={})
        if absent := [self.name(param) for param in params if id(param) not in best]:
            closest = listed(nearest(absent[0], labels))
            raise OptimizerMismatch(f"it does not have {listed(absent)}; the nearest are {closest}")
        fitting = [prefix for prefix, found in by_prefix.items() if len(found) == len(wanted)]
        if as_model := [prefix for prefix in fitting if f".{self._prefix}".endswith(f".{prefix}")]:
            return by_prefix[max(as_model, key=len)]
        if len(fitting) > 1:
            raise OptimizerMismatch(
                f"its names are ambiguous: they fit under each of {listed(fitting)}"
            )
        return best

    def _by_group(
        self, saved: SavedOptimizer, live: list[Any], states: Mapping[str, Any]
    ) -> list[dict[Any, Any]]:
        if len(saved.groups) != len(live):
            sizes = ", ".join(str(len(group["params"])) for group in saved.groups[:8])
            raise OptimizerMismatch(
                f"it has {len(saved.groups)} parameter groups, not {len(live)} "
                f"(their sizes are {sizes})"
            )
        groups = []
        for number, (group, own) in enumerate(zip(saved.groups, live, strict=True)):
            keys, params, labels = group["params"], own["params"], group.get("param_names")
            if len(keys) != len(params):
                raise OptimizerMismatch(
                    f"its group {number} has {len(keys)} parameters, not {len(params)}"
                )
            if type(labels) is list and len(labels) == len(keys) and self._knows(labels):
                key_of = dict(zip(map(str, labels), keys, strict=True))
                label_of = self._labels(params, key_of)
                labels = [label_of[id(param)] for param in params]
                keys = [key_of[label] for label in labels]
                groups.append({**group, "params": keys, "param_names": labels})
            else:
                groups.append({**group, "params": self._by_index(params, keys, states)})
        return groups

    def _knows(self, labels: list[Any]) -> bool:
        """`param_names` may be labels of the caller's own, which say nothing about the model."""
        split = (str(label).split(".") for label in labels)
        tails = (".".join(parts[depth:]) for parts in split for depth in range(len(parts)))
        return any(map(self._names.has, tails))

    def _by_index(self, params: list[Any], keys: list[Any], states: Mapping[str, Any]) -> list[Any]:
        """Indices follow the order of the model that was saved, which may not be this one's."""
        if not all(id(p) in self._saved_place and id(p) in self._own_place for p in params):
            return keys
        own_order = sorted(params, key=lambda p: self._own_place[id(p)])
        saved_order = sorted(params, key=lambda p: self._saved_place[id(p)])
        has_state = any(states.get(str(key)) for key in keys)
        if not has_state or _same(params, saved_order) or not _same(params, own_order):
            return keys
        key_of = {id(p): key for p, key in zip(saved_order, keys, strict=True)}
        reordered = [key_of[id(p)] for p in params]
        if self._wrong_shape(params, reordered, states):
            return keys
        if not self._wrong_shape(params, keys, states):
            raise OptimizerMismatch(
                "its state is keyed by index, and the saved model lists its parameters in "
                "another order than this one, so the indices are ambiguous"
            )
        return reordered

    def _wrong_shape(self, params: list[Any], keys: list[Any], states: Mapping[str, Any]) -> str:
        for param, key in zip(params, keys, strict=True):
            loaded = self._saved_shape(param, self._own_name.get(id(param)))
            if (shape := loaded if is_lazy(param) else tuple(param.shape)) is None:
                continue
            for name, node in states.get(str(key), {}).items():
                info = self.infos.get(id(node))
                if info and name in ELEMENTWISE and info.shape not in (shape, loaded):
                    return (
                        f"{quoted(info.name)} has the shape {info.shape}, but its parameter "
                        f"{quoted(self.name(param))} has {shape}"
                    )
        return ""


def _same(left: list[Any], right: list[Any]) -> bool:
    return all(a is b for a, b in zip(left, right, strict=True))


def _same_settings(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    """As far as that shows before anything is read or built."""

    def visible(node: Any) -> Any:
        if type(node) in (list, tuple):
            return [visible(element) for element in node]
        return type(node) if type(node) in (*BRANCHES, View, Tiled) else node

    names = {*left, *right} - {"params", "param_names"}
    return all(visible(left.get(name)) == visible(right.get(name)) for name in names)

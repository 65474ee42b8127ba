"""Matches a saved optimizer to a live one, and shards its state like the parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, quoted
from shardload._model.filling import Filling
from shardload._model.layout import Layout
from shardload._model.locating import dotted
from shardload._model.names import ModelNames
from shardload._rebuild.builder import Builder
from shardload._types.manifest import Path, TensorInfo
from shardload._types.tree import mapping_of

# Torch's optimizers keep these with one value for each element of the parameter.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
# A saved group that lacks one of these, which the live optimizer needs, is of another kind.
_TELLING_SETTINGS = ("betas", "momentum", "alpha", "rho", "lr_decay")
_LISTS_OF_PARAMETERS = ("params", "param_names")


class _Misfit(Exception):
    pass


class OptimizerState:
    """`saved_order` lists the model's parameters as the checkpoint does."""

    def __init__(
        self,
        uri: str,
        optimizer: torch.optim.Optimizer,
        found: list[tuple[Path, dict[Any, Any]]],
        key: str | None,
        names: ModelNames,
        saved_order: list[Any],
        infos: Mapping[int, TensorInfo],
    ) -> None:
        self._optimizer, self._names, self._infos = optimizer, names, infos
        self._saved_place = {id(p): at for at, p in reversed(list(enumerate(saved_order)))}
        self._own_name = {id(value): name for name, value in reversed(names.state.items())}
        self._own_place = {id(p): -at for at, p in enumerate(reversed(names.state.values()))}
        keys = [dotted(path) for path, _ in found]
        fits, misfits = {}, []
        for name, (_, saved) in zip(keys, found, strict=True):
            try:
                if key in (None, name):
                    fits[name] = saved["param_groups"], self._match(saved)
            except _Misfit as misfit:
                misfits.append(f"the optimizer under {quoted(name)} does not fit: {misfit}")
        if len(fits) > 1:
            raise MismatchError(
                f"{uri} is ambiguous: the optimizer fits each of {listed(fits)}. "
                "Choose one with optimizer_key=."
            )
        if misfits and not fits:
            raise MismatchError(
                f"{uri}: {'; '.join(misfits)}. Build the optimizer as it was built when it was "
                "saved, or leave optimizer= out."
            )
        if not fits:
            where = "" if key is None else f" under {quoted(key)}"
            others = f"It has one under {listed(keys)}" if keys else "Leave optimizer= out"
            raise MismatchError(f"{uri} holds no optimizer state{where}. {others}.")
        [(self._groups, self._states)] = fits.values()
        self._sharded: list[tuple[Any, int, Layout]] = []

    def _match(self, saved: dict[Any, Any]) -> list[dict[Any, Any]]:
        """The saved state of each parameter, in the live optimizer's order."""
        groups, live = (
            [mapping_of(g) or {} for g in saved["param_groups"]],
            self._optimizer.param_groups,
        )
        if len(groups) != len(live):
            raise _Misfit(f"it has {len(groups)} parameter groups, not {len(live)}")
        # A Distributed Checkpoint turns indices into text.
        states = {str(k): mapping_of(v) for k, v in (mapping_of(saved.get("state")) or {}).items()}
        matched = []
        for number, (group, own) in enumerate(zip(groups, live, strict=True)):
            if lacking := [name for name in _TELLING_SETTINGS if name in own and name not in group]:
                raise _Misfit(f"it lacks {listed(lacking)}, so it is another kind of optimizer")
            ids, params = group.get("params"), own["params"]
            if type(ids) is not list or len(ids) != len(params):
                count = len(ids) if type(ids) is list else 0
                raise _Misfit(f"its group {number} has {count} parameters, not {len(params)}")
            entries = [states.pop(str(one), None) or {} for one in ids]
            labels = ids if all(type(one) is str for one in ids) else group.get("param_names")
            if type(labels) is list and len(labels) == len(ids):
                matched += self._by_name(params, list(map(str, labels)), entries)
            else:
                matched += self._by_index(params, entries)
        if states:
            raise _Misfit(f"it has state for {listed(states)}, which no group lists")
        return matched

    def _by_name(
        self, params: list[Any], labels: list[str], entries: list[dict[Any, Any]]
    ) -> list[dict[Any, Any]]:
        by_param = {}
        for label, entry in zip(labels, entries, strict=True):
            # Names may start at a module further out, as Lightning's do.
            tails = (label.split(".", n)[-1] for n in range(label.count(".") + 1))
            param = next((p for p in map(self._names.find, tails) if p is not None), None)
            if param is None:
                closest = listed(nearest(label, self._names.known))
                raise _Misfit(f"the model has no {quoted(label)}; the nearest are {closest}")
            by_param[id(param)] = entry
        if absent := [self._name(p) for p in params if id(p) not in by_param]:
            raise _Misfit(f"it does not have {listed(absent)} in the same group")
        return self._checked(params, [by_param[id(p)] for p in params])

    def _by_index(self, params: list[Any], entries: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        """Indices follow the order of the model that was saved, which may not be this one's."""
        if not all(id(p) in self._saved_place for p in params) or not any(entries):
            return self._checked(params, entries)
        own_order = sorted(params, key=lambda p: self._own_place[id(p)])
        saved_order = sorted(params, key=lambda p: self._saved_place[id(p)])
        if _same(params, saved_order) or not _same(params, own_order):
            return self._checked(params, entries)
        by_param = {id(p): entry for p, entry in zip(saved_order, entries, strict=True)}
        reordered = [by_param[id(p)] for p in params]
        if not self._fit(params, reordered):
            return self._checked(params, entries)
        if self._fit(params, entries):
            raise _Misfit(
                "its state is keyed by index, and the saved model lists its parameters in "
                "another order than this one, so the indices are ambiguous"
            )
        return reordered

    def _fit(self, params: list[Any], entries: list[dict[Any, Any]]) -> bool:
        try:
            self._checked(params, entries)
        except _Misfit:
            return False
        return True

    def _checked(self, params: list[Any], entries: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        for param, entry in zip(params, entries, strict=True):
            for key, node in entry.items():
                info = self._infos.get(id(node))
                if info and key in _ELEMENTWISE and info.shape != tuple(param.shape):
                    raise _Misfit(
                        f"{quoted(info.name)} has the shape {info.shape}, but its parameter "
                        f"{quoted(self._name(param))} has {tuple(param.shape)}"
                    )
        return entries

    def _name(self, param: Any) -> str:
        return self._own_name.get(id(param), "(outside the model)")

    def request(self, filling: Filling, layout_of: Callable[[str, Any], Layout]) -> list[Any]:
        """Ask for the sharded state. Returns the nodes whose tensors are wanted whole."""
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        # Torch would cast to the parameter's dtype anyway, and so hold both copies.
        casts = type(self._optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        whole = [self._groups]
        for param, entry in zip(params, self._states, strict=True):
            own = layout_of(self._name(param), param)
            for key, node in entry.items():
                info = self._infos.get(id(node))
                if not (info and info.kind == "dense" and (info.shape or key in _ELEMENTWISE)):
                    whole.append(node)
                    continue
                layout = own if info.shape == own.shape else own.replicated(info.shape)
                dtype = info.parts[0].dtype
                if (
                    casts
                    and dtype.is_floating_point
                    and param.is_floating_point()
                    and key != "step"
                ):
                    dtype = param.dtype
                self._sharded.append((node, filling.add(info, layout, dtype), layout))
        return whole

    def apply(self, filling: Filling, builder: Builder) -> None:
        for node, target, layout in self._sharded:
            builder.substitute(node, layout.wrap(filling.target(target)))
        groups, first = [], 0
        for saved, own in zip(
            builder.build(self._groups), self._optimizer.param_groups, strict=True
        ):
            settings = {
                key: value for key, value in saved.items() if key not in _LISTS_OF_PARAMETERS
            }
            groups.append({**settings, "params": list(range(first, first + len(own["params"])))})
            first += len(own["params"])
        state = {at: builder.build(entry) for at, entry in enumerate(self._states) if entry}
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})


def _same(left: list[Any], right: list[Any]) -> bool:
    return all(a is b for a, b in zip(left, right, strict=True))

"""An optimizer's part of a restore: choose its saved state, and shard that like the parameters."""

from collections.abc import Sequence
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import listed, quoted
from shardload._model import saved_dtensors
from shardload._model.demand_builder import DemandBuilder
from shardload._model.layout import Layout, Layouts
from shardload._model.optimizer.optimizer_matching import (
    ELEMENTWISE,
    Matcher,
    OptimizerMismatch,
    Pairing,
)
from shardload._model.optimizer.saved_optimizers import SavedOptimizer
from shardload._types.tree import View


def choose(
    uri: str,
    optimizer: torch.optim.Optimizer,
    found: Sequence[SavedOptimizer],
    key: str | None,
    matcher: Matcher,
) -> Pairing:
    """The one saved optimizer, of at least one, that fits."""
    fits, misfits = [], []
    for saved in found:
        try:
            if key in (None, saved.key):
                fits.append(matcher.pair(saved, optimizer))
        except OptimizerMismatch as misfit:
            where = f" under {quoted(saved.key)}" if saved.key else ""
            misfits.append(f"the optimizer{where} does not fit: {misfit}")
    if len(fits) > 1:
        raise MismatchError(
            f"{uri} is ambiguous: the optimizer fits each of "
            f"{listed([fit.saved.key for fit in fits])}. Choose one with optimizer_key=."
        )
    if misfits and not fits:
        raise MismatchError(
            f"{uri}: {'; '.join(misfits[:4])}. Build the optimizer as it was built when it was "
            "saved, or leave optimizer= out to start it afresh."
        )
    if not fits:
        raise MismatchError(
            f"{uri} holds no optimizer state under {quoted(key)}. "
            f"It has one under {listed([saved.key for saved in found])}."
        )
    return fits[0]


class OptimizerState:
    """With `casts_late`, the parameters' dtypes may yet change, so nothing is cast early.

    With `never_casts`, torch's own cast to them is undone, so that float32 state of bfloat16
    parameters keeps its bits.
    """

    def __init__(
        self,
        demands: DemandBuilder,
        optimizer: torch.optim.Optimizer,
        pairing: Pairing,
        matcher: Matcher,
        layouts: Layouts,
        *,
        casts_late: bool,
        never_casts: bool,
    ) -> None:
        self._demands, self._optimizer = demands, optimizer
        is_torchs = getattr(optimizer.load_state_dict, "__func__", None) is (
            torch.optim.Optimizer.load_state_dict
        ) and not torch_internals.has_load_pre_hooks(optimizer)
        # Torch would cast to the parameter's dtype anyway, and so hold both copies.
        casts = is_torchs and not (casts_late or never_casts)
        self._uncast = pairing.entries if is_torchs and never_casts else []
        states = {key: dict(entry) for _, key, entry in pairing.entries if entry}
        self._whole = {
            **({} if is_torchs else pairing.saved.others),
            "state": {**states, **pairing.loose},
            "param_groups": pairing.groups,
        }
        self._sharded: list[tuple[Any, Any, int, Layout]] = []
        for param, key, entry in pairing.entries:
            own = layouts.of(matcher.name(param), param)
            for name, node in entry.items():
                if (info := matcher.infos.get(id(node))) is None:
                    continue
                info = saved_dtensors.usable(demands.uri, info, param, layouts)
                states[key][name] = info.node
                if info.kind != "dense" or name == "step":
                    continue
                [dense] = info.parts
                # Fused optimizers need a state with the strides of its parameter.
                is_strided = type(dense) is View and not dense.region.is_contiguous
                if not (info.shape or name in ELEMENTWISE) or (is_strided and own.spec is None):
                    continue
                layout = own if info.shape == own.shape else own.replicated(info.shape)
                is_cast = casts and dense.dtype.is_floating_point and param.is_floating_point()
                target = demands.add(info, layout, param.dtype if is_cast else dense.dtype)
                self._sharded.append((key, name, target, layout))
                states[key][name] = None
        demands.add_whole(self._whole)

    def apply(self) -> None:
        state = self._demands.builder().build(self._whole)
        for key, name, target, layout in self._sharded:
            state["state"][key][name] = layout.wrap(self._demands.targets[target])
        self._optimizer.load_state_dict(state)
        for param, key, entry in self._uncast:
            for name in entry:
                saved, live = state["state"][key][name], self._optimizer.state[param].get(name)
                if torch.is_tensor(saved) and torch.is_tensor(live) and live.dtype != saved.dtype:
                    self._optimizer.state[param][name] = saved.to(live.device)

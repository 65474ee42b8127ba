"""Reads the saved states of `state` and `rank_state`, and gives them to their objects."""

import sys
from collections.abc import Sequence
from typing import Any

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.node import this_device
from shardload._model.demand_builder import DemandBuilder
from shardload._model.layout import Layout, Layouts, is_dtensor
from shardload._read.checkpoint import Checkpoint
from shardload._runs.training_state import TrainingState, load_state
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View
from shardload._write import tree


class ObjectStates:
    """`states` has each object with a label and its saved node. `rest` is a node to build too.

    A tensor is sharded like the DTensor that the object has under its name. Any other comes whole:
    on this rank's accelerator if it was saved from one, and else on the CPU.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        held: TrainingState,
        states: Sequence[tuple[str, Any, Any]],
        rest: Any,
    ) -> None:
        self._held, self._states = held, states
        self._nodes = [node for _, _, node in states], rest
        self._demands = demands = DemandBuilder(checkpoint, checkpoint.selected, self._nodes)
        self._placed: dict[Dense, tuple[int, Layout]] = {}
        self._built: Any = None
        demands.add_whole(rest)
        shared = set(map(id, held.state.values()))
        for label, stateful, node in states:
            infos = demands.tensors_in(node)
            may_be_sharded = id(stateful) in shared and "torch.distributed.tensor" in sys.modules
            live = tree.walk(stateful.state_dict()) if infos and may_be_sharded else ()
            dtensors = {path: value for path, value, _ in live if is_dtensor(value)}
            for info in infos:
                if (layout := self._layout_for(label, info, dtensors.get(info.path))) is None:
                    demands.add_whole(info.node)
                elif (dense := info.parts[0]) not in self._placed:
                    self._placed[dense] = demands.add(info, layout, dense.dtype), layout

    def _layout_for(self, label: str, info: TensorInfo, dtensor: Any) -> Layout | None:
        uri, records = self._demands.uri, self._demands.manifest.records
        if info.kind != "dense":
            return None
        if dtensor is not None:
            if tuple(dtensor.shape) != info.shape:
                raise MismatchError(
                    f"{uri}: {quoted(info.name)} of {label} has the shape {info.shape}, not "
                    f"{tuple(dtensor.shape)}. Build the object as it was when it was saved."
                )
            return Layouts(uri, None, "auto").of(info.name, dtensor)
        [view] = info.parts
        if type(view) is not View or records[view.record].location == "cpu":
            return None
        return Layout.whole(info.shape, self._held.device or this_device(uri, "auto"))

    def read(self) -> None:
        """Every rank calls it. It changes no object."""
        self._demands.read()
        self._built = self._demands.checkpoint.channel.together(self._build)

    def _build(self) -> Any:
        builder = self._demands.builder()
        for dense, (target, layout) in self._placed.items():
            builder.substitute(dense, layout.wrap(self._demands.targets[target]))
        return builder.build(self._nodes)

    def apply(self) -> Any:
        """Returns what was built of `rest`."""
        values, rest = self._built
        for (label, stateful, _), value in zip(self._states, values, strict=True):
            try:
                load_state(stateful, value)
            except Exception as error:
                error.add_note(f"{label} could not take its state from {self._demands.uri}.")
                raise
        return rest

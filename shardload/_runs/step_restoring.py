"""Restores one step's file into the live objects."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardload._base.config import Config
from shardload._base.errors import MismatchError, UnsupportedFormatError, damaged
from shardload._base.text import listed, quoted
from shardload._distributed.process_groups import channel_for
from shardload._formats.manifest_builder import ParseOptions
from shardload._formats.naming import name_tensors
from shardload._formats.torch import torch_zip
from shardload._model import restoration
from shardload._model.changes import Changes
from shardload._model.names import ModelNames
from shardload._model.restoration import RestoreRequest
from shardload._planning.selection import Selected, Selection
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.options import LoadOptions
from shardload._runs import random_states
from shardload._runs.object_states import ObjectStates
from shardload._runs.step_file import (
    MODEL,
    OPTIMIZERS,
    RANDOM,
    RANKS,
    STATE,
    Header,
    header_of,
    not_as_written,
)
from shardload._runs.training_state import TrainingState
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._types.tree import Call, mapping_of


def restore_step(
    held: TrainingState,
    location: Location,
    *,
    group: Any = None,
    config: Config | None = None,
    step: int | None = None,
) -> Header:
    """Every rank calls it. If `step` is given, the file must hold that one.

    Damage, and nothing else, is a `CorruptCheckpointError`. It can leave only the model's tensors
    changed, all of which any later restore overwrites.
    """
    channel = channel_for(group, held.device or "auto")
    options = LoadOptions(location, ParseOptions(), Selection(), config or Config(), progress=None)
    changes = Changes(has_optimizer=bool(held.optimizers))

    def use(checkpoint: Checkpoint) -> _Step:
        saved = channel.together(lambda: _Step(checkpoint, held, step))
        saved.objects.read()  # first, since it changes nothing
        restoration.restore(checkpoint, saved.request(changes), saved.weights)
        return saved

    with changes.stated_on_error():
        try:
            saved = run(options, channel, use)
        except UnsupportedFormatError as error:
            if channel.from_leader(lambda: _is_zip(options)):  # a newer writer's, perhaps
                raise
            raise damaged(location.name, "it does not start as a torch.save file does") from error
        channel.together(saved.finish)
    return saved.header


def _is_zip(options: LoadOptions) -> bool:
    with Source(options.location, options.config) as source:
        file, _ = source.stat(options.location.path, 1)
        return torch_zip.matches(bytes(source.read(file, 0, min(file.size, 4), fresh=True)))


class _Step:
    """Making one changes nothing, and raises if the step is known not to fit."""

    def __init__(self, checkpoint: Checkpoint, held: TrainingState, step: int | None) -> None:
        manifest, channel = checkpoint.manifest, checkpoint.channel
        self._held, self._uri, self._size = held, manifest.uri, channel.size
        self._location = checkpoint.options.location
        self.header = header_of(manifest)
        if step not in (None, self.header.step):
            raise MismatchError(
                f"{self._uri} holds step {self.header.step}, so it was renamed. Give it its name "
                "back, or move it out of the folder."
            )
        root = self._mapping(manifest.root)
        self._unused = [name for name in self._mapping(root[STATE]) if name not in held.state]
        states = self._paired("state", held.state, root[STATE])
        model, randoms = root[MODEL], None
        if self.header.world_size == channel.size:
            own = self._mapping(self._mapping(root[RANKS]).get(channel.rank))
            own_states = self._mapping(own.get(STATE))
            self._unused += [name for name in own_states if name not in held.rank_state]
            states += self._paired("rank_state", held.rank_state, own_states)
            randoms = self._mapping(own.get(RANDOM))
            entries = {**self._mapping(model), **self._mapping(own.get(MODEL))}
            model = replace(model, items=entries) if type(model) is Call else entries
        self.objects = ObjectStates(checkpoint, held, states, randoms)
        self._require_same_groups(root[OPTIMIZERS])
        self.weights = _narrowed(checkpoint, {MODEL: model, OPTIMIZERS: root[OPTIMIZERS]})

    def _mapping(self, node: Any) -> dict[Any, Any]:
        if (items := mapping_of(node)) is None:
            raise not_as_written(self._uri)
        return items

    def _paired(
        self, keyword: str, objects: Mapping[str, Any], node: Any
    ) -> list[tuple[str, Any, Any]]:
        saved = self._mapping(node)
        if lacking := [name for name in objects if name not in saved]:
            raise MismatchError(
                f"{self._uri} has no {listed(lacking)} in its {keyword}, which has "
                f"{listed(saved) or 'nothing'}. Pass the objects that were saved, or load the file "
                "with load_into and go on in a new folder."
            )
        return [(f"{keyword}[{quoted(name)}]", each, saved[name]) for name, each in objects.items()]

    def _require_same_groups(self, saved: list[Any]) -> None:
        """`load_into` would let an optimizer take only some of a saved one's parameters."""
        if not self._held.optimizers:
            self._unused += [OPTIMIZERS] * bool(saved)
            return
        live = [[len(g["params"]) for g in each.param_groups] for each in self._held.optimizers]
        try:
            sizes = [
                [len(self._mapping(g)["params"]) for g in self._mapping(each)["param_groups"]]
                for each in saved
            ]
        except (KeyError, TypeError):
            raise not_as_written(self._uri) from None
        if sizes != live:
            raise MismatchError(
                f"{self._uri}: the groups of its optimizers have {sizes} parameters, not {live}. "
                "Build the optimizers as they were when it was saved, and in that order."
            )

    def request(self, changes: Changes) -> RestoreRequest:
        held = self._held
        keyed = [(each, f"{OPTIMIZERS}.{n}") for n, each in enumerate(held.optimizers)]
        return RestoreRequest(
            model=held.model,
            key=MODEL,
            strict=True,
            device="auto",
            optimizers=keyed,
            optimizer_location=None,
            folder=self._location,
            changes=changes,
            is_atomic=False,
            adapter_name=None,
            keeps_state_dtypes=self._has_same_dtypes(),
        )

    def _has_same_dtypes(self) -> bool:
        names = ModelNames(self._uri, self._held.model)
        saved = (info for info in self.weights.tensors.values() if info.path[0] == MODEL)
        pairs = ((names.find(str(info.path[-1])), info) for info in saved)
        return all(own.dtype == i.dtype for own, i in pairs if isinstance(own, torch.nn.Parameter))

    def finish(self) -> None:
        if self._unused:
            warnings.warn(
                f"{self._uri} also holds {listed(self._unused)}, which this run does not restore.",
                stacklevel=1,
            )
        if self.header.world_size != self._size:
            warnings.warn(
                f"{self._uri} was saved by a world of {self.header.world_size}, and this one has "
                f"{self._size}. So no rank's own state was restored: rank_state and the random "
                "generators are as they were, and all ranks have rank 0's buffers.",
                stacklevel=1,
            )
        if (randoms := self.objects.apply()) is not None:
            random_states.restore(randoms, self._held.device)


def _narrowed(checkpoint: Checkpoint, root: Any) -> Selected:
    tensors = name_tensors(checkpoint.manifest.uri, root, checkpoint.options.config)
    return replace(checkpoint.selected, root=root, tensors=tensors)

"""`load_into`: match everything first, then read, then let the model and optimizer take it in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import IncompleteLoadError, MismatchError
from shardload._base.text import listed, quoted
from shardload._distributed.devices import Device
from shardload._model import atomic, locating, text_keys, writable
from shardload._model.changes import Changes
from shardload._model.custom_code import custom_code, overrides_load_state_dict
from shardload._model.demand_builder import DemandBuilder, any_rank
from shardload._model.hugging_face import conversions
from shardload._model.layout import Layouts
from shardload._model.names import ModelNames, canonical
from shardload._model.optimizer import optimizer_state
from shardload._model.optimizer.optimizer_matching import Matcher
from shardload._model.optimizer.optimizer_state import OptimizerState
from shardload._model.optimizer.saved_optimizers import SavedOptimizer, optimizers_in
from shardload._model.peft.parts import OLDEST_PEFT, Parts, peft_model_in
from shardload._model.weights import Model, NotExpected, Weights
from shardload._planning import pruning, renaming
from shardload._planning.selection import Selected, Selection
from shardload._read.checkpoint import Checkpoint
from shardload._read.report import Report, joined
from shardload._storage.location import Location
from shardload._types.restart import Restart
from shardload._types.tree import dense_in

# What Transformers' Trainer and Accelerate call the optimizer's file, or its folder under FSDP.
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0")


@dataclass(frozen=True)
class Restored:
    """What `load_into` found besides the weights.

    Attributes:
        extra: The saved object without its model and optimizers.
        missing: The model's names that the checkpoint lacks.
        unexpected: The saved names that the model has no place for.
        report: What was read, and how far it was checked.
    """

    extra: Any
    missing: list[str]
    unexpected: list[str]
    report: Report


@dataclass(frozen=True)
class RestoreRequest:
    model: Model
    key: str | None
    strict: bool
    device: Device
    optimizers: Sequence[tuple[torch.optim.Optimizer, str | None]]  # each with its key
    optimizer_location: Location | None
    folder: Location  # if it is one, an optimizer's own file is looked for in it
    changes: Changes
    is_atomic: bool
    adapter_name: str | None
    keeps_state_dtypes: bool = False  # where torch would cast an optimizer's to the parameter's


def restore(checkpoint: Checkpoint, goal: RestoreRequest, part: Selected | None = None) -> Restored:
    """With `part`, this rank sees no more of the checkpoint than that."""
    work, report = _read(checkpoint, goal, part)
    return checkpoint.channel.together(lambda: work.finish(report))


def stage(checkpoint: Checkpoint, goal: RestoreRequest) -> Callable[[atomic.UndoLog], Restored]:
    """Read all beside the model. What this returns writes it, and needs no open checkpoint."""
    work, report = _read(checkpoint, goal)
    return partial(work.finish_undoably, report)


def _read(
    checkpoint: Checkpoint, goal: RestoreRequest, part: Selected | None = None
) -> tuple["_Restoration", Report]:
    channel, main = checkpoint.channel, _demand_on(checkpoint, part)
    work = channel.together(lambda: _Restoration(main, goal))
    is_elsewhere = goal.optimizer_location is not None or not work.saved_optimizers
    other = None
    if any_rank(channel, bool(goal.optimizers) and is_elsewhere):
        other = _demand_on(_open_optimizer_file(checkpoint, goal))
    channel.together(lambda: work.request_optimizers(other or main))
    # The optimizer's file goes first, since reading it changes nothing.
    reports = [other.read()] if other else []
    work.weights.before_read(goal.changes)
    try:
        reports.append(main.read())
    except Restart as restart:
        # Only a load that must fill every name is sure to overwrite what a wrong one wrote.
        may_stay = not goal.is_atomic and (not goal.strict or work.has_custom_code)
        if restart.is_misread and any_rank(channel, may_stay):
            raise IncompleteLoadError(
                f"{main.uri}: its header was damaged on the way, so values may have been "
                "written under a wrong name. Build the model anew, and load it again."
            ) from None
        raise
    channel.together(work.weights.compare_ties)
    return work, joined(*reports) if other else reports[0]


def _demand_on(checkpoint: Checkpoint, part: Selected | None = None) -> DemandBuilder:
    selected = part or checkpoint.selected
    return DemandBuilder(checkpoint, selected, selected.root)


def _open_optimizer_file(main: Checkpoint, goal: RestoreRequest) -> Checkpoint:
    def opened(location: Location) -> Checkpoint:
        return main.open_another(replace(main.options, location=location, selection=Selection()))

    if goal.optimizer_location is not None:
        return opened(goal.optimizer_location)
    is_folder = goal.folder.handle is None and main.manifest.files[0].name != goal.folder.name
    for name in _OPTIMIZER_FILES if is_folder else ():
        try:
            return opened(goal.folder.child(name))
        except (FileNotFoundError, PermissionError):  # without the right to list, S3 says 403
            continue
    beside = f", and none of {listed(_OPTIMIZER_FILES)} could be read beside it" * is_folder
    raise MismatchError(
        f"{main.manifest.uri} holds no optimizer state dict{beside}. If that is in a file of its "
        "own, pass optimizer_uri=; to start the optimizer afresh, leave optimizer= out."
    )


class _Restoration:
    def __init__(self, demands: DemandBuilder, goal: RestoreRequest) -> None:
        self._demands, self._goal = demands, goal
        self._names = ModelNames(demands.uri, goal.model)
        writable.require_unmanaged(demands.uri, goal.model, self._names.tensors)
        if goal.is_atomic:
            for optimizer, _ in goal.optimizers:
                atomic.require_plain_optimizer(demands.uri, optimizer)
        self.saved_optimizers = optimizers_in(demands.selected.root)
        model = goal.model
        self._saved = self._locate(model, self._names)
        # A file without a wrapper's prefix is for the `load_state_dict` of what it wraps.
        while inner := _wrapped_in(model, self._saved):
            model = inner[0]
            self._names = ModelNames(demands.uri, model)
            self._saved = self._locate(model, self._names)
        # Only torch.save keeps the order of a state dict.
        self._is_ordered = demands.manifest.format in ("torch", "torch-legacy")
        saved, not_expected = self._with_own_names(model)
        self._is_ordered &= saved is self._saved
        self._saved = saved
        if goal.is_atomic:
            atomic.require_plain_modules(demands.uri, model)
        self.has_custom_code = self._names.has_custom_code
        self._layouts = Layouts(demands.uri, goal.model, goal.device)
        self.weights = Weights(
            demands,
            model,
            self._names,
            self._layouts,
            self._saved,
            goal.strict,
            goal.is_atomic,
            not_expected,
        )
        demands.add_whole(self._saved.rest)
        self._optimizers: list[OptimizerState] = []

    def _locate(self, model: Model, names: ModelNames) -> locating.SavedModel:
        demands, whole = self._demands, self._demands.selected.root
        root = pruning.without(whole, (saved.path for saved in self.saved_optimizers))
        nested = not overrides_load_state_dict(model)
        saved = locating.model_in(
            demands.uri, root, demands.tensors_in(root), names, self._goal.key, nested=nested
        )
        if names.has_custom_code:  # its own state dict may hold an optimizer
            members, _ = renaming.split_off(whole, saved.prefix)
            saved.entries.update((str(k), node) for k, node in members if names.has(str(k)))
        return saved

    def _with_own_names(self, model: Any) -> tuple[locating.SavedModel, NotExpected]:
        """The files of Transformers and of PEFT are not their models' state dicts."""
        adapter = self._goal.adapter_name
        if (wrapped := peft_model_in(model)) is not None:
            parts = Parts(self._demands, model, wrapped, self._names)
            return parts.find(self._saved, adapter, self._as_base) or (self._saved, NotExpected())
        if adapter is not None:
            raise ValueError(f"adapter_name= needs a PeftModel, of PEFT {OLDEST_PEFT} or later")
        return self._converted(model, self._names, self._saved), NotExpected()

    def _as_base(self, base: torch.nn.Module) -> locating.SavedModel:
        names = ModelNames(self._demands.uri, base)
        return self._converted(base, names, self._locate(base, names))

    def _converted(
        self, model: Model, names: ModelNames, saved: locating.SavedModel
    ) -> locating.SavedModel:
        if (pretrained := conversions.pretrained_in(model)) is None:
            return saved
        demands, entries = self._demands, saved.entries
        infos = {info.path[0]: info for info in demands.tensors_in(entries) if len(info.path) == 1}
        found = conversions.converted(demands.uri, pretrained, names, entries, infos)
        return saved._replace(entries=found) if found else saved

    def request_optimizers(self, demands: DemandBuilder) -> None:
        if not self._goal.optimizers:
            return
        is_main = demands is self._demands
        found = self.saved_optimizers if is_main else optimizers_in(demands.selected.root)
        if not found:
            raise MismatchError(
                f"{demands.uri} holds no optimizer state dict. Pass the file that has it as "
                "optimizer_uri=; to start the optimizer afresh, leave optimizer= out."
            )
        order = list(map(self._names.find, self._saved.entries)) if self._is_ordered else []
        infos = {id(info.node): info for info in reversed(list(demands.selected.tensors.values()))}
        matcher = Matcher(self._names, self._saved.prefix, order, infos, self.weights.saved_shape)
        taken: set[str] = set()
        for optimizer, key in self._goal.optimizers:
            pairing = optimizer_state.choose(demands.uri, optimizer, found, key, matcher)
            _require_unfiltered(demands, pairing.saved)
            if pairing.saved.key in taken and not pairing.is_by_name:
                raise MismatchError(
                    f"{demands.uri}: two optimizers would get the state under "
                    f"{quoted(pairing.saved.key)}. Pass optimizer_key= with a key for each."
                )
            taken.add(pairing.saved.key)
            self._optimizers.append(
                OptimizerState(
                    demands,
                    optimizer,
                    pairing,
                    matcher,
                    self._layouts,
                    casts_late=self.has_custom_code,
                    never_casts=self._goal.keeps_state_dtypes,
                )
            )

    def finish(self, report: Report) -> Restored:
        changes = self._goal.changes
        missing, unexpected = self.weights.apply(changes)
        for optimizer in self._optimizers:
            changes.optimizer = True
            optimizer.apply()
        return Restored(self._extra(), missing, unexpected, report)

    def finish_undoably(self, report: Report, log: atomic.UndoLog) -> Restored:
        extra = self._extra()
        missing, unexpected = self.weights.apply_undoably(log)
        for (optimizer, _), state in zip(self._goal.optimizers, self._optimizers, strict=True):
            log.keep(optimizer)
            state.apply()
        return Restored(extra, missing, unexpected, report)

    def _extra(self) -> Any:
        extra = self._demands.builder().build({**self._saved.rest, **self.weights.extra})
        text_keys.restore_or_warn(self._demands.manifest, extra)
        return extra


def _wrapped_in(model: Model, saved: locating.SavedModel) -> list[torch.nn.Module]:
    """The module that DDP or `torch.compile` wraps, if that matters and the names are its own."""
    if not isinstance(model, torch.nn.Module) or any(custom_code(model, True)):
        return []
    children = torch_internals.child_modules(model)
    if len(children) != 1 or torch_internals.own_tensors(model):
        return []
    [(name, inner)] = children.items()
    if canonical(name) or any(key.startswith(f"{name}.") for key in saved.entries):
        return []
    return [inner] if overrides_load_state_dict(inner) or _wrapped_in(inner, saved) else []


def _require_unfiltered(demands: DemandBuilder, saved: SavedOptimizer) -> None:
    """Filters drop only tensors, so what they leave looks like an optimizer that never stepped."""
    if not demands.options.selection.is_filtered or dense_in(saved.states):
        return
    before = optimizers_in(demands.manifest.root)
    same = [other for other in before if other.key == saved.key] or before
    if any(dense_in(other.states) for other in same):
        raise MismatchError(
            f"{demands.uri}: include= or exclude= leaves out the state of the optimizer under "
            f"{quoted(saved.key)}. Let it through, or leave optimizer= out to start it afresh."
        )

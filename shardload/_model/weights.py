"""The model's part of a restore: match and validate it, ask for its tensors, and hand them over."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU
from shardload._model import (
    atomic,
    matching,
    placing,
    saved_dtensors,
    text_keys,
    ties,
    torch_loading,
    writable,
)
from shardload._model.changes import Changes
from shardload._model.demand_builder import DemandBuilder
from shardload._model.layout import Layout, Layouts, is_dtensor, is_plain, is_strided, local_of
from shardload._model.locating import SavedModel
from shardload._model.match_validator import MatchValidator
from shardload._model.matching import Assignment
from shardload._model.names import ModelNames, canonical
from shardload._model.scales import Scales
from shardload._rebuild.builder import Builder
from shardload._types.manifest import TensorInfo

Model = torch.nn.Module | Mapping[str, Any]

_EXCLUDE = "with exclude="


class NotExpected(NamedTuple):
    """The part of a model that another checkpoint is for, as an adapter's is for its base."""

    keys: Collection[str] = ()
    on_meta: Collection[int] = ()  # the ids of the tensors that may stay there for now
    is_base: bool = False


class Weights:
    """Making one changes nothing in the model, and raises if it is known not to fit."""

    def __init__(
        self,
        demands: DemandBuilder,
        model: Model,
        names: ModelNames,
        layouts: Layouts,
        saved: SavedModel,
        strict: bool,
        is_atomic: bool,
        not_expected: NotExpected,
    ) -> None:
        self._is_atomic, self._not_expected = is_atomic, not_expected
        # If not, nothing is written before all has been read.
        self._reads_in_place = demands.options.cache is None and not is_atomic
        self._demands, self._model, self._names, self._layouts = demands, model, names, layouts
        self._strict, self._is_bare = strict, not saved.prefix
        self._saved_names = _names_by_key(demands.uri, saved.entries, names)
        self._nodes = {key: saved.entries[name] for key, name in self._saved_names.items()}
        self._infos: dict[str, TensorInfo | None] = dict.fromkeys(self._nodes)
        for info in demands.tensors_in(self._nodes):
            if len(info.path) == 1:
                [key] = info.path
                live = names.tensors.get(key)
                self._infos[key] = saved_dtensors.usable(demands.uri, info, live, layouts)
        self._nodes.update((key, info.node) for key, info in self._infos.items() if info)
        self._validator = MatchValidator(demands.uri, names, list(saved.entries), demands.selected)
        self._scales = Scales(demands.manifest, names.tensors)
        # Entries beside a bare state dict that the model has no use for, such as "step".
        self.extra: dict[str, Any] = {}
        if isinstance(model, torch.nn.Module):
            self._versions = _versions_by_path(model, saved.versions)
            self._match = matching.match_module(model, self._infos, self._versions)
        else:
            self._match = matching.match_tensors(names.tensors, self._infos)
        self._validate()
        self._in_place: list[tuple[Assignment, int, Layout]] = []
        self._staged: list[tuple[Assignment, int | None, Layout]] = []
        self._shared: list[Assignment] = []  # staged, since they may share memory
        self._request()
        self._unread_ties = self._request_ties()

    def saved_shape(self, tensor: torch.Tensor, key: str | None) -> tuple[int, ...] | None:
        """The shape that loading may give `tensor`, if it can change its shape at all."""
        if is_dtensor(tensor) or not (self._names.has_custom_code or not is_plain(tensor)):
            return None
        info = self._infos.get(key or "")
        return info.shape if info else None

    def _validate(self) -> None:
        match, validator, uri = self._match, self._validator, self._demands.uri
        copies = [*match.early, *match.late]
        loaded = [*(copy.key for copy in copies), *match.for_custom_code]
        if match.errors:
            is_safe = not self._separation(loaded, [*match.missing, *match.errors])
            validator.require_no_errors([*match.errors.values()], match.errors if is_safe else ())
        if not loaded:
            raise validator.nothing_matched()
        validator.require_values(copies)
        if self._is_atomic:
            atomic.require_plain_tensors(uri, copies)
        for key in loaded:
            if key in self._names.tensors:
                writable.require_memory(uri, canonical(key), self._names.tensors[key])
        written = {placing.identity(copy.destination) for copy in copies}
        self._excuse(match.missing, match.unexpected, written)
        self._require_scales(loaded, match.missing)
        if self._strict and not match.may_excuse_names:
            # Custom code may yet fill a tied tensor under its other name.
            tied = self._tied_keys() if match.for_custom_code else ()
            missing = [key for key in match.missing if key not in tied]
            validator.require_same_names(*self._as_saved(missing, match.unexpected))
        if not match.has_custom_code:
            written.update(map(placing.identity, match.defaulted))
            self._require_all_real(written)

    def _require_all_real(self, written: set[Hashable]) -> None:
        _, waiting, is_base = self._not_expected
        self._validator.require_all_real(self._all_tensors(), {*written, *waiting}, is_base)

    def _separation(self, loaded: Iterable[str], missing: Collection[str]) -> str | None:
        infos = {key: info for key in loaded if (info := self._infos[key])}
        return self._scales.separation(infos, missing)

    def _require_scales(self, loaded: Iterable[str], missing: Collection[str]) -> None:
        if cause := self._separation(loaded, missing):
            raise MismatchError(f"{self._demands.uri} {cause}")

    def _tied_keys(self) -> set[str]:
        keys = defaultdict(list)
        for key, tensor in self._names.tensors.items():
            keys[placing.identity(tensor)].append(key)
        return {key for tied in keys.values() if len(tied) > 1 for key in tied}

    def _all_tensors(self) -> dict[str, torch.Tensor]:
        """By path, and with the buffers that are never saved."""
        if not isinstance(self._model, torch.nn.Module):
            return self._names.tensors
        return {
            f"{path}.{name}".removeprefix("."): tensor
            for path, module in self._model.named_modules(remove_duplicate=False)
            for tensors in (module.named_parameters, module.named_buffers)
            for name, tensor in tensors(recurse=False, remove_duplicate=False)
        }

    def _excuse(self, missing: list[str], unexpected: list[str], written: set[Hashable]) -> None:
        """A tied tensor needs to be saved under only one of its names."""
        if missing:
            own = {**self._names.tensors, **self._all_tensors()}
            missing[:] = [
                key
                for key in missing
                if key not in self._not_expected.keys
                if key not in own or placing.identity(own[key]) not in written
            ]
        beside = {k for k in unexpected if self._is_bare and self._infos.get(k, ...) is None}
        self.extra.update((self._saved_names[k], self._nodes[k]) for k in unexpected if k in beside)
        unexpected[:] = [key for key in unexpected if key not in beside]

    def _as_saved(self, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        saved = self._saved_names
        return list(map(canonical, missing)), [saved.get(k) or canonical(k) for k in unexpected]

    def _request(self) -> None:
        demands, match = self._demands, self._match
        # A tied tensor is read under the last of its names.
        last = {placing.identity(copy.destination): copy.key for copy in match.early}
        early = [c for c in match.early if last[placing.identity(c.destination)] == c.key]
        overlapping = placing.overlapping(copy.destination for copy in early)
        self._shared = [copy for copy in early if id(copy.destination) in overlapping]
        for copy in early:
            key, destination, source = copy
            layout = self._layouts.of(canonical(key), destination)
            takes_bytes = placing.can_adopt(destination) or (
                is_plain(destination) and not destination.is_meta
            )
            if takes_bytes and _is_dense(source, layout) and id(destination) not in overlapping:
                in_place = self._reads_in_place and not destination.is_meta
                local = local_of(destination) if in_place else None
                if self._is_atomic and not destination.is_meta and demands.options.cache is None:
                    layout = replace(layout, device=CPU)  # a GPU seldom has room for it twice
                target = demands.add(source, layout, destination.dtype, local)
                self._in_place.append((copy, target, layout))
            else:
                self._stage(copy, layout)
        for copy in match.late:
            self._stage(copy, self._layouts.of(canonical(copy.key), copy.destination))
        whole = [self._nodes[key] for key in match.for_custom_code]
        whole += (copy.source.node for copy, target, _ in self._staged if target is None)
        demands.add_whole([whole, self.extra])

    def _stage(self, copy: Assignment, layout: Layout) -> None:
        """Read it beside the model. It keeps its dtype, as custom code may change the model's."""
        _, destination, source = copy
        target = None
        if _is_dense(source, layout) and (is_dtensor(destination) or destination.is_meta):
            place = layout if placing.can_adopt(destination) else replace(layout, device=CPU)
            target = self._demands.add(source, place, source.parts[0].dtype)
        self._staged.append((copy, target, layout))

    def _request_ties(self) -> list[tuple[Assignment, int, Assignment, int]]:
        """Refuses a tie whose checksums differ. Returns those to compare once read, by target."""
        demands, copies = self._demands, [*self._match.early, *self._match.late]
        last = {placing.identity(copy.destination): copy for copy in copies}
        targets = {copy.key: target for copy, target, _ in self._in_place}

        def target_of(copy: Assignment, layout: Layout) -> int:
            if copy.key not in targets:
                on_cpu = replace(layout, device=CPU)
                targets[copy.key] = demands.add(copy.source, on_cpu, copy.destination.dtype)
            return targets[copy.key]

        unread = []
        for copy in copies:
            if (other := last[placing.identity(copy.destination)]) is copy:
                continue
            layout = self._layouts.of(canonical(copy.key), copy.destination)
            if not (_is_dense(copy.source, layout) and _is_dense(other.source, layout)):
                continue
            is_equal = ties.saved_equal(copy.source, other.source, demands.manifest.records)
            if is_equal is None:
                unread.append((copy, target_of(copy, layout), other, target_of(other, layout)))
            elif not is_equal:
                raise self._contradiction(copy, other)
        return unread

    def _contradiction(self, copy: Assignment, other: Assignment | None) -> MismatchError:
        partner = canonical(other.key) if other else None
        return ties.contradiction(self._demands.uri, canonical(copy.key), partner, _EXCLUDE)

    def before_read(self, changes: Changes) -> None:
        if self._reads_in_place and any(
            not copy.destination.is_meta for copy, _, _ in self._in_place
        ):
            self._before_write(changes)

    def _before_write(self, changes: Changes) -> None:
        changes.model = True
        self._mark_written()

    def _mark_written(self) -> None:
        for copy in self._match.early:  # each name of a tie may have a counter of its own
            if is_strided(copy.destination):
                placing.mark_written(copy.destination)

    def compare_ties(self) -> None:
        """Call once the tensors are read."""
        targets = self._demands.targets
        for copy, at, other, other_at in self._unread_ties:
            if ties.crc_of(targets[at]) != ties.crc_of(targets[other_at]):
                raise self._contradiction(copy, other)

    def apply(self, changes: Changes) -> tuple[list[str], list[str]]:
        """Call once the ties are compared. Returns the missing and the unexpected names."""
        self._before_write(changes)
        model, match, targets = self._model, self._match, self._demands.targets
        is_cached = self._demands.options.cache is not None
        if is_cached and match.has_custom_code:  # it may write to what it is given
            targets[:] = [target.clone() for target in targets]
        for (_, destination, _), target, layout in self._in_place:
            if destination.is_meta:
                placing.adopt(destination, targets[target], layout)
            elif is_cached:
                with placing.writing_to(destination):
                    local_of(destination).copy_(targets[target])
        builder = self._demands.builder()
        staged = self._staged_values(builder)
        names = self._as_saved(match.missing, match.unexpected)
        if not isinstance(model, torch.nn.Module):
            for (key, destination, _), _, layout in self._staged:
                placing.copy_into(destination, staged[key], layout)
        elif match.has_custom_code or staged or match.defaulted:
            custom = builder.build({key: self._nodes[key] for key in match.for_custom_code})
            text_keys.restore_or_warn(self._demands.manifest, custom)
            names = self._let_torch_load(model, staged | custom, builder.build(self._versions))
        else:
            for module in model.modules():
                torch_internals.run_load_post_hooks(module)
        if not match.has_custom_code:  # which may change any value
            self._require_shared_kept(staged)
        return names

    def apply_undoably(self, log: atomic.UndoLog) -> tuple[list[str], list[str]]:
        """`apply`, for a model that has no loading code of its own."""
        model, match, targets = self._model, self._match, self._demands.targets
        staged = self._staged_values(self._demands.builder())
        is_cached = self._demands.options.cache is not None
        self._mark_written()
        for (_, destination, _), target, layout in self._in_place:
            if destination.is_meta:
                log.adopt(destination, targets[target], layout)
            else:
                log.exchange(destination, targets[target].clone() if is_cached else targets[target])
        for (key, destination, _), _, layout in self._staged:
            log.copy_into(destination, staged[key], layout)
        for count in match.defaulted:
            log.copy_into(count, torch.tensor(0), self._layouts.of("a count of batches", count))
        for module in model.modules() if isinstance(model, torch.nn.Module) else ():
            torch_internals.run_load_post_hooks(module)
        self._require_shared_kept(staged)
        return self._as_saved(match.missing, match.unexpected)

    def _staged_values(self, builder: Builder) -> dict[str, Any]:
        targets = self._demands.targets
        return {
            copy.key: builder.build(copy.source.node) if at is None else layout.wrap(targets[at])
            for copy, at, layout in self._staged
        }

    def _require_shared_kept(self, staged: Mapping[str, torch.Tensor]) -> None:
        """Tensors may share only some elements, or have them in another order, as a transpose."""
        for copy in self._shared:
            if copy.source.kind == "dense" and is_plain(copy.destination):
                now = local_of(copy.destination)
                if ties.crc_of(now) != ties.crc_of(local_of(staged[copy.key]).to(now.dtype)):
                    raise self._contradiction(copy, None)

    def _let_torch_load(
        self, model: torch.nn.Module, values: dict[str, Any], versions: dict[str, Any]
    ) -> tuple[list[str], list[str]]:
        # A tensor that was read in place stands for itself, and one with no place is never used.
        values = {**{copy.key: copy.destination for copy in self._match.early}, **values}
        state: Any = OrderedDict((key, values.get(key)) for key in self._nodes)
        if versions:
            state._metadata = OrderedDict(versions)
        spare = {id(values[copy.key]) for copy, target, _ in self._staged if target is not None}
        outcome = torch_loading.load_state_dict(
            model, state, self._layouts, strict=self._strict, spare=spare, excuse=self._excuse
        )
        validator = self._validator
        validator.require_no_errors(outcome.errors, ())
        if len(self._nodes) == len(self.extra) + len(self._nodes.keys() & outcome.unexpected):
            raise validator.nothing_matched()
        self._require_scales(self._nodes.keys() - outcome.unexpected, outcome.missing)
        missing, unexpected = self._as_saved(outcome.missing, outcome.unexpected)
        if self._strict:
            validator.require_same_names(missing, unexpected)
        self._require_all_real(set())
        return missing, unexpected


def _is_dense(source: TensorInfo, layout: Layout) -> bool:
    return source.kind == "dense" and source.shape == layout.shape


def _names_by_key(uri: str, entries: Mapping[str, Any], names: ModelNames) -> dict[str, str]:
    """The saved names, by the keys that the model would use."""
    found: dict[str, str] = {}
    for name in entries:
        if (other := found.setdefault(names.key_for(name), name)) != name:
            raise MismatchError(
                f"{uri} is ambiguous: {quoted(other)} and {quoted(name)} name the same "
                "part of the model. Leave one out with exclude=."
            )
    return found


def _versions_by_path(model: torch.nn.Module, versions: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict's `_metadata`, for a model that may be wrapped otherwise than the saved one."""
    saved = defaultdict(list)
    for name, node in versions.items():
        saved[canonical(name)].append(node)
    # Those that only custom code makes have no path yet.
    found = {name: nodes[-1] for name, nodes in saved.items()}
    # A wrapper shares its name with what it wraps, so pair them from the inside out.
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)] if saved else []
    for path in reversed(paths):
        if nodes := saved.get(canonical(path)):
            found[path] = nodes.pop() if len(nodes) > 1 else nodes[0]
    return found

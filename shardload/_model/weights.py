"""The model's part of a restore: match and judge it, ask for its tensors, then hand them over."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU
from shardload._model import matching, placing, saved_dtensors, torch_loading
from shardload._model.filling import Filling
from shardload._model.layout import Layout, Layouts, is_dtensor, is_plain, local_of
from shardload._model.locating import SavedModel
from shardload._model.matching import Copy
from shardload._model.names import ModelNames, canonical
from shardload._model.verdict import Verdict
from shardload._types.manifest import TensorInfo

Model = torch.nn.Module | Mapping[str, Any]


class Weights:
    """Making one changes nothing in the model, and raises if it is known not to fit."""

    def __init__(
        self,
        filling: Filling,
        model: Model,
        names: ModelNames,
        layouts: Layouts,
        saved: SavedModel,
        strict: bool,
    ) -> None:
        self._filling, self._model, self._names, self._layouts = filling, model, names, layouts
        self._strict, self._is_bare = strict, not saved.prefix
        self._saved_names = _names_by_key(filling.uri, saved.entries, names)
        self._nodes = {key: saved.entries[name] for key, name in self._saved_names.items()}
        self._infos: dict[str, TensorInfo | None] = dict.fromkeys(self._nodes)
        for info in filling.tensors_in(self._nodes):
            if len(info.path) == 1:
                [key] = info.path
                live = names.tensors.get(key)
                self._infos[key] = saved_dtensors.usable(filling.uri, info, live, layouts)
        self._nodes.update((key, info.node) for key, info in self._infos.items() if info)
        self._verdict = Verdict(filling.uri, names, list(saved.entries))
        # Entries beside a bare state dict that the model has no use for, such as "step".
        self.extra: dict[str, Any] = {}
        if isinstance(model, torch.nn.Module):
            self._versions = _versions_by_path(model, saved.versions)
            self._match = matching.match_module(model, self._infos, self._versions)
        else:
            self._match = matching.match_tensors(names.tensors, self._infos)
        self._judge()
        self._in_place: list[tuple[Copy, int, Layout]] = []
        self._staged: list[tuple[Copy, int | None, Layout]] = []
        self._request()

    def saved_shape(self, tensor: torch.Tensor, key: str | None) -> tuple[int, ...] | None:
        """The shape that loading may give `tensor`, if it can change its shape at all."""
        if is_dtensor(tensor) or not (self._names.has_custom_code or not is_plain(tensor)):
            return None
        info = self._infos.get(key or "")
        return info.shape if info else None

    def _judge(self) -> None:
        match, verdict = self._match, self._verdict
        verdict.require_no_errors(list(match.errors.values()), match.errors)
        copies = [*match.early, *match.late]
        if not (copies or match.for_custom_code):
            raise verdict.nothing_matched(list(self._filling.selected.tensors))
        verdict.require_values(copies, self._filling.manifest.records)
        written = {placing.identity(copy.destination) for copy in copies}
        self._excuse(match.missing, match.unexpected, written)
        if self._strict and not match.may_excuse_names:
            # Custom code may yet fill a tied tensor under its other name.
            tied = self._tied_keys() if match.for_custom_code else ()
            missing = [key for key in match.missing if key not in tied]
            verdict.require_same_names(*self._as_saved(missing, match.unexpected))
        if not match.has_custom_code:
            written.update(map(placing.identity, match.defaulted))
            verdict.require_all_real(self._all_tensors(), written)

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
                if key not in own or placing.identity(own[key]) not in written
            ]
        beside = {k for k in unexpected if self._is_bare and self._infos.get(k, ...) is None}
        self.extra.update((self._saved_names[k], self._nodes[k]) for k in unexpected if k in beside)
        unexpected[:] = [key for key in unexpected if key not in beside]

    def _as_saved(self, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        saved = self._saved_names
        return list(map(canonical, missing)), [saved.get(k) or canonical(k) for k in unexpected]

    def _request(self) -> None:
        filling, match = self._filling, self._match
        # Of the names of a tied tensor, the last one counts.
        last = {placing.identity(copy.destination): copy.key for copy in match.early}
        early = [c for c in match.early if last[placing.identity(c.destination)] == c.key]
        overlapping = placing.overlapping(copy.destination for copy in early)
        for copy in early:
            key, destination, source = copy
            layout = self._layouts.of(canonical(key), destination)
            takes_bytes = placing.can_adopt(destination) or (
                is_plain(destination) and not destination.is_meta
            )
            if takes_bytes and _is_dense(source, layout) and id(destination) not in overlapping:
                in_place = not destination.is_meta and filling.job.cache is None
                local = local_of(destination) if in_place else None
                target = filling.add(source, layout, destination.dtype, local)
                self._in_place.append((copy, target, layout))
            else:
                self._stage(copy, layout)
        for copy in match.late:
            self._stage(copy, self._layouts.of(canonical(copy.key), copy.destination))
        whole = [self._nodes[key] for key in match.for_custom_code]
        whole += (copy.source.node for copy, target, _ in self._staged if target is None)
        filling.add_whole([whole, self.extra])

    def _stage(self, copy: Copy, layout: Layout) -> None:
        """Read it beside the model. It keeps its dtype, as custom code may change the model's."""
        _, destination, source = copy
        target = None
        if _is_dense(source, layout) and (is_dtensor(destination) or destination.is_meta):
            place = layout if placing.can_adopt(destination) else replace(layout, device=CPU)
            target = self._filling.add(source, place, source.parts[0].dtype)
        self._staged.append((copy, target, layout))

    def apply(self) -> tuple[list[str], list[str]]:
        """Call once the tensors are read. Returns the missing and the unexpected names."""
        model, match, targets = self._model, self._match, self._filling.targets
        is_cached = self._filling.job.cache is not None
        if is_cached and match.has_custom_code:  # it may write to what it is given
            targets[:] = [target.clone() for target in targets]
        with torch.no_grad():
            for (_, destination, _), target, layout in self._in_place:
                if destination.is_meta:
                    placing.adopt(destination, targets[target], layout)
                elif is_cached:
                    local_of(destination).copy_(targets[target])
                else:  # autograd did not see the bytes arrive
                    torch.autograd.graph.increment_version(destination)
        builder = self._filling.builder()
        staged = {
            copy.key: builder.build(copy.source.node) if at is None else layout.wrap(targets[at])
            for copy, at, layout in self._staged
        }
        if not isinstance(model, torch.nn.Module):
            for (key, destination, _), _, layout in self._staged:
                placing.copy_into(destination, staged[key], layout)
        elif match.has_custom_code or staged or match.defaulted:
            staged.update(builder.build({key: self._nodes[key] for key in match.for_custom_code}))
            return self._let_torch_load(model, staged, builder.build(self._versions))
        else:
            for module in model.modules():
                torch_internals.run_load_post_hooks(module)
        return self._as_saved(match.missing, match.unexpected)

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
        verdict = self._verdict.after_writing()
        verdict.require_no_errors(outcome.errors, ())
        if len(self._nodes) == len(self.extra) + len(self._nodes.keys() & outcome.unexpected):
            raise verdict.nothing_matched(list(self._filling.selected.tensors))
        missing, unexpected = self._as_saved(outcome.missing, outcome.unexpected)
        if self._strict:
            verdict.require_same_names(missing, unexpected)
        verdict.require_all_real(self._all_tensors(), set())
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

"""`load_into`: match everything first, then read, then let the model and optimizer take it in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._distributed.devices import Device
from shardload._engine import collective
from shardload._engine.job import Job
from shardload._engine.memory import CPU
from shardload._engine.report import Report
from shardload._formats.naming import name_tensors
from shardload._model import locating, verdict
from shardload._model.dry_run import Copy, DryRun
from shardload._model.filling import Filling, adopt, copy_whole
from shardload._model.layout import Layout, is_plain, layout_of, local_of
from shardload._model.names import ModelNames, canonical
from shardload._model.optimizer_state import OptimizerState
from shardload._planning import pruning
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import Tiled, View


@dataclass(frozen=True)
class Restored:
    """`extra` is the saved object without its model and optimizers."""

    extra: Any
    missing: list[str]
    unexpected: list[str]
    report: Report


@dataclass(frozen=True)
class Goal:
    model: torch.nn.Module | Mapping[str, Any]
    optimizer: torch.optim.Optimizer | None
    key: str | None
    optimizer_key: str | None
    strict: bool
    device: Device


def restore(channel: Channel, job: Job, goal: Goal) -> Restored:
    manifest = collective.shared_manifest(channel, job)
    work = channel.together(lambda: _Restoration(job, manifest, goal))
    allocation, skipped = channel.together(work.filling.prepare)
    report = collective.fill(
        channel, job, manifest, allocation, skipped, work.device, work.early_reports
    )
    return channel.together(lambda: work.finish(report))


class _Restoration:
    def __init__(self, job: Job, manifest: Manifest, goal: Goal) -> None:
        self._job, self._goal, self._uri = job, goal, manifest.uri
        self._selected = selected = job.select(manifest)
        self._resolver = Resolver(manifest.uri, job.reading.weights_only)
        self._infos = {id(info.node): info for info in reversed(list(selected.tensors.values()))}
        self._names = ModelNames(self._uri, goal.model)
        self.early_reports: list[Report] = []
        self.filling = Filling(job, selected, self._resolver)

        optimizers = list(locating.optimizers_in(selected.root))
        root = pruning.without(selected.root, (path for path, _ in optimizers))
        tensors = self._tensors_in(root)
        saved = locating.model_in(self._uri, root, tensors, self._names, goal.key)
        self._optimizer_state = None
        if goal.optimizer is not None:
            order = [self._names.find(name) for name in saved.entries]
            # Only torch.save keeps the order of a state dict.
            order = order if manifest.format in ("torch", "torch-legacy") else []
            self._optimizer_state = OptimizerState(
                self._uri,
                goal.optimizer,
                optimizers,
                goal.optimizer_key,
                self._names,
                order,
                self._infos,
            )
        self._extra = dict(saved.rest)
        self._run_dry(saved)
        self._judge(saved)
        self._request()

    def _tensors_in(self, node: Any) -> list[TensorInfo]:
        return list(name_tensors(self._uri, node, self._job.config).values())

    def _layout(self, name: str, tensor: Any) -> Layout:
        return layout_of(self._uri, name, tensor, self._goal.device)

    def _read_now(self, tensors: list[TensorInfo]) -> list[Any]:
        """Whole, and by this rank alone."""
        if not tensors:
            return []
        job = replace(self._job, progress=False, cache=None)
        filling = Filling(job, self._selected, self._resolver)
        filling.add_whole(tensors)
        allocation, skipped = filling.prepare()
        manifest = self._selected.manifest
        self.early_reports.append(
            collective.fill(Channel(), job, manifest, allocation, skipped, "cpu")
        )
        return filling.builder().build([info.node for info in tensors])

    def _copy_now(self, copy: Copy) -> None:
        name, destination, source = copy
        values = self._read_now([source])[0] if isinstance(source, TensorInfo) else source
        copy_whole(destination, values, self._layout(name, destination))

    def _run_dry(self, saved: locating.SavedModel) -> None:
        dry_run = DryRun(lambda info: self._read_now([info])[0], self._copy_now)
        self._dry_run = dry_run
        self._saved_names: dict[str, str] = {}  # by the name that the model would use
        builder, odd = Builder(self._resolver, {}, [], CPU), []
        for info in self._tensors_in(saved.entries):
            is_bare = type(info.node) in (View, Tiled)
            if info.kind == "dense" and (is_bare or len(info.path) == 1):
                builder.substitute(info.node, dry_run.stand_in(info))
            else:
                odd.append(info)
        for info, value in zip(odd, self._read_now(odd), strict=True):
            builder.substitute(info.node, value)
        for name in saved.entries:
            if (other := self._saved_names.setdefault(self._names.key_for(name), name)) != name:
                raise MismatchError(
                    f"{self._uri} is ambiguous: {quoted(other)} and {quoted(name)} name the same "
                    "part of the model. Leave one out with exclude=."
                )
        state = builder.build({key: saved.entries[name] for key, name in self._saved_names.items()})
        if isinstance(self._goal.model, torch.nn.Module):
            dry_run.run_on_module(self._goal.model, state, builder.build(saved.versions))
        else:
            dry_run.run_on_tensors(self._names.state, state)

    def _judge(self, saved: locating.SavedModel) -> None:
        dry_run, uri, model = self._dry_run, self._uri, self._goal.model
        verdict.require_no_errors(uri, dry_run.errors)
        own = self._names.state
        matched = {key for key in self._saved_names if key in own} - {*dry_run.unexpected}
        if not (
            matched
            or any(isinstance(c.source, TensorInfo) for c in dry_run.copies)
            or self.early_reports
        ):
            raise verdict.nothing_matched(uri, self._names.known, list(self._selected.tensors))
        # A tied tensor needs to be saved under only one of its names.
        dry_run.missing[:] = [k for k in dry_run.missing if id(own.get(k)) not in dry_run.copied]
        for key in list(dry_run.unexpected) if not saved.prefix else ():
            name = self._saved_names.get(key)
            if name is not None and id(saved.entries[name]) not in self._infos:  # such as "step"
                self._extra[name] = saved.entries[name]
                dry_run.unexpected.remove(key)
        if self._goal.strict and (dry_run.missing or dry_run.unexpected):
            missing, unexpected = self._after_post_hooks()  # a hook may excuse them
            verdict.require_same_names(uri, missing, unexpected, list(saved.entries))
        if isinstance(model, torch.nn.Module):
            own = dict((*model.named_parameters(), *model.named_buffers()))
        verdict.require_all_real(uri, own, dry_run.copied)

    def _after_post_hooks(self) -> tuple[list[str], list[str]]:
        missing, unexpected = list(self._dry_run.missing), list(self._dry_run.unexpected)
        for module in self._dry_run.modules:
            torch_internals.run_load_post_hooks(module, missing, unexpected)
        saved = self._saved_names
        return list(map(canonical, missing)), [saved.get(k) or canonical(k) for k in unexpected]

    def _request(self) -> None:
        filling, records = self.filling, self._selected.manifest.records
        self._streamed: list[tuple[torch.Tensor, int, Layout]] = []
        self._from_memory: list[tuple[Copy, Layout]] = []
        self._kept = self._dry_run.kept_stand_ins()
        whole = [self._extra, *(info.node for _, info in self._kept)]
        self.device = str(CPU)
        for copy in verdict.one_copy_each(self._uri, self._dry_run.copies, records):
            name, destination, source = copy
            layout = self._layout(name, destination)
            self.device = str(layout.device)
            if isinstance(source, TensorInfo) and is_plain(destination):
                in_place = not destination.is_meta and self._job.cache is None
                local = local_of(destination) if in_place else None
                target = filling.add(source, layout, destination.dtype, local)
                self._streamed.append((destination, target, layout))
            else:
                self._from_memory.append((copy, layout))
                whole.append(source.node if isinstance(source, TensorInfo) else None)
        if self._optimizer_state:
            whole += self._optimizer_state.request(filling, self._layout)
        filling.add_whole(self._tensors_in(whole))

    @torch.no_grad()
    def finish(self, report: Report) -> Restored:
        filling, builder = self.filling, self.filling.builder()
        for destination, target, layout in self._streamed:
            if destination.is_meta:
                adopt(destination, filling.target(target), layout)
            elif self._job.cache is not None:
                local_of(destination).copy_(filling.target(target))
            else:  # autograd did not see the bytes arrive
                torch.autograd.graph.increment_version(destination)
        for (_, destination, source), layout in self._from_memory:
            values = builder.build(source.node) if isinstance(source, TensorInfo) else source
            copy_whole(destination, values, layout)
        for stand_in, info in self._kept:
            DryRun.make_real(stand_in, builder.build(info.node))
        for module, state in self._dry_run.extra_states:
            module.set_extra_state(state)
        missing, unexpected = self._after_post_hooks()
        if self._optimizer_state:
            self._optimizer_state.apply(filling, builder)
        return Restored(builder.build(self._extra), missing, unexpected, report)

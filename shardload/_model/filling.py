"""Collects what a restore reads, and where each part of it goes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._engine.allocation import Allocation
from shardload._engine.job import Job
from shardload._engine.memory import CPU
from shardload._model.layout import Layout, is_dtensor, local_of
from shardload._planning.blocks import Blocks
from shardload._planning.selection import Selected, records_under
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.geometry import Box
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense
from shardload._types.work import Share, Target


class Filling:
    def __init__(self, job: Job, selected: Selected, resolver: Resolver) -> None:
        self._job, self._selected, self._resolver = job, selected, resolver
        self._share = Share()
        self._devices: list[torch.device] = []
        self._given: dict[int, torch.Tensor] = {}
        self._whole: list[TensorInfo] = []
        self._used: set[Dense] = set()

    def add(
        self,
        info: TensorInfo,
        layout: Layout,
        dtype: torch.dtype,
        local: torch.Tensor | None = None,
    ) -> int:
        """Ask for this rank's part of a dense tensor, in `local` or in a new target."""
        demand, [dense] = self._share.demand, info.parts
        target = demand.add_target(Target(dtype, layout.local_shape))
        for box, origin in layout.boxes:
            demand.add_box(dense, box, target, origin)
        self._devices.append(layout.device)
        self._used.add(dense)
        if local is not None:
            self._given[target] = local
        return target

    def add_whole(self, tensors: Iterable[TensorInfo]) -> None:
        """Ask for tensors as they were saved, on the CPU."""
        self._whole += tensors

    def prepare(self) -> tuple[Allocation, frozenset[int]]:
        """The intake, and the records that hold a tensor which this rank does not use."""
        manifest, share = self._selected.manifest, self._share
        self._used.update(part for info in self._whole for part in info.parts)
        unused = (t for t in manifest.tensors.values() if not self._used.issuperset(t.parts))
        skipped = records_under(unused)
        # A record that also holds other tensors, sharded or unused, is not mirrored whole.
        whole = {part for info in self._whole for part in info.parts}
        others = (t for t in manifest.tensors.values() if not whole.issuperset(t.parts))
        divided = replace(self._selected, skipped=records_under(others))
        Blocks(divided, self._whole, math.inf).mirror(self._whole, share)
        devices = self._devices + [CPU] * (len(share.demand.targets) - len(self._devices))
        use = self._job.cache_use(manifest)
        self._allocation = Allocation(
            manifest.uri, share.demand, devices, use, given=self._given, resizable=True
        )
        return self._allocation, skipped

    def target(self, index: int) -> torch.Tensor:
        return self._allocation.targets[index]

    def builder(self) -> Builder:
        return Builder(self._resolver, self._share.slots, self._allocation.targets, CPU)


def adopt(destination: Any, local: torch.Tensor, layout: Layout) -> None:
    """Give a `meta` tensor real memory. It stays the same object, so ties and optimizers hold."""
    real = layout.wrap(local)
    if isinstance(destination, torch.nn.Parameter):
        real = torch.nn.Parameter(real, destination.requires_grad)
    else:
        real.requires_grad_(destination.requires_grad)
    if not is_dtensor(destination):
        torch_internals.swap_contents(destination, real)
        return
    real.__dict__.update(destination.__dict__)
    torch.utils.swap_tensors(destination, real)


@torch.no_grad()
def copy_whole(destination: torch.Tensor, source: torch.Tensor, layout: Layout) -> None:
    """Copy this rank's part of a tensor that is already in memory."""
    if destination.is_meta:
        blank = torch.empty(layout.local_shape, dtype=destination.dtype, device=layout.device)
        adopt(destination, blank, layout)
    if is_dtensor(source) or not is_dtensor(destination):
        destination.copy_(source)
        return
    for box, origin in layout.boxes:
        local_of(destination)[Box(origin, box.shape).slices].copy_(source[box.slices])

"""Collects what a restore wants from one checkpoint, and has the engine read it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._formats.naming import name_tensors
from shardload._memory.allocation import Allocation
from shardload._model.layout import Layout
from shardload._planning.blocks import Blocks
from shardload._planning.selection import Selected, records_under
from shardload._read.checkpoint import Checkpoint
from shardload._read.report import Report
from shardload._rebuild.builder import Builder
from shardload._types.geometry import merge_spans
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import Dense, View, pieces_of
from shardload._types.work import Share, Target


class DemandBuilder:
    """Every rank of the channel makes one, adds what it wants, and calls `read`.

    `built` holds every node that will be built.
    """

    def __init__(self, checkpoint: Checkpoint, selected: Selected, built: Any) -> None:
        self.checkpoint, self.options, self.selected = checkpoint, checkpoint.options, selected
        self.manifest, self.uri = selected.manifest, selected.manifest.uri
        self._resolver = checkpoint.resolver(built)
        self._share = Share()
        self._devices: list[torch.device] = []
        self._given: dict[int, torch.Tensor] = {}
        self._whole: list[TensorInfo] = []
        self._used: set[Dense] = set()
        self.targets: list[torch.Tensor] = []  # once read

    def tensors_in(self, node: Any) -> list[TensorInfo]:
        return list(name_tensors(self.uri, node, self.options.config).values())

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
        self._devices += [layout.device] * (len(demand.targets) - target)  # its scales too
        self._used.add(dense)
        if local is not None:
            self._given[target] = local
        return target

    def add_whole(self, node: Any) -> None:
        """Ask for the tensors under `node` as they were saved, on the CPU."""
        self._whole += self.tensors_in(node)

    def read(self) -> Report:
        device = str(self._devices[0] if self._devices else CPU)
        allocation, skipped = self.checkpoint.channel.together(self._allocate)
        report = self.checkpoint.read(allocation, skipped, device)
        self.targets = list(allocation.targets)
        return report

    def builder(self) -> Builder:
        """Builds the nodes that were asked for whole."""
        return Builder(self._resolver, self._share.slots, self.targets, CPU)

    def _allocate(self) -> tuple[Allocation, frozenset[int]]:
        manifest, share = self.manifest, self._share
        # A record that also holds other tensors, sharded or unused, is not mirrored whole.
        whole = {part for info in self._whole for part in info.parts}
        others = (t for t in manifest.tensors.values() if not whole.issuperset(t.parts))
        divided = replace(self.selected, skipped=records_under(others))
        Blocks(divided, self._whole, math.inf).mirror(self._whole, share)
        devices = self._devices + [CPU] * (len(share.demand.targets) - len(self._devices))
        allocation = self.checkpoint.allocate(
            share.demand, devices, given=self._given, resizable=True
        )
        return allocation, _mostly_unused_records(manifest, self._used | whole)


def any_rank(channel: Channel, says: bool) -> bool:
    return channel.vote(busy=says).busy > 0


def _mostly_unused_records(manifest: Manifest, used: set[Dense]) -> frozenset[int]:
    """The records of which only the wanted bytes are read, so that their CRCs go unchecked.

    That is worth it only where other tensors, which nobody wants, outweigh the wanted ones. A
    second name for wanted bytes, as a tie has, is no such tensor.
    """
    unused = (part for t in manifest.tensors.values() for part in t.parts if part not in used)
    others = _spans_by_record(piece.view for part in unused for piece in pieces_of(part))
    views = (piece.view for part in used for piece in pieces_of(part))
    wanted = _spans_by_record(view for view in views if view.record in others)

    def nbytes(spans: list[tuple[int, int]]) -> int:
        return sum(stop - start for start, stop in merge_spans(spans, 0))

    return frozenset(
        record
        for record, spans in others.items()
        if nbytes(spans + wanted[record]) > 2 * nbytes(wanted[record])
    )


def _spans_by_record(views: Iterable[View]) -> dict[int, list[tuple[int, int]]]:
    spans = defaultdict(list)
    for view in views:
        if 0 not in view.shape:
            size = view.dtype.itemsize
            spans[view.record].append((view.offset * size, view.region.reach * size))
    return spans

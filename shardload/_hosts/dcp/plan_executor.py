"""Carries out one rank's load plan: reads its items, and hands them to the planner."""

import functools
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner import LoadItemType

from shardload._base.config import Config
from shardload._base.errors import CorruptCheckpointError, MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._formats.naming import name_tensors
from shardload._hosts.dcp import state_dict
from shardload._hosts.dcp.catalog import Catalog
from shardload._model import placing, saved_dtensors, ties, writable
from shardload._model.demand_builder import DemandBuilder
from shardload._model.layout import Layout, Layouts, is_plain
from shardload._planning.blocks import Block
from shardload._planning.bundles import bundles_of, rounds_of
from shardload._planning.selection import records_under
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.options import LoadOptions
from shardload._read.report import Report, joined
from shardload._rebuild.builder import Builder
from shardload._types.geometry import Box, add
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import Dense, View

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


@dataclass(eq=False)
class _ItemRead:
    item: ReadItem
    node: Any
    tensors: list[TensorInfo]  # those in `node`
    box: Box | None = None  # None for a value that is not a tensor
    in_place: torch.Tensor | None = None
    target: int | None = None  # None if all of `node` is built
    shared: torch.Tensor | None = None  # its destination, if that may share memory with another

    @property
    def is_dense(self) -> bool:
        return self.box is not None and self.tensors[0].kind == "dense"

    @property
    def staged_bytes(self) -> int:
        if self.box is None or not self.is_dense:
            return sum(info.nbytes for info in self.tensors)
        size = self.tensors[0].parts[0].dtype.itemsize
        return 0 if self.in_place is not None else math.prod(self.box.shape) * size


class PlanExecutor:
    """Every rank of the channel makes one, and calls `run`."""

    def __init__(
        self, channel: Channel, catalog: Catalog, items: Sequence[ReadItem], planner: LoadPlanner
    ) -> None:
        self._channel, self._catalog, self._items, self._planner = channel, catalog, items, planner
        # These outlast a try, so that a planner is given no item twice.
        self._committed: set[int] = set()
        self._reports: list[Report] = []
        self._shared: list[tuple[str, torch.Tensor, int]] = []  # each with its CRC when written
        self._tensors = state_dict.tensors_of(planner, items)
        self._has_default_hooks = _has_default_hooks(planner)

    def run(self, options: LoadOptions) -> Report:
        budget = {"Config.stream_bytes": options.config.stream_bytes}
        run(options, self._channel, self._try, budget)
        self._channel.together(lambda: self._require_shared_kept(options.location.name))
        return functools.reduce(joined, self._reports)

    def _require_shared_kept(self, uri: str) -> None:
        for name, tensor, crc in self._shared:
            if ties.crc_of(tensor) != crc:
                raise ties.contradiction(uri, name, None, "of the state dict")

    def _try(self, checkpoint: Checkpoint) -> None:
        channel, manifest, config = self._channel, checkpoint.manifest, checkpoint.options.config
        requests = channel.together(lambda: self._requests(config, manifest))
        selected = checkpoint.select(())  # no disputed name is asked for
        checkpoint.require_allowed([request.node for request in requests])
        for batch in _rounds(channel, manifest, requests, config.stream_bytes):
            self._serve(
                DemandBuilder(checkpoint, selected, [request.node for request in batch]), batch
            )

    def _requests(self, config: Config, manifest: Manifest) -> list[_ItemRead]:
        self._catalog.require_unchanged(manifest)
        state_dict.require_fillable(manifest.uri, self._tensors, self._items)
        left = (item for item in self._items if id(item) not in self._committed)
        requests = [self._request(config, manifest, item) for item in left]
        _require_undisputed(manifest, requests)
        # Another planner may resolve every item to one buffer, or count on a commit after each.
        if self._has_default_hooks:
            for request in requests:
                if request.is_dense and is_plain(tensor := self._resolve(manifest.uri, request)):
                    request.in_place = tensor
            _stage_overlaps(requests)
        return requests

    def _request(self, config: Config, manifest: Manifest, item: ReadItem) -> _ItemRead:
        uri, name = manifest.uri, item.storage_index.fqn
        node = self._catalog.node(manifest, name)
        tensors = list(name_tensors(uri, node, config).values())
        if item.type == LoadItemType.BYTE_IO:
            return _ItemRead(item, node, tensors)
        if len(tensors) != 1 or tensors[0].node is not node or tensors[0].kind == "meta":
            raise MismatchError(f"{uri} holds no tensor's values under {quoted(name)}.")
        info = replace(tensors[0], name=name)
        info = saved_dtensors.usable(uri, info, None, Layouts(uri, None, CPU))
        origin = tuple(item.storage_offsets)
        box = Box(
            add(tuple(item.storage_index.offset or [0] * len(origin)), origin), (*item.lengths,)
        )
        if not _lies_within(box, info):
            raise MismatchError(
                f"{uri}: the planner asks for {box.shape} at {box.origin} of {quoted(name)}, "
                f"which has the shape {info.shape}."
            )
        live = self._tensors.get(item.dest_index.fqn) if self._has_default_hooks else None
        if live is not None and (kind := writable.other_kind(live, info)):
            raise MismatchError(
                f"{uri}: {quoted(name)} is {info.kind} in the checkpoint, not {kind}. Make it "
                f"{info.kind} in the state dict."
            )
        return _ItemRead(item, info.node, [info], box)

    def _resolve(self, uri: str, request: _ItemRead) -> torch.Tensor:
        item = request.item
        tensor = self._planner.resolve_tensor(item).detach()
        if tuple(tensor.shape) != tuple(item.lengths) or tensor.is_meta:
            raise MismatchError(
                f"{uri}: the planner resolves {tuple(item.lengths)} of "
                f"{quoted(item.storage_index.fqn)} to {tuple(tensor.shape)} on {tensor.device}. "
                "It must give a tensor with memory, of the item's shape."
            )
        return tensor

    def _serve(self, demands: DemandBuilder, requests: list[_ItemRead]) -> None:
        for request in requests:
            if (tensor := self._tensors.get(request.item.dest_index.fqn)) is not None:
                placing.mark_written(tensor)
            if (box := request.box) is None or not request.is_dense:
                demands.add_whole(request.node)
                continue
            [info], local = request.tensors, request.in_place
            dtype, device = (
                (info.parts[0].dtype, CPU) if local is None else (local.dtype, local.device)
            )
            layout = Layout(info.shape, box.shape, [(box, (0,) * len(box.shape))], device)
            request.target = demands.add(info, layout, dtype, local)
        self._reports.append(demands.read())
        builder = demands.builder()
        for request in requests:
            if request.in_place is None:
                self._hand_over(demands, builder, request)
            if (shared := request.shared) is not None:
                self._shared.append((request.item.dest_index.fqn, shared, ties.crc_of(shared)))
            self._committed.add(id(request.item))
        self._channel.vote()

    def _hand_over(self, demands: DemandBuilder, builder: Builder, request: _ItemRead) -> None:
        if request.box is None:
            # Planners unpickle this without limits, so it is written anew from what was allowed.
            torch.save(builder.build(request.node), pickled := io.BytesIO())
            pickled.seek(0)
            self._planner.load_bytes(request.item, pickled)
            return
        if request.target is not None:
            values = demands.targets[request.target]
        elif request.box.shape == request.tensors[0].shape:
            values = builder.build(request.node)
        else:
            values = builder.build(request.node)[request.box.slices]
        tensor = self._resolve(demands.uri, request)
        with placing.writing_to(tensor):
            tensor.copy_(values.detach())
        self._planner.commit_tensor(request.item, tensor)


def _has_default_hooks(planner: LoadPlanner) -> bool:
    return all(
        getattr(getattr(planner, hook, None), "__func__", None) is getattr(DefaultLoadPlanner, hook)
        for hook in _TENSOR_HOOKS
    )


def _lies_within(box: Box, info: TensorInfo) -> bool:
    return len(box.shape) == len(info.shape) and all(
        count == 0 or 0 <= start <= size - count
        for start, count, size in zip(box.origin, box.shape, info.shape, strict=True)
    )


def _require_undisputed(manifest: Manifest, requests: list[_ItemRead]) -> None:
    wanted = {part for request in requests for info in request.tensors for part in info.parts}
    for name, cause in manifest.disputed.items():
        if not wanted.isdisjoint(manifest.tensors[name].parts):
            error = CorruptCheckpointError(
                f"{cause}. If that file is from another checkpoint, restore the right one. If each "
                f"rank has its own {quoted(name)}, leave it out of the state dict."
            )
            error.tensors = (name,)
            raise error


def _stage_overlaps(requests: list[_ItemRead]) -> None:
    """Two reads into the same memory, as tied weights would have, could leave a mix of both."""
    overlapping = placing.overlapping(r.in_place for r in requests if r.in_place is not None)
    for request in requests:
        if id(request.in_place) in overlapping:
            request.shared, request.in_place = request.in_place, None


def _rounds(
    channel: Channel, manifest: Manifest, requests: list[_ItemRead], budget: int
) -> list[list[_ItemRead]]:
    """Cut at the same tensors on all ranks, so that each stages about `budget` bytes at once."""
    if channel.maximum(numpy.array([sum(r.staged_bytes for r in requests)]))[0] <= budget:
        return [requests]
    count, bundle_of = _bundles(manifest)
    places = [bundle_of.get(min(records_under(r.tensors), default=-1), 0) for r in requests]
    sizes = numpy.zeros(count, numpy.int64)
    numpy.add.at(sizes, numpy.array(places, int), [request.staged_bytes for request in requests])
    cuts = rounds_of(channel.maximum(sizes).tolist(), budget)
    rounds: list[list[_ItemRead]] = [[] for _ in cuts]
    round_of = [own for own, cut in zip(rounds, cuts, strict=True) for _ in range(count)[cut]]
    for request, place in zip(requests, places, strict=True):
        round_of[place].append(request)
    return rounds


def _bundles(manifest: Manifest) -> tuple[int, dict[int, int]]:
    """How many there are, and each record's. Bytes under one checksum are in one bundle."""
    first_in_file: dict[int, int] = {}

    def checked_with(_: Dense, view: View) -> Block:
        index, record = view.record, manifest.records[view.record]
        if not record.has_crc:  # only a store's checksum of the whole file can cover it
            index = first_in_file.setdefault(record.file, index)
        return Block(index, 0, 0)

    tensors = list(manifest.tensors.values())
    bundles = bundles_of(manifest.records, tensors, checked_with)
    return len(bundles), {
        record: place
        for place, bundle in enumerate(bundles)
        for record in records_under(tensors[member] for member in bundle.members)
    }

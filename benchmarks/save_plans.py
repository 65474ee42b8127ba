"""Rank 0's real plan for saving 1 TB from 1,024 ranks. The others answer as its mirror images."""

import math
import pickle
import tempfile
import time

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

import shardload
from benchmarks.checkpoints import transformer_shapes
from benchmarks.sections import Section
from shardload._base.text import format_size
from shardload._distributed.channel import Channel
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._types.geometry import contiguous_stride
from shardload._write.catalog import Catalog
from shardload._write.memory import Queues
from shardload._write.plan import Plan
from shardload._write.supply import RING_BYTES
from shardload._write.torch_file import TorchFile
from shardload._write.writer import most_buffers

RANKS = 1024


def _tensor_parallel(name, shape):
    if name.endswith((".o.weight", ".down.weight")):
        return Shard(0), Shard(1)
    return (_StridedShard(0, split_factor=8), Shard(0)) if shape[1:] else (Shard(0), Replicate())


LAYOUTS = {
    "FSDP2": ((RANKS,), lambda *_: (Shard(0),)),
    "HSDP, 8 replicas": ((8, RANKS // 8), lambda *_: (Replicate(), Shard(0))),
    "FSDP2 over TP 8": ((RANKS // 8, 8), _tensor_parallel),
}


class _Mirrors(Channel):
    """It does the pickling and combining that rank 0 does, and takes no time for the network."""

    size = RANKS

    def __init__(self, mesh_shape):
        self.coordinates, self.sizes, self.others_s = list(np.ndindex(mesh_shape)), None, 0.0

    def reduce(self, value, combine):
        for level in range(int(math.log2(RANKS))):
            began, theirs = time.process_time(), value
            if isinstance(value, tuple):
                theirs = value[0], {k: _moved(entry, 1 << level) for k, entry in value[1].items()}
            sent = pickle.dumps(theirs)
            self.others_s += time.process_time() - began
            value = combine(value, pickle.loads(sent))
        pickle.dumps(value)
        return value

    def all_gather(self, places):
        return [dict.fromkeys(places, coordinate) for coordinate in self.coordinates]

    def broadcast(self, value):
        return pickle.loads(pickle.dumps(value))

    def sum(self, values):
        return values if self.sizes is None else self.sizes

    def route(self, rows, peers):
        """At worst, every rank has bytes of each of this one's parts."""
        others = np.arange(1, RANKS)
        return np.repeat(np.arange(10), len(others)), np.tile(others, 10)


def _moved(entry, by):
    copy = by if isinstance(entry.copy, int) else entry.copy
    return entry._replace(copy=copy, holders=entry.holders << by)


def state_of(layout, layers):
    """Rank 0's part of a float32 model and its Adam. No page of a tensor is touched."""
    mesh_shape, placements_of = LAYOUTS[layout]
    mesh = DeviceMesh("cpu", torch.arange(RANKS).view(mesh_shape), _init_backend=False, _rank=0)

    def dtensor(name, shape):
        local, placements = list(shape), placements_of(name, shape)
        for placement, count in zip(placements, mesh_shape, strict=True):
            if placement != Replicate():
                local[placement.dim] = math.ceil(local[placement.dim] / count)
        meta = TensorMeta(torch.Size(shape), contiguous_stride(shape), torch.float32)
        return DTensor(torch.empty(local), DTensorSpec(mesh, placements, meta), requires_grad=False)

    shapes = transformer_shapes(8192, layers, 128_000)
    moments = {
        name: {"step": torch.tensor(1.0)} | {key: dtensor(name, shape) for key in ("m", "v")}
        for name, shape in shapes.items()
    }
    return {
        "model": {name: dtensor(name, shape) for name, shape in shapes.items()},
        "adam": moments,
    }


def planned(layout, layers=100):
    """The plan, the CPU seconds that it took, and the most that a rank stages."""
    state, channel = state_of(layout, layers), _Mirrors(LAYOUTS[layout][0])
    config = shardload.Config()
    with Sink(Location.of(tempfile.gettempdir()), config) as sink:
        began = time.process_time()
        contents = TorchFile("model", state, is_alone=False)
        catalog = Catalog("model", contents, channel, Queues(contents.shares.values()))
        [file] = contents.lay_out(catalog, channel)
        plan = Plan([file], [parts := sink.parts(file.size)])
        channel.sizes = np.array([record.nbytes for record in file.records])
        plan.share_out("model", contents, catalog, channel, is_single=False)
        seconds = time.process_time() - began - channel.others_s
    # Each part's buffer comes with one for a piece, which is as large as one of the ring's eight.
    buffers = most_buffers(config.staging_bytes, parts.part_bytes)
    return plan, seconds, buffers * (parts.part_bytes + RING_BYTES // 8) + RING_BYTES


def run(stage, repeats):
    rows = []
    for layout in LAYOUTS:
        plans, seconds, staged = zip(*(planned(layout) for _ in range(repeats)), strict=True)
        [file], parts = plans[0].files, plans[0].parts
        rows.append(
            {
                "Layout": layout,
                "File": f"{file.size / 1e12:.2f} TB, {len(file.records):,} tensors",
                "Parts": f"{len(parts):,} of {format_size(parts[0].stop)}",
                "Most for a rank": str(np.bincount(plans[0].owners).max()),
                "Planning, CPU": f"{np.median(seconds):.2f} s",
                "Staging, at most": format_size(staged[0]),
            }
        )
    return rows


SECTIONS = [Section("save-plans", "Plans for saving 1 TB from 1,024 ranks", run, place=63)]

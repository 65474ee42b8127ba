"""A model, not a measurement: real plans for 1 TB, timed under stated limits."""

import heapq
import math
import time

import torch
from shardload._planning.schedule import Schedule

from benchmarks.checkpoints import transformer_shapes
from shardload import Config
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from shardload._formats.naming import name_tensors
from shardload._planning.selection import Selection, select
from shardload._planning.splits import shares_of
from shardload._types.geometry import contiguous_stride
from shardload._types.manifest import File, Manifest, Record
from shardload._types.tree import View
from shardload._types.work import NodeInfo

RANKS_PER_NODE, CORES_PER_NODE = 8, 96
NODE_BYTES_PER_S = 100e9 / 8
BUCKET_BYTES_PER_S, BUCKET_REQUESTS_PER_S = 200e9, 5500


def _manifest(config):
    root, records, at = {}, [], 0
    for name, shape in transformer_shapes(16384, 150, 128_000).items():
        root[name] = View(len(records), torch.bfloat16, 0, shape, contiguous_stride(shape))
        records.append(Record(0, name, at + 128, 2 * math.prod(shape), crc=0))
        at += 128 + records[-1].nbytes
    tensors, files = name_tensors("model", root, config), (File("model", "model", at, ""),)
    return Manifest(
        "model",
        "torch",
        "little",
        tensors,
        files,
        tuple(records),
        root,
        frozenset(),
        False,
        False,
        at,
        0,
        0,
    )


def _connection_seconds(part):
    """Each request goes to the connection that is free first."""
    free_at = [0.0] * part.concurrency
    for read in part.reads:
        heapq.heapreplace(free_at, free_at[0] + LATENCY_S + (read.stop - read.start) / BYTES_PER_S)
    return max(free_at)


def _plan(manifest, split, size, config):
    demands = [s.demand for s in shares_of(select(manifest, Selection(), config), split, size)]
    nodes = [NodeInfo(str(rank // RANKS_PER_NODE), CORES_PER_NODE) for rank in range(size)]
    schedule = Schedule(manifest, demands, (), nodes, config, exchanges=False)
    return schedule.parts(schedule.chunks)


def rows():
    config = Config()
    manifest = _manifest(config)
    for split in ("records", "rows"):
        for size in (8, 64, 256, 1024):
            began = time.perf_counter()
            parts = _plan(manifest, split, size, config)
            planning_s = time.perf_counter() - began
            loads = [sum(read.stop - read.start for read in part.reads) for part in parts]
            requests = sum(len(part.reads) for part in parts)
            nodes = (sum(loads[at : at + RANKS_PER_NODE]) for at in range(0, size, RANKS_PER_NODE))
            bounds = {
                "connections": max(map(_connection_seconds, parts)),
                "node network": max(nodes) / NODE_BYTES_PER_S,
                "bucket bandwidth": sum(loads) / BUCKET_BYTES_PER_S,
                "bucket requests": requests / BUCKET_REQUESTS_PER_S,
            }
            limit = max(bounds, key=bounds.get)
            yield {
                "Split": split,
                "Ranks": f"{size:,}",
                "Heaviest rank / mean": f"{max(loads) * size / sum(loads):.2f}",
                "Requests": f"{requests:,}",
                "Planning (measured)": f"{planning_s:.1f} s",
                "Reading (modelled)": f"{bounds[limit]:.1f} s",
                "Limited by": limit,
            }

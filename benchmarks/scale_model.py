"""A model, not a measurement: real plans for 1 TB, timed under stated limits."""

import heapq
import math
import time
import tracemalloc
from functools import partial

import numpy as np
import torch

import shardload
from benchmarks.checkpoints import transformer_shapes
from shardload._base.pausing import gc_paused
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from shardload._exchange.messages import Traffic
from shardload._exchange.replicas import Replicas
from shardload._formats.naming import name_tensors
from shardload._planning import tuning
from shardload._planning.fragments import fragments_for, packed_offsets, ranges_in
from shardload._planning.plan import requests_by_rank
from shardload._planning.ranges import merged, ranges_of
from shardload._planning.read_strategy import Census, ReadStrategy, RecordTable
from shardload._planning.requests import RequestPlanner
from shardload._planning.selection import Selection, select
from shardload._planning.splits import share_of
from shardload._types.geometry import contiguous_stride
from shardload._types.manifest import File, Manifest, Record, StoreTraits
from shardload._types.mesh_cuts import Cut, held_runs, placed_boxes
from shardload._types.tree import View
from shardload._types.work import Demand, NodeInfo

RANKS_PER_NODE, CORES_PER_NODE = 8, 96
NODE_BYTES_PER_S = 100e9 / 8
BUCKET_BYTES_PER_S, BUCKET_REQUESTS_PER_S = 200e9, 5500
COLLECTIVE_S = 0.010
COLLECTIVES_PER_LOAD, COLLECTIVES_PER_WINDOW, COLLECTIVES_PER_ROUND = 50, 1, 2

CONFIG = shardload.Config()


def _selected():
    root, records, at = {}, [], 0
    for name, shape in transformer_shapes(16384, 150, 128_000).items():
        root[name] = View(len(records), torch.bfloat16, 0, shape, contiguous_stride(shape))
        records.append(Record(0, name, at + 128, 2 * math.prod(shape), crc=0))
        at += 128 + records[-1].nbytes
    manifest = Manifest(
        uri="model",
        format="torch",
        byteorder="little",
        tensors=name_tensors("model", root, CONFIG),
        files=(File("model", "model", at, ""),),
        records=tuple(records),
        root=root,
        globals=frozenset(),
        store=StoreTraits(False, False, False, LATENCY_S),
        ends_at=at,
    )
    return select(manifest, Selection(), CONFIG)


def _items_of_split(split, selected, size, rank):
    return share_of(selected, size, rank, split).demand.items


def _items_of_mesh(inner, selected, size, rank):
    """As `load_into` asks for them under FSDP2, over tensor parallel groups of `inner` ranks."""
    demand, (outer_at, inner_at) = Demand(), divmod(rank, inner)
    rows, parallel = Cut(size // inner, outer_at), Cut(inner, inner_at)
    for target, (name, info) in enumerate(selected.tensors.items()):
        cuts = [[rows], []][: len(info.shape)]
        if inner > 1 and name.endswith((".o.weight", ".down.weight")):
            cuts[1] = [parallel]
        elif inner > 1 and len(info.shape) == 2:
            cuts[0] = [rows._replace(split_factor=inner), parallel]
        for box, origin in placed_boxes(list(map(held_runs, info.shape, cuts))):
            demand.add_box(info.parts[0], box, target, origin)
    return demand.items


def _items_of_replicas(shards, selected, size, rank):
    """Under HSDP, with neighbouring ranks sharing a model. With one shard, that is DDP."""
    return _items_of_mesh(1, selected, shards, rank % shards)


def _fragments(items, strategy):
    ranges, replicated = ranges_of(items), strategy.stripes.replicated
    is_striped = strategy.is_striped(ranges) & ~np.isin(ranges[:, 0], replicated[:, 0])
    return fragments_for(
        [i for i, s in zip(items, is_striped, strict=True) if s], strategy.stripes
    )[1]


def _plan_one_rank(selected, items_of, nodes, census, owed):
    """Rank 0's own steps, given what the others would have told it."""
    size, items = len(nodes), items_of(0)
    wanted = merged(ranges_of(items))
    Census.of_ranks(table := RecordTable(selected.manifest), [wanted], (), size, CONFIG)
    strategy = ReadStrategy(table, census, size, CONFIG.staging_bytes)
    due, stripes = _fragments(items, strategy), strategy.stripes
    stripe_of, striped = stripes.to_read(ranges_in(owed))
    own, concurrency = (
        stripe_of % size == 0,
        tuning.concurrencies(selected.manifest.store, nodes, CONFIG),
    )
    planner = RequestPlanner(selected.manifest, CONFIG, concurrency[0])
    planner.plan(strategy.direct(wanted), stripes, stripe_of[own], striped[own])
    replicas = Replicas(stripes, stripes.replicated)
    for window in range(stripes.windows):
        list(replicas.broadcasts(window, in_place=True))
        for fragments in (due, owed):
            Traffic(fragments[fragments["window"] == window], 0, size).round(
                0, 1, stripes.round_bytes
            )


def _seconds_and_peak(call):
    began = time.perf_counter()
    call()
    seconds = time.perf_counter() - began
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def _connection_seconds(requests, concurrency):
    """Direct reads go to the connection that is free first. Stripes go two windows at a time."""

    def seconds(reads, connections):
        free_at = [0.0] * connections
        for read in reads:
            duration = LATENCY_S + (read.stop - read.start) / BYTES_PER_S
            heapq.heapreplace(free_at, free_at[0] + duration)
        return max(free_at)

    windows = [seconds(reads, concurrency // 2) for reads in requests.windows.values()]
    return seconds(requests.direct, concurrency) + max(sum(windows[::2]), sum(windows[1::2]))


def _row(selected, rates, layout, size, items_of, period=None):
    """Ranks that are `period` apart want the same."""
    manifest, items_of = selected.manifest, partial(items_of, selected, size)
    nodes = [NodeInfo(str(rank // RANKS_PER_NODE), CORES_PER_NODE) for rank in range(size)]
    with gc_paused():
        everyone = [items_of(rank) for rank in range(period or size)] * (size // (period or size))
    wanted, table = [merged(ranges_of(items)) for items in everyone], RecordTable(manifest)
    census = Census.of_ranks(table, wanted, (), len(wanted), CONFIG)
    strategy = ReadStrategy(table, census, size, CONFIG.staging_bytes)
    # By window and rank, the bytes that come in and go out; and what rank 0 is asked for.
    traffic, owed = np.zeros((2, strategy.stripes.windows, size)), []
    for rank, items in enumerate(everyone):
        fragments = _fragments(items, strategy)
        nbytes = packed_offsets(fragments, "stop") - packed_offsets(fragments, "start")
        np.add.at(traffic[0], (fragments["window"], rank), nbytes)
        np.add.at(traffic[1], (fragments["window"], fragments["peer"]), nbytes)
        owed.append(fragments[fragments["peer"] == 0])
        owed[-1]["peer"] = rank
    del everyone
    one_rank = partial(_plan_one_rank, selected, items_of, nodes, census, np.concatenate(owed))
    planning_s, peak = _seconds_and_peak(one_rank)

    plans = list(requests_by_rank(selected, wanted, nodes, CONFIG))
    loads = np.array([sum(read.stop - read.start for read in plan.all) for plan in plans])
    requests, concurrencies = (
        sum(len(p.all) for p in plans),
        tuning.concurrencies(manifest.store, nodes, CONFIG),
    )
    bounds = {
        "connections": max(map(_connection_seconds, plans, concurrencies)),
        "node network": loads.reshape(-1, RANKS_PER_NODE).sum(1).max() / NODE_BYTES_PER_S,
        "bucket bandwidth": loads.sum() / BUCKET_BYTES_PER_S,
        "bucket requests": requests / BUCKET_REQUESTS_PER_S,
    }
    limit, stripes = max(bounds, key=bounds.get), strategy.stripes
    exchange_s = _exchange_seconds(traffic, stripes, *rates)
    rate = f"{rates[not stripes.are_all_replicated] / 1e9:.1f} GB/s" if stripes.windows else "-"
    dry_run = "-"
    if layout in ("records", "rows"):
        began = time.perf_counter()
        shardload.plan(manifest, size, split=layout)
        dry_run = f"{time.perf_counter() - began:.1f} s"
    return {
        "Layout": layout,
        "Ranks": f"{size:,}",
        "Requests": f"{requests:,}",
        "One rank's plan (measured)": f"{planning_s:.2f} s, {peak / (1 << 20):.0f} MiB",
        "`plan` (measured)": dry_run,
        "Reading": f"{bounds[limit]:.1f} s",
        "Limited by": limit,
        "Exchange rate (measured)": rate,
        "Exchange": f"{exchange_s:.1f} s",
        "Whole load": f"{planning_s + bounds[limit] + exchange_s:.1f} s",
    }


def _exchange_seconds(traffic, stripes, broadcast_rate, all_to_all_rate):
    """Each window takes as long as its busiest rank and node. None of it overlaps with reading."""
    by_rank = traffic.max((0, 2), initial=0)
    by_node = np.add.reduceat(traffic, range(0, stripes.world_size, RANKS_PER_NODE), axis=2)
    replicated = int(np.diff(stripes.replicated[:, 1:]).sum())  # which enters each node once
    rounds = np.ceil(by_rank / stripes.round_bytes).sum() + replicated / (2 * stripes.round_bytes)
    calls = COLLECTIVES_PER_WINDOW * stripes.windows + COLLECTIVES_PER_ROUND * rounds
    in_ranks = by_rank.sum() / all_to_all_rate + replicated / broadcast_rate
    on_network = (by_node.max((0, 2), initial=0).sum() + replicated) / NODE_BYTES_PER_S
    return in_ranks + on_network + (COLLECTIVES_PER_LOAD + calls) * COLLECTIVE_S


def rows(broadcast_rate, all_to_all_rate):
    """Each rate is the bytes that a rank gets in a second."""
    row = partial(_row, _selected(), (broadcast_rate, all_to_all_rate))
    for split in ("records", "rows"):
        for size in (64, 1024):
            yield row(split, size, partial(_items_of_split, split))
    yield row("FSDP2", 1024, partial(_items_of_mesh, 1))
    yield row("FSDP2 over TP 8", 1024, partial(_items_of_mesh, 8))
    yield row("HSDP, 8 replicas", 1024, partial(_items_of_replicas, 128), period=128)
    for size in (64, 1024):
        yield row("DDP", size, partial(_items_of_replicas, 1), period=1)

"""Four gloo ranks load one warm file together, against the time of only moving its bytes."""

import contextlib
import ctypes
import functools
import mmap
import os
import time
import uuid
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from zlib_ng import zlib_ng

import shardload
from benchmarks.measuring import FreshProcess, measure, take_turns, warm_memory
from benchmarks.sections import Section

BARE, DDP = "bare broadcasts", "shardload load_into, DDP"
COLUMNS = "shardload load_into, column shards"
_RANKS, _FILE, _BLOCK = 4, "1gb.pt", 16 << 20
_kept = {}  # in each rank, from one trial to the next


def _join(rank, size, rendezvous, source):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)
    memory = mmap.mmap(-1, source.size, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    memory.madvise(mmap.MADV_HUGEPAGE)
    _kept.update(memory=memory, saved=torch.load(source.uri, mmap=True), since=time.monotonic())


def _blocks():
    return torch.frombuffer(_kept["memory"], dtype=torch.uint8).split(_BLOCK)


def _bare(source):
    def call():
        for index, block in enumerate(_blocks()):
            dist.broadcast(block, index % dist.get_world_size())

    return call, lambda _: True


def _prototype(source):
    """The least that a checked load must do, with no tensors: read, CRC, broadcast, CRC."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def call():
        blocks, crcs = _blocks(), []
        with open(source.uri, "rb", 0) as file:
            for first in range(0, len(blocks), size):
                window = blocks[first : first + size]
                if rank < len(window):
                    os.preadv(file.fileno(), [window[rank].numpy()], (first + rank) * _BLOCK)
                for reader, block in enumerate(window):
                    dist.broadcast(block, reader)
                crcs += (zlib_ng.crc32(block.numpy()) for block in window)
        return crcs

    def agree(crcs):
        dist.all_gather_object(of_ranks := [None] * size, crcs)
        return of_ranks == [crcs] * size

    return call, agree


def _is_same(got, saved):
    return torch.equal(got.view(torch.int16), saved.view(torch.int16))


def _into(replicas, dim, source):
    """Each tensor is cut along `dim` among the ranks that are not replicas of each other."""
    shards = dist.get_world_size() // (replicas or dist.get_world_size())
    if replicas and replicas not in _kept:
        _kept[replicas] = init_device_mesh("cpu", (replicas, shards))
    state, pairs, at = {}, [], 0
    for name, whole in _kept["saved"].items():
        cut = min(dim, whole.dim() - 1)
        part = whole.chunk(shards, cut)[dist.get_rank() % shards]
        room = memoryview(_kept["memory"])[at : (at := at + part.nbytes)]
        state[name] = local = torch.frombuffer(room, dtype=part.dtype).view(part.shape)
        if replicas:
            layout = {"shape": whole.shape, "stride": whole.stride()}
            placements = [Replicate(), Shard(cut)]
            state[name] = DTensor.from_local(local, _kept[replicas], placements, **layout)
        pairs.append((local, part))
    load_into = shardload.load_into
    return (
        lambda: load_into(state, source.uri, group=dist.group.WORLD),
        lambda _: all(_is_same(*pair) for pair in pairs),
    )


def _stream(source):
    """Comparing would be timed too, so the first trial of all, which is not kept, does it."""
    saved, stream, compares = _kept["saved"], shardload.stream, "streamed" not in _kept
    _kept["streamed"] = True

    def call():
        tensors = stream(source.uri, group=dist.group.WORLD)
        return sum(not compares or _is_same(tensor, saved[name]) for name, tensor in tensors)

    return call, lambda count: count == len(saved)


CONTENDERS = {
    BARE: _bare,
    "prototype: read, CRC, broadcast, CRC": _prototype,
    DDP: functools.partial(_into, None, 0),
    "shardload stream": _stream,
    "shardload load_into, HSDP 2 x 2": functools.partial(_into, 2, 0),
    "shardload load_into, FSDP2": functools.partial(_into, 1, 0),
    COLUMNS: functools.partial(_into, 1, 1),
}


def _trial(label, source):
    call, is_right = CONTENDERS[label](source)
    torch.frombuffer(_kept["memory"], dtype=torch.uint8).zero_()
    ctypes.CDLL(None).malloc_trim(0)  # or the buffers of earlier trials would be free of charge
    warm_memory(source.size // 4, _kept["since"])
    dist.barrier()
    before = time.thread_time()
    result, figures = measure(call)
    figures["caller_cpu_s"] = time.thread_time() - before
    dist.barrier()
    if not is_right(result):
        raise AssertionError(f"{label} got {source.uri} wrong")
    return figures


@contextlib.contextmanager
def _group(stage, size, checkout):
    """A function from a label to one trial: the worst rank's figures, and the CPU time of all."""
    source, rendezvous, is_warm = (
        stage.source("disk", _FILE),
        stage.scratch / uuid.uuid4().hex,
        set(),
    )
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(FreshProcess(checkout)) for _ in range(size)]
        for joined in [r.submit(_join, n, size, rendezvous, source) for n, r in enumerate(ranks)]:
            joined.result()

        def once(label):
            stage.set_cache("disk", _FILE)
            for _ in range(1 if label in is_warm else 2):  # the first connects, and imports
                each = [done.result() for done in [r.submit(_trial, label, source) for r in ranks]]
            is_warm.add(label)
            worst = {key: max(figures[key] for figures in each) for key in each[0]}
            return worst | {"cpu_s": sum(one["cpu_s"] for one in each), "size": source.size}

        yield once


def run(stage, repeats):
    with contextlib.ExitStack() as stack:
        group_for = functools.cache(lambda tree: stack.enter_context(_group(stage, _RANKS, tree)))
        turns = {
            label: lambda checkout, label=label: group_for(checkout)(label) for label in CONTENDERS
        }
        results = take_turns(stage, repeats, turns)
    if bare := results.get(BARE):
        for trial in (trial for trials in results.values() for trial in trials):
            trial["bare_s"] = median(trial["seconds"] for trial in bare)
    return results


def exchange_rates(stage, repeats):
    """The bytes that a rank gets in a second of its CPU time: by broadcasts, and by all-to-all.

    Each is that of a whole load on two ranks, so it pays for reading and for gloo's copies too.
    """
    with _group(stage, 2, None) as once:
        trials = [[once(label) for _ in range(repeats)] for label in (DDP, COLUMNS)]
    held = trials[0][0]["size"], trials[0][0]["size"] / 2
    return [n / median(t["cpu_s"] / 2 for t in each) for n, each in zip(held, trials, strict=True)]


SECTIONS = [Section("replicas", f"{_RANKS} gloo ranks, warm disk", run, 7, place=21)]

"""How long a background save of 1 GB keeps two gloo ranks from training."""

import contextlib
import shutil
import time
import uuid
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardload
from benchmarks.checkpoints import shapes_for
from benchmarks.measuring import FreshProcess
from benchmarks.sections import Section

_RANKS, _BARE = 2, "a bare copy, into memory that is kept"
_kept = {}  # in each rank, from one trial to the next


def _join(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=_RANKS)
    mesh, state = init_device_mesh("cpu", (_RANKS,)), {}
    for name, (rows, *rest) in shapes_for(1).items():
        local = torch.ones(rows // _RANKS, *rest, dtype=torch.bfloat16)
        state[name] = DTensor.from_local(local, mesh, [Shard(0)])
    _kept.update(state=state, locals=[tensor.to_local() for tensor in state.values()])
    _kept["copies"] = [local.clone() for local in _kept["locals"]]
    _kept["stager"] = DefaultStager(StagingOptions(False, False, False, False))


def _bare(path):
    for copy, local in zip(_kept["copies"], _kept["locals"], strict=True):
        copy.copy_(local)


CONTENDERS = {
    _BARE: _bare,
    "shardload async_save": lambda path: shardload.async_save(_kept["state"], path / "a.pt"),
    "dcp.async_save": lambda path: dcp.async_save(_kept["state"], checkpoint_id=path),
    "dcp.async_save, with a stager that is kept": lambda path: dcp.async_save(
        _kept["state"], checkpoint_id=path, async_stager=_kept["stager"]
    ),
}


def _trial(label, path):
    dist.barrier()
    began = time.perf_counter()
    future = CONTENDERS[label](path)
    seconds = time.perf_counter() - began
    if future:
        future.result()
    return seconds


def run(stage, repeats):
    seconds = {label: [] for label in CONTENDERS if label == _BARE or stage.wants(label)}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(FreshProcess()) for _ in range(_RANKS)]
        rendezvous, path = stage.scratch / uuid.uuid4().hex, stage.scratch / "saved"
        for joined in [rank.submit(_join, n, rendezvous) for n, rank in enumerate(ranks)]:
            joined.result()
        for _ in range(1 + repeats):
            for label, trials in seconds.items():
                started = [rank.submit(_trial, label, path) for rank in ranks]
                trials.append(max(done.result() for done in started))
                shutil.rmtree(path, ignore_errors=True)
    return [
        {
            "Call": label,
            "Blocks, first time": f"{first:.3f} s",
            "Blocks, later": f"{median(later):.3f} s",
            "Times a bare copy": f"{median(later) / median(seconds[_BARE][1:]):.2f}",
        }
        for label, (first, *later) in seconds.items()
    ]


SECTIONS = [Section("async-save", "Background saves of 1 GB on 2 gloo ranks", run, 5, place=62)]

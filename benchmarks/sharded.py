"""Two gloo ranks fill an FSDP2 model from the throttled store."""

import functools
import shutil
import uuid

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import FreshProcess, measure, take_turns, warm_memory
from benchmarks.sections import Section


def _model():
    """Sharded, and with its memory in place, as it is just before a resume."""
    root = checkpoints.model("meta")
    fully_shard(root, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
    for parameter in root.parameters():
        parameter.detach().zero_()
    return root


def _ours(model, source):
    contenders.shardload_load(source)
    load_into = shardload.load_into
    return lambda: load_into(model, source.uri, storage_options=source.options)


def _every_rank(model, source):
    load = contenders.torch_load(source)
    return lambda: set_model_state_dict(
        model, load(), options=StateDictOptions(full_state_dict=True)
    )


def _broadcast(model, source):
    load = contenders.torch_load(source) if dist.get_rank() == 0 else dict
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    return lambda: set_model_state_dict(model, load(), options=options)


def _dcp(model, source):
    # The fastest of s3fs's caches. With the default one, it fetches the folder five times over.
    cache = {"default_cache_type": "background", "default_block_size": 16 * contenders.MIB}
    reader = FsspecReader("s3://bucket/dcp", **cache, **source.options)
    return lambda: dcp.load(model.state_dict(), storage_reader=reader)


def _convert(path):
    model, options = _model(), StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, torch.load(path, mmap=True), options=options)
    dcp.save(model.state_dict(), checkpoint_id=path.parent / "dcp")


def _trial(contender, source, expected):
    model = _model()
    call = contender(model, source)
    warm_memory(source.size)
    dist.barrier()
    figures = measure(call)[1]
    assert (
        checkpoints.digest({k: v.full_tensor() for k, v in model.state_dict().items()}) == expected
    )
    return figures


CONTENDERS = {
    "shardload": _ours,
    "torch.load on every rank": _every_rank,
    "torch.load on rank 0, then broadcast": _broadcast,
    "dcp.load, after converting": _dcp,
}


def _as_rank(rank, rendezvous, function, *arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    result = function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result


def on_two_ranks(stage, checkout, function, *arguments):
    """By rank, what `function` returns in the fresh processes of a gloo group."""
    rendezvous = stage.scratch / uuid.uuid4().hex
    with FreshProcess(checkout) as first, FreshProcess(checkout) as second:
        other = second.submit(_as_rank, 1, rendezvous, function, *arguments)
        return [first.run(_as_rank, 0, rendezvous, function, *arguments), other.result()]


def run(stage, repeats):
    source = stage.source("s3", "1gb.pt")

    def once(contender, checkout):
        if contender is _dcp:
            shutil.rmtree(stage.bucket.folder / "dcp", ignore_errors=True)
            on_two_ranks(stage, None, _convert, stage.bucket.folder / "1gb.pt")
        stage.set_cache("s3", "1gb.pt")
        stage.take_counts("s3")
        by_rank = on_two_ranks(stage, checkout, _trial, contender, source, stage.digests["1gb.pt"])
        worst = {key: max(figures[key] for figures in by_rank) for key in by_rank[0]}
        worst["cpu_s"] = sum(figures["cpu_s"] for figures in by_rank)
        return {**worst, **stage.take_counts("s3"), "size": source.size}

    turns = {label: functools.partial(once, each) for label, each in CONTENDERS.items()}
    return take_turns(stage, repeats, turns)


SECTIONS = [Section("sharded", "FSDP2 on 2 ranks, throttled HTTP", run, 6, place=20)]

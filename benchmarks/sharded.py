"""Two gloo ranks fill an FSDP2 model from the throttled store."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import measure, warm_memory
from integration.support.ranks import Ranks


def _model():
    """Sharded, and with its memory in place, as it is just before a resume."""
    root = torch.nn.Module()
    for name, shape in checkpoints.shapes_for(1).items():
        module = root
        for part in name.split(".")[:-1]:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.weight = torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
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


def run(stage, repeats):
    source = stage.source("s3", "1gb.pt")
    with Ranks(2) as ranks:
        ranks.run(_convert, stage.bucket.folder / "1gb.pt")
    results = {label: [] for label in CONTENDERS}
    for _ in range(repeats):
        for label, contender in CONTENDERS.items():
            stage.take_counts("s3")
            with Ranks(2) as ranks:
                by_rank = ranks.run(_trial, contender, source, stage.digests["1gb.pt"])
            worst = {key: max(figures[key] for figures in by_rank) for key in by_rank[0]}
            worst["cpu_s"] = sum(figures["cpu_s"] for figures in by_rank)
            results[label].append({**worst, **stage.take_counts("s3"), "size": source.size})
            print(f"sharded: {label} {worst['seconds']:.3f} s", flush=True)
    return results

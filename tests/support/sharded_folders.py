"""Folders that real ranks write: python -m tests.support.sharded_folders FOLDER

Beside each folder NAME, `NAME.pt` holds its unsharded state.
"""

import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def write_all(folder):
    subprocess.run([sys.executable, "-m", __name__, str(folder)], check=True)
    return folder


def network():
    """No size divides by 3, and the last rank holds no row of `3.weight`."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(11, 5), nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 2), nn.Linear(5, 11)
    )
    model[4].weight = model[0].weight
    model[2].running_mean.normal_()
    return model


def _unsharded(node):
    if isinstance(node, dict):
        return {key: _unsharded(value) for key, value in node.items()}
    return node.full_tensor() if isinstance(node, DTensor) else node


def _save_reference(folder, state):
    whole = _unsharded(state)
    if dist.get_rank() == 0:
        torch.save(whole, folder.with_suffix(".pt"))


def _save_rank_file(folder, state, stem="model"):
    folder.mkdir(exist_ok=True)
    name = f"{stem}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(state, folder / name)


def _as_sharded_tensor(tensor):
    """As FSDP's SHARDED_STATE_DICT gives it: late ranks may hold nothing."""
    rank, chunks, shards = dist.get_rank(), tensor.chunk(dist.get_world_size()), []
    if rank < len(chunks):
        origin = [rank * len(chunks[0]), *[0] * (tensor.dim() - 1)]
        shards = [sharded_tensor.Shard.from_tensor_and_offsets(chunks[rank].clone(), origin, rank)]
    return sharded_tensor.init_from_local_shards(shards, *tensor.shape)


def _on_three_ranks(root):
    mesh = init_device_mesh("cpu", (3,))
    model = fully_shard(network(), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()
    _save_rank_file(root / "dtensors", model.state_dict())
    _save_rank_file(root / "dtensors", optimizer.state_dict(), "optim")
    _save_rank_file(root / "dtensors", {"rng": torch.rand(4) + dist.get_rank()}, "extra_state")
    _save_reference(root / "dtensors", model.state_dict())
    _save_reference(root / "optimizer", optimizer.state_dict())

    plain = network().state_dict()
    sharded = {name: _as_sharded_tensor(t) if t.dim() else t for name, t in plain.items()}
    _save_rank_file(root / "sharded-tensors", {"model": sharded, "step": 7})
    _save_reference(root / "sharded-tensors", {"model": plain, "step": 7})
    _save_rank_file(root / "partial", {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})

    columns = distribute_tensor(torch.arange(40.0).view(4, 10).bfloat16(), mesh, [Shard(1)])
    flat = {**fully_shard(network(), mesh=mesh).state_dict(), "columns": columns}
    del flat["4.weight"]  # safetensors takes no ties
    nested = {"model": flat, "step": 7}
    safetensors = {"serialization_format": SerializationFormat.SAFETENSORS}
    index = {name: at % 2 + 1 for at, name in enumerate(flat)}
    for name, state, writer, options, collectives in [
        ("dcp", nested, dcp.FileSystemWriter, {}, True),
        ("dcp-file-per-item", nested, dcp.FileSystemWriter, {"single_file_per_rank": False}, True),
        ("dcp-no-collectives", nested, dcp.FileSystemWriter, {}, False),
        ("dcp-safetensors", nested, dcp.FileSystemWriter, {**safetensors, "thread_count": 2}, True),
        ("dcp-safetensors-no-collectives", nested, dcp.FileSystemWriter, safetensors, False),
        ("dcp-hf", flat, dcp.HuggingFaceStorageWriter, {"save_distributed": True}, True),
        (
            "dcp-hf-indexed",
            flat,
            dcp.HuggingFaceStorageWriter,
            {"save_distributed": True, "fqn_to_index_mapping": index},
            True,
        ),
        ("dcp-hf-not-distributed", flat, dcp.HuggingFaceStorageWriter, {}, True),
    ]:
        storage = writer(str(root / name), **options)
        dcp.save(state, storage_writer=storage, use_collectives=collectives)
        _save_reference(root / name, state)


def _on_four_ranks(root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 14), nn.Linear(14, 3))
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    _save_rank_file(root / "fsdp-over-tp", fully_shard(model, mesh=mesh["dp"]).state_dict())
    _save_reference(root / "fsdp-over-tp", whole)

    grid = torch.arange(35.0).view(5, 7)
    state = {
        "hybrid": distribute_tensor(grid, mesh, [Replicate(), Shard(0)]),
        "both": distribute_tensor(grid, mesh, [Shard(1), Shard(0)]),
        "twice": distribute_tensor(grid, mesh, [Shard(1), Shard(1)]),
        "submesh": distribute_tensor(grid, mesh["tp"], [Shard(0)]),
        "parameter": nn.Parameter(distribute_tensor(grid, mesh, [Shard(0), Replicate()])),
    }
    _save_rank_file(root / "meshes", state)
    _save_reference(root / "meshes", dict.fromkeys(state, grid))


def _rank(rank, root):
    warnings.simplefilter("ignore")
    for size, work in ((4, _on_four_ranks), (3, _on_three_ranks)):
        if rank < size:
            dist.init_process_group("gloo", f"file://{root}/.{size}", rank=rank, world_size=size)
            work(root)
            dist.barrier()
            dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # which optimizers import: once, before the fork

    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), 4, start_method="fork")

"""Folders of several ranks' files, written by one process so that they are quick to make.

Real ranks write the ones in `sharded_folders.py`, and real DeepSpeed those in hosts/deepspeed.
"""

import argparse

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def write_dtensors(folder, state, world=3, name="model_world_size_{world}_rank_{rank}.pt", **extra):
    for rank in range(world):
        mesh = DeviceMesh("cpu", list(range(world)), _init_backend=False, _rank=rank)
        saved = {}
        for key, tensor in state.items():
            rows = -(-len(tensor) // world)
            meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
            local = tensor[rank * rows : (rank + 1) * rows].clone()
            saved[key] = DTensor(local, DTensorSpec(mesh, (Shard(0),), meta), requires_grad=False)
        own = {key: value(rank) for key, value in extra.items()}
        torch.save(saved | own, folder / name.format(world=world, rank=rank))
    return folder


def _equal_parts(tensor, world, unit):
    flat = tensor.flatten()
    return [part.clone() for part in F.pad(flat, (0, -len(flat) % unit)).view(world, -1)]


def write_zero(folder, state, stage, world=3, step=2):
    """Float32 tensors are trained, other floats are frozen, and the rest are buffers."""
    trained = {name: t for name, t in state.items() if t.dtype == torch.float32}
    frozen = {name: t for name, t in state.items() if t.is_floating_point() and name not in trained}
    buffers = {name: t for name, t in state.items() if not t.is_floating_point()}
    if stage == 3:
        parts = zip(*(_equal_parts(t, world, world) for t in trained.values()), strict=True)
        flats, key = [torch.cat(own) for own in parts], "fp32_flat_groups"
    else:
        group = torch.cat([t.flatten() for t in trained.values()])
        flats, key = _equal_parts(group, world, 2 * world), "single_partition_of_fp32_groups"
    (tag := folder / f"global_step{step}").mkdir()
    (folder / "latest").write_text(tag.name)
    for rank, flat in enumerate(flats):
        adam = {"step": torch.tensor(float(step)), "exp_avg": flat + 1, "exp_avg_sq": flat + 2}
        optimizer = {
            "loss_scaler": argparse.Namespace(cur_scale=1.0),  # which weights_only refuses
            "optimizer_state_dict" if stage == 3 else "base_optimizer_state": {"state": {0: adam}},
            key: [flat],
            "zero_stage": stage,
            "partition_count": world if stage == 3 else [world],
        }
        path = tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": optimizer}, path)
    for rank in range(world if stage == 3 else 1):
        copies = {n: torch.empty(0) if stage == 3 else t.bfloat16() for n, t in trained.items()}
        model = {
            "module": buffers | copies,
            "buffer_names": list(buffers),
            "param_shapes": [{name: t.shape for name, t in trained.items()}],
            "frozen_param_shapes": {name: t.shape for name, t in frozen.items()},
            "frozen_param_fragments": {
                name: _equal_parts(t, world, world)[rank] if stage == 3 else t
                for name, t in frozen.items()
            },
            "shared_params": {},
            "global_steps": step,
            "mp_world_size": 1,
        }
        prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
        torch.save(model, tag / f"{prefix}mp_rank_00_model_states.pt")
    return folder

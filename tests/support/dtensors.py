"""DTensors made by random chains of torch's own operations, with every rank in one process."""

import copy
import math
import random
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

MESHES = (3,), (4,), (2, 2), (2, 3), (3, 2), (2, 2, 2), (2, 1, 3)


@contextmanager
def mesh_of(shape):
    """Under `all_ranks(mesh)`, torch computes each of its ranks' tensors and their collectives."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(shape))
    try:
        yield dist.init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def all_ranks(mesh):
    return LocalTensorMode(mesh.size())


def full_tensors(dtensor):
    with all_ranks(dtensor.device_mesh):
        whole = dtensor.full_tensor()
    return [_on(whole, rank) for rank in range(dtensor.device_mesh.size())]


def as_seen_by(rank, dtensor):
    """An ordinary DTensor, over the memory that `dtensor` has on that rank."""
    spec = copy.copy(dtensor._spec)
    spec.mesh = DeviceMesh("cpu", spec.mesh.mesh, _init_backend=False, _rank=rank)
    return DTensor(_on(dtensor._local_tensor, rank), spec, requires_grad=False)


def by_hand(local, shape, placements, mesh=((0, 1), (2, 3)), rank=1, **fields):
    mesh = DeviceMesh("cpu", mesh, _init_backend=False, _rank=rank)
    meta = TensorMeta(torch.Size(shape), torch.empty(shape).stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, meta, **fields), requires_grad=False)


def cut_from_the_right(local):
    """Rank 1 of 2 x 2 holds elements 4 and 5 of its 8, where the usual order gives it 2 and 3."""
    return by_hand(local, (8,), (Shard(0), Shard(0)), shard_order=(ShardOrderEntry(0, (1, 0)),))


def strided(mesh, size, *, is_order):
    """Zeros on a 2-D mesh, cut as FSDP2 cuts after tensor parallel, or else in real stripes."""
    placements = _StridedShard(0, split_factor=mesh.size(1)), Shard(0)
    with all_ranks(mesh):
        whole = distribute_tensor(torch.zeros(size), mesh, src_data_rank=None)
        meta = whole._spec.tensor_meta
        spec = DTensorSpec(mesh, placements, meta, use_strided_shard_as_shard_order=is_order)
        local = redistribute_local_tensor(whole._local_tensor, whole._spec, spec)
        return DTensor(local, spec, requires_grad=False)


def _on(tensor, rank):
    return tensor._local_tensors[rank] if isinstance(tensor, LocalTensor) else tensor


def chain(mesh, seed):
    """Torch gets some chains wrong, so a step counts only if a plain tensor agrees with it."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 12]) for _ in range(rng.randint(1, 3))]
    whole = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    with all_ranks(mesh):
        dtensor = distribute_tensor(whole, mesh, src_data_rank=None)
    for make_step in _distribute, *rng.choices(_STEPS, k=rng.randint(1, 3)):
        step = make_step(rng, mesh, whole)
        with suppress(Exception):
            with all_ranks(mesh):
                made = step(dtensor)
            expected = step(whole)
            if all(found.equal(expected) for found in full_tensors(made)):
                dtensor, whole = made, expected
    return dtensor, whole


def _placements(rng, mesh, whole):
    dims = [rng.randrange(whole.dim())] * 3 + [*range(whole.dim()), None]
    return [Replicate() if d is None else Shard(d) for d in rng.choices(dims, k=mesh.ndim)]


def _moving(move):
    return lambda tensor: move(tensor) if isinstance(tensor, DTensor) else tensor


def _redistribute(rng, mesh, whole):
    placements = _placements(rng, mesh, whole)
    return _moving(lambda dtensor: dtensor.redistribute(mesh, placements))


def _distribute(rng, mesh, whole):
    placements = _placements(rng, mesh, whole)
    return _moving(lambda _: distribute_tensor(whole, mesh, placements, src_data_rank=None))


def _distribute_oddly(rng, mesh, whole):
    placements, axis = _placements(rng, mesh, whole), rng.randrange(mesh.ndim)
    strided = _StridedShard(rng.randrange(whole.dim()), split_factor=rng.choice([2, 3]))
    placements[axis] = rng.choice([strided] * 4 + [Partial("max")])
    return _moving(lambda _: distribute_tensor(whole, mesh, placements, src_data_rank=None))


def _reorder(rng, mesh, whole):
    """Cuts in another order, said either by `shard_order` or as FSDP2 says it."""
    placements, axes = tuple(_placements(rng, mesh, whole)), range(mesh.ndim)
    axes, is_strided = rng.sample(axes, len(axes)), rng.random() < 0.5
    cutting = ([a for a in axes if placements[a] == Shard(dim)] for dim in range(whole.dim()))
    order = tuple(ShardOrderEntry(dim, tuple(own)) for dim, own in enumerate(cutting) if own)

    def move(dtensor):
        spec = DTensorSpec(mesh, placements, dtensor._spec.tensor_meta, shard_order=order)
        local = redistribute_local_tensor(dtensor._local_tensor, dtensor._spec, spec)
        if is_strided:
            strided = spec._convert_shard_order_to_StridedShard(order, placements, mesh)
            spec = DTensorSpec(mesh, strided, spec.tensor_meta)
        return DTensor(local, spec, requires_grad=False)

    return _moving(move)


def _along(operation):
    def step(rng, mesh, whole):
        dim = rng.randrange(whole.dim())
        return lambda tensor: operation(tensor, dim)

    return step


_STEPS = (
    *(_redistribute, _distribute_oddly, _reorder, _reorder),
    *[_along(lambda t, dim: t.flatten(max(0, dim - 1), dim))] * 3,
    _along(lambda t, dim: t.unflatten(dim, (2, -1))),
    _along(lambda t, dim: t.transpose(dim, -1)),
    _along(lambda t, dim: t.narrow(dim, 0, (t.shape[dim] + 1) // 2)),
    _along(lambda t, dim: t.unsqueeze(dim) * 2),
    _along(lambda t, dim: t.sum(dim, keepdim=True)),
)

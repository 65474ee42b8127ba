"""Seeded objects, cut over meshes in every usual way, and what a file of them must hold."""

import collections
import math
import random
import warnings
import zipfile

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

import shardload
from tests.support import trees
from tests.support.compare import assert_same, raw
from tests.support.simulated import run_ranks

# All that torch.save can write in a dense tensor.
DTYPES = [
    dtype
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
    if not str(dtype).startswith("torch.q")
    and not str(dtype).endswith(tuple(f"int{n}" for n in "1234567"))
]
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def noise(shape, dtype, seed):
    most = 2 if dtype == torch.bool else 256
    data = np.random.default_rng(seed).integers(0, most, math.prod(shape) * dtype.itemsize, "u1")
    return (
        torch.tensor(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
    )


def cut(whole, placements, ranks, rank, *, is_transposed=False):
    """The DTensor that `rank` has, with no process group. `ranks` is the mesh."""
    mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=rank)
    local = whole.view(_WORDS[whole.dtype.itemsize])  # not every dtype can be copied
    if (coordinate := mesh.get_coordinate()) is None:
        local = local.new_empty(0)
    else:
        # FSDP2 cuts what tensor parallel has left.
        axes = sorted(range(mesh.ndim), key=lambda n: isinstance(placements[n], _StridedShard))
        for axis in (axis for axis in axes if placements[axis] != Replicate()):
            dim, count = placements[axis].dim, mesh.size(axis)
            chunks = [*local.chunk(count, dim), *[local.narrow(dim, 0, 0)] * count]
            local = chunks[coordinate[axis]]
    local = local.clone(memory_format=torch.contiguous_format)
    if is_transposed and local.dim() > 1:
        local = local.mT.contiguous().mT
    meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
    spec = DTensorSpec(mesh, tuple(placements), meta)
    return DTensor(local.view(whole.dtype), spec, requires_grad=False)


def by_rows(whole, size, rank, dim=0):
    return cut(whole, [Shard(dim)], list(range(size)), rank)


def detached(dtensor):
    """Torch's own would come from a cache of specs, which takes one rank's mesh for another's."""
    return DTensor(dtensor._local_tensor.detach(), dtensor._spec, requires_grad=False)


def as_parameter(tensor):
    if not isinstance(tensor, DTensor):
        return torch.nn.Parameter(tensor)
    parameter = detached(tensor).requires_grad_()
    parameter._is_param = True
    return parameter


def _mesh(rng, ranks):
    shape, left = [], len(ranks)
    while left > 1 and len(shape) < 2 and rng.random() < 0.6:
        shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return torch.tensor(ranks).view(*shape, left)


def _placements(rng, mesh, dims):
    if not dims:
        return [Replicate()] * mesh.dim()
    if mesh.dim() > 1 and rng.random() < 0.3:  # FSDP2 or HSDP over tensor parallel
        last = _StridedShard(0, split_factor=mesh.size(-1)), Shard(0)
        return [*[Replicate()] * (mesh.dim() - 2), *last]
    choices = [Replicate(), Shard(0), Shard(0), Shard(dims - 1), Shard(rng.randrange(dims))]
    return rng.choices(choices, k=mesh.dim())


def case(seed, size, rank=None):
    """What a rank saves. Without a rank, what torch.load must give."""
    rng = random.Random(seed)
    stages = rng.choice([1, 1, *(n for n in (2, 3, 4) if size % n == 0)])
    model, state = collections.OrderedDict(), {}
    for stage in range(stages):
        ranks = list(range(stage * size // stages, (stage + 1) * size // stages))
        is_here = rank is None or rank in ranks
        if rng.random() < 0.3:
            rng.shuffle(ranks)
        meshes = [_mesh(rng, ranks), _mesh(rng, ranks[: rng.choice([len(ranks), 1, 2])])]
        for number in range(rng.randint(1, 6)):
            shape = [rng.choice([0, 1, 2, 3, 5, 8, 13, 24, 31]) for _ in range(rng.randint(0, 3))]
            dtype, mesh = rng.choice(DTYPES), rng.choice(meshes)
            tensor = noise(shape, dtype, rng.getrandbits(32))
            placements, is_transposed = _placements(rng, mesh, len(shape)), rng.random() < 0.2
            if rank is not None:
                tensor = cut(tensor, placements, mesh, rank, is_transposed=is_transposed)
            if dtype == torch.float32 and rng.random() < 0.5:
                tensor = as_parameter(tensor)
            named = {f"layers.{stage}.{number}": tensor}
            if rng.random() < 0.2:
                named[f"layers.{stage}.{number}.tied"] = tensor
            model |= named if is_here else {}
        plain = trees.random_tree(rng)
        state |= {stage: plain} if is_here else {}
    return {"model": model, "state": state, "shared": trees.random_tree(rng), "step": seed}


def size_of(seed):
    return 1 + seed % 8


def save_case(seed, obj, path, group=None):
    rng = random.Random(seed)
    config = shardload.Config(
        chunk_bytes=rng.choice([257, 1000, 4096, None]),
        staging_bytes=rng.choice([1024, 1 << 20]),
        concurrency=rng.choice([1, 2, 4]),
    )
    options = {"group": group, "config": config}
    if rng.random() < 0.3:
        return shardload.async_save(obj, path, **options).result()
    return shardload.save(obj, path, **options)


def assert_sound(path):
    """zipfile checks the directory's CRCs, and a reader of streams those after each record."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        assert archive.testzip() is None
        for entry in (entry for entry in archive.infolist() if entry.file_size):
            file.seek(entry.header_offset + 26)
            file.seek(sum(np.frombuffer(file.read(4), "<u2").tolist()) + entry.file_size, 1)
            assert file.read(8) == b"PK\7\x08" + entry.CRC.to_bytes(4, "little")


def check_file(seed, size, path):
    want = case(seed, size)
    for mmap in False, True:
        assert_same(torch.load(path, weights_only=True, mmap=mmap), want)
    assert_sound(path)
    others = 1 + size % 3
    shards = run_ranks(others, lambda group: shardload.load_shard(path, group=group))
    found = {name: raw(t) for shard in shards for name, t in shard.items()}
    assert found == {name: raw(tensor) for name, tensor in trees.tensors_in(want)}
    assert shards[0].report.checksum == "verified" or not any(found.values())


def check(seed, folder):
    size, path = size_of(seed), folder / f"{seed}.pt"
    objects = [case(seed, size, rank) for rank in range(size)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*different values")
        reports = run_ranks(size, lambda g: save_case(seed, objects[g.rank()], path, g))
    assert reports[-1].bytes_written == path.stat().st_size
    check_file(seed, size, path)
    path.unlink()

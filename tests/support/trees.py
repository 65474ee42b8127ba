"""Seeded random checkpoints: many dtypes, views and ties, in either byte order."""

import collections
import io
import random
import zipfile

import numpy as np
import torch

from tests.support.cases import rezip, save

_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool),
    *(torch.uint16, torch.uint32, torch.complex64, torch.complex128),
]


def random_checkpoint(seed, scale=1):
    """The bytes of a file, and the object that torch.load gives for its little-endian twin."""
    rng = random.Random(seed)
    bases = []
    tree = {f"part{n}": _node(rng, bases, 3, scale) for n in range(rng.randint(1, 4))}
    form = rng.choice(["plain", "plain", "big", "legacy", "deflated"])
    if form == "legacy" and any(b.dtype in _DTYPES[4:5] + _DTYPES[11:13] for b in bases):
        form = "plain"  # torch cannot read these back from its legacy format
    data = save(tree, legacy=form == "legacy")
    expected = torch.load(io.BytesIO(data))
    if form == "big":
        data = _big_endian(data, tree)
    elif form == "deflated":
        data = rezip(data, method=zipfile.ZIP_DEFLATED)
    return data, expected


def random_tree(rng):
    return _node(rng, [], 3, 1)


def _node(rng, bases, depth, scale):
    kind = rng.choice(["tensor"] * 4 + ["dict", "list", "scalar"] if depth else ["tensor"])
    if kind == "tensor":
        return _tensor(rng, bases, scale)
    if kind == "scalar":
        return rng.choice([None, 3, 0.5, "text", (1, 2), True])
    members = [_node(rng, bases, depth - 1, scale) for _ in range(rng.randint(0, 5))]
    if kind == "list":
        return rng.choice([list, tuple])(members)
    keys = rng.sample(["a", "b", "c.d", "weight", 0, 1, "bias"], len(members))
    return rng.choice([dict, collections.OrderedDict])(zip(keys, members, strict=True))


def _tensor(rng, bases, scale):
    if not bases or rng.random() < 0.6:
        dtype = rng.choice(_DTYPES)
        shape = [rng.choice([0, *range(1, 12)]) for _ in range(rng.randint(0, 3))]
        shape[:1] = [size * scale for size in shape[:1]]
        noise = np.random.default_rng(rng.getrandbits(32))
        data = noise.integers(0, 2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), "u1")
        bases.append(torch.empty(shape, dtype=dtype))
        if data.size:
            bases[-1].reshape(-1).view(torch.uint8).copy_(torch.from_numpy(data).reshape(-1))
    tensor = rng.choice(bases[-3:])
    for _ in range(rng.randint(0, 2)):
        tensor = _view(rng, tensor)
    if tensor.dtype == torch.float32 and rng.random() < 0.3:
        return torch.nn.Parameter(tensor)
    return tensor


def _view(rng, tensor):
    if tensor.dim() == 0:
        return tensor.expand(rng.randint(1, 3))
    dim = rng.randrange(tensor.dim())
    start = rng.randint(0, tensor.shape[dim])
    part = slice(start, rng.randint(start, tensor.shape[dim] + 2), rng.choice([1, 1, 2, 3]))
    return rng.choice(
        [
            tensor.transpose(0, dim),
            tensor[(slice(None),) * dim + (part,)],
            tensor[part],
            tensor[0] if len(tensor) else tensor,
            tensor.unsqueeze(0).expand(2, *tensor.shape),
        ]
    )


def tensors_in(node, name=""):
    if isinstance(node, torch.Tensor):
        yield name, node
    elif isinstance(node, dict | list | tuple):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from tensors_in(value, f"{name}.{key}" if name else str(key))


def _big_endian(data, tree):
    # torch.save numbers the storages in the order in which it meets them.
    dtypes = {t.untyped_storage()._cdata: t.dtype for _, t in tensors_in(tree)}
    widths = [d.itemsize // (2 if d.is_complex else 1) for d in dtypes.values()]

    def edit(name, body):
        if name.startswith("data/"):
            return np.frombuffer(body, f"u{widths[int(name[5:])]}").byteswap().tobytes()
        return b"big" if name == "byteorder" else body

    return rezip(data, edit)

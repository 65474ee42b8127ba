"""A tiling says where each value is saved, whatever shape operations it has been through."""

import random

import pytest
import torch

from shardload._model.hugging_face.tiling import Inexpressible, Tiling
from shardload._types.tree import View

RECORD = torch.arange(10_000)


def saved(rng, shape):
    """A tensor over RECORD, and its tiling."""
    order = rng.sample(range(len(shape)), len(shape))
    stride = (
        torch.empty([shape[d] for d in order]).permute(*map(order.index, sorted(order))).stride()
    )
    view = View(0, RECORD.dtype, rng.randrange(5000), tuple(shape), stride)
    return RECORD.as_strided(shape, stride, view.offset), Tiling.of(view, view.dtype)


def values(tiling):
    found, times = (torch.zeros(tiling.shape, dtype=RECORD.dtype) for _ in range(2))
    for box, view in tiling.node().pieces:
        assert box.shape == view.shape
        found[box.slices] = RECORD.as_strided(view.shape, view.stride, view.offset)
        times[box.slices] += 1
    assert times.eq(1).all()
    return found


def factors(rng, count):
    shape = [1] * rng.randint(1, 4)
    for prime in (2, 3, 5, 7):
        while count % prime == 0:
            shape[rng.randrange(len(shape))] *= prime
            count //= prime
    return [*shape, count] if count > 1 else shape


def operation(rng, shape):
    dim, other = (rng.randrange(-len(shape), len(shape)) for _ in range(2))
    at, new = rng.randrange(shape[dim]), factors(rng, shape.numel())
    order = rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            lambda a, b: torch.cat([a, b], dim),
            lambda a, b: torch.stack([b, a], dim),
            lambda a, b: a.reshape(new),
            lambda a, b: a.reshape(new),
            lambda a, b: a.transpose(dim, other).contiguous(),
            lambda a, b: a.permute(order),
            lambda a, b: a.chunk(2, dim)[-1],
            lambda a, b: a.split([at, shape[dim] - at], dim)[1],
            lambda a, b: a[..., : at + 1],
            lambda a, b: a.unbind(dim)[at][None],
            lambda a, b: a.select(dim, -1).unsqueeze(-1),
            lambda a, b: a.squeeze().clone()[None],
        ]
    )


def test_shape_operations_agree_with_torchs():
    for seed in range(300):
        rng = random.Random(seed)
        real, tiling = saved(rng, [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3))])
        for _ in range(4):
            change, (other, its_tiling) = operation(rng, real.shape), saved(rng, real.shape)
            real, tiling = change(real, other), change(tiling, its_tiling)
            assert torch.equal(values(tiling), real), seed


def test_the_usual_conversions_take_few_pieces():
    weight = Tiling.of(View(0, torch.half, 0, (4096, 4096), (4096, 1)), torch.half)
    assert len(torch.stack([weight] * 8).pieces) == 8
    assert len(weight.view(32, 64, 2, 4096).transpose(1, 2).reshape(4096, 4096).pieces) == 64


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t * 2,
        lambda t: t.float(),
        lambda t: t[::2],
        lambda t: torch.cat([t, torch.zeros(1, 2, dtype=t.dtype)]),
        lambda t: t.t().reshape(-1).view(2, -1).t().reshape(-1),
    ],
)
def test_anything_else_is_refused(compute):
    with pytest.raises(Inexpressible):
        compute(Tiling.of(View(0, torch.half, 0, (1 << 20, 2), (2, 1)), torch.half))

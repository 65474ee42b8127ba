"""Ranks' shares of a converted tensor, against the same conversion of the whole one."""

import math
import random

import torch

from shardload._write import share_views
from shardload._write.shares import share_of
from tests.support.saved_layouts import by_rows


def factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count)


def step(rng, whole, shares):
    dim, kind = rng.randrange(whole.dim()), rng.randrange(5)
    if kind == 0:
        start = rng.randrange(whole.shape[dim])
        span = dim, start, rng.randint(1, whole.shape[dim] - start)
        return whole.narrow(*span), [share_views.narrowed(s, *span) for s in shares]
    if kind == 1:
        dims = rng.sample(range(whole.dim()), whole.dim())
        return whole.permute(dims), [share_views.permuted(s, dims) for s in shares]
    if kind == 2:
        return torch.cat([whole] * 2, dim), [share_views.concatenated([s] * 2, dim) for s in shares]
    shape = factors(rng, whole.numel())
    return whole.reshape(shape), [share_views.reshaped(s, shape) for s in shares]


def test_each_element_is_in_one_block_which_is_a_view():
    for seed in range(300):
        rng = random.Random(seed)
        shape = factors(rng, rng.choice([1, 24, 60, 72]))
        whole, dim = torch.arange(math.prod(shape)).view(shape), rng.randrange(len(shape))
        shares = [share_of("", "", by_rows(whole, 3, rank, dim)) for rank in range(3)]
        memory = {b.untyped_storage().data_ptr() for s in shares for _, b in s.blocks}
        for _ in range(5):
            whole, shares = step(rng, whole, shares)
        found, count = torch.full(whole.shape, -1), 0
        for share in shares:
            assert share.shape == whole.shape
            for box, block in share.blocks:
                assert block.untyped_storage().data_ptr() in memory
                found[box.slices], count = block, count + block.numel()
        assert found.equal(whole) and count == whole.numel(), seed

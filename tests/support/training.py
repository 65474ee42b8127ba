"""A small model, and short ways to train, load and compare it."""

import io

import torch
from torch import nn

import shardload
from tests.support.cases import save
from tests.support.compare import assert_same


def net(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def trained(model, optimizer, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.arange(12.0).view(3, 4) + step).square().sum().backward()
        optimizer.step()
    return model, optimizer


def into(model, saved, **options):
    data = saved if isinstance(saved, bytes) else save(saved)
    return shardload.load_into(model, io.BytesIO(data), **{"device": "cpu", **options})


def same_state(left, right):
    assert_same(dict(left.state_dict()), dict(right.state_dict()))

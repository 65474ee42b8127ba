"""A small training run that uses all that a step must hold."""

import random

import numpy
import torch
from torch import nn

import shardload


class Box:
    """Any value, as an object with a state."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def seed_all(seed):
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def draws():
    return torch.rand(2).tolist(), numpy.random.randn(), random.gauss(0, 1)


def make_model(width=16):
    layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)
    return nn.Sequential(*layers)


class Run:
    """Two of one `seed` train alike. After a restore, the seed must make no difference."""

    def __init__(self, seed=0, rank=0, wrap=lambda model: model, width=16, workers=0):
        from torchdata.stateful_dataloader import StatefulDataLoader  # tests/gpu has only torch

        seed_all(seed)
        self.model = wrap(make_model(width))
        seed_all(seed * 1000 + rank + 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 8, 8], 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        data = torch.randn(20, 8, generator=torch.Generator().manual_seed(rank))
        self.loader = StatefulDataLoader(data, batch_size=4, shuffle=True, num_workers=workers)
        self._batches = self._epochs()

    def _epochs(self):
        while True:
            yield from self.loader

    def manager(self, uri, **keywords):
        return shardload.CheckpointManager(
            uri,
            self.model,
            optimizer=self.optimizer,
            state={"scheduler": self.scheduler, "scaler": self.scaler},
            rank_state={"data": self.loader},
            **keywords,
        )

    def step(self):
        batch = next(self._batches) + numpy.random.randn() / 9 + random.gauss(0, 0.1)
        loss = (self.model(batch)[:, 0] - batch.sum(1)).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item().hex()

    def train(self, uri, steps, **keywords):
        """Resumes, and saves each step. Returns the losses, by step."""
        losses = {}
        with self.manager(uri, **keywords) as manager:
            last = manager.restore()
            for step in range(0 if last is None else last + 1, steps):
                losses[step] = self.step()
                manager.save(step)
        return losses


def said(caught):
    """Of recorded warnings, ours. A garbage collection may add others at any time."""
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path, name="model.0.weight"):
    """One bit of that tensor."""
    manifest = shardload.inspect(path)
    data = bytearray(path.read_bytes())
    data[manifest.records[manifest.tensors[name].parts[0].record].offset] ^= 1
    path.write_bytes(data)

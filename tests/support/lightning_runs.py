"""Four epochs of four steps under Lightning, in this process or as one rank of its group."""

import importlib
import os
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from shardload.lightning import CheckpointIO
from tests.support.bucket import patient


class Run(NamedTuple):
    losses: list[float]
    report: Any


def fit(folder, storage_options, resume_from=None, package="lightning.pytorch"):
    """Saves each epoch in `folder`, if there is one."""
    pl, losses = importlib.import_module(package), []

    class Regression(pl.LightningModule):
        def __init__(self, width=1000):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(500, width), nn.Tanh(), nn.Linear(width, 1))

        def training_step(self, batch):
            loss = (self.net(batch) - batch[:, :1]).square().mean()
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    batches = list(torch.randn(4, 2, 500, generator=torch.Generator().manual_seed(rank)))
    torch.manual_seed(bool(resume_from))  # so that only the checkpoint can make the runs agree
    plugin = CheckpointIO(storage_options=storage_options, config=patient())
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1 if folder else 0)
    as_torchrun = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    as_torchrun |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    with mock.patch.dict(os.environ, as_torchrun if size > 1 else {}):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=size,
            strategy="ddp" if size > 1 else "auto",
            plugins=[plugin],
            callbacks=[saver],
            max_epochs=4,
            use_distributed_sampler=False,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Regression(), torch.utils.data.DataLoader(batches, None), ckpt_path=resume_from)
    return Run(losses, plugin.report)

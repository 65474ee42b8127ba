"""The demo's second half: save a short run, damage its newest step, and resume it exactly."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardload._api.checkpoint_manager import CheckpointManager
from shardload._base.config import Config
from shardload._base.errors import ShardloadError

_URI = "s3://demo/run"
_STEPS, _SAVED = 30, (10, 20)


def run(bucket: Path, options: dict[str, Any], config: Config, say: Callable[[str], None]) -> None:
    """`bucket` is the folder that is served as s3://demo."""

    def train(saved: tuple[int, ...]) -> dict[int, float]:
        model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64))
        optimizer, losses = torch.optim.AdamW(model.parameters()), {}
        with CheckpointManager(
            _URI, model, optimizer=optimizer, storage_options=options, config=config
        ) as manager:
            last = manager.restore()
            for step in range((last or 0) + 1, _STEPS + 1):
                batch = torch.randn(32, 64)
                (loss := nn.functional.mse_loss(model(batch), batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
                losses[step] = loss.item()
                if step in saved:
                    manager.save(step)
        return losses

    say(f"Training for {_STEPS} steps, and saving steps {_SAVED[0]} and {_SAVED[1]} to {_URI}.")
    unbroken = train(_SAVED)
    newest = bucket / "run" / f"step-{_SAVED[1]}.pt"
    os.truncate(newest, newest.stat().st_size // 2)
    say(f"Cut {newest.name} in half. Resuming with a new model and optimizer.")
    with warnings.catch_warnings(action="always", category=UserWarning, record=True) as caught:
        resumed = train(())
    for warning in caught:
        say(f"warning: {warning.message}")
    if resumed != {step: loss for step, loss in unbroken.items() if step > _SAVED[0]}:
        raise ShardloadError("the resumed run's losses differ from the first. Please report this.")
    say(f"Resumed from step {_SAVED[0]}. All {len(resumed)} losses equal the first run's exactly.")

"""The demo: write a checkpoint, serve it as S3, load it on a local Ray, and resume a run."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardload._api.load_distributed import load_distributed
from shardload._base.config import MIB, Config
from shardload._base.errors import ShardloadError
from shardload._base.text import format_size
from shardload._demo import resuming
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from shardload._demo.uploads import WritableStore
from shardload._ray.start import start_local_ray
from shardload._read.report import Report

_WIDTH = 1024


def run(
    world: int, nbytes: int, options: dict[str, Any], config: Config, say: Callable[[str], None]
) -> Report:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo", "model.pt")
        path.parent.mkdir()
        torch.save(_model(nbytes), path)
        say(f"Wrote a {format_size(path.stat().st_size)} checkpoint with torch.save.")
        with WritableStore(Path(folder), LATENCY_S, BYTES_PER_S) as store:
            say(f"Serving it as s3://demo/model.pt from {store.url}, as slowly as a cloud bucket.")
            say(f"Starting a local Ray and {world} workers, which takes longer than the load.")
            start_local_ray(num_cpus=max(os.cpu_count() or 1, world))
            options = {**options, **store.storage_options("s3")}
            with load_distributed(
                "s3://demo/model.pt", world, storage_options=options, config=config
            ) as checkpoint:
                loaded, saved = checkpoint.gather(), torch.load(path, mmap=True)
            if list(loaded) != list(saved) or not all(
                map(torch.equal, loaded.values(), saved.values())
            ):
                raise ShardloadError("the tensors differ from torch.load's. Please report this.")
            say(f"All {len(saved)} tensors equal what torch.load gives.\n{checkpoint.report}\n")
            resuming.run(path.parent, options, config, say)
    return checkpoint.report


def _model(nbytes: int) -> dict[str, torch.Tensor]:
    state = {"embed.weight": torch.randn(_WIDTH, _WIDTH)}
    for layer in range(nbytes // (4 * MIB) - 1):
        state[f"layers.{layer}.weight"] = torch.randn(_WIDTH, _WIDTH)
        state[f"layers.{layer}.bias"] = torch.randn(_WIDTH)
    return {**state, "head.weight": state["embed.weight"]}

"""Disk to GPU: `python -m benchmarks.gpu`. It needs neither Ray nor s3fs."""

import statistics
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import shardload
from benchmarks import checkpoints
from benchmarks.measuring import in_fresh_process, measure, warm_memory

REPEATS = 5


def _pinned_copy(folder, device):
    """The limit: the bytes are already in pinned memory."""
    host = torch.empty((folder / "1gb.pt").stat().st_size, dtype=torch.uint8)
    host = host.pin_memory() if device == "cuda" else host
    return lambda: host.to(device, non_blocking=True, copy=True)


CONTENDERS = {
    "shardload": lambda folder, device: lambda load=shardload.load: load(folder / "1gb.pt", device),
    "torch.load": lambda folder, device: lambda: torch.load(folder / "1gb.pt", device),
    "safetensors": lambda folder, device: (
        lambda: safetensors.torch.load_file(folder / "1gb.safetensors", device)
    ),
    "pinned copy": _pinned_copy,
}


def _trial(label, folder, device, expected):
    torch.ones(1, device=device).item()  # starts the context
    call = CONTENDERS[label](folder, device)
    warm_memory(1 << 30)
    (result, _), figures = measure(lambda: (call(), torch.get_device_module(device).synchronize()))
    assert isinstance(result, torch.Tensor) or checkpoints.digest(result) == expected
    return figures["seconds"]


def main(device):
    with tempfile.TemporaryDirectory() as name:
        folder, state = Path(name), checkpoints.weights()
        torch.save(state, folder / "1gb.pt")
        safetensors.torch.save_file(state, folder / "1gb.safetensors")
        size, expected = (folder / "1gb.pt").stat().st_size, checkpoints.digest(state)
        rates = {label: [] for label in CONTENDERS}
        for _ in range(REPEATS):
            for label, found in rates.items():
                found.append(size / 1e9 / in_fresh_process(_trial, label, folder, device, expected))
    print(
        "GB/s on",
        torch.cuda.get_device_name() if device == "cuda" else f"{device}: a dry run, not a GPU",
    )
    for label, found in rates.items():
        print(f"{label:12} {statistics.median(found):6.2f} ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")

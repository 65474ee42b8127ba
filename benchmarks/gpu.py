"""Disk to GPU: `python -m benchmarks.gpu`. It needs neither Ray nor s3fs."""

import argparse
import contextlib
import importlib.util
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import shardload
from benchmarks import checkpoints
from benchmarks.measuring import in_fresh_process, warm_memory

REPEATS = 5


def _pinned_copy(folder, device):
    """The limit: the bytes are already in pinned memory."""
    host = torch.empty((folder / "model.pt").stat().st_size, dtype=torch.uint8)
    host = host.pin_memory() if device == "cuda" else host
    return lambda: host.to(device, non_blocking=True, copy=True)


def _safetensors(folder, device):
    from safetensors.torch import load_file

    return partial(load_file, folder / "model.safetensors", device)


CONTENDERS = {
    "shardload": lambda folder, device: partial(shardload.load, folder / "model.pt", device),
    "torch.load": lambda folder, device: partial(torch.load, folder / "model.pt", device),
    "pinned copy": _pinned_copy,
}
if importlib.util.find_spec("safetensors"):
    CONTENDERS["safetensors"] = _safetensors


def _trial(label, folder, device, expected, is_small):
    torch.ones(1, device=device).item()  # starts the context
    call = CONTENDERS[label](folder, device)
    if not is_small:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            warm_memory(1 << 30)
    began = time.perf_counter()
    result = call()
    torch.get_device_module(device).synchronize()
    seconds = time.perf_counter() - began
    assert isinstance(result, torch.Tensor) or checkpoints.digest(result) == expected
    return seconds


def _write(folder, state):
    torch.save(state, folder / "model.pt")
    if "safetensors" in CONTENDERS:
        from safetensors.torch import save_file

        save_file(state, folder / "model.safetensors")
    return (folder / "model.pt").stat().st_size, checkpoints.digest(state)


def main(device, is_small):
    with tempfile.TemporaryDirectory() as name:
        state = checkpoints.many_tensors(100) if is_small else checkpoints.weights()
        size, expected = _write(folder := Path(name), state)
        rates = {label: [] for label in CONTENDERS}
        for _ in range(1 if is_small else REPEATS):
            for label, found in rates.items():
                seconds = in_fresh_process(_trial, label, folder, device, expected, is_small)
                found.append(size / 1e9 / seconds)
                print(f"{label}: {seconds:.3f} s", flush=True)
    print(
        "GB/s on",
        torch.cuda.get_device_name() if device == "cuda" else f"{device}: a dry run, not a GPU",
    )
    for label, found in rates.items():
        print(f"{label:12} {statistics.median(found):6.2f} ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="one trial each, of a tiny file")
    arguments = parser.parse_args()
    main(arguments.device, arguments.small)

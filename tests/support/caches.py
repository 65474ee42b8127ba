"""A disk cache's files, and loads in forked processes that share it."""

import contextlib
import gc
import multiprocessing
import os
import re
from pathlib import Path

import torch

_forking = multiprocessing.get_context("fork")


def weights(seed=0, count=8, numel=1 << 17):
    seeded = torch.Generator().manual_seed(seed)
    return {f"t{n}": torch.randn(numel // 256, 256, generator=seeded) for n in range(count)}


def files(folder):
    return sorted(Path(top, name) for top, _, names in os.walk(folder) for name in names)


def published(folder):
    return [path for path in files(folder) if re.fullmatch(r"\d+-\d+", path.name)]


def disk_bytes(folder):
    """As `du` counts them."""
    return sum({s.st_ino: s.st_blocks * 512 for s in map(os.stat, files(folder))}.values())


def flip(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 4]), offset)


@contextlib.contextmanager
def forked(function, *arguments):
    """Its exit code is 0 if it returned. It is killed on the way out."""

    def run():
        gc.freeze()  # a collection of the parent's heap would look like a stopped process
        function(*arguments)

    (process := _forking.Process(target=run)).start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(50)
    return process.exitcode

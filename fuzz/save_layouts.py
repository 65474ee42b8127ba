"""Saves seeded objects and layouts on 1 to 8 ranks: python -m fuzz.save_layouts [COUNT [FIRST]]

With "large" for COUNT, two processes save one file of over 4 GiB, in parts as large as 1 TB takes.
"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import shardload
from benchmarks.measuring import measure
from tests.support import saved_layouts
from tests.support.dtensors import by_hand
from tests.support.ranks import Ranks

_ROWS, _COLUMNS = 2**15 + 1, 2**15


def _columns(rank):
    """Each row differs from the next, in little memory."""
    return torch.arange(_ROWS + _COLUMNS, dtype=torch.int32).as_strided(
        (_ROWS, _COLUMNS // 2), (1, 1), rank * _COLUMNS // 2
    )


def _save_large(path):
    rank, config = dist.get_rank(), shardload.Config(chunk_bytes="97MiB")
    large = by_hand(_columns(rank), (_ROWS, _COLUMNS), (Shard(1),), (0, 1), rank)
    state = {"before": torch.ones(3), "large": large, "after": torch.arange(5)}
    save = shardload.save
    return measure(lambda: save(state, path, config=config))[1]["peak_bytes"]


def large():
    with tempfile.TemporaryDirectory() as folder:
        with Ranks(2) as ranks:
            peak = max(ranks.run(_save_large, path := Path(folder, "large.pt")))
        got = torch.load(path, weights_only=True, mmap=True)
        halves = got["large"].chunk(2, 1)
        assert all(half.equal(_columns(rank)) for rank, half in enumerate(halves))
        assert (got["before"].tolist(), got["after"].tolist()) == ([1] * 3, [*range(5)])
        saved_layouts.assert_sound(path)
        assert shardload.verify(path).checksum == "verified"
        print(f"{path.stat().st_size:,} bytes are right; a rank's peak was {peak >> 20} MiB")


def main(count=500, first=0):
    torch.set_num_threads(1)
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                saved_layouts.check(seed, Path(folder))
            except Exception:
                wrong += 1
                print(f"seed {seed}: {traceback.format_exc(-3)[-1500:]}", flush=True)
    print(f"{count - wrong} of {count} are right, on torch {torch.__version__}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(large() if sys.argv[1:] == ["large"] else main(*map(int, sys.argv[1:])))

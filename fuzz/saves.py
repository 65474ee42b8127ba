"""Seeded saves under faults, a full store, kills and races: python -m fuzz.saves [RUNS [FIRST]]

At every moment the name holds the old checkpoint or a whole new one, and no rank may hang.
"""

import collections
import contextlib
import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import loopback

loopback.apply()

import safetensors.torch  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.tensor import Shard, distribute_tensor  # noqa: E402

import shardload  # noqa: E402
from shardload._storage.sink import Sink  # noqa: E402
from shardload._storage.uploads.s3 import S3Uploader  # noqa: E402
from tests.support.bucket import Bucket  # noqa: E402
from tests.support.ranks import SLOW_IMPORTS, Ranks  # noqa: E402

_FAULTS = ["error", "reset", "stall", "flip", "lose", "late"]
_IMPORTS = [
    "shardload._api.save",
    "shardload._storage.uploads.s3",
    "shardload._storage.uploads.gcs",
]
_FOLDER, _INDEX = "shards", "model.safetensors.index.json"
_OLD, _OURS, _RIVALS = range(3)


class Save(NamedTuple):
    where: dict
    version: int
    overwrite: bool
    part_bytes: int
    full: tuple | None = None  # a rank, a call of `os`, and which of its calls finds no space
    kill: tuple | None = None  # a rank, a method of Sink, which call, and whether after it


def _state(version):
    seeded = torch.Generator().manual_seed(version)
    shapes = {"rows": (301, 200), "columns": (150, 333), "few": (2, 5), "plain": (200, 100)}
    return {name: torch.randn(shape, generator=seeded) for name, shape in shapes.items()}


def _striking(owner, name, at, strike, after=False):
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **keywords):
        is_due = next(calls) == at
        if is_due and not after:
            strike()
        result = real(*arguments, **keywords)
        if is_due:
            strike()
        return result

    return mock.patch.object(owner, name, call)


def _no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _save(save):
    state, rank = _state(save.version), dist.get_rank()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for name, dimension in (("rows", 0), ("columns", 1), ("few", 0)):
        state[name] = distribute_tensor(state[name], mesh, [Shard(dimension)], src_data_rank=None)
    config = shardload.Config(chunk_bytes=save.part_bytes, timeout_s=1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(S3Uploader, "least_part_bytes", 1))
        if save.full and save.full[0] == rank:
            stack.enter_context(_striking(os, *save.full[1:], _no_space))
        if save.kill and save.kill[0] == rank:
            _, method, at, after = save.kill
            stack.enter_context(
                _striking(Sink, method, at, lambda: os.kill(os.getpid(), signal.SIGKILL), after)
            )
        shardload.save(state, **save.where, overwrite=save.overwrite, config=config)
    return "saved"


def _shards(folder):
    return set(json.loads((folder / _INDEX).read_text())["weight_map"].values())


def _read(path):
    """By the format's own reader."""
    if path.name == _FOLDER:
        shards = _shards(path)
        try:
            return {name: value for shard in shards for name, value in _read(path / shard).items()}
        except FileNotFoundError:
            assert _shards(path) != shards, "the index names a shard that is not there"
            return _read(path)
    with path.open("rb") as file:
        return torch.load(file) if path.suffix == ".pt" else safetensors.torch.load(file.read())


def _held(path):
    """Which version the name holds."""
    try:
        state = _read(path)
    except FileNotFoundError:
        return None
    for version in (_OLD, _OURS, _RIVALS):
        wanted = _state(version)
        if state.keys() == wanted.keys() and all(state[k].equal(v) for k, v in wanted.items()):
            return version
    raise AssertionError(f"{path} holds what nobody saved")


def _watch(path, is_done):
    seen = set()
    while not is_done.wait(0.03):
        seen.add(_held(path))
    return seen


class Savers(contextlib.ExitStack):
    """Groups of ranks, which serve until one of them is killed."""

    def __init__(self):
        super().__init__()
        self._groups = {}
        self.callback(lambda: [group.__exit__() for group in self._groups.values()])

    def group(self, role, size):
        if (group := self._groups.get((role, size))) and group.is_broken:
            group.__exit__()
        if not group or group.is_broken:
            group = self._groups[role, size] = Ranks(size)
        return group


def run(seed, bucket, savers):
    rng = random.Random(seed)
    scheme, name = (
        rng.choice(["s3", "gs", "file"]),
        rng.choice(["x.pt", "x.pt", "x.safetensors", _FOLDER]),
    )
    trouble = rng.choice(["faults only", "faults only", "full", "kill", "race"])
    size, has_old = rng.randint(1, 3), rng.random() < 0.6
    bucket.reset()
    bucket.writes.least_part_bytes, path = 1, bucket.folder / name
    layout = {"format": "safetensors", "max_shard_size": 250_000} if name == _FOLDER else {}
    if has_old:
        shardload.save(_state(_OLD), path, group=False, **layout)
    before = _OLD if has_old else None
    overwrite = has_old or rng.random() < 0.3
    save = Save(
        bucket.at(name, scheme) | layout, _OURS, overwrite, rng.choice([15_000, 65_536, 200_001])
    )
    chances = {kind: rng.choice([0.03, 0.1]) for kind in rng.sample(_FAULTS, rng.randint(0, 4))}
    full_at = None
    if trouble == "kill":
        method = rng.choice(["begin", "write", "commit", "commit"])
        rank, at = (rng.randrange(size), rng.randrange(2)) if method == "write" else (0, 0)
        if layout and method == "commit":  # of a shard or the index, or an old shard's removal
            method, at = rng.choice([("commit", rng.randrange(4)), ("remove", rng.randrange(3))])
        save = save._replace(kill=(rank, method, at, rng.random() < 0.5))
    elif trouble == "full" and scheme == "file":
        save = save._replace(full=(rng.randrange(size), rng.choice(["pwritev", "fsync"]), 0))
    elif trouble == "full":
        full_at = rng.choice(["part", "commit"])

    def fault(request):
        if request.operation == full_at and rng.random() < (0.5 if full_at == "part" else 1):
            return "full"
        kind = next((kind for kind, chance in chances.items() if rng.random() < chance), None)
        # An upload whose id never arrives is left to the bucket's lifecycle rule.
        return None if (request.operation, kind) == ("begin", "lose") else kind

    bucket.writes.fault = fault
    groups = {_OURS: savers.group(_OURS, size)}
    if trouble == "race":
        groups[_RIVALS] = savers.group(_RIVALS, 2)
    is_done = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        watching = pool.submit(_watch, path, is_done)
        try:
            jobs = {
                v: pool.submit(g.outcomes, _save, save._replace(version=v))
                for v, g in groups.items()
            }
            outcomes = {version: job.result() for version, job in jobs.items()}
        finally:
            is_done.set()
    held = _held(path)
    assert watching.result() | {held} <= {before, *groups}, (watching.result(), held)
    return f"{trouble}: {_judge(trouble, save, outcomes, before, held, bucket)}"


def _judge(trouble, save, outcomes, before, held, bucket):
    if None in (ours := outcomes[_OURS]):
        assert trouble == "kill"
        assert "saved" not in ours or held == _OURS, ours
        return "old" if held == before else "new"
    allowed = {"full": OSError | shardload.ShardloadError, "race": FileExistsError}.get(trouble, ())
    for by_rank in outcomes.values():
        # The answer to its commit was lost, and the other's file had taken its place by then.
        is_overtaken = trouble == "race" and save.overwrite and "another saver" in str(by_rank[0])
        assert len({type(outcome) for outcome in by_rank}) == 1, by_rank
        assert by_rank[0] == "saved" or is_overtaken or isinstance(by_rank[0], allowed), by_rank[0]
    saved = [version for version, by_rank in outcomes.items() if by_rank[0] == "saved"]
    assert held in (saved or [before]), (held, outcomes)
    if trouble == "race":
        assert 1 <= len(saved) <= 1 + save.overwrite, outcomes
    elif "format" in save.where:  # no shard is left over
        files = {path.name for path in (bucket.folder / _FOLDER).glob("*")}
        assert files == (set() if held is None else {_INDEX, *_shards(bucket.folder / _FOLDER)})
    left = [path.name for path in bucket.folder.rglob(".*")]
    assert not left and not bucket.writes.uploads, (left, list(bucket.writes.uploads))
    return f"{len(saved)} saved"


def main(runs=200, first=0):
    multiprocessing.set_forkserver_preload([*SLOW_IMPORTS, *_IMPORTS])
    outcomes = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Bucket(Path(folder)) as bucket,
        Savers() as savers,
    ):
        for seed in range(first, first + runs):
            outcomes[outcome := run(seed, bucket, savers)] += 1
            print(f"seed {seed}: {outcome}", flush=True)
    print(dict(sorted(outcomes.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

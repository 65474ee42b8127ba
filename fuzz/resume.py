"""Seeded kills of a run under FSDP2 on 2 ranks: python -m fuzz.resume [RUNS [FIRST]]

Every loss, before the kill and after the restore, must be the unbroken run's, bit for bit.
"""

import collections
import contextlib
import http.client
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import loopback

loopback.apply()

import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

import shardload  # noqa: E402
from shardload._runs import step_saving  # noqa: E402
from shardload._storage.sink import Sink  # noqa: E402
from shardload._storage.uploads.s3 import S3Uploader  # noqa: E402
from tests.support.bucket import Bucket  # noqa: E402
from tests.support.ranks import SLOW_IMPORTS, Ranks  # noqa: E402
from tests.support.runs import Run  # noqa: E402

_STEPS, _KEEP = 12, 2  # five steps to an epoch
_IMPORTS = ["torchdata.stateful_dataloader", "shardload._api.checkpoint_manager"]
_IMPORTS += ["shardload._storage.uploads.s3", "shardload._storage.uploads.gcs"]
# Where a rank can be killed: a function, whether only rank 0 calls it, and how often at least.
_MOMENTS = {
    "training": (Run, "step", False, _STEPS),
    "capture": (step_saving, "capture", False, _STEPS),
    "begin": (Sink, "begin", True, _STEPS),
    "part": (Sink, "write", False, 4 * _STEPS),
    "commit": (Sink, "commit", True, _STEPS - 1),
    "removal": (Sink, "remove", True, _STEPS - _KEEP - 1),
}


class Kill(NamedTuple):
    moment: str
    rank: int
    call: int
    is_after: bool


def sharded(model):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def _killing(kill):
    owner, name, _, _ = _MOMENTS[kill.moment]
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **keywords):
        if next(calls) != kill.call:
            return real(*arguments, **keywords)
        if kill.is_after:
            real(*arguments, **keywords)
        return os.kill(os.getpid(), signal.SIGKILL)

    return mock.patch.object(owner, name, call)


def _ending(run):
    state = run.model.state_dict().values()
    return [(t.to_local() if hasattr(t, "to_local") else t).tolist() for t in state]


def _unbroken():
    """It has no manager, so saving must change nothing either."""
    run = Run(0, dist.get_rank(), sharded)
    return [run.step() for _ in range(_STEPS)], _ending(run)


def _train(seed, where, log, kill):
    run = Run(seed, rank := dist.get_rank(), sharded)
    config = shardload.Config(chunk_bytes=4096)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", module="shardload|fuzz")
        stack.enter_context(mock.patch.object(S3Uploader, "least_part_bytes", 1))
        if kill and kill.rank == rank:
            stack.enter_context(_killing(kill))
        losses = stack.enter_context(open(f"{log}.{rank}", "a", buffering=1))
        with run.manager(**where, keep=_KEEP, config=config) as manager:
            last = manager.restore()
            for step in range(0 if last is None else last + 1, _STEPS):
                print(step, run.step(), file=losses)
                manager.save(step)
    return last, _ending(run)


class Runs(contextlib.ExitStack):
    """The ranks that resume one run are killed in the next."""

    def __init__(self, bucket):
        super().__init__()
        self._bucket, self._ranks = bucket, self.enter_context(Ranks(2))
        bucket.writes.least_part_bytes = 1
        self._unbroken = self._ranks.run(_unbroken)

    def _restart(self):
        self.close()
        # What the dead ranks had sent, the store may still be doing. It accepts in order.
        with contextlib.closing(http.client.HTTPConnection(*self._bucket.server_address)) as last:
            last.request("HEAD", "/bucket/none")
            last.getresponse()
        for thread in threading.enumerate():
            if getattr(thread, "_target", None) == self._bucket.process_request_thread:
                thread.join(60)
        self._ranks = self.enter_context(Ranks(2))

    def run(self, seed):
        rng, bucket, name = random.Random(seed), self._bucket, f"run-{seed}"
        moment, scheme = list(_MOMENTS)[seed % len(_MOMENTS)], rng.choice(["s3", "gs", "file"])
        _, _, is_rank_0s, calls = _MOMENTS[moment]
        rank = 0 if is_rank_0s else rng.randrange(2)
        kill = Kill(moment, rank, rng.randrange(calls), rng.random() < 0.5)
        where, log = bucket.at(name, scheme), bucket.root / name

        outcomes = self._ranks.outcomes(_train, 0, where, log, kill)
        assert outcomes[rank] is None, f"seed {seed}: {kill} did not happen: {outcomes}"
        self._restart()
        # With another seed, all has to come from the step.
        has_step = any((bucket.folder / name).glob("step-*.pt"))
        resumed = self._ranks.run(_train, seed + 1 if has_step else 0, where, log, None)

        for own, ((last, ending), (losses, final)) in enumerate(
            zip(resumed, self._unbroken, strict=True)
        ):
            logged = [line.split() for line in Path(f"{log}.{own}").read_text().splitlines()]
            assert {int(step) for step, _ in logged} == set(range(_STEPS)), f"seed {seed}"
            assert all(losses[int(step)] == loss for step, loss in logged), f"seed {seed}: {kill}"
            assert len(logged) <= _STEPS + 2, f"seed {seed}: more than two steps were lost"
            assert (last, ending) == (resumed[0][0], final), f"seed {seed}: {kill}"
        if resumed[0][0] != _STEPS - 1:  # only a save tidies up
            kept = {f"step-{step}.pt" for step in range(_STEPS - _KEEP, _STEPS)}
            assert set(os.listdir(bucket.folder / name)) == kept, f"seed {seed}: {kill}"
            assert not bucket.writes.uploads, f"seed {seed}: {kill}"
        return scheme, kill, resumed[0][0]


def main(runs=20, first=0):
    multiprocessing.set_forkserver_preload([*SLOW_IMPORTS, *_IMPORTS])
    moments = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Bucket(Path(folder)) as bucket,
        Runs(bucket) as seeded,
    ):
        for seed in range(first, first + runs):
            scheme, kill, last = seeded.run(seed)
            moments[kill.moment] += 1
            print(f"seed {seed}: {scheme}, {kill}: restored {last}, exact", flush=True)
    print(dict(moments))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Seeded loads under store faults, kills and replacements: python -m fuzz.chaos [RUNS]

Each must give one whole version of the object, or the error that its trouble allows, in time.
"""

import collections
import contextlib
import faulthandler
import random
import sys
import tempfile
from pathlib import Path

from tests.support import loopback

loopback.apply()

import ray  # noqa: E402
import torch  # noqa: E402

import shardload  # noqa: E402
from integration.support import workers  # noqa: E402
from shardload._ray.start import start_local_ray  # noqa: E402
from tests.support.bucket import Bucket  # noqa: E402
from tests.support.compare import assert_same  # noqa: E402

_SECONDS_EACH = 180


def _version(seed):
    seeded = torch.Generator().manual_seed(seed)
    sizes = [(3,), (700, 500), (64, 9), (300, 1000), (1,), (400, 400)]
    state = {f"t{n}": torch.randn(size, generator=seeded) for n, size in enumerate(sizes)}
    return state | {"tied": state["t1"].t()}


def _run(seed, bucket, borrowed):
    rng, versions, struck = random.Random(seed), [_version(2 * seed), _version(2 * seed + 1)], []
    kills, replaces = rng.random() < 0.2, rng.random() < 0.25
    kinds = rng.sample(["error", "reset", "cut", "flip", "stall"], rng.randint(0, 4))
    bucket.put("x.pt", versions[0])
    bucket.faults = {kind: rng.choice([0.02, 0.05, 0.1]) for kind in kinds}
    bucket.random.seed(seed)
    when = rng.random() * 0.6

    def strike(done, total):
        if not struck and when * total < done < total:
            struck.append(True)
            if replaces:
                bucket.put("x.pt", versions[1])
            if kills:
                rng.choice(workers.worker_processes()).kill()

    size, split = rng.randint(1, 3), rng.choice(["records", "ordered", "rows", "replicate"])
    config = shardload.Config(
        chunk_bytes=rng.choice(["64KiB", "200KiB"]), concurrency=rng.randint(1, 3)
    )
    where = bucket.at("x.pt", rng.choice(["s3", "gs", "http"]))
    world = min(size, 2) if kills else borrowed[:size]
    try:
        with shardload.load_distributed(
            **where, world=world, split=split, progress=strike, config=config
        ) as loaded:
            # The manifest was read before any replacement, so only the first version is right.
            assert_same(loaded.gather(), versions[0], layout=split != "rows")
        outcome = "exact"
    except shardload.SourceChangedError:
        assert replaces and struck
        outcome = "SourceChangedError"
    workers.assert_nothing_left()
    troubles = [
        name for name, chosen in (("kill", kills), ("replace", replaces)) if chosen and struck
    ]
    return f"{'+'.join(troubles) or 'faults only'}: {outcome}"


def main(runs):
    start_local_ray(num_cpus=2)
    borrowed = [ray.remote(num_cpus=0)(type("Idle", (), {})).remote() for _ in range(3)]
    outcomes = collections.Counter()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bucket = stack.enter_context(Bucket(folder, latency_s=0.02))
        for seed in range(runs):
            faulthandler.dump_traceback_later(_SECONDS_EACH, exit=True)
            outcomes[outcome := _run(seed, bucket, borrowed)] += 1
            print(f"seed {seed}: {outcome}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)

"""Seeded loads that share a disk cache, under every trouble: python -m fuzz.cache [RUNS]

In each round some processes load at once, while they are killed, the object is replaced, or the
cache is damaged or deleted. Each that ends must have the current version's tensors, or, if that
changed under it, one whole version or SourceChangedError.
"""

import collections
import contextlib
import itertools
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from tests.support import loopback

loopback.apply()

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

from shardload import SourceChangedError, load, stream  # noqa: E402 - imported before any fork
from tests.support import caches  # noqa: E402
from tests.support.bucket import Bucket, patient  # noqa: E402

_ROUNDS, _COUNT, _NUMEL = 3, 6, 1 << 16
_MODEL_BYTES = 4 * _COUNT * _NUMEL
_TROUBLES = ("nothing", "kill", "replace", "damage", "delete")


class _Pause:
    """Holds up the store's nth request, so that a trouble strikes in the middle of a load."""

    def __init__(self, nth):
        self._countdown = itertools.count(nth - 1, -1)
        self.has_begun, self.is_over = threading.Event(), threading.Event()

    def __call__(self, _):
        if next(self._countdown) == 0:
            self.has_begun.set()
            self.is_over.wait(60)


def _load(seed, where, folder, cache_bytes, versions):
    logging.disable()
    torch.set_num_threads(1)
    rng = random.Random(seed)
    config = patient(
        cache_dir=folder,
        cache_bytes=cache_bytes,
        chunk_bytes=rng.choice([70_000, 300_000, None]),
        concurrency=rng.randint(1, 4),
        stream_bytes=_MODEL_BYTES // 3,
    )
    names = rng.sample(sorted(versions[0]), rng.choice([1, 3, _COUNT, _COUNT, _COUNT]))
    call = rng.choice([load, load, stream])
    try:
        got = dict(call(**where, include=names, config=config, checksum=rng.random() < 0.9))
    except SourceChangedError:
        assert len(versions) > 1
        return
    assert any(all(torch.equal(got[name], state[name]) for name in names) for state in versions)


def _damage(seed, folder):
    rng = random.Random(seed)  # the files vary from run to run, and the later troubles must not
    for path in caches.files(folder):
        with contextlib.suppress(OSError, IndexError):  # it may have been renamed, evicted or cut
            if (size := path.stat().st_size) and rng.random() < 0.4:
                if (how := rng.random()) < 0.6:
                    caches.flip(path, rng.randrange(size))
                elif how < 0.9:
                    os.truncate(path, rng.randrange(size))
                else:
                    path.unlink()


def run(seed, bucket, folder):
    """Returns how often each trouble struck during a load."""
    rng, struck = random.Random(seed), collections.Counter()
    name = rng.choice(["m.pt", "m.safetensors"])
    where, has_checksums = bucket.at(name, "http"), rng.random() < 0.5
    cache_bytes = rng.choice([1, _MODEL_BYTES // 3, _MODEL_BYTES * 3 // 2, None, None])
    where["uri"] = where["uri"].replace("/bucket/", "/storage/v1/b/bucket/o/") + "?alt=media"
    version_seeds = iter(range(100 * seed, 100 * seed + 100))

    def new_version():
        return caches.weights(next(version_seeds), _COUNT, _NUMEL)

    def put(state):
        bucket.put(name, state if name == "m.pt" else safetensors.torch.save(state))
        if has_checksums:
            bucket.keep_checksums()

    put(current := new_version())
    for number in range(_ROUNDS + 1):
        trouble = rng.choice(_TROUBLES) if number < _ROUNDS else "nothing"
        if rng.random() < 0.3:
            _damage(rng.random(), folder)
        if rng.random() < 0.3:
            put(current := new_version())
        versions = [current, new_version()] if trouble == "replace" else [current]
        bucket.intercept = pause = _Pause(rng.choice([1, 2, 3, 4, 5, 7]))
        arguments = where, folder, cache_bytes, versions
        with contextlib.ExitStack() as stack:
            loads = [
                stack.enter_context(caches.forked(_load, rng.random(), *arguments))
                for _ in range(rng.randint(1, 3))
            ]
            while not pause.has_begun.wait(0.01) and any(other.is_alive() for other in loads):
                pass
            struck[trouble] += pause.has_begun.is_set()
            if trouble == "kill":
                loads[0].kill()
            elif trouble == "replace":
                put(current := versions[1])
            elif trouble == "damage":
                _damage(rng.random(), folder)
            elif trouble == "delete":
                shutil.rmtree(folder, ignore_errors=True)
            pause.is_over.set()
            codes = list(map(caches.exit_code, loads))
        if trouble == "kill" and codes[0] == -signal.SIGKILL:
            codes[0] = 0
        assert not any(code != 0 for code in codes), f"seed {seed}, round {number}: {codes}"
        assert cache_bytes is None or caches.disk_bytes(folder) <= cache_bytes, f"seed {seed}"
    return struck


def main(runs):
    struck = collections.Counter()
    with tempfile.TemporaryDirectory() as top, Bucket(Path(top, "store"), 0.002) as bucket:
        for seed in range(runs):
            struck += run(seed, bucket, folder := Path(top, "cache"))
            shutil.rmtree(folder, ignore_errors=True)
            print(f"seed {seed}: exact", flush=True)
    print(f"{runs} runs were exact. During their loads: {dict(struck)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)

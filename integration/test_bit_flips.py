"""One bit of one reply is flipped on the way. Each load is right, or raises a named error.

A failure lists its seeds. To run some again: FLIP_SEEDS=12,345 pytest integration/test_bit_flips.py
"""

import contextlib
import io
import os
import random
import shutil
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardload
from shardload import Config
from tests.support import samples, sharded_folders
from tests.support.bucket import Bucket, BucketHandler
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow

FLIPS = 2000
# Loads at once, each on a store of its own, so that their waits overlap.
LANES = 3
NAMED = (shardload.ShardloadError, FileNotFoundError, PermissionError)
REAL_RANKS = ["dtensors", "sharded-tensors", "dcp", "dcp-safetensors", "dcp-hf", "dcp-hf-indexed"]
# The scheme, the transport, and the checksums that the store keeps.
ROUTES = [
    ("s3", "auto", "CRC64NVME", None),
    ("s3", "auto", "CRC32", 1500),
    ("s3", "fsspec", "CRC32C", None),
    ("gs", "auto", "CRC32C", None),
    ("gs", "fsspec", "CRC32C", None),
]


class FlippingHandler(BucketHandler):
    def route(self, path, query):
        wire, self.wfile = self.wfile, io.BytesIO()
        try:
            super().route(path, query)
        finally:
            reply, self.wfile = bytearray(self.wfile.getvalue()), wire
        if self.server.damage(f"{self.command} {self.path}", reply):
            self.close_connection = self.server.hangs_up
        wire.write(reply)

    def _send_body(self, file, start, stop, fault):
        self.wfile.write(os.pread(file, stop - start, start))


class FlippingBucket(Bucket):
    handler = FlippingHandler

    def expect(self, victim=None, chance=None):
        """Flip a bit in the reply with this number."""
        self.replies, self.flipped = 0, None
        self._victim, self._chance = victim, chance
        # A client that is promised more bytes otherwise waits for its timeout. A few may.
        self.hangs_up = bool(chance) and chance.random() < 0.9

    def damage(self, request, reply):
        with self._lock:
            self.replies += 1
            if self.replies - 1 != self._victim:
                return False
        body = reply.index(b"\r\n\r\n") + 4
        in_head = body == len(reply) or self._chance.random() < 0.4
        at = self._chance.randrange(*((0, body) if in_head else (body, len(reply))))
        bit = self._chance.randrange(8)
        self.flipped = f"{request}: bit {bit} of {bytes(reply[max(0, at - 24) : at + 1])!r}"
        reply[at] ^= 1 << bit
        return True


def ordered(node):
    return {key: ordered(node[key]) for key in sorted(node)} if isinstance(node, dict) else node


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder of them, and what each path in it holds."""
    root, real = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("real")
    found = {samples.write(kind, root / kind): samples.weights() for kind in samples.FORMATS}
    sharded_folders.write_all(real)
    for kind in REAL_RANKS:
        folder = shutil.copytree(real / kind, root / f"real-{kind}")
        found[folder] = torch.load(real / f"{kind}.pt")
    for path in root.rglob("*"):
        os.utime(path, ns=(10**18, 10**18))  # so that a seed gives the same replies each time
    return root, {str(path.relative_to(root)): ordered(state) for path, state in found.items()}


class Lane:
    def __init__(self, bucket, root):
        self.bucket, self.kept = bucket, {}
        shutil.copytree(root, bucket.folder, dirs_exist_ok=True)
        for route in ROUTES:
            bucket.kept = self.kept[route] = {}
            bucket.keep_checksums(*route[2:])

    def load(self, path, route, *flip):
        self.bucket.kept = self.kept[route]
        self.bucket.expect(*flip)
        config = Config(transport=route[1], concurrency=2, timeout_s=2)
        return ordered(shardload.load(**self.bucket.at(path, route[0]), config=config))


def test_a_flipped_bit_gives_the_right_result_or_a_named_error(checkpoints, tmp_path):
    root, saved = checkpoints
    cases = [(path, route) for path in saved for route in ROUTES]
    # Our own transport is the default, and takes half the time.
    drawn = cases + [case for case in cases if case[1][1] == "auto"] * 2
    replies, outcomes, faults, own = {}, Counter(), [], threading.local()

    def count_replies(case):
        assert_same(own.lane.load(*case), saved[case[0]], layout=False)
        replies[case] = own.lane.bucket.replies

    def flip(seed):
        case, chance, bucket = drawn[seed % len(drawn)], random.Random(seed), own.lane.bucket
        try:
            while True:  # gcsfs cancels some requests, so a load may end before its victim
                loaded = own.lane.load(*case, chance.randrange(replies[case]), chance)
                assert_same(loaded, saved[case[0]], layout=False)
                if bucket.flipped:
                    return "right"
        except Exception as error:
            raised_in = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = raised_in.filename.startswith(os.path.dirname(shardload.__file__))
            if not (isinstance(error, NAMED) and is_ours):
                faults.append(f"{seed} {case} {bucket.flipped}: {error!r:.300} at {raised_in}")
            return type(error).__name__

    asked = os.environ.get("FLIP_SEEDS")
    with contextlib.ExitStack() as stack:
        buckets = (stack.enter_context(FlippingBucket(tmp_path / str(n))) for n in range(LANES))
        lanes = [Lane(bucket, root) for bucket in buckets]
        pool = ThreadPoolExecutor(LANES, initializer=lambda: setattr(own, "lane", lanes.pop()))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        list(pool.map(count_replies, cases))
        outcomes.update(pool.map(flip, map(int, asked.split(",")) if asked else range(FLIPS)))
    print(outcomes)
    assert not faults, "\n".join(faults)
    assert asked or outcomes["right"] > FLIPS * 0.7, outcomes

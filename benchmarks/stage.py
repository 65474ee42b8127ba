"""The files and the stores of one section, made when first needed."""

import compileall
import contextlib
import functools
import os
import re
import ssl
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

import s3fs
import safetensors.torch
import torch

from benchmarks import checkpoints
from benchmarks.contenders import Source
from benchmarks.measuring import BASELINE, in_fresh_process
from benchmarks.nginx import Nginx
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from tests.support import minio
from tests.support.bucket import Bucket

_RECIPES = {
    "1gb.pt": (checkpoints.weights, torch.save),
    "1gb.safetensors": (checkpoints.weights, safetensors.torch.save_file),
    "big-endian.pt": (checkpoints.weights, checkpoints.save_big_endian),
    "10gb.pt": (functools.partial(checkpoints.weights, 10), torch.save),
    "many.pt": (checkpoints.many_tensors, torch.save),
}


def _write(path, digest_path):
    make, save = _RECIPES[path.name]
    save(state := make(), path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    digest_path.write_text(str(checkpoints.digest(state)))


class Stage(contextlib.ExitStack):
    """Stores: "disk", "cold disk", throttled "https", "s3" and "gs", "minio" and "minio-tls".

    All but MinIO serve `bucket.folder`, so a section may put files of its own there.
    """

    def __init__(self, folder, baseline=None, only="", tunes=False):
        super().__init__()
        self.folder, self.digests, self.tunes = folder.resolve(), {}, tunes
        self.trials = {}  # by label, whatever the section makes of them
        self.wants = re.compile(only).search
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        # By the suffix of their labels: where a process is to find shardload.
        self.checkouts = {"": None}
        if baseline:  # its package alone, and not its benchmarks
            (self.scratch / "shardload").symlink_to(baseline.resolve() / "shardload")
            self.checkouts[BASELINE] = self.scratch
        # As pip does. Where PYTHONDONTWRITEBYTECODE is set, each new actor would compile them anew.
        for checkout in filter(None, (Path(__file__).parents[1], baseline)):
            compileall.compile_dir(checkout / "shardload", quiet=1)
        self.bucket = self.enter_context(Bucket(self.folder, LATENCY_S, BYTES_PER_S))
        self._minios, self._uploaded, self._counted = {}, set(), {}

    @functools.cached_property
    def nginx(self):
        return self.enter_context(Nginx(self.folder, LATENCY_S, BYTES_PER_S))

    def source(self, store, name):
        path, digest_path = self.bucket.folder / name, self.folder / f"{name}.digest"
        if not (path.exists() and digest_path.exists()):
            in_fresh_process(_write, path, digest_path)
        self.digests[name] = int(digest_path.read_text())
        if store in ("s3", "gs"):
            uri, options = f"{store}://bucket/{name}", self.bucket.storage_options(store)
        elif store == "https":
            uri, options = f"s3://bucket/{name}", self.nginx.storage_options
        elif store.startswith("minio"):
            uri, options = f"s3://bucket/{name}", self._minio(store, path)
        else:
            uri, options = str(path), {}
        return Source(uri, options, path.stat().st_size)

    def _minio(self, store, path):
        if store not in self._minios:
            server = minio.serve(self.scratch / store, tls=store == "minio-tls")
            self._minios[store] = self.enter_context(server)
        if (store, path) not in self._uploaded:
            s3fs.S3FileSystem(**self._minios[store]).put_file(path, f"bucket/{path.name}")
            self._uploaded.add((store, path))
            os.sync()
        return self._minios[store]

    def set_cache(self, store, name):
        with (self.bucket.folder / name).open("rb", 0) as file:
            if store == "cold disk":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            elif not store.startswith("minio"):
                buffer = bytearray(1 << 20)
                while file.readinto(buffer):
                    pass

    def take_counts(self, store):
        """The requests and bytes that the store has served since the last call."""
        if store == "https":
            return self.nginx.take_counts()
        if store not in self._minios:
            counts = self.bucket.take_counts()
            return (
                {key: counts[key] for key in ("requests", "bytes")} if "disk" not in store else {}
            )
        options = self._minios[store]
        context = ssl.create_default_context(cafile=options["client_kwargs"].get("verify"))
        url = f"{options['endpoint_url']}/minio/metrics/v3/api/requests"
        text = urllib.request.urlopen(url, context=context).read().decode()
        now = Counter()
        for key, metric in (("requests", "total"), ("bytes", "traffic_sent_bytes")):
            now[key] = sum(
                map(float, re.findall(rf"(?m)^minio_api_requests_{metric}\S* (\S+)", text))
            )
        before, self._counted[store] = self._counted.get(store, Counter()), now
        return {key: round(now[key] - before[key]) for key in now}

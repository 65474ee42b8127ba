"""Writing into the emulated bucket's folder, through any kind of store."""

import errno
import os
import random
from types import SimpleNamespace

import psutil

from shardload import Config
from shardload._storage.location import Location
from shardload._storage.sink import Sink

DATA = random.Random(0).randbytes(3500)


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_all(sink, upload, data):
    spans = map(upload.parts.span, range(upload.parts.count))
    return [sink.write(upload, index, [data[a:b]]) for index, (a, b) in enumerate(spans)]


class Place:
    def __init__(self, bucket, scheme):
        self.bucket, self.scheme = bucket, scheme
        uri = f"{scheme}://{'bucket' if scheme in ('s3', 'gs') else bucket.folder}"
        self.location = Location.of(uri, bucket.storage_options(scheme))

    def sink(self, **settings):
        return Sink(self.location, Config(chunk_bytes=1000, **settings))

    def contents(self):
        """All files, hidden ones too. No upload may be left open."""
        assert not self.bucket.writes.uploads
        return contents(self.bucket.folder)


def mount_bucket(folder, monkeypatch):
    """Make a folder pass for a FUSE mount that, like Mountpoint, only writes new files in order."""
    mounts = [("/", "ext4"), (os.path.realpath(folder), "fuse")]
    listed = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)

    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in ("ftruncate", "pwritev", "link", "rename", "replace"):
        monkeypatch.setattr(os, name, refuse)

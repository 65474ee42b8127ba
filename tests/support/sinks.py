"""Writing into the emulated bucket's folder, through any kind of store."""

import random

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

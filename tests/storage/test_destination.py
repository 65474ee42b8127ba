"""Where an export writes, and what a failed one leaves. MinIO's side is in integration/."""

import types

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options
from gcsfs import GCSFileSystem
from gcsfs.zonal_file import ZonalFile

from shardload import ShardloadError
from shardload._storage.destination import Destination
from shardload._storage.location import Location


def failing_blocks():
    yield b"the first half"
    raise KeyboardInterrupt


class Hosted(MemoryFileSystem):
    """Its host is in the URI, as on HDFS and SFTP."""

    protocol = "hosted"

    def __init__(self, host="default"):
        super().__init__()
        self.host = host

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": infer_storage_options(path)["host"]}

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    def _open(self, path, *arguments, **options):
        return super()._open(f"/{self.host}{path}", *arguments, **options)


def test_the_host_in_the_uri_is_the_one_written_to():
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Destination(Location.of("hosted://wanted/out")).create("x", [b"data"])
    assert MemoryFileSystem().cat_file("/wanted/out/x") == b"data"


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_filesystem_that_writes_in_place_keeps_no_part_of_a_file(scheme, tmp_path):
    destination = Destination(Location.of(f"{scheme}://{tmp_path}"))
    destination.create("whole", [b"data"])
    with pytest.raises(KeyboardInterrupt):
        destination.create("half", failing_blocks())
    with pytest.raises(ShardloadError, match="cannot be written"):
        destination.create("whole", [b"other"])
    assert destination.names() == ["whole"]


def test_nor_does_a_zonal_bucket(bucket, monkeypatch):
    """gcsfs's own file, with the gRPC stream under it replaced."""

    async def open_writer(_fs, _bucket, key, *_, **__):
        (path := bucket.folder / key).touch(exist_ok=False)

        async def append(data=b""):
            path.write_bytes(path.read_bytes() + data)

        return types.SimpleNamespace(append=append, flush=append, _is_stream_open=False)

    def open_file(fs, path, mode, **_):
        return ZonalFile(fs, path, mode, finalize_on_close=False)

    monkeypatch.setattr(GCSFileSystem, "_open", open_file)
    monkeypatch.setattr(GCSFileSystem, "_init_aaow", open_writer, raising=False)
    destination = Destination(Location.of("gs://bucket", bucket.storage_options("gs")))
    monkeypatch.setattr(destination._fs, "rm_file", lambda path: (bucket.root / path).unlink())
    bucket.put("theirs", b"data")
    with pytest.raises(KeyboardInterrupt):
        destination.create("half", failing_blocks())
    with pytest.raises(ShardloadError, match="cannot be written"):
        destination.create("theirs", [b"other"])
    assert [path.name for path in bucket.folder.iterdir()] == ["theirs"]

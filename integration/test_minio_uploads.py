"""Writing to a real S3 server, over HTTP and HTTPS."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardload import Config
from shardload._native import libssl
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from tests.support import minio as minio_server
from tests.support.sinks import write_all
from tests.support.upload import client_for
from tests.support.uploads import crc64

pytestmark = pytest.mark.minio
DATA = random.Random(0).randbytes(11 << 20)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    if not minio_server.is_installed():
        pytest.skip("minio is not on PATH")
    with minio_server.serve(tmp_path_factory.mktemp("minio"), tls=True) as options:
        yield options


def sink_of(options, folder, **settings):
    config = Config(chunk_bytes=1000, **settings)
    return Sink(Location.of(f"s3://bucket/{folder}", options), config)


def open_uploads(options, key):
    return client_for(options).list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads")


@pytest.mark.parametrize("how", ["http", "fsspec", "libssl", "python"])
def test_parts_are_equal_and_the_object_has_its_crc(how, minio, secure, monkeypatch):
    options = secure if how in ("libssl", "python") else minio
    if how == "python":
        monkeypatch.setattr(libssl, "load", lambda: None)
    transport = "fsspec" if how == "fsspec" else "auto"
    with sink_of(options, how, transport=transport) as sink, ThreadPoolExecutor(3) as pool:
        upload = sink.begin("a b+ü", len(DATA))

        def write(index):
            start, stop = upload.parts.span(index)
            part = memoryview(bytearray(DATA) if index else DATA)[start:stop]
            small = [part[at : at + 1000] for at in range(0, 100_000, 1000)]
            return sink.write(upload, index, [*small, part[100_000:]])

        sink.commit(upload, pool.map(write, range(3)))
        sink.put("empty", b"")
        assert (sink.read("a b+ü") == DATA, sink.read("empty")) == (True, b"")
        assert (sink.bytes_written, sink.retries) == (len(DATA), 0)
    client, where = client_for(options), {"Bucket": "bucket", "Key": f"{how}/a b+ü"}
    assert client.head_object(**where, ChecksumMode="ENABLED")["ChecksumCRC64NVME"] == crc64(DATA)
    sizes = [client.head_object(**where, PartNumber=n)["ContentLength"] >> 20 for n in (1, 2, 3)]
    assert sizes == [5, 5, 1]


def test_it_compares_checksums_and_conditions(minio, monkeypatch):
    with sink_of(minio, "checked", retries=1) as sink:
        uploader, crc = sink._uploader, sink._uploader.crc
        monkeypatch.setattr(uploader, "exists", lambda _: False)  # leave it to the server
        sink.put("x", b"first")
        with pytest.raises(FileExistsError):
            sink.put("x", b"second")
        monkeypatch.setattr(uploader, "crc", crc._replace(join=lambda *a: crc.join(*a) ^ 1))
        with pytest.raises(Exception, match="checksum of its parts differs"):
            sink.put("x", DATA, overwrite=True)
        monkeypatch.setattr(sink._sender, "crc", crc._replace(update=lambda *_: 1))
        with pytest.raises(Exception, match="other bytes than those that were sent"):
            sink.put("x", b"third", overwrite=True)
        assert sink.read("x") == b"first"
    assert not open_uploads(minio, "checked/x")


def test_a_file_is_replaced_under_a_customer_key(secure):
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "Metadata": {"a": "b"}}
    options = secure | {"s3_additional_kwargs": extra}
    with sink_of(options, "keyed") as sink:
        sink.put("x", DATA)
        assert sink.read("x") == DATA
        upload, receipts = sink.stage("x", b"new", overwrite=True)
        sink.commit(upload, receipts)
        assert (sink.wrote(upload), sink.names(), sink.read("x")) == (True, ["x"], b"new")
    with sink_of(secure, "keyed", retries=0) as sink, pytest.raises(Exception, match="400"):
        sink.read("x")


def test_https_encrypts_the_callers_memory_outside_the_interpreter_lock(secure, monkeypatch):
    unlocked, data, starts = libssl.load().unlocked, bytearray(DATA[: 4 << 20]), set()
    real, first = unlocked.SSL_write, np.frombuffer(data, np.uint8).ctypes.data

    def write(ssl, start, count):
        starts.add(ctypes.cast(start, ctypes.c_void_p).value - first)
        return real(ssl, start, count)

    monkeypatch.setattr(unlocked, "SSL_write", write)
    with sink_of(secure, "unlocked") as sink:
        sink.put("x", data)
    assert starts == set(range(0, len(data), 1 << 20))


@pytest.mark.parametrize("server", ["minio", "secure"])
def test_a_refusal_comes_at_once_and_shows_no_secret(server, request):
    minio = request.getfixturevalue(server)
    with sink_of(minio, "no") as sink, sink_of(minio | {"secret": "not-the-secret"}, "no") as other:
        upload = sink.begin("x", len(DATA))
        for action in (lambda: other.put("y", b""), lambda: write_all(other, upload, DATA)):
            with pytest.raises(PermissionError, match="right to write") as caught:
                action()
            assert "not-the-secret" not in str(caught.value)
        assert not other.retries
        assert open_uploads(minio, "no/x")
    assert not open_uploads(minio, "no/x")

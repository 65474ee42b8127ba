"""What a sink promises on every kind of store. The stores' own rules are in files beside this."""

import io
import logging
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

from shardload import Config, LimitError, ShardloadError
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.source import Interrupted
from shardload._storage.uploads.s3 import S3Uploader
from tests.support.bucket import Bucket
from tests.support.sinks import DATA, Place, write_all

STORES = ["file", "s3", "gs", "inplace"]
PARALLEL = STORES[:3]


class InPlace(LocalFileSystem):
    """Like SFTP, it shows bytes as they are written."""

    protocol = "inplace"

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("inplace://"))


fsspec.register_implementation("inplace", InPlace, clobber=True)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with Bucket(tmp_path_factory.mktemp("store")) as served:
        yield served


@pytest.fixture(params=STORES)
def place(request, bucket, monkeypatch):
    bucket.reset()
    monkeypatch.setattr(S3Uploader, "least_part_bytes", 1)
    bucket.writes.least_part_bytes = 1
    return Place(bucket, request.param)


def on(*stores):
    return pytest.mark.parametrize("place", stores, indirect=True)


def test_a_file_shows_only_when_it_is_whole(place):
    with place.sink() as sink:
        for name, data in {"a/b c+ü[1].pt": DATA, "empty": b"", "one part": DATA[:1000]}.items():
            upload = sink.begin(name, len(data))
            receipts = write_all(sink, upload, data)
            assert not sink.exists(name)
            sink.commit(upload, reversed(receipts))
            sink.abort(upload)
            assert sink.read(name) == data == place.contents()[name]
        assert sorted(sink.names()) == ["a/", "empty", "one part"]
        assert sink.names("none") == []
        assert (sink.bytes_written, sink.retries) == (len(DATA) + 1000, 0)
        with pytest.raises(NotADirectoryError):
            sink.names("empty")
    assert len(place.contents()) == 3


@on(*PARALLEL)
def test_other_ranks_write_parts_in_any_order(place):
    with place.sink() as first, place.sink() as second, ThreadPoolExecutor(4) as pool:
        upload = first.begin("x", len(DATA))
        token = pickle.dumps(upload)
        assert b"demo-" not in token

        def write(index):
            start, stop = upload.parts.span(index)
            views = [DATA[start : start + 7], b"", memoryview(bytearray(DATA[start + 7 : stop]))]
            return pickle.dumps((first, second)[index % 2].write(pickle.loads(token), index, views))

        order = random.Random(0).sample(range(upload.parts.count), upload.parts.count)
        first.commit(upload, map(pickle.loads, pool.map(write, order)))
    assert place.contents() == {"x": DATA}


def test_a_file_is_replaced_only_when_asked(place):
    with place.sink() as sink:
        sink.put("x", b"old")
        with pytest.raises(FileExistsError, match=r"x exists already.*overwrite=True"):
            sink.begin("x", 3)
        staged = sink.stage("x", b"new", overwrite=True)
        assert sink.read("x") == b"old"
        sink.commit(*staged)
    assert place.contents() == {"x": b"new"}


def test_of_two_savers_the_second_is_refused(place):
    with place.sink() as first, place.sink() as second:
        ours, theirs = first.stage("x", DATA), second.stage("x", DATA[::-1])
        second.commit(*theirs)
        with pytest.raises(FileExistsError):
            first.commit(*ours)
        assert place.contents() == {"x": DATA[::-1]}


def test_what_is_not_committed_leaves_nothing(place):
    place.bucket.put("x", b"old")
    with place.sink() as sink:
        upload, receipts = sink.stage("x", DATA, overwrite=True)
        with pytest.raises(ValueError, match="exactly once"):
            sink.commit(upload, [receipts[0], *receipts[:-1]])
        assert place.contents() == {"x": b"old"}
        upload = sink.begin("x", len(DATA), overwrite=True)
        with pytest.raises(ValueError, match="not the bytes"):
            sink.write(upload, 0, [b"too few"])
        sink.write(upload, 0, [DATA[:1000]])
        sink.interrupt()
        with pytest.raises(Interrupted):
            sink.write(upload, 1, [DATA[1000:2000]])
    assert place.contents() == {"x": b"old"}


def test_removing(place):
    with place.sink() as sink:
        sink.put("a/y", DATA)
        sink.put("empty", b"")
        sink.remove("a/y")
        sink.remove("a/y")
        with pytest.raises(ValueError, match="not inside"):
            sink.remove("../x")
    assert place.contents() == {"empty": b""}


@on("s3", "gs")
def test_any_size_is_cut_into_parts_that_the_store_takes_or_is_refused(place):
    with Sink(place.location, Config()) as sink:
        assert (sink.parts(0).count, sink.parts(1 << 30).part_bytes) == (1, 16 << 20)
        for size in (10_000 << 24, (10_000 << 24) + 1, 10**12, 5 << 40):
            parts = sink.parts(size)
            assert parts.count <= 10_000
            assert parts.span(parts.count - 1)[1] == size
        with pytest.raises(LimitError, match="max_shard_size"):
            sink.begin("x", 50 << 40)
    assert not place.bucket.writes.log


@on("s3", "gs")
@pytest.mark.parametrize("transport", ["auto", "fsspec"])
def test_every_request_is_retried(place, transport):
    writes = place.bucket.writes
    writes.fail("part", "error", "reset", "flip", "lose", "late")
    writes.fail("commit", "error", "late", "reset")
    for operation in ("begin", "delete"):
        writes.fail(operation, "error")
    with place.sink(transport=transport, concurrency=1) as sink:
        sink.put("x", DATA)
        sink.remove("y")
        assert sink.retries >= 6
    assert place.contents() == {"x": DATA}


@on("s3", "gs")
def test_a_stalled_part_is_sent_again_or_interrupted(place):
    place.bucket.writes.fail("part", "stall")
    with place.sink() as sink, place.sink(timeout_s=0.5) as impatient:
        upload = sink.begin("x", 4)
        sink.commit(upload, write_all(impatient, upload, b"data"))
    with place.sink(timeout_s=600) as sink, pytest.raises(Interrupted):
        place.bucket.writes.fault = lambda r: (
            r.operation == "part" and (sink.interrupt() or "stall")
        )
        sink.put("y", b"data")
    assert place.contents() == {"x": b"data"}


@on("s3", "gs")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("retries", [0, 3])
def test_a_commit_whose_answer_was_lost_counts(place, overwrite, retries):
    place.bucket.writes.fail("commit", "lose")
    with place.sink(retries=retries) as sink:
        sink.put("x", DATA, overwrite=overwrite)
    assert place.contents() == {"x": DATA}


@on("s3", "gs")
def test_a_lost_answer_is_no_success_once_another_has_replaced_the_file(place):
    def fault(request):
        if request.operation == "commit":
            if len(place.bucket.writes.sent("commit")) == 1:
                return "lose"
            place.bucket.put("x", b"theirs")
        return None

    place.bucket.writes.fault = fault
    with place.sink() as sink, pytest.raises(ShardloadError, match="another saver replaced"):
        sink.put("x", DATA, overwrite=True)
    assert place.contents() == {"x": b"theirs"}


@on("s3", "gs")
def test_the_store_settles_a_race_at_the_last_moment(place):
    def overtake(request):
        if request.operation == "commit":
            place.bucket.put("x", DATA)  # the same bytes, and still not ours

    place.bucket.writes.fault = overtake
    with place.sink() as sink, pytest.raises(FileExistsError):
        sink.put("x", DATA)
    assert place.contents() == {"x": DATA}


@on("s3", "gs")
def test_the_store_compares_the_crc_of_the_whole(place, monkeypatch):
    with place.sink() as sink:
        crc = sink._uploader.crc
        monkeypatch.setattr(sink._uploader, "crc", crc._replace(join=lambda *a: crc.join(*a) ^ 1))
        with pytest.raises(ShardloadError, match="checksum of its parts differs"):
            sink.put("x", DATA)
    assert place.contents() == {}


@on("s3", "gs")
@pytest.mark.parametrize("operation", ["part", "commit"])
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("deny", PermissionError, "right to write"),
        ("full", ShardloadError, "store is full"),
        ("error", ShardloadError, "gave up after 2 tries"),
    ],
)
def test_a_failure_names_the_file_and_leaves_the_old_one(place, operation, fault, error, words):
    place.bucket.put("x", b"old")
    place.bucket.writes.fail(operation, *[fault] * 2)
    with place.sink(retries=1) as sink, pytest.raises(error, match=f"bucket/x.*{words}") as caught:
        sink.put("x", DATA, overwrite=True)
    assert type(pickle.loads(pickle.dumps(caught.value))) is error
    assert place.contents() == {"x": b"old"}


@on("s3", "gs")
def test_a_store_that_is_lost_at_the_commit_is_said_to_be(place, caplog):
    with place.sink(retries=0) as sink:
        staged = sink.stage("x", b"data", overwrite=True)

        def lose_the_store(_):
            place.bucket.intercept = lambda request: request._hang_up() or True
            return "reset"

        place.bucket.writes.fault = lose_the_store
        with pytest.raises(ShardloadError, match="either what it held before"):
            sink.commit(*staged)
    assert [r.levelno for r in caplog.records if "left over" in r.message] == [logging.WARNING]


@on("s3", "gs")
def test_a_missing_bucket_or_key_is_named(place):
    missing = replace(place.location, uri=f"{place.scheme}://none/x")
    with Sink(missing, Config()) as sink, pytest.raises(ShardloadError, match=r"none/x.*bucket's"):
        sink.put("", b"data")
    with place.sink() as sink, pytest.raises(IsADirectoryError):
        sink.put("", b"data")


@on("inplace")
def test_a_sequential_store_refuses_parts_out_of_order(place):
    with place.sink() as sink:
        assert (sink.is_sequential, sink.concurrency) == (True, 1)
        with pytest.raises(ValueError, match="in order"):
            sink.write(sink.begin("x", 2000), 1, [DATA[:1000]])
    assert place.contents() == {}


@on("inplace")
def test_a_store_that_cannot_move_is_refused_before_the_first_byte(place, monkeypatch):
    monkeypatch.setattr(InPlace, "mv", lambda *_: (_ for _ in ()).throw(NotImplementedError()))
    with place.sink() as sink, pytest.raises(ShardloadError, match="write, move and remove"):
        sink.begin("x", 1)
    assert place.contents() == {}


@on("inplace")
def test_a_store_that_renames_only_to_a_free_name(place, monkeypatch):
    def rename(_, path, new_path):
        Path(new_path).hardlink_to(path)
        Path(path).unlink()

    monkeypatch.setattr(InPlace, "mv", rename)
    with place.sink() as sink:
        sink.put("x", b"old")
        sink.put("x", b"new", overwrite=True)
    assert place.contents() == {"x": b"new"}


@on("inplace")
def test_a_move_whose_answer_was_lost_counts(place, monkeypatch):
    def rename(_, path, new_path):
        Path(path).replace(new_path)
        raise ConnectionResetError

    with place.sink() as sink:
        sink.put("x", b"old")
        monkeypatch.setattr(InPlace, "mv", rename)
        sink.put("x", b"newer", overwrite=True)
        monkeypatch.setattr(InPlace, "mv", lambda _, path, to: rename(_, path, path + "-lost"))
        with pytest.raises(ShardloadError):
            sink.put("x", b"other", overwrite=True)
    assert place.contents()["x"] == b"newer"


def test_a_filesystem_that_only_pyarrow_can_reach():
    fs = pyarrow.fs._MockFileSystem()
    with Sink(Location("arrow", "run", arrow_filesystem=fs), Config()) as sink:
        sink.put("a/x.gz", b"old")
        sink.put("a/x.gz", DATA, overwrite=True)
        sink.begin("a/y", 1)
    [info] = fs.get_file_info(pyarrow.fs.FileSelector("run/a"))
    assert fs.open_input_file(info.path).read() == DATA


@on("inplace")
def test_a_store_that_drops_bytes_is_noticed(place):
    with place.sink() as sink:
        staged = sink.stage("x", DATA * 100)
        next(Path(place.bucket.folder).iterdir()).unlink()
        with pytest.raises(ShardloadError, match="did not keep all"):
            sink.commit(*staged)


class Hosted(MemoryFileSystem):
    """Its host is in the URI, as on HDFS and SFTP."""

    protocol = "hostedsink"

    def __init__(self, host="default"):
        super().__init__()
        self.store, self.pseudo_dirs = HOSTS.setdefault(host, {}), [""]

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": infer_storage_options(path)["host"]}

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]


HOSTS = {}


def test_the_host_in_the_uri_is_the_one_written_to():
    fsspec.register_implementation("hostedsink", Hosted, clobber=True)
    with Sink(Location.of("hostedsink://wanted/out[1]"), Config()) as sink:
        sink.put("x", b"data")
    assert {k: v.getvalue() for k, v in HOSTS["wanted"].items()} == {"/out[1]/x": b"data"}


def test_an_open_file_is_written_at_its_position():
    (file := io.BytesIO()).write(b"before")
    with Sink(Location.of(file), Config(chunk_bytes=1000)) as sink:
        sink.put("", DATA)
    assert file.getvalue() == b"before" + DATA


@pytest.mark.parametrize("uri", ["https://127.0.0.1/x", "hf://org/model"])
def test_what_cannot_be_written_is_refused(uri):
    with pytest.raises(ValueError, match="give a disk or a bucket"):
        Sink(Location.of(uri), Config())

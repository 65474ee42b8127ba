"""Each check and retry of the storage layer, against one scripted answer."""

import os

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardload
from shardload import Config
from shardload._storage import source as source_module
from shardload._storage.location import Location
from shardload._storage.secrets import scrub
from shardload._storage.source import Interrupted, Source
from shardload._storage.store import NoChecksum, Stalled, Transient
from tests.support.bucket import PATIENT, Kept

DATA = bytes(range(256)) * 4


def connect(where, **settings):
    return Source(Location.of(where["uri"], where.get("storage_options")), Config(**settings))


def pin(where, **settings):
    source = connect(where, **settings)
    return source, source.stat(source.location.path, 16)[0]


def answer_next(bucket, status, headers=None, body=""):
    def intercept(request):
        bucket.intercept = None
        request.reply(status, body, headers)
        return True

    bucket.intercept = intercept


@pytest.fixture
def where(bucket):
    bucket.put("x.bin", DATA)
    return bucket.at("x.bin", "http")


@pytest.mark.parametrize(
    ("status", "code"),
    [(408, ""), (429, ""), (500, ""), (502, ""), (503, ""), (522, ""), (400, "RequestTimeout")],
)
def test_a_passing_refusal_is_retried(status, code, bucket, where):
    source, file = pin(where, **PATIENT)
    answer_next(bucket, status, body=f"<Code>{code}</Code>")
    assert (source.read(file, 100, 200), source.retries) == (DATA[100:200], 1)


def test_any_other_refusal_is_not(bucket, where):
    answer_next(bucket, 400, body="<Code>InvalidArgument</Code>")
    with pytest.raises(shardload.ShardloadError, match="answered HTTP 400 InvalidArgument"):
        pin(where)


@pytest.mark.parametrize("sent", ["bytes 101-199/1024", "bytes 100-200/1024", "bytes */1024"])
def test_another_range_than_the_one_asked_for_is_not_used(sent, bucket, where):
    source, file = pin(where)
    answer_next(bucket, 206, {"Content-Range": sent, "x-goog-generation": file.version}, "x" * 100)
    assert source.read(file, 100, 200) == DATA[100:200]


@pytest.mark.parametrize("start", [0, 100])
def test_the_whole_object_is_not_taken_for_a_range_of_it(start, bucket, where):
    source, file = pin(where)
    bucket.faults = {"whole": 1}
    with pytest.raises(shardload.ShardloadError, match="ignores Range"):
        source.read(file, start, len(DATA) if start else 200)


@pytest.mark.parametrize("header", ["x-goog-generation", "ETag", "Last-Modified", "the size"])
def test_each_kind_of_version_is_compared(header, bucket, where):
    def serve(version):
        size = 50 + version if header == "the size" else 50
        headers = {header.replace(" ", "-"): str(version), "Content-Range": f"bytes 0-15/{size}"}
        answer_next(bucket, 206, headers, "x" * 16)

    serve(1)
    source, file = pin(where)
    serve(1)
    assert source.read(file, 0, 16) == b"x" * 16
    serve(2)
    with pytest.raises(shardload.SourceChangedError):
        source.read(file, 0, 16)


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
@pytest.mark.parametrize("how", ["deleted", "shorter"])
def test_an_object_that_is_gone_or_shorter(how, scheme, transport, bucket, where):
    source, file = pin(bucket.at("x.bin", scheme), transport=transport)
    bucket.put("x.bin", b"short") if how == "shorter" else (bucket.folder / "x.bin").unlink()
    with pytest.raises(shardload.SourceChangedError):
        source.read(file, 100, 200)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_the_sdks_reads_are_pinned_too(scheme, bucket, where):
    source, file = pin(bucket.at("x.bin", scheme), transport="fsspec")
    os.utime(bucket.put("x.bin", DATA[::-1]), ns=(1, 1))
    with pytest.raises(shardload.SourceChangedError):
        source.read(file, 100, 200)


def test_an_object_with_no_version_that_has_shrunk(bucket, where):
    answer_next(bucket, 206, {"Content-Range": "bytes 0-15/50"}, "x" * 16)
    source, file = pin(where)
    answer_next(bucket, 416)
    with pytest.raises(shardload.SourceChangedError):
        source.read(file, 40, 50)


def test_an_empty_object(bucket):
    bucket.put("empty", b"")
    assert pin(bucket.at("empty"))[1].size == 0


@pytest.mark.parametrize("header", ["Content-Encoding", "x-goog-stored-content-encoding"])
def test_a_compressed_object_is_refused(header, bucket, where):
    answer_next(bucket, 206, {header: "gzip", "Content-Range": "bytes 0-15/50"}, "x" * 16)
    with pytest.raises(shardload.UnsupportedFormatError, match="Content-Encoding: gzip"):
        pin(where)


def test_a_web_page_is_called_one(bucket, where):
    def page(request):
        request.send_response(200)
        request.send_header("Content-Type", "text/html; charset=utf-8")
        request.send_header("Content-Length", "100")
        request.end_headers()
        request.wfile.write(b" " * 100)
        return True

    bucket.intercept = page
    with pytest.raises(shardload.UnsupportedFormatError, match="is an HTML page"):
        pin(where)


@pytest.mark.parametrize(("host", "passed_on"), [("127.0.0.1", "Bearer t"), ("localhost", None)])
def test_credentials_follow_a_redirect_only_on_their_host(host, passed_on, bucket, where):
    seen = []

    def redirect(request):
        seen.append(request.headers["Authorization"])
        if len(seen) == 1:
            request.reply(302, "", {"Location": f"http://{host}:{bucket.server_port}/bucket/x.bin"})
        return len(seen) == 1

    bucket.intercept = redirect
    pin({**where, "storage_options": {"headers": {"Authorization": "Bearer t"}}})
    assert seen == ["Bearer t", passed_on]


def test_a_redirect_to_another_protocol_is_not_followed(bucket, where):
    answer_next(bucket, 302, {"Location": f"ftp://127.0.0.1:{bucket.server_port}/bucket/x.bin"})
    with pytest.raises(shardload.ShardloadError, match="ftp://, which is not followed"):
        pin(where)


@pytest.mark.parametrize("host", ["127.0.0.1:8p", "[127.0.0.1", "127..0.1", ":80"])
def test_a_malformed_redirect_is_asked_for_again(host, bucket, where):
    answer_next(bucket, 302, {"Location": f"http://{host}/bucket/x.bin"})
    assert pin(where)[1].size == len(DATA)


def test_a_garbled_listing_is_asked_for_again(bucket, where):
    source = connect(bucket.at("", "gs"))
    answer_next(bucket, 200, body='{"items"; []}')
    assert source.names_in("bucket") == ["x.bin"]


def test_a_checksum_that_is_not_ascii_is_malformed(bucket, where):
    bucket.kept[bucket.folder / "x.bin"] = Kept("CRC32", "AAAAA\xe9==", [])
    source = connect(bucket.at("x.bin"))
    file, _ = source.stat("bucket/x.bin", 16, for_checksum=True)
    with pytest.raises(NoChecksum, match="malformed"):
        source.checksum(file)


def test_a_redirect_that_is_always_bound_to_its_range(bucket, where):
    def bind(request):
        asked = request.headers["Range"] or "all"
        if "for" not in request.query:
            request.reply(302, "", {"Location": f"/bucket/x.bin?for={asked}"})
        elif request.query["for"] != asked:
            request.refuse(403, "AccessDenied")
        return request.query.get("for") != asked

    bucket.intercept = bind
    source, file = pin(where, retries=0)
    assert source.read(file, 100, 200) + source.read(file, 200, 300) == DATA[100:300]


def test_waits_and_patience_grow_up_to_their_limits(where, monkeypatch):
    waits, patience = [], []

    def stall(patience_s):
        patience.append(patience_s)
        raise Stalled("slow")

    monkeypatch.setattr(source_module.random.Random, "uniform", lambda _, low, high: high)
    source = connect(where, retries=8, timeout_s=10)
    monkeypatch.setattr(source._interrupted, "wait", waits.append)
    with pytest.raises(shardload.IncompleteLoadError, match="gave up after 9 tries"):
        source.attempt("x", stall)
    assert waits == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0]
    assert patience == [1, 2, 4, 8, 10, 10, 10, 10, 10]


def test_an_interrupted_source_tries_no_more(where):
    source = connect(where, retries=0)

    def fail(_):
        source.interrupt()
        raise Transient("the socket was shut")

    with pytest.raises(Interrupted):
        source.attempt("x", fail)
    with pytest.raises(Interrupted):
        source.attempt("x", lambda _: "done")


class Flaky(MemoryFileSystem):
    """Any other fsspec filesystem. Its next reads give what `script` holds, or raise it."""

    protocol, cachable = "flaky", False

    def __init__(self, script=()):
        super().__init__()
        self.script = list(script)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, path, start=None, end=None):
        outcome = self.script.pop() if self.script else super().cat_file(path, start, end)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def flaky(*script):
    fsspec.register_implementation("flaky", Flaky)
    Flaky().pipe_file("/storage/x.bin", DATA)
    return pin({"uri": "flaky://storage/x.bin", "storage_options": {"script": script}})


def caused_by_status(status):
    error = FileNotFoundError()  # as fsspec's HTTP filesystem reports any failure
    error.__cause__ = type("ResponseError", (Exception,), {"status": status})()
    return error


@pytest.mark.parametrize(
    "outcome",
    [b"short", ConnectionResetError(), PermissionError("token expired"), caused_by_status(503)],
    ids=repr,
)
def test_another_filesystems_passing_failures_are_retried(outcome):
    source, file = flaky(outcome)
    assert (source.read(file, 100, 200), source.retries) == (DATA[100:200], 1)


@pytest.mark.parametrize(
    ("outcome", "error", "message"),
    [
        (DATA, shardload.ShardloadError, "ignores Range"),
        (TypeError("bad option"), shardload.ShardloadError, "bad option. Check the URI"),
        (PermissionError(), PermissionError, "access denied"),
        (caused_by_status(403), PermissionError, "access denied"),
        (OSError("Forbidden: x"), PermissionError, "access denied"),
        (type("NoCredentialsError", (Exception,), {})(), PermissionError, "access denied"),
    ],
    ids=["too long", "mistake", "denied", "403", "forbidden", "no credentials"],
)
def test_its_other_failures_are_not(outcome, error, message):
    source, file = flaky(outcome)
    with pytest.raises(error, match=message):
        source.read(file, 100, 200)


@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_its_version_is_confirmed_after_the_reads(how):
    source, file = flaky()
    source.confirm(file)
    Flaky().rm_file(file.path) if how == "deleted" else Flaky().pipe_file(file.path, DATA[::-1])
    with pytest.raises(shardload.SourceChangedError, match=how):
        source.confirm(file)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_listing_is_fresh_and_marks_subfolders(scheme, bucket):
    source = connect(bucket.at("run", scheme), transport="fsspec")
    bucket.put("run/a.pt", b"a")
    assert source.names_in("bucket/run") == ["a.pt"]
    bucket.put("run/a.pt", b"longer")
    bucket.put("run/step-1/b.pt", b"b")
    assert source.stat("bucket/run/a.pt", 1)[0].size == 6
    source.names_in("bucket/run")
    bucket.put("run/c.pt", b"c")
    assert sorted(source.names_in("bucket/run")) == ["a.pt", "c.pt", "step-1/"]


def test_another_librarys_message_is_scrubbed():
    options = {
        "headers": {"Authorization": "Bearer sesame"},
        "keys": ["hunter2"],
        "project": "open",
    }
    text = "sesame hunter2 sig=abcd me:pass@ https://you:word@host/x?sig=efgh open"
    shown = scrub(text, "https://me:pass@host/x?sig=abcd", options)
    assert shown == "*** *** *** *** https://host/x open"

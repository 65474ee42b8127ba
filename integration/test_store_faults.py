"""A bad network, a replaced object and secrets, in one process."""

import itertools
import logging
import os
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import psutil
import pytest
import torch

import shardload
from integration.support.workers import once_under_way, wait_until
from shardload import Config
from tests.support.bucket import PATIENT, patient
from tests.support.cases import flip, save
from tests.support.compare import assert_same

SMALL = {"chunk_bytes": "128KiB", "concurrency": 8, "stall_s": 0.1}
SCHEMES = ["s3", "gs", "http"]


def state(seed=0):
    seeded = torch.Generator().manual_seed(seed)
    return {f"t{n}": torch.randn(size, generator=seeded) for n, size in enumerate([5, 600_000] * 4)}


def load(bucket, scheme="s3", progress=None, **settings):
    reports = []
    config = Config(**{**SMALL, **settings})
    where = bucket.at("x.pt", scheme)
    return shardload.load(
        **where, config=config, progress=progress, on_report=reports.append
    ), reports[0]


@pytest.fixture(autouse=True)
def saved(bucket):
    return bucket.put("x.pt", state())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "faults",
    [
        {"error": 0.2},
        {"reset": 0.2},
        {"cut": 0.2},
        {"flip": 0.1},
        {"stall": 0.1},
        dict.fromkeys(["error", "cut", "flip", "stall"], 0.05),
    ],
    ids="+".join,
)
def test_faults_are_retried_and_counted(faults, scheme, bucket):
    bucket.faults = faults
    loaded, report = load(bucket, scheme)
    assert_same(loaded, state())
    assert report.checksum == "verified"
    assert bucket.take_counts()["faults"] > 0
    assert report.retries > 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_fsspec_transport_survives_them_too(scheme, bucket):
    bucket.faults = {"error": 0.03, "cut": 0.03, "flip": 0.03}
    assert_same(load(bucket, scheme, transport="fsspec")[0], state())


@pytest.mark.parametrize("seed", range(30))
def test_a_bit_flipped_in_the_directory_is_not_blamed_on_the_file(seed, bucket):
    saved = {f"t{n}": torch.full((3,), n) for n in range(seed * 7 + 600)}
    bucket.put("x.pt", saved)
    bucket.faults = {"flip": 0.3}
    bucket.random.seed(seed)
    assert_same(load(bucket, "http", retries=20)[0], saved)


def test_two_flips_that_give_the_same_error_are_not_blamed_on_the_file(bucket, monkeypatch):
    saved = {f"t{n}": torch.full((3,), n) for n in range(600)}
    data = save(saved)
    bucket.put("x.pt", data)
    signature = data.rindex(b"PK\1\2")
    places = [signature, signature + 1]

    def send_flipped(handler, file, start, stop, fault):
        body = bytearray(os.pread(file, stop - start, start))
        if places and start <= places[0] < stop:
            body[places.pop(0) - start] ^= 1
        handler.wfile.write(body)

    monkeypatch.setattr(bucket.RequestHandlerClass, "_send_body", send_flipped)
    assert_same(load(bucket, "http")[0], saved)
    assert not places


def test_a_cut_body_resumes_where_it_stopped(bucket, saved):
    bucket.faults = {"cut": 0.5}
    load(bucket, chunk_bytes="2MiB", retries=20, **PATIENT)
    assert bucket.take_counts()["bytes"] < 1.05 * saved.stat().st_size


@pytest.mark.parametrize(
    ("scheme", "transport"), [("s3", "auto"), ("s3", "fsspec"), ("gs", "auto")]
)
def test_there_is_one_budget_of_retries(scheme, transport, bucket):
    bucket.faults = {"error": 1}
    with pytest.raises(shardload.IncompleteLoadError, match=r"x\.pt: gave up after 4 tries"):
        load(bucket, scheme, retries=3, transport=transport, **PATIENT)
    assert bucket.take_counts()["faults"] == 4


def test_a_damaged_record_is_read_again_before_it_is_called_corrupt(bucket):
    bucket.put("x.pt", flip(save(state()), state()["t3"][:4].numpy().tobytes()))
    with pytest.raises(shardload.CorruptCheckpointError, match=r"'data/3' has CRC-32.*'t3'"):
        load(bucket)
    assert bucket.take_counts()["bytes"] > 5 * 2_400_000


@pytest.mark.parametrize("scheme", SCHEMES)
def test_denied_and_missing_fail_at_once(scheme, bucket):
    bucket.faults = {"deny": 1}
    with pytest.raises(PermissionError, match=r"x\.pt: access denied"):
        load(bucket, scheme, **PATIENT)
    assert bucket.take_counts()["requests"] == 1
    with pytest.raises(FileNotFoundError, match=r"absent\.pt does not exist"):
        shardload.load(**bucket.at("absent.pt", scheme), config=patient())
    assert bucket.take_counts()["requests"] <= 5  # it may be a folder


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
def test_a_server_that_ignores_range_is_noticed(transport, bucket):
    bucket.faults = {"whole": 1}
    with pytest.raises(shardload.ShardloadError, match="ignores Range"):
        load(bucket, "http", transport=transport)


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_object_replaced_by_one_of_the_same_size(scheme, transport, bucket):
    # With no checksum, only the version can tell. The store also refuses If-Match.
    bucket.put("x.pt", save(state(), legacy=True))
    bucket.knows_if_match, requests, other = False, itertools.count(), save(state(1), legacy=True)
    bucket.intercept = lambda _: next(requests) == 30 and not bucket.put("x.pt", other)
    with pytest.raises(shardload.SourceChangedError, match=r"x\.pt was replaced"):
        load(bucket, scheme, transport=transport)
    assert_same(load(bucket, scheme, transport=transport)[0], state(1))


@pytest.mark.parametrize("how", ["rename", "overwrite", "delete"])
def test_a_local_file_replaced_during_the_load(how, bucket, saved, monkeypatch):
    before, real, calls = saved.stat(), os.preadv, []

    def read_and_replace(*arguments):
        calls.append(None)
        if len(calls) == 20 and how == "delete":
            saved.unlink()
        elif len(calls) == 20:
            if how == "rename":
                bucket.put("x.pt", state(1))
            else:
                with saved.open("r+b") as file:
                    file.write(save(state(1))[: before.st_size])
            os.utime(saved, ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync -t does
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", read_and_replace)
    with pytest.raises(shardload.SourceChangedError):
        shardload.load(saved, checksum=False, config=Config(**SMALL))


@pytest.mark.parametrize("ending", [KeyboardInterrupt, RuntimeError])
def test_an_abandoned_load_leaves_no_thread_or_socket(ending, bucket):
    def sockets():
        mine = psutil.Process().net_connections()
        return [c for c in mine if c.raddr and c.raddr.port == bucket.server_port]

    def abandon():
        raise ending

    bucket.bytes_per_s = 1e6
    with pytest.raises(ending):
        load(bucket, "s3", once_under_way(abandon))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardload")]
    wait_until(lambda: not sockets(), 5)


def test_any_other_fsspec_filesystem():
    fsspec.filesystem("memory").pipe_file("/run/x.pt", save(state()))
    assert_same(shardload.load("memory://run/x.pt", config=Config(**SMALL)), state())
    assert_same(shardload.load("memory://run"), state())


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize(
    "faults", [{}, {"deny": 1}, {"error": 1}, {"reset": 1}, {"whole": 1}], ids=str
)
@pytest.mark.parametrize("route", ["s3", "signed", "password", "header"])
def test_secrets_appear_nowhere(route, faults, transport, bucket, caplog):
    secret = "hunter" + "2hunter2"
    where = bucket.at("x.pt", "s3" if route == "s3" else "http")
    if route == "s3":
        where["storage_options"] |= {"key": f"key{secret}", "secret": secret, "token": secret}
    elif route == "signed":
        where["uri"] += f"?X-Amz-Signature={secret}"
    elif route == "password":
        where["uri"] = where["uri"].replace("//", f"//user:{secret}@")
    else:
        where["storage_options"] = {"headers": {"Authorization": f"Bearer {secret}"}}
    bucket.faults, config = faults, Config(retries=1, transport=transport)
    with caplog.at_level(logging.DEBUG, "shardload"):
        try:
            manifest, report = (
                shardload.inspect(**where, config=config),
                shardload.verify(**where, config=config),
            )
            shown = f"{manifest} {manifest.files} {report} {report!r} {report.to_dict()}"
        except (shardload.ShardloadError, OSError) as error:
            assert faults
            shown = "".join(traceback.format_exception(error))
    assert "x.pt" in shown
    assert secret not in shown + caplog.text


@pytest.fixture
def redirector(bucket):
    seen = []

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(302)
            self.send_header("Location", f"{bucket.url}/bucket/x.pt")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_a_redirect_is_followed_once(redirector):
    url, seen = redirector
    assert_same(
        shardload.load(f"{url}/model.pt", config=Config(chunk_bytes="1MiB", concurrency=1)), state()
    )
    assert len(seen) == 1


def test_a_proxy_is_honoured(bucket, redirector):
    proxy, seen = redirector
    where = bucket.at("x.pt")
    where["storage_options"]["config_kwargs"] = {"proxies": {"http": proxy}}
    with pytest.raises(shardload.ShardloadError, match="loop"):
        shardload.load(**where)
    assert seen[0] == f"{bucket.url}/bucket/x.pt"

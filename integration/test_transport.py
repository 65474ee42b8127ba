"""HTTPS, on libssl and on the fallback: trust, proxies, faults and a name's many addresses."""

import base64
import contextlib
import datetime
import os
import random
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
import trustme

import shardload
from integration.support.workers import once_under_way, wait_until
from shardload import Config
from shardload._native import libssl, tls
from shardload._storage.http import addresses, pool
from shardload._storage.http.transport import Transport
from shardload._storage.store import Stalled, Transient
from tests.support.cases import save
from tests.support.compare import assert_same
from tests.support.relays import TlsFront, TunnelProxy, resolve

HOST = "bucket.store.test"
ADDRESSES = [f"127.0.0.{n}" for n in (1, 2, 3, 4)]
SMALL = {"chunk_bytes": "256KiB", "concurrency": 8, "stall_s": 0.1}
BLOB = random.Random(0).randbytes(3_000_000)


def state(seed=0):
    seeded = torch.Generator().manual_seed(seed)
    return {f"t{n}": torch.randn(size, generator=seeded) for n, size in enumerate([5, 400_000] * 3)}


@pytest.fixture(params=["libssl", "python"])
def either_tls(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(libssl, "load", lambda: None)
    else:
        assert libssl.load()


both = pytest.mark.usefixtures("either_tls")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    made = trustme.CA()
    made.path = str(tmp_path_factory.mktemp("ca") / "ca.pem")
    made.cert_pem.write_to_path(made.path)
    return made


@pytest.fixture(autouse=True)
def names(monkeypatch, authority):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.endswith(("SSL_CERT_DIR", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    resolve(monkeypatch, known := {HOST: ADDRESSES[:1]})
    return known


@pytest.fixture
def serve(bucket, authority):
    bucket.put("x.pt", state())
    bucket.put("blob", BLOB)
    bucket.put("small", BLOB[:100])
    with contextlib.ExitStack() as stack:

        def serve(certificate=None, port=bucket.server_port):
            certificate = certificate or authority.issue_cert(HOST, "127.0.0.1")
            front = stack.enter_context(TlsFront(port, certificate, ADDRESSES))
            front.url = f"https://{HOST}:{front.port}"
            return front

        yield serve


@pytest.fixture
def front(serve):
    return serve()


@pytest.fixture
def transport():
    with contextlib.closing(Transport()) as made:
        yield made


def load(front, progress=None, **settings):
    reports, config = [], Config(**{**SMALL, **settings})
    uri = f"{front.url}/bucket/x.pt"
    return shardload.load(uri, config=config, progress=progress, on_report=reports.append), *reports


def fetch(transport, url, size=1000):
    reply = transport.get(f"{url}/bucket/blob", {"Range": f"bytes=0-{size - 1}"}, 5)
    with contextlib.closing(reply):
        reply.fill(memoryview(data := bytearray(size)), 5)
    assert data == BLOB[:size]


def assert_nothing_left(port):
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardload")]
    assert not [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


@both
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=str)
def test_a_body_arrives_whole_in_blocks_of_any_size(version, front, transport):
    front.context.maximum_version, sizes = version, random.Random(1)
    for _ in range(2):
        reply = transport.get(f"{front.url}/bucket/blob", {}, 5)
        data = memoryview(bytearray(len(BLOB)))
        while reply.position < len(BLOB):
            size = sizes.choice([1, 100, 4095, 4096, 4097, 16384, 40_000, 300_000])
            reply.fill(data[reply.position : reply.position + size], 5)
        reply.close()
        assert data == BLOB
    assert (front.connections.total(), front.names) == (1, {HOST})


def test_a_block_takes_one_call_and_not_one_for_each_record(front, transport, monkeypatch):
    counts, real = [], libssl.load().unlocked.BIO_read
    monkeypatch.setattr(
        libssl.load().unlocked, "BIO_read", lambda *a: counts.append(real(*a)) or counts[-1]
    )
    fetch(transport, front.url, len(BLOB))
    assert sum(count for count in counts if count > 2 * 16384) > len(BLOB) / 2


@both
@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("other.store.test", {}, "ostname mismatch"),
        ("*.test", {}, "ostname mismatch"),
        ("buck*.store.test", {}, "ostname mismatch"),
        ("127.0.0.1", {}, "ostname mismatch"),
        (HOST, {"not_after": datetime.datetime(2020, 1, 1)}, "has expired"),
    ],
)
def test_a_certificate_must_be_current_and_for_the_host(name, settings, cause, serve, authority):
    if name.startswith("buck*"):  # trustme refuses such a name, except as the common one
        front = serve(authority.issue_cert("127.0.0.9", common_name=name))
    else:
        front = serve(authority.issue_cert(name, **settings))
    with pytest.raises(shardload.ShardloadError, match=f"{HOST}.* is not trusted.*{cause}"):
        load(front)
    assert not front.sent.total()
    assert_nothing_left(front.port)


@both
def test_wildcards_and_addresses_in_certificates(serve, authority, transport):
    front = serve(authority.issue_cert("*.store.test", "127.0.0.2"))
    fetch(transport, front.url)
    fetch(transport, f"https://127.0.0.2:{front.port}")
    assert front.names == {HOST, None}
    with pytest.raises(shardload.ShardloadError, match="IP address mismatch"):
        fetch(transport, f"https://127.0.0.3:{front.port}")


@both
def test_only_the_given_authorities_are_trusted(serve, tmp_path, monkeypatch):
    stranger, folder = trustme.CA(), tmp_path / "certificates"
    front, usual = serve(stranger.create_child_ca().issue_cert(HOST)), serve()
    folder.mkdir()
    stranger.cert_pem.write_to_path(folder / "ca.pem")
    subprocess.run(["openssl", "rehash", folder], check=True)

    def fetch_with(verify, front):
        with contextlib.closing(Transport(verify)) as transport:
            fetch(transport, front.url)

    with pytest.raises(shardload.ShardloadError, match=r"not trusted.*issuer.*SSL_CERT_FILE"):
        fetch_with(True, front)
    fetch_with(False, front)
    for bundle in (str(folder), str(folder / "ca.pem")):
        fetch_with(bundle, front)
        with pytest.raises(shardload.ShardloadError, match="not trusted"):
            fetch_with(bundle, usual)  # a bundle replaces the system's
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path}:{folder}")
    fetch_with(True, front)


@both
@pytest.mark.parametrize("content", [None, b"", b"<html>Sign in</html>"])
def test_a_bundle_that_cannot_be_read_is_named(content, front, tmp_path):
    if content is not None:
        (tmp_path / "ca.pem").write_bytes(content)
    with pytest.raises(shardload.ShardloadError, match=r"CA bundle .*ca\.pem is missing, or holds"):
        fetch(Transport(str(tmp_path / "ca.pem")), front.url)
    assert_nothing_left(front.port)


@pytest.mark.parametrize("kind", ["auto", "fsspec"])
def test_s3_trusts_the_bundle_that_botocore_does(kind, serve, bucket, tmp_path, monkeypatch):
    stranger = trustme.CA()
    stranger.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    endpoint = f"https://127.0.0.1:{serve(stranger.issue_cert('127.0.0.1')).port}"
    options = bucket.storage_options("s3") | {"endpoint_url": endpoint}
    config = Config(transport=kind)
    assert_same(shardload.load("s3://bucket/x.pt", storage_options=options, config=config), state())


@both
def test_a_plain_openssl_ca_is_trusted_under_python_3_13s_defaults(serve, tmp_path, monkeypatch):
    def strict(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    usual, certificate, key = ssl.create_default_context, tmp_path / "ca.pem", tmp_path / "ca.key"
    monkeypatch.setattr(ssl, "create_default_context", strict)
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ca"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True)
    front = serve(trustme.CA.from_pem(certificate.read_bytes(), key.read_bytes()).issue_cert(HOST))
    with contextlib.closing(Transport(str(certificate))) as transport:
        fetch(transport, front.url)


def test_an_empty_bundle_setting_does_not_turn_the_checks_off():
    assert tls.Trust.of("").checks


@both
def test_a_server_without_tls_or_with_weak_ciphers_is_refused(bucket, front, transport):
    with pytest.raises(Transient):
        transport.get(f"https://127.0.0.1:{bucket.server_port}/bucket/blob", {}, 0.3)
    front.context.maximum_version = ssl.TLSVersion.TLSv1_2
    front.context.set_ciphers("ECDHE-ECDSA-AES128-SHA")
    with pytest.raises(Transient, match=r"TLS|SSL|closed|reset|EOF"):
        fetch(transport, front.url)


@pytest.fixture
def proxy(monkeypatch, names):
    del names[HOST]  # only the proxy knows the way
    with TunnelProxy() as served:
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@127.0.0.1:{served.port}")
        yield served


@both
def test_a_proxy_tunnels_tls(front, proxy):
    assert_same(load(front)[0], state())
    assert len(proxy.requests) >= front.connections.total() > 1
    assert proxy.requests[0].startswith(f"CONNECT {HOST}:{front.port} HTTP/1.1\r\n")
    assert (
        f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in proxy.requests[0]
    )


@both
def test_the_certificate_behind_a_proxy_must_be_the_stores(serve, authority, proxy):
    with pytest.raises(shardload.ShardloadError, match="not trusted"):
        load(serve(authority.issue_cert("127.0.0.1")))


def test_a_proxy_that_refuses_is_named(front, proxy, names, monkeypatch):
    proxy.status = 407
    with pytest.raises(shardload.ShardloadError, match=r"proxy 127\.0\.0\.1:\d+ .* 407") as caught:
        load(front, stall_s=20)
    assert len(proxy.requests) == 1
    assert "p%40ss" not in str(caught.value)
    proxy.status = 502
    with pytest.raises(shardload.IncompleteLoadError, match=r"3 tries.*proxy .* HTTP 502"):
        load(front, retries=2)
    monkeypatch.setenv("no_proxy", ".store.test")
    names[HOST] = ADDRESSES
    assert_same(load(front)[0], state())


@pytest.mark.parametrize("store", ["http", "https"])
@pytest.mark.parametrize("scheme", ["https", "socks5", "socks5h", "socks4"])
def test_a_proxy_of_another_kind_is_refused_before_it_hears_a_password(
    scheme, store, proxy, transport, monkeypatch
):
    monkeypatch.setenv(f"{store}_proxy", f"{scheme}://me:sesame@127.0.0.1:{proxy.port}")
    proxy.status = 407
    with pytest.raises(shardload.ShardloadError, match=f"is a {scheme}:// one") as caught:
        transport.get(f"{store}://{HOST}/bucket/blob", {}, 5)
    assert (proxy.connections, "sesame" in str(caught.value)) == ({}, False)


@both
def test_bytes_damaged_on_the_wire_never_reach_the_caller(front, proxy, transport):
    def flip_once(data):
        if proxy.sent.total() < 1_000_000 or flipped:
            return data
        flipped.append(True)
        return data[:-1] + bytes([data[-1] ^ 1])

    flipped, proxy.alter = [], flip_once
    reply, data = transport.get(f"{front.url}/bucket/blob", {}, 5), bytearray(len(BLOB))
    with contextlib.closing(reply), pytest.raises(Transient, match=r"(?i)bad.record.mac"):
        reply.fill(memoryview(data), 30)
    assert 0 < reply.position < len(BLOB)
    assert data[: reply.position] == BLOB[: reply.position]
    fetch(transport, front.url)


@contextlib.contextmanager
def answering(answer):
    """The port of a plain server that gives every GET these bytes, and then closes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@both
def test_redirects_stay_on_trusted_https(serve, front, bucket):
    def load_by_way_of(url):
        moved = f"HTTP/1.0 302 Moved\r\nLocation: {url}/bucket/x.pt\r\n\r\n"
        with answering(moved.encode()) as port:
            return load(serve(port=port))[0]

    assert_same(load_by_way_of(front.url), state())
    with pytest.raises(shardload.ShardloadError, match="not trusted"):
        load_by_way_of(serve(trustme.CA().issue_cert(HOST)).url)
    with pytest.raises(shardload.ShardloadError, match="redirects to http://"):
        load_by_way_of(bucket.url)


@both
@pytest.mark.parametrize("framing", ["chunked", "closed"])
def test_bodies_without_a_length(framing, serve, transport):
    answer = b"HTTP/1.1 200 OK\r\n\r\n" + BLOB[:100_000]
    if framing == "chunked":
        chunks = [b"%x\r\n%b\r\n" % (len(c), c) for c in (BLOB[:7], BLOB[7:100_000], b"")]
        answer = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + b"".join(chunks)
    with answering(answer) as port:
        front = serve(port=port)
        fetch(transport, front.url, 100_000)
        with pytest.raises(Transient):
            fetch(transport, front.url, 100_001)


@both
def test_a_reply_with_half_its_headers_is_worth_another_try(serve, transport):
    head = b'HTTP/1.1 206 Partial Content\r\nContent-Length: 2\r\nETag: "v1"\r\n\r\n'
    malformed = head.replace(b"Length:", b"Length;") + b"ab"
    for answer in (head[:14], head[:30], head[:-8], head[:-2], malformed):
        with answering(answer) as port, pytest.raises(Transient, match="header"):
            transport.get(serve(port=port).url, {}, 5)


def test_bytes_after_the_stated_length_are_not_data(serve, transport):
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: 20000\r\n\r\n" + BLOB[:30_000]
    with answering(answer) as port, pytest.raises(Transient, match="shorter"):
        fetch(transport, serve(port=port).url, 30_000)


@both
def test_the_version_is_pinned(front, bucket):
    bucket.put("x.pt", save(state(), legacy=True))  # no checksum, so only the version can tell
    bucket.latency_s = 0.05
    replace = once_under_way(lambda: bucket.put("x.pt", save(state(1), legacy=True)))
    with pytest.raises(shardload.SourceChangedError):
        load(front, replace, concurrency=2)


@both
@pytest.mark.parametrize("fault", ["error", "cut", "stall"])
def test_faults_are_retried(fault, front, bucket):
    bucket.faults = {fault: 0.15}
    loaded, report = load(front, timeout_s=0.5)
    assert_same(loaded, state())
    assert report.retries > 0
    assert_nothing_left(front.port)


@both
@pytest.mark.parametrize("fault", ["silent", "mute"])
def test_a_server_that_says_nothing_times_out(fault, front, transport):
    front.faults["127.0.0.1"] = fault
    with pytest.raises(Stalled):
        transport.get(f"{front.url}/bucket/blob", {}, 0.2)


@both
def test_a_stalled_body_keeps_what_arrived(front, bucket, transport):
    bucket.faults, data = {"stall": 1}, bytearray(400_000)
    reply = transport.get(f"{front.url}/bucket/blob", {"Range": "bytes=0-399999"}, 5)
    wait_until(lambda: front.sent.total() > 200_000)
    with contextlib.closing(reply), pytest.raises(Stalled):
        reply.fill(memoryview(data), 0.2)
    assert (reply.position, data[:200_000]) == (200_000, BLOB[:200_000])


@both
@pytest.mark.parametrize("waiting_for", ["a handshake", "an answer", "a body"])
@pytest.mark.timeout(60)
def test_interrupting_ends_every_wait(waiting_for, front, bucket, transport):
    front.faults["127.0.0.1"] = {"a handshake": "silent", "an answer": "mute"}.get(waiting_for)
    bucket.faults = {"stall": 1}
    threading.Timer(0.2, transport.interrupt).start()
    with pytest.raises(Transient) as caught:
        reply = transport.get(f"{front.url}/bucket/blob", {"Range": "bytes=0-399999"}, 600)
        with contextlib.closing(reply):
            reply.fill(memoryview(bytearray(400_000)), 600)
    assert not isinstance(caught.value, Stalled)
    with pytest.raises(Transient, match="interrupted"):
        fetch(transport, front.url)


@both
@pytest.mark.parametrize("during", ["the manifest", "the data"])
@pytest.mark.timeout(50)  # before the store ends its stalls
def test_ctrl_c_ends_a_stalled_load(during, front, bucket):
    def stall_and_press_ctrl_c():
        bucket.faults = {"stall": 1}
        main = threading.main_thread().ident
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()

    bucket.latency_s, progress = 0.02, None
    if during == "the data":
        progress = once_under_way(stall_and_press_ctrl_c)
    else:
        stall_and_press_ctrl_c()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load(front, progress, concurrency=2, stall_s=600, timeout_s=600)
    finally:
        signal.signal(signal.SIGINT, before)
    assert_nothing_left(front.port)


@both
@pytest.mark.parametrize(
    "how",
    [{}, {"abruptly": True}, {"last_words": b"HTTP/1.1 408 Bye\r\nConnection: close\r\n\r\n"}],
    ids=["politely", "abruptly", "with-408"],
)
def test_connections_closed_while_idle_are_reopened_with_no_error(how, front, transport):
    fetch(transport, front.url)
    transport.warm_up(3)
    wait_until(lambda: not transport._last_to_serve._warmers._unfinished)
    opened = front.connections.total()
    front.hang_up(**how)
    fetch(transport, front.url)  # an error here is what would use up a retry
    assert front.connections.total() == opened + 1


def test_a_new_connection_that_is_closed_is_an_error(front, transport):
    front.faults["127.0.0.1"] = "cut"
    with pytest.raises(Transient):
        fetch(transport, front.url)
    assert front.connections.total() == 1


def test_a_connection_that_was_idle_for_long_is_not_used(front, transport, monkeypatch):
    monkeypatch.setattr(pool, "_LONGEST_IDLE_S", 0)
    fetch(transport, front.url)
    fetch(transport, front.url)
    assert front.connections.total() == 2


def test_connections_are_spread_over_the_addresses(front, names, transport):
    names[HOST] = ADDRESSES
    replies = [transport.get(f"{front.url}/bucket/small", {}, 5) for _ in range(8)]
    assert front.connections == dict.fromkeys(ADDRESSES, 2)
    for reply in replies:
        reply.close()


def test_warm_connections_are_the_ones_used(front, names, transport):
    names[HOST] = ADDRESSES
    fetch(transport, front.url)
    transport.warm_up(12)
    wait_until(lambda: not transport._last_to_serve._warmers._unfinished)
    replies = [transport.get(f"{front.url}/bucket/small", {}, 5) for _ in range(12)]
    assert front.connections == dict.fromkeys(ADDRESSES, 3)
    for reply in replies:
        reply.close()


@pytest.mark.timeout(60)
def test_closing_does_not_wait_for_warming(front, transport, monkeypatch):
    monkeypatch.setattr(pool, "_WARMING_TIMEOUT_S", 600)
    fetch(transport, front.url)
    front.faults["127.0.0.1"] = "silent"
    transport.warm_up(4)
    wait_until(lambda: front.connections.total() == 4)
    transport.close()
    assert_nothing_left(front.port)


@pytest.mark.parametrize("dead", [["127.0.0.5", "127.0.0.6"], ["::1"]], ids=["ipv4", "ipv6"])
def test_addresses_that_refuse_cost_no_retry(dead, front, names):
    names[HOST] = [*dead, "127.0.0.1"]
    loaded, report = load(front, retries=0, stall_s=20)
    assert_same(loaded, state())
    assert report.retries == 0


@pytest.mark.parametrize("fault", ["silent", "mute", "error", "cut"])
def test_an_address_that_fails_is_no_longer_used(fault, front, names, transport, monkeypatch):
    def hold_eight():
        held, failures = [], 0
        while len(held) < 8:
            try:
                reply = transport.get(f"{front.url}/bucket/small", {}, 0.5)
            except Transient:
                failures += 1
                continue
            if reply.status == 200:
                held.append(reply)
            else:
                failures += 1
                reply.close()
        for reply in held:
            reply.close()
        return failures

    names[HOST], front.faults["127.0.0.2"] = ADDRESSES, fault
    assert hold_eight() == (fault != "silent")
    assert (hold_eight(), front.connections["127.0.0.2"]) == (0, 1)
    front.faults.clear()
    front.hang_up()
    monkeypatch.setattr(addresses, "_AVOIDED_S", 0)
    hold_eight()
    assert front.sent["127.0.0.2"]


def test_a_name_is_resolved_again_and_outlives_its_resolver(front, names, transport, monkeypatch):
    monkeypatch.setattr(addresses, "_RESOLVED_S", -1)
    replies = [transport.get(f"{front.url}/bucket/small", {}, 5)]
    names[HOST] = ["127.0.0.3"]
    replies.append(transport.get(f"{front.url}/bucket/small", {}, 5))
    del names[HOST]
    replies.append(transport.get(f"{front.url}/bucket/small", {}, 5))
    assert front.connections == {"127.0.0.1": 1, "127.0.0.3": 2}
    for reply in replies:
        reply.close()

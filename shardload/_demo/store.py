"""A folder served on loopback as a bucket store, with a cloud's delays and faults.

Each subfolder is a bucket. It answers the read calls of S3 (path style, with no signature check),
of the GCS JSON API, and of plain HTTP. `uploads.py` adds writing.
"""

import contextlib
import json
import os
import random
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

# What one connection to a cloud bucket typically gives.
LATENCY_S, BYTES_PER_S = 0.03, 85e6

_STEP_BYTES = 1 << 20
_STALL_S = 60
_MODIFIED = "2020-01-01T00:00:00.000Z"
_GCS_PATH = re.compile(r"(?:/download)?/storage/v1/b/([^/]+)(/o/?)?(.*)")
_REFUSALS = {
    "error": (503, "SlowDown"),
    "deny": (403, "AccessDenied"),
}


class BucketStore(ThreadingHTTPServer):
    """`faults` gives each GET of an object a chance of a refusal above, or of one of these.

    reset: close before answering; cut: close half way; stall: hang half way; flip: one wrong bit;
    whole: ignore the range.
    """

    request_queue_size = 1024

    def __init__(self, root: Path, latency_s: float = 0.0, bytes_per_s: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.latency_s, self.bytes_per_s = root.resolve(), latency_s, bytes_per_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults: dict[str, float] = {}
        self.random = random.Random(1)
        self.stopped = threading.Event()
        self._served: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> "BucketStore":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def storage_options(self, scheme: str) -> dict[str, Any]:
        """An explicit endpoint and keys, so that no SDK goes looking for others."""
        if scheme == "s3":
            login = {"key": "demo-key", "secret": "demo-secret"}
            return {
                **login,
                "endpoint_url": self.url,
                "client_kwargs": {"region_name": "us-east-1"},
            }
        return {"token": "anon", "endpoint_url": self.url} if scheme == "gs" else {}

    def take_counts(self) -> Counter[str]:
        """The requests, bytes and faults served since the last call."""
        with self._lock:
            served, self._served = self._served, Counter()
        return served

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._served.update(amounts)

    def draw_fault(self) -> str | None:
        with self._lock:
            return next((k for k, p in self.faults.items() if self.random.random() < p), None)

    def objects(self, bucket: str) -> dict[str, Path]:
        top = self.root / bucket
        return {p.relative_to(top).as_posix(): p for p in top.rglob("*") if p.is_file()}

    def listing(self, bucket: str, query: dict[str, str]) -> tuple[dict[str, Path], list[str]]:
        """The files, by key, and the common prefixes that a list call shows."""
        prefix, files, folders = query.get("prefix", ""), {}, set()
        for key, path in sorted(self.objects(bucket).items()):
            if key.startswith(prefix):
                head, slash, _ = key[len(prefix) :].partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    files[key] = path
        return files, sorted(folders)


def etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: BucketStore

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # clients hang up on slow or cancelled reads
            super().handle()

    def do_GET(self) -> None:
        self.server.count(requests=1)
        time.sleep(self.server.latency_s)
        url = urlsplit(self.path)
        self.route(url.path, dict(parse_qsl(url.query, keep_blank_values=True)))

    do_HEAD = do_GET

    def route(self, path: str, query: dict[str, str]) -> None:
        if match := _GCS_PATH.fullmatch(path):
            self.serve_gcs(match[1], unquote(match[3]), bool(match[2]), query)
        else:
            bucket, _, key = unquote(path[1:]).partition("/")
            self.serve_s3(bucket, key, query)

    def path_of(self, bucket: str, key: str) -> Path | None:
        """None if it would lie outside the served folder."""
        path = self.server.root / bucket / key
        return path if ".." not in path.parts and path.is_relative_to(self.server.root) else None

    def file(self, bucket: str, key: str) -> Path | None:
        path = self.path_of(bucket, key)
        return path if path and path.is_file() else None

    def serve_s3(self, bucket: str, key: str, query: dict[str, str]) -> None:
        top = self.server.root / bucket
        if bucket == ".." or not top.is_dir():
            return self.refuse(404, "NoSuchBucket")
        if key:
            path = self.file(bucket, key)
            return self.send_object(path) if path else self.refuse(404, "NoSuchKey")
        files, folders = self.server.listing(bucket, query)
        is_encoded = query.get("encoding-type") == "url"
        spelled: Callable[[str], str] = quote if is_encoded else escape
        items = [
            f"<Contents><Key>{spelled(key)}</Key>"
            f"<Size>{p.stat().st_size}</Size><ETag>{etag(p.stat())}</ETag>"
            f"<LastModified>{_MODIFIED}</LastModified></Contents>"
            for key, p in files.items()
        ] + [f"<CommonPrefixes><Prefix>{spelled(f)}</Prefix></CommonPrefixes>" for f in folders]
        head = f"<KeyCount>{len(items)}</KeyCount><IsTruncated>false</IsTruncated>"
        head += "<EncodingType>url</EncodingType>" * is_encoded
        return self.reply(200, f"<ListBucketResult>{head}{''.join(items)}</ListBucketResult>")

    def serve_gcs(self, bucket: str, key: str, objects: bool, query: dict[str, str]) -> None:
        top, path = self.server.root / bucket, self.file(bucket, key)

        describe = partial(self.describe, bucket)
        is_gone = path and query.get("generation") not in (None, describe(path)["generation"])
        if bucket == ".." or not top.is_dir() or (key and not path) or is_gone:
            return self.reply(404, '{"error": {"code": 404, "message": "Not Found"}}')
        if path and query.get("alt") == "media":
            return self.send_object(path)
        if path or not objects:
            return self.reply(200, json.dumps(describe(path) if path else {"name": bucket}))
        files, folders = self.server.listing(bucket, query)
        items = [describe(file) | {"name": name} for name, file in files.items()]
        return self.reply(200, json.dumps({"items": items, "prefixes": folders}))

    def describe(self, bucket: str, file: Path) -> dict[str, str]:
        """An object's metadata on GCS."""
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": file.relative_to(self.server.root / bucket).as_posix(),
            "size": str(file.stat().st_size),
            "generation": str(file.stat().st_mtime_ns),
            "timeCreated": _MODIFIED,
            "updated": _MODIFIED,
        }

    def object_headers(self, path: Path, status: os.stat_result) -> dict[str, str]:
        return {
            "Accept-Ranges": "bytes",
            "ETag": etag(status),
            "x-goog-generation": str(status.st_mtime_ns),
            "Last-Modified": self.date_time_string(status.st_mtime),
        }

    def send_object(self, path: Path) -> None:
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        fault = self.server.draw_fault() if self.command == "GET" else None
        self.server.count(faults=bool(fault))
        if fault in _REFUSALS:
            return self.refuse(*_REFUSALS[fault])
        if fault == "reset":
            return self._hang_up()
        if fault == "whole":
            span = fault = None
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if self.headers.get("If-Match", etag(status)).strip('"') != etag(status).strip('"'):
                return self.refuse(412, "PreconditionFailed")
            start, stop = 0, status.st_size
            if span and span[1]:
                start, stop = int(span[1]), min(stop, int(span[2] or stop) + 1)
            elif span:
                start = max(0, stop - int(span[2]))
            if span and start >= stop:
                return self.refuse(416, "InvalidRange")
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(stop - start))
            for name, value in self.object_headers(path, status).items():
                self.send_header(name, value)
            if span:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
            self.end_headers()
            if self.command == "GET":
                self._send_body(file.fileno(), start, stop, fault)
        return None

    def _send_body(self, file: int, start: int, stop: int, fault: str | None) -> None:
        middle = (start + stop) // 2 if fault else stop
        self._send_paced(file, start, middle)
        if fault == "flip":
            self.wfile.write(bytes([os.pread(file, 1, middle)[0] ^ 1]))
            self._send_paced(file, middle + 1, stop)
        elif fault:
            self.server.stopped.wait(_STALL_S if fault == "stall" else 0)
            self._hang_up()

    def _send_paced(self, file: int, start: int, stop: int) -> None:
        began, at = time.monotonic(), start
        while at < stop:
            step = min(_STEP_BYTES, stop - at)
            if rate := self.server.bytes_per_s:
                time.sleep(max(0.0, began + (at + step - start) / rate - time.monotonic()))
            at += self._send_some(file, at, step)

    def _send_some(self, file: int, start: int, most: int) -> int:
        if not (sent := os.sendfile(self.connection.fileno(), file, start, most)):
            raise ConnectionAbortedError("the file shrank")
        self.server.count(bytes=sent)
        return sent

    def _hang_up(self) -> None:
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def refuse(self, status: int, code: str) -> None:
        self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def reply(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"application/{'xml' if text[:1] == '<' else 'json'}")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

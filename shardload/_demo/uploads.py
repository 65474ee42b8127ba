"""S3's multipart uploads and deletes, for the built-in store."""

import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from xml.sax.saxutils import escape

from shardload._demo.store import BucketStore, Handler, etag

Query = dict[str, str]
Answer = tuple[Any, ...]  # the arguments of `reply`
Action = Callable[[Path, Query, bytes], Answer]


class Refused(Exception):
    """Its arguments are the status and S3's code."""


def require(condition: object, status: int, code: str) -> None:
    if not condition:
        raise Refused(status, code)


def part_etag(data: bytes) -> str:
    return f'"{zlib.crc32(data):x}"'


class Writes:
    def __init__(self) -> None:
        self.uploads: dict[str, SimpleNamespace] = {}  # those that are under way, by their ids
        self.lock = threading.Lock()


class UploadHandler(Handler):
    server: "WritableStore"

    def do_PUT(self) -> None:
        self.do_GET()

    do_POST = do_DELETE = do_PUT

    def serve_s3(self, bucket: str, key: str, query: Query) -> None:
        if self.command == "GET" and "uploads" in query:
            return self.list_uploads(self.server.root / bucket, query.get("prefix", ""))
        if self.command in ("GET", "HEAD"):
            return super().serve_s3(bucket, key, query)
        operation = self.s3_operation(query)
        return self.write(operation, getattr(self, f"s3_{operation}"), bucket, key, query)

    def s3_operation(self, query: Query) -> str:
        if self.command == "POST":
            return "begin" if "uploads" in query else "commit"
        if self.command == "PUT":
            return "part"
        return "abort" if "uploadId" in query else "delete"

    def write(self, operation: str, action: Action, bucket: str, key: str, query: Query) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            path = self.path_of(bucket, key)
            require(path and (self.server.root / bucket).is_dir(), 404, "NoSuchBucket")
            assert path is not None
            with self.server.writes.lock:
                answer = action(path, query, body)
        except Refused as refusal:
            return self.refuse(*refusal.args)
        return self.reply(*answer)

    def s3_begin(self, path: Path, query: Query, body: bytes, **noted: Any) -> Answer:
        name = secrets.token_hex(8)
        self.server.writes.uploads[name] = SimpleNamespace(path=path, parts={}, **noted)
        return 200, _xml("InitiateMultipartUploadResult", _xml("UploadId", name))

    def s3_part(self, path: Path, query: Query, body: bytes) -> Answer:
        self.upload(path, query).parts[int(query["partNumber"])] = body
        return 200, "", {"ETag": part_etag(body)}

    def s3_commit(self, path: Path, query: Query, body: bytes) -> Answer:
        parts = self.upload(path, query).parts
        require(not (self.headers["If-None-Match"] and path.is_file()), 412, "PreconditionFailed")
        self.store(path, b"".join(parts[number] for number in sorted(parts)))
        return self.committed(path, query)

    def s3_abort(self, path: Path, query: Query, body: bytes) -> Answer:
        self.upload(path, query)
        del self.server.writes.uploads[query["uploadId"]]
        return 204, ""

    def s3_delete(self, path: Path, query: Query, body: bytes) -> Answer:
        if path.is_file():
            path.unlink()
        return 204, ""

    def list_uploads(self, top: Path, prefix: str) -> None:
        with self.server.writes.lock:
            paths = {name: upload.path for name, upload in self.server.writes.uploads.items()}
        listed = "".join(
            _xml("Upload", _xml("Key", escape(key)) + _xml("UploadId", name))
            for name, path in paths.items()
            if path.is_relative_to(top) and (key := str(path.relative_to(top))).startswith(prefix)
        )
        self.reply(200, _xml("ListMultipartUploadsResult", listed))

    def upload(self, path: Path, query: Query) -> SimpleNamespace:
        upload = self.server.writes.uploads.get(query.get("uploadId", ""))
        if upload is None or upload.path != path:
            raise Refused(404, "NoSuchUpload")
        return upload

    def store(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.server.root / f"draft-{secrets.token_hex(4)}").write_bytes(data)
        now = time.time_ns()
        os.utime(draft, ns=(now, now))  # the kernel's clock is too coarse for a version
        os.replace(draft, path)

    def committed(self, path: Path, query: Query) -> Answer:
        del self.server.writes.uploads[query["uploadId"]]
        return 200, _xml("CompleteMultipartUploadResult", _xml("ETag", etag(path.stat())))


class WritableStore(BucketStore):
    def __init__(self, root: Path, latency_s: float = 0.0, bytes_per_s: float = 0.0) -> None:
        super().__init__(root, latency_s, bytes_per_s)
        self.RequestHandlerClass, self.writes = UploadHandler, Writes()


def _xml(tag: str, text: str) -> str:
    return f"<{tag}>{text}</{tag}>"

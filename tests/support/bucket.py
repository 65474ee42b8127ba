"""The built-in store, with one bucket, ways to fill it, and the checksums that real stores keep."""

import base64
import hashlib
import os
import select
import shutil
import socket
import threading
import time
import zlib
from typing import NamedTuple

import torch
from awscrt import checksums

from shardload import Config
from shardload._demo.store import BucketStore, etag
from tests.support.uploads import Writes, WritingHandler

# The store shares the test's interpreter, so it stalls for as long as a garbage collection takes.
PATIENT = {"stall_s": 30}
DIGESTS = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4, "big"),
    "CRC32C": lambda data: checksums.crc32c(data).to_bytes(4, "big"),
    "CRC64NVME": lambda data: checksums.crc64nvme(data).to_bytes(8, "big"),
    "SHA1": lambda data: hashlib.sha1(data).digest(),
    "SHA256": lambda data: hashlib.sha256(data).digest(),
}


class Kept(NamedTuple):
    kind: str
    value: str
    parts: list[tuple[int, str]]  # each one's size and value, if it is composite


def patient(**settings):
    """For a test that counts bytes, requests or retries."""
    return Config(**PATIENT, **settings)


def encoded(digest):
    return base64.b64encode(digest).decode()


class BucketHandler(WritingHandler):
    def route(self, path, query):
        self.query, self.flip_at = query, None
        intercept = self.server.intercept  # another request may clear it
        if not (intercept and intercept(self)):
            self.answer(path, query)

    def answer(self, path, query):
        if not self.route_gcs(path, query):
            super().route(path, query)

    def file(self, bucket, key):
        return self.server.aliases.get(key) or super().file(bucket, key)

    def send_object(self, path):
        kept = self.server.kept.get(path)
        if self.headers["If-Match"] and not self.server.knows_if_match:
            return self.refuse(501, "NotImplemented")
        if "attributes" in self.query:
            return self.list_parts(path, kept)
        if "partNumber" in self.query:
            return self.describe_part(path, kept)
        if not self.headers["Range"]:
            # Bytes that a client never takes would otherwise count, from our send buffer.
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1 << 16)
        return super().send_object(path)

    def _send_body(self, file, start, stop, fault):
        if self.flip_at is None:
            return super()._send_body(file, start, stop, fault)
        data = bytearray(os.pread(file, stop - start, start))
        data[self.flip_at - start] ^= 1
        return self.wfile.write(data)

    def _send_some(self, file, start, most):
        """A client may have the bytes before they are counted, so `take_counts` waits for both."""
        writable = select.poll()
        writable.register(self.connection, select.POLLOUT)
        writable.poll()
        self.connection.setblocking(False)  # or a client that stops reading would hold the lock
        try:
            with self.server.sending:
                return super()._send_some(file, start, most)
        except BlockingIOError:
            return 0
        finally:
            self.connection.setblocking(True)

    def object_headers(self, path, status):
        headers = super().object_headers(path, status)
        if (kept := self.server.kept.get(path)) is None:
            return headers
        if "alt" in self.query:
            if kept.kind == "CRC32C" and self.server.sends_goog_hash:
                headers["x-goog-hash"] = f"crc32c={kept.value},md5=1B2M2Y8AsgTpgAmY7PhCfg=="
        elif self.headers["x-amz-checksum-mode"] == "ENABLED" and not self.headers["Range"]:
            suffix = f"-{len(kept.parts)}" if kept.parts else ""
            headers[f"x-amz-checksum-{kept.kind.lower()}"] = kept.value + suffix
            headers["x-amz-checksum-type"] = "COMPOSITE" if kept.parts else "FULL_OBJECT"
        return headers

    def describe(self, bucket, file):
        kept = self.server.kept.get(file)
        crc = {"crc32c": kept.value} if kept and kept.kind == "CRC32C" else {}
        return super().describe(bucket, file) | crc

    def list_parts(self, path, kept):
        first, tag = int(self.headers["x-amz-part-number-marker"] or 0), f"Checksum{kept.kind}"
        page = kept.parts[first : first + int(self.headers["x-amz-max-parts"] or 1000)]
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><Size>{size}</Size><{tag}>{value}</{tag}></Part>"
            for number, (size, value) in enumerate(page, first + 1)
        )
        body = f"<ETag>{etag(path.stat())[1:-1]}</ETag><ObjectParts>{parts}</ObjectParts>"
        self.reply(200, f"<GetObjectAttributesResponse>{body}</GetObjectAttributesResponse>")

    def describe_part(self, path, kept):
        size, value = kept.parts[int(self.query["partNumber"]) - 1]
        self.send_response(206)
        self.send_header("Content-Length", str(size))
        self.send_header("ETag", etag(path.stat()))
        self.send_header(f"x-amz-checksum-{kept.kind.lower()}", value)
        self.end_headers()


class Bucket(BucketStore):
    """`intercept(request)` may answer a request itself, and then returns True.

    Or it sets `request.flip_at` to the offset in the object of a byte to damage on the way.
    """

    handler = BucketHandler

    def __init__(self, root, latency_s=0.0, bytes_per_s=0.0):
        self.folder = root.resolve() / "bucket"
        self.folder.mkdir(parents=True, exist_ok=True)
        super().__init__(root, latency_s, bytes_per_s)
        self.RequestHandlerClass = self.handler
        self.sending = threading.Lock()
        self._behave()

    def take_counts(self):
        with self.sending:
            return super().take_counts()

    def _behave(self):
        self.knows_if_match = True  # some look-alike stores do not
        self.sends_goog_hash = True
        self.intercept, self.faults, self.kept = None, {}, {}
        self.writes = Writes()
        self.aliases = {}  # files under keys that a disk cannot have

    def objects(self, bucket):
        return super().objects(bucket) | self.aliases

    def put(self, name, content):
        """Replace the object in one step, as a real store does."""
        path, draft = self.folder / name, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            draft.write_bytes(content)
        else:
            torch.save(content, draft)
        os.utime(draft, ns=(time.time_ns(),) * 2)  # the kernel's clock is too coarse for a version
        self.kept.pop(path, None)
        self.writes.metadata.pop(path, None)
        os.replace(draft, path)
        return path

    def keep(self, path, kind, value):
        self.kept[path] = Kept(kind, value, []) if kind else None

    def reset(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        self._behave()
        self.take_counts()

    def keep_checksums(self, kind="CRC32C", part_bytes=None):
        """Of every object as it is now. With `part_bytes` they are composite. GCS has CRC32C."""
        digest = DIGESTS[kind]
        for path in filter(os.path.isfile, self.folder.rglob("*")):
            data, parts = path.read_bytes(), []
            if part_bytes:
                pieces = [data[at : at + part_bytes] for at in range(0, len(data), part_bytes)]
                parts = [(len(piece), encoded(digest(piece))) for piece in pieces]
                data = b"".join(map(digest, pieces))
            self.kept[path] = Kept(kind, encoded(digest(data)), parts)

    def flip_at_rest(self, name, offset):
        """Change one bit, and neither the object's version nor its checksum."""
        path = self.folder / name
        before, data = path.stat(), bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def at(self, name, scheme="s3"):
        """The keywords that load `name`."""
        if scheme == "file":
            return {"uri": str(self.folder / name)}
        base = f"{self.url}/bucket" if scheme == "http" else f"{scheme}://bucket"
        return {"uri": f"{base}/{name}", "storage_options": self.storage_options(scheme)}

"""The rules of S3 and GCS for writing, from their documentation. Where look-alikes differ, the
strictest holds: S3's numbers without gaps and its check of the size, and R2's equal parts.
"""

import base64
import hashlib
import json
import re
from types import SimpleNamespace
from urllib.parse import unquote
from xml.etree import ElementTree

from awscrt import checksums

from shardload._demo import uploads
from shardload._demo.store import etag
from shardload._demo.uploads import Refused, part_etag, require

_GCS_OBJECT = re.compile(r"(/upload)?/storage/v1/b/([^/]+)/o/?([^/]*)(/compose)?")
_CRC = "x-amz-checksum-crc64nvme"


def _encoded(digest):
    return base64.b64encode(digest).decode()


def crc64(data):
    return _encoded(checksums.crc64nvme(data).to_bytes(8, "big"))


def crc32c(data):
    return _encoded(checksums.crc32c(data).to_bytes(4, "big"))


class Writes(uploads.Writes):
    """What a bucket knows of its uploads, and how it is to treat them.

    `fault(request)` may name one for a request that writes, whose `operation` says what it is:
    error, deny, full: refuse it; reset, stall: close or hang half way through its body;
    flip: damage its body; lose: do it and close without an answer; late: a 200 with an error in it.
    """

    def __init__(self):
        super().__init__()
        self.metadata, self.log = {}, []
        self.fault = lambda request: None
        self.checksums = "kept"  # or, on a look-alike, "ignored" or "refused"
        self.conditions = "kept"
        self.least_part_bytes = 5 << 20
        self.location_type = "region"

    def fail(self, operation, *faults):
        """The next requests of this kind meet these faults, one each."""
        left, other = list(faults), self.fault
        self.fault = lambda r: left.pop(0) if left and r.operation == operation else other(r)

    def sent(self, operation):
        return [request for request in self.log if request.operation == operation]


class WritingHandler(uploads.UploadHandler):
    def do_PUT(self):
        self.is_read = False
        super().do_PUT()

    do_POST = do_DELETE = do_PUT

    def reply(self, status, text, headers=None):
        if self.command not in ("GET", "HEAD") and not self.is_read:  # as S3 does, at once
            headers = {**(headers or {}), "Connection": "close"}
        super().reply(status, text, headers)

    def route_gcs(self, path, query):
        """Whether it is a call of GCS that the store itself does not know."""
        if path.endswith("/storageLayout"):
            self.reply(200, json.dumps({"locationType": self.server.writes.location_type}))
        elif self.command not in ("GET", "HEAD") and (match := _GCS_OBJECT.fullmatch(path)):
            key = unquote(match[3])
            if match[4]:
                operation, action = "join" if key.endswith("-tmp") else "commit", self.compose
            else:
                operation, action = ("part", self.insert) if match[1] else ("delete", self.delete)
            self.write(operation, action, match[2], key, query, is_gcs=True)
        else:
            return False
        return True

    def s3_operation(self, query):
        return "copy" if self.headers["x-amz-copy-source"] else super().s3_operation(query)

    def write(self, operation, action, bucket, key, query, is_gcs=False):
        writes = self.server.writes
        self.operation, self.key = operation, key
        with writes.lock:
            writes.log.append(
                SimpleNamespace(operation=operation, key=key, query=query, headers=self.headers)
            )
        fault, length = writes.fault(self), int(self.headers["Content-Length"] or 0)
        if fault in ("reset", "stall"):
            self.rfile.read(length // 2)
            self.server.stopped.wait(60 * (fault == "stall"))
            return self._hang_up()
        try:
            require(fault != "deny", 403, "AccessDenied")
            body, self.is_read = bytearray(self.rfile.read(length)), True
            if len(body) < length:
                return self._hang_up()
            require(fault != "error", 503, "SlowDown")
            require(fault != "full", 507, "XMinioStorageFull")
            require(
                fault != "late", 500 if is_gcs or operation != "commit" else 200, "InternalError"
            )
            require((self.server.root / bucket).is_dir(), 404, "NoSuchBucket")
            if fault == "flip" and operation == "part" and body:
                body[-40 if is_gcs else length // 2] ^= 1
            with writes.lock:
                answer = action(self.server.folder / key, query, bytes(body))
        except Refused as refusal:
            status, code = refusal.args
            if is_gcs:
                return self.reply(status, json.dumps({"error": {"code": status, "message": code}}))
            ids = "<RequestId>1</RequestId>"
            return self.reply(
                status, f"<Error><Code>{code}</Code><Message>{code}</Message>{ids}</Error>"
            )
        return self._hang_up() if fault == "lose" else self.reply(*answer)

    def store(self, path, data, metadata, checksum=None):
        self.server.writes.metadata[path] = metadata
        self.server.keep(path, *checksum or (None, None))
        super().store(path, data)

    def object_headers(self, path, status):
        metadata = self.server.writes.metadata.get(path, {})
        own = {f"x-amz-meta-{name}": value for name, value in metadata.items()}
        return super().object_headers(path, status) | own

    def describe(self, bucket, file):
        metadata = self.server.writes.metadata.get(file)
        return super().describe(bucket, file) | ({"metadata": metadata} if metadata else {})

    # S3

    def s3_begin(self, path, query, body):
        writes, algorithm = self.server.writes, self.headers["x-amz-checksum-algorithm"]
        require(not algorithm or writes.checksums != "refused", 400, "InvalidArgument")
        has_crc = algorithm == "CRC64NVME" and writes.checksums == "kept"
        prefix = "x-amz-meta-"
        metadata = {k[len(prefix) :]: v for k, v in self.headers.items() if k.startswith(prefix)}
        noted = {"has_crc": has_crc, "metadata": metadata, "key": self.customer_key()}
        answer = super().s3_begin(path, query, body, **noted)
        return *answer, {"x-amz-checksum-algorithm": algorithm} if has_crc else {}

    def customer_key(self):
        return self.headers["x-amz-server-side-encryption-customer-key"]

    def s3_part(self, path, query, data):
        upload, number = self.upload(path, query), int(query["partNumber"])
        require(1 <= number <= 10_000, 400, "InvalidArgument")
        require(self.customer_key() == upload.key, 400, "InvalidRequest")
        require(bool(self.headers[_CRC]) == upload.has_crc, 400, "InvalidRequest")
        require(not upload.has_crc or self.headers[_CRC] == crc64(data), 400, "BadDigest")
        if claimed := self.headers["Content-MD5"]:
            require(claimed == _encoded(hashlib.md5(data).digest()), 400, "BadDigest")
        if (claimed := self.headers["X-Amz-Content-SHA256"]) != "UNSIGNED-PAYLOAD":
            is_right = claimed == hashlib.sha256(data).hexdigest()
            require(is_right, 400, "XAmzContentSHA256Mismatch")
        return super().s3_part(path, query, data)

    def s3_copy(self, path, query, body):
        source = self.file(*unquote(self.headers["x-amz-copy-source"]).lstrip("/").split("/", 1))
        require(source, 404, "NoSuchKey")
        wanted = self.headers["x-amz-copy-source-if-match"]
        require(wanted in (None, etag(source.stat())), 412, "PreconditionFailed")
        data = source.read_bytes()
        if span := self.headers["x-amz-copy-source-range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            require(first <= last < len(data), 400, "InvalidArgument")
            data = data[first : last + 1]
        self.upload(path, query).parts[int(query["partNumber"])] = data
        return 200, f"<CopyPartResult><ETag>{part_etag(data)}</ETag></CopyPartResult>"

    def list_uploads(self, top, prefix):
        super().list_uploads(self.server.folder, prefix)

    def s3_commit(self, path, query, body):
        writes, upload = self.server.writes, self.upload(path, query)
        if self.headers["If-None-Match"] and writes.conditions != "ignored":
            require(writes.conditions == "kept", 501, "NotImplemented")
            require(not path.is_file(), 412, "PreconditionFailed")
        listed = [
            {f.tag.rpartition("}")[2]: f.text for f in p} for p in ElementTree.fromstring(body)
        ]
        numbers = [int(part["PartNumber"]) for part in listed]
        require(numbers == list(range(1, len(numbers) + 1)), 400, "InvalidPartOrder")
        parts = [upload.parts.get(number) for number in numbers]
        for data, part in zip(parts, listed, strict=True):
            require(data is not None and part["ETag"] == part_etag(data), 400, "InvalidPart")
            require(part.get("ChecksumCRC64NVME") in (None, crc64(data)), 400, "InvalidPart")
        sizes, data = [len(part) for part in parts], b"".join(parts)
        require(all(size >= writes.least_part_bytes for size in sizes[:-1]), 400, "EntityTooSmall")
        require(len(set(sizes[:-1])) < 2 and sizes[-1] <= sizes[0], 400, "InvalidPart")
        require(
            self.headers["x-amz-mp-object-size"] in (None, str(len(data))), 400, "InvalidRequest"
        )
        require(self.headers[_CRC] in (None, crc64(data)), 400, "BadDigest")
        self.store(path, data, upload.metadata, upload.has_crc and ("CRC64NVME", crc64(data)))
        return self.committed(path, query)

    # GCS

    def require_generation(self, path, query):
        now = str(path.stat().st_mtime_ns if path.is_file() else 0)
        require(query.get("ifGenerationMatch", now) == now, 412, "conditionNotMet")

    def create(self, path, query, data, described):
        self.require_generation(path, query)
        mismatch = "Provided CRC32C doesn't match calculated CRC32C."
        require(described.get("crc32c") in (None, crc32c(data)), 400, mismatch)
        self.store(path, data, described.get("metadata", {}), ("CRC32C", crc32c(data)))
        return 200, json.dumps(self.describe("bucket", path))

    def insert(self, _, query, body):
        require(query["uploadType"] == "multipart", 400, "invalid")
        boundary = self.headers.get_param("boundary").encode()
        _, *sections, end = (b"\r\n" + body).split(b"\r\n--" + boundary)
        require(len(sections) == 2 and end == b"--", 400, "Invalid multipart request")
        described, data = (section.partition(b"\r\n\r\n")[2] for section in sections)
        described = json.loads(described)
        return self.create(self.server.folder / described["name"], query, data, described)

    def compose(self, path, query, body):
        request = json.loads(body)
        require(1 <= len(request["sourceObjects"]) <= 32, 400, "invalid")
        sources = [self.file("bucket", source["name"]) for source in request["sourceObjects"]]
        require(all(sources), 404, "notFound")
        data = b"".join(source.read_bytes() for source in sources)
        return self.create(path, query, data, request["destination"])

    def delete(self, path, query, body):
        require(path.is_file(), 404, "notFound")
        self.require_generation(path, query)
        path.unlink()
        return 204, ""

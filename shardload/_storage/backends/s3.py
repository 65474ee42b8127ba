"""S3 and its look-alikes: botocore signs a request, and our transport makes it."""

import html
import os
import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec
import s3fs
from fsspec.asyn import sync

from shardload._base.config import Config
from shardload._base.errors import ShardloadError
from shardload._storage.backends import s3_checksums
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.s3_signing import SigningFileSystem
from shardload._storage.backends.signed import SignedStore
from shardload._storage.backends.web import Request
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Reply, Transport
from shardload._storage.secrets import unsigned
from shardload._storage.store import NoChecksum, Store, Transient, changed, not_found
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

# The second form is how a region that must be opted in to is named.
_REGION = re.compile(r"<Region>([\w-]+)</Region>|The ([\w-]+) location constraint is incompatible")
_AWS = re.compile(r"https://s3[\w.-]*\.amazonaws\.com(\.cn)?/?")
_MESSAGE = re.compile(r"<Message>([^<]*)</Message>")
EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidTokenId"}
# Other messages may quote the request, with its credentials.
EXPLAINED_CODES = {"AccessDenied", "InvalidRequest", "RequestTimeTooSkewed"}
_SDK_CONNECTIONS = 64


def connect(uri: str, given: Mapping[str, Any], config: Config) -> Store:
    options = fsspec.config.apply_config(s3fs.S3FileSystem, dict(given))
    options["config_kwargs"] = {
        "max_pool_connections": config.concurrency or _SDK_CONNECTIONS,
        "read_timeout": config.timeout_s,
        **(options.get("config_kwargs") or {}),
        "retries": {"total_max_attempts": 1},
        "response_checksum_validation": "when_required",  # we ask when we want one
    }
    # The version is in each request, and the region is followed without a call of its own.
    options |= {"cache_regions": False, "version_aware": False}
    if config.transport == "fsspec" or _needs_sdk(options["config_kwargs"]):
        return S3fsStore(s3fs.S3FileSystem, uri, options)
    return SignedS3Store(uri, options)


def _needs_sdk(settings: Mapping[str, Any]) -> bool:
    """Whether botocore's settings hold something that our transport does not do."""
    return bool({"client_cert", "proxies_config"} & set(settings))


class S3fsStore(FilesystemStore):
    is_flat = True

    def __init__(self, kind: type, uri: str, options: Mapping[str, Any]) -> None:
        super().__init__(kind(**options), uri, options)
        self.fs.retries = 1  # one try; this instance is ours alone, by its config_kwargs
        self._renewals, self._renewing = 0, threading.RLock()

    def locate(self, path: str) -> dict[str, str]:
        path, _, version = path.partition("?versionId=")
        bucket, key, _ = self.fs.split_path(path)  # an access point's ARN holds a "/" of its own
        if not key:
            raise not_found(self.name(path))
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def address(self, path: str) -> str | None:
        with self.translating(path):
            client = self.fs.s3.meta
        # AWS has one set of bucket names for all regions, and a load may move to another region.
        is_aws = _AWS.fullmatch(client.endpoint_url)
        return f"{client.partition if is_aws else unsigned(client.endpoint_url).rstrip('/')}/{path}"

    def call(self, path: str, method: str, **parameters: Any) -> Mapping[str, Any]:
        where = self.locate(path)
        with self.translating(path):
            return self.fs.call_s3(method, **where, **parameters)

    def touch_bucket(self, path: str) -> None:
        bucket, key, _ = self.fs.split_path(path)  # the right to list may be for this prefix alone
        self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", MaxKeys=1)

    def renew(self) -> None:
        """Read the credentials again, once for all the readers that ask meanwhile."""
        seen = self._renewals
        with self._renewing, self.translating(self.uri):
            if seen == self._renewals:
                self.fs.connect(refresh=True)
                self._renewals += 1

    def translate(self, name: str, error: Exception) -> Exception:
        response = getattr(error.__cause__, "response", None)
        if not isinstance(response, dict):
            return super().translate(name, error)
        details, answer = response.get("Error", {}), response.get("ResponseMetadata", {})
        status, code = answer.get("HTTPStatusCode", 500), details.get("Code", "")
        code = "" if code == str(status) else code  # the answer to a HEAD has no body
        refusal = Refusal(status, code, "", answer.get("HTTPHeaders", {}))
        if code in EXPIRED_CODES or (status == 400 and not code):
            self.renew()
            return Transient(refusal.cause, PermissionError)
        if status == 416:  # `open` goes on to see whether the object was replaced
            return Transient(refusal.cause)
        return self.failure(name, refusal, details.get("Message") or "")

    def failure(self, name: str, refusal: Refusal, message: str) -> Exception:
        if refusal.code == "InvalidObjectState":
            return ShardloadError(
                f"{name} is archived in Glacier or an archive tier, and cannot be read. Restore "
                "it with `aws s3api restore-object`, and load it once that has finished."
            )
        return refusal.error(name, self.scrub(message) if refusal.code in EXPLAINED_CODES else "")

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        return self._head(path), b""

    def stat_for_checksum(
        self, path: str, head_bytes: int, patience_s: float
    ) -> tuple[File, bytes]:
        try:
            return self._head(path, ChecksumMode="ENABLED"), b""
        except (PermissionError, ShardloadError):
            return self._head(path), b""

    def _head(self, path: str, **mode: str) -> File:
        head = self.call(path, "head_object", **mode)
        if "ContentLength" not in head:
            raise Transient("the store did not give the object's size")
        file = File(path, self.name(path), head["ContentLength"], head.get("ETag", ""))
        if mode:
            self.described[file] = head["ResponseMetadata"]["HTTPHeaders"]
        return file

    def checksum(self, file: File) -> StoredChecksum:
        if file not in self.described:
            try:
                now = self._head(file.path, ChecksumMode="ENABLED")
            except ShardloadError:
                raise NoChecksum("the store refuses to be asked for one") from None
            if now != file:
                raise changed(file)
        with self.translating(file.path):
            s3_checksums.guard_listing(self.fs.s3.meta.events)
        return s3_checksums.from_headers(file, self.described[file], partial(self.call, file.path))

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        reply = self.fs.call_s3("get_object", **self.locate(file.path), Range=span)

        async def read() -> bytes:
            try:
                if reply.get("ETag", "") != file.version:
                    raise changed(file)
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        return sync(self.fs.loop, read)


class SignedS3Store(SignedStore):
    sdk: S3fsStore

    def __init__(self, uri: str, options: dict[str, Any]) -> None:
        self._uri, self._options = uri, options
        sdk = S3fsStore(SigningFileSystem, uri, options)
        with sdk.translating(uri):
            sdk.fs.connect()
        verify = (options.get("client_kwargs") or {}).get("verify")
        if verify is None:  # in botocore's order
            bundle = sdk.fs.session.get_config_variable("ca_bundle")
            verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or True
        verify = verify if isinstance(verify, bool) else str(verify)
        super().__init__(sdk, Transport(verify, options["config_kwargs"].get("proxies")))

    def request(self, path: str, *, ranged: bool) -> Request:
        where = self.sdk.locate(path) | ({} if ranged else {"ChecksumMode": "ENABLED"})
        with self.sdk.translating(path):
            return self.sdk.fs.sign("get_object", **where)

    def stat_for_checksum(
        self, path: str, head_bytes: int, patience_s: float
    ) -> tuple[File, bytes]:
        # S3 sends no checksum with a range. So ask for everything, and hang up after the head.
        try:
            return self._stat(path, None, head_bytes, patience_s)
        except (PermissionError, ShardloadError):
            return self.stat(path, head_bytes, patience_s)

    def note_checksum(self, file: File, reply: Reply, *, ranged: bool) -> None:
        super().note_checksum(file, reply, ranged=ranged)  # GCS speaks S3's protocol too
        if not ranged:
            self.sdk.described[file] = {k.lower(): v for k, v in reply.headers.items()}

    def version(self, reply: Reply) -> str:
        return reply.headers["ETag"] or super().version(reply)  # as the SDK's calls give it

    def relocate(self, refusal: Refusal) -> bool:
        named = _REGION.search(refusal.text)
        region = (named[1] or named[2]) if named else refusal.headers.get("x-amz-bucket-region")
        if refusal.status not in (301, 307, 400) or region in (None, self._region()):
            return False
        client = {**(self._options.get("client_kwargs") or {}), "region_name": region}
        self._options = {**self._options, "client_kwargs": client}
        self.sdk = S3fsStore(SigningFileSystem, self._uri, self._options)
        return True

    def _region(self) -> str:
        with self.sdk.translating(self._uri):
            return self.sdk.fs.s3.meta.region_name

    def is_stale(self, refusal: Refusal) -> bool:
        return refusal.code in EXPIRED_CODES

    def renew(self) -> None:
        self.sdk.renew()

    def failure(self, path: str, refusal: Refusal) -> Exception:
        message = _MESSAGE.search(refusal.text)
        return self.sdk.failure(
            self.name(path), refusal, html.unescape(message[1] if message else "")
        )

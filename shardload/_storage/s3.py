"""S3 and its look-alikes: s3fs signs a URL, and our transport reads it."""

import re
from collections.abc import Mapping
from typing import Any

import fsspec
import s3fs
from fsspec.asyn import sync

from shardload._base.config import Config
from shardload._storage.filesystem import FilesystemStore
from shardload._storage.signed import SignedStore
from shardload._storage.store import Store, changed, not_found
from shardload._storage.transport import Transport
from shardload._storage.web import Refusal, Request
from shardload._types.manifest import File

_REGION = re.compile(r"<Region>([\w-]+)</Region>")
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidTokenId"}
_SIGNATURE_S = 3600
_SDK_CONNECTIONS = 64


def connect(uri: str, given: Mapping[str, Any], config: Config) -> Store:
    options = fsspec.config.apply_config(s3fs.S3FileSystem, dict(given))
    options["config_kwargs"] = {
        "signature_version": "s3v4",
        "max_pool_connections": config.concurrency or _SDK_CONNECTIONS,
        "read_timeout": config.timeout_s,
        **(options.get("config_kwargs") or {}),
        "retries": {"total_max_attempts": 1},
    }
    if config.transport == "fsspec" or _needs_sdk(options):
        return _SdkStore(uri, options)
    return _SignedUrlStore(uri, options)


def _needs_sdk(options: Mapping[str, Any]) -> bool:
    """Whether the options hold something that a signed URL cannot carry."""
    extra = options.get("s3_additional_kwargs") or {}
    return bool(
        options.get("requester_pays")
        or any(key.startswith(("SSECustomer", "RequestPayer", "ExpectedBucket")) for key in extra)
        or {"client_cert", "proxies_config"} & set(options["config_kwargs"])
    )


def _locate(path: str) -> dict[str, str]:
    path, _, version = path.partition("?versionId=")
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}


class _SdkStore(FilesystemStore):
    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        super().__init__(s3fs.S3FileSystem(**options), uri, options)
        self.fs.retries = 1  # one try; this instance is ours alone, by its config_kwargs

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        where = _locate(path)
        if not where["Key"]:
            raise not_found(self.name(path))
        with self.translating(path):
            head = self.fs.call_s3("head_object", **where)
        return File(path, self.name(path), head["ContentLength"], head.get("ETag", "")), b""

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        reply = self.fs.call_s3("get_object", **_locate(file.path), Range=span)

        async def read() -> bytes:
            try:
                if reply.get("ETag", "") != file.version:
                    raise changed(file)
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        return sync(self.fs.loop, read)


class _SignedUrlStore(SignedStore):
    def __init__(self, uri: str, options: dict[str, Any]) -> None:
        self._uri, self._options = uri, options
        sdk = _SdkStore(uri, options)
        with sdk.translating(uri):
            sdk.fs.connect()
        verify = (options.get("client_kwargs") or {}).get("verify")
        if verify is None:
            verify = sdk.fs.session.get_config_variable("ca_bundle") or True
        verify = verify if isinstance(verify, bool) else str(verify)
        super().__init__(sdk, Transport(verify, options["config_kwargs"].get("proxies")))

    def request(self, path: str) -> Request:
        where = _locate(path)
        if not where["Key"]:
            raise not_found(self.name(path))
        with self.sdk.translating(path):
            sign = self.sdk.fs.s3.generate_presigned_url
            return Request(sync(self.sdk.fs.loop, sign, "get_object", where, _SIGNATURE_S), {})

    def is_stale(self, refusal: Refusal) -> bool:
        expired = refusal.code in _EXPIRED_CODES or "Request has expired" in refusal.text
        return expired or self._other_region(refusal) is not None

    def renew(self, refusal: Refusal) -> None:
        if region := self._other_region(refusal):
            client = {**(self._options.get("client_kwargs") or {}), "region_name": region}
            self._options = {**self._options, "client_kwargs": client}
            self.sdk = _SdkStore(self._uri, self._options)
        with self.sdk.translating(self._uri):
            self.sdk.fs.connect(refresh=True)  # reads rotated credentials

    def _other_region(self, refusal: Refusal) -> str | None:
        """The bucket's region, if the URL was signed for another."""
        named = _REGION.search(refusal.text)
        region = named[1] if named else refusal.headers.get("x-amz-bucket-region")
        misdirected = refusal.status in (301, 400) and region != self.sdk.fs.s3.meta.region_name
        return region if misdirected else None

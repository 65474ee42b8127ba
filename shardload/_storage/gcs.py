"""Google Cloud Storage: gcsfs holds the token, and our transport reads with it.

A bearer token, not a signed URL: signing needs a private key, which most credentials lack.
"""

from collections.abc import Mapping
from typing import Any

import gcsfs

from shardload._base.config import Config
from shardload._storage.filesystem import FilesystemStore
from shardload._storage.signed import SignedStore
from shardload._storage.store import Store, not_found
from shardload._storage.transport import Transport
from shardload._storage.web import Refusal, Request
from shardload._types.manifest import File


def connect(uri: str, options: Mapping[str, Any], config: Config) -> Store:
    sdk = _SdkStore(gcsfs.GCSFileSystem(**options), uri, options)
    if config.transport == "fsspec" or sdk.fs.requester_pays or options.get("session_kwargs"):
        return sdk
    return _TokenStore(sdk, Transport())


class _SdkStore(FilesystemStore):
    retried_by_us = False

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        return self.fs.cat_file(file.path, start=start, end=stop, generation=file.version or None)


class _TokenStore(SignedStore):
    def request(self, path: str) -> Request:
        if not path.partition("/")[2]:
            raise not_found(self.name(path))
        headers: dict[str, str] = {}
        with self.sdk.translating(path):
            self.sdk.fs.credentials.apply(headers)
            return Request(self.sdk.fs.url(path), headers)

    def is_stale(self, refusal: Refusal) -> bool:
        return refusal.status == 401 and self.sdk.fs.credentials.credentials is not None

    def renew(self, refusal: Refusal) -> None:
        self.sdk.fs.credentials.credentials.token = None  # the next `apply` fetches a new one

"""Google Cloud Storage: gcsfs holds the token, and our transport reads with it.

A bearer token, not a signed URL: signing needs a private key, which most credentials lack.
"""

import json
from collections.abc import Mapping
from typing import Any

import gcsfs
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request as TokenRequest

from shardload._base.config import Config
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.signed import SignedStore
from shardload._storage.backends.web import Request, google_checksum
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Transport
from shardload._storage.secrets import unsigned
from shardload._storage.store import NoChecksum, Store, Transient, denied, not_found
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File


def connect(uri: str, options: Mapping[str, Any], config: Config) -> Store:
    sdk = _GcsfsStore(gcsfs.GCSFileSystem(**options), uri, options)
    if config.transport == "fsspec" or sdk.fs.requester_pays or options.get("session_kwargs"):
        return sdk
    return TokenStore(sdk, Transport())


class _GcsfsStore(FilesystemStore):
    retried_by_us = False
    is_flat = True

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        return self.fs.cat_file(file.path, start=start, end=stop, generation=file.version or None)

    def address(self, path: str) -> str | None:
        return unsigned(self.fs.url(path))

    def touch_bucket(self, path: str) -> None:
        bucket, _, key = path.partition("/")
        self.fs.call("GET", "b/{}/o", bucket, prefix=key and f"{key}/", maxResults=1)

    def checksum(self, file: File) -> StoredChecksum:
        if (info := self.described.get(file)) is None:
            with self.translating(file.path):
                self.fs.invalidate_cache()
                info = self.fs.info(file.path, generation=file.version or None)
        if not info.get("crc32c") or str(info.get("generation")) != file.version:
            raise NoChecksum("GCS gives none for this generation")
        if not (found := google_checksum(file, f"crc32c={info['crc32c']}")):
            raise NoChecksum("the store's CRC-32C is malformed")
        return found

    def translate(self, name: str, error: Exception) -> Exception:
        # gcsfs turns every failure to refresh a token into a 401.
        reason = error if isinstance(error, GoogleAuthError) else error.__cause__
        if not isinstance(reason, GoogleAuthError):
            return super().translate(name, error)
        cause = self.scrub(f"the token could not be refreshed: {reason.args[0]}")
        # The metadata server's outages come as a RefreshError, caused by a TransportError.
        is_outage = any(isinstance(e, TransportError) for e in (reason, reason.__cause__))
        return Transient(cause) if reason.retryable or is_outage else denied(name, cause)


class TokenStore(SignedStore):
    def request(self, path: str, *, ranged: bool) -> Request:
        if not path.partition("/")[2]:
            raise not_found(self.name(path))
        headers: dict[str, str] = {}
        with self.sdk.translating(path):
            self.sdk.fs.credentials.apply(headers)
            return Request(self.sdk.fs.url(path), headers)

    @property
    def _credentials(self) -> Any:
        return self.sdk.fs.credentials.credentials

    def is_stale(self, refusal: Refusal) -> bool:
        return refusal.status == 401 and self._credentials is not None

    def renew(self) -> None:
        # The old token stays if this fails: the user's own gcsfs may share these credentials.
        with self.sdk.translating(self.sdk.uri), self.sdk.fs.credentials.lock:
            self._credentials.refresh(TokenRequest())

    def failure(self, path: str, refusal: Refusal) -> Exception:
        return refusal.error(self.name(path), self.explanation(refusal))

    def explanation(self, refusal: Refusal) -> str:
        try:
            message = str(json.loads(refusal.text)["error"]["message"])
        except (ValueError, KeyError, TypeError):  # a download's errors are bare text
            message = "" if refusal.text.lstrip().startswith("<") else refusal.text
        if token := getattr(self._credentials, "token", None):
            message = message.replace(token, "***")
        return self.sdk.scrub(message)

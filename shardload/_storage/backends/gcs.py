"""Google Cloud Storage: gcsfs holds the token, and our transport reads with it.

A bearer token, not a signed URL: signing needs a private key, which most credentials lack.
"""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import gcsfs
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request as TokenRequest

from shardload._base.config import MIB, Config
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.signed import SignedStore
from shardload._storage.backends.web import Request, google_checksum
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Transport
from shardload._storage.secrets import unsigned
from shardload._storage.store import NoChecksum, Store, Transient, denied, no_bucket, not_found
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

_LARGEST_PAGE = 16 * MIB  # of 1,000 objects, from a store that sends all their fields


def connect(uri: str, options: Mapping[str, Any], config: Config) -> Store:
    sdk = _GcsfsStore(gcsfs.GCSFileSystem(**options), uri, options)
    if config.transport == "fsspec" or sdk.fs.requester_pays or options.get("session_kwargs"):
        return sdk
    return TokenStore(sdk, Transport(), config.timeout_s)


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


class _Page(NamedTuple):
    names: list[str]
    next_token: str


def _parse_page(text: str, prefix: str) -> _Page:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        page = json.loads(text)
        names = [*(item["name"] for item in page.get("items", ())), *page.get("prefixes", ())]
        if all(name.startswith(prefix) for name in names):
            return _Page(names, str(page.get("nextPageToken") or ""))
    raise Transient("the listing is cut or garbled")


class TokenStore(SignedStore):
    """It lists by itself too: gcsfs retries for half a minute, and draws on the global `random`."""

    def __init__(self, sdk: FilesystemStore, transport: Transport, timeout_s: float) -> None:
        super().__init__(sdk, transport)
        self._timeout_s = timeout_s

    def names_in(self, folder: str) -> list[str]:
        if not (names := self._list(folder, delimiter="/")):
            raise not_found(self.name(folder))
        return list(filter(None, names))  # not the empty object that a console makes for a folder

    def files_under(self, folder: str) -> list[str]:
        return self._list(folder)

    def require_bucket(self, path: str) -> None:
        try:
            self._list(path, delimiter="/")
        except FileNotFoundError:
            raise no_bucket(self.name(path)) from None

    def _list(self, folder: str, **query: str) -> list[str]:
        bucket, _, key = folder.partition("/")
        prefix = key and f"{key}/"
        names: list[str] = []
        query |= {"prefix": prefix, "fields": "items/name,prefixes,nextPageToken"}
        while True:
            url = f"{self.sdk.fs.base}b/{quote(bucket)}/o?{urlencode(query, quote_via=quote)}"
            page = self.ask(folder, partial(self._page, folder, prefix, url))
            if isinstance(page, Refusal):
                raise self.failure(folder, page)
            names += page.names
            if not page.next_token:
                return [name.removeprefix(prefix) for name in dict.fromkeys(names)]
            query["pageToken"] = page.next_token

    def _page(self, folder: str, prefix: str, url: str, transport: Transport) -> _Page | Refusal:
        headers: dict[str, str] = {}
        with self.sdk.translating(folder):
            self.sdk.fs.credentials.apply(headers)
        with closing(transport.request("GET", url, headers, self._timeout_s)) as reply:
            text = reply.text(_LARGEST_PAGE)
        if reply.status != 200:
            return Refusal.of(reply.status, reply.headers.items(), text)
        return _parse_page(text, prefix)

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

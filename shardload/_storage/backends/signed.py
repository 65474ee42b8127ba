"""Stores where fsspec holds the credentials and lists folders, and we make the requests."""

import posixpath
from collections.abc import Callable
from typing import TypeVar

from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.web import WebStore
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Transport
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

T = TypeVar("T")


class SignedStore(WebStore):
    # The SDKs replace a credential 45 s or more before its end, if they are asked by then.
    request_lifetime_s = 30.0

    def __init__(self, sdk: FilesystemStore, transport: Transport) -> None:
        super().__init__(transport)
        self.sdk = sdk

    def ask(self, path: str, send: Callable[[Transport], T | Refusal]) -> T | Refusal:
        """Any other request, which `send` signs anew. Regions and logins are kept as for reads."""
        for may_catch_up in (True, False):
            with self._lock:
                renewals = self._renewals
            answer = send(self._transport)
            if not isinstance(answer, Refusal):
                return answer
            if not self._relocated(answer, renewals, may_catch_up):
                break
        assert isinstance(answer, Refusal)
        if self.is_stale(answer):
            raise self._renew_or_fail(path, answer, renewals)
        return answer

    def name(self, path: str) -> str:
        return self.sdk.name(path)

    def address(self, path: str) -> str | None:
        return self.sdk.address(path)

    def selectors(self, file: File, patience_s: float) -> list[str]:
        return []

    def checksum(self, file: File) -> StoredChecksum:
        return self._checksums.get(file) or self.sdk.checksum(file)

    def names_in(self, folder: str) -> list[str] | None:
        return self.sdk.names_in(folder)

    def files_under(self, folder: str) -> list[str] | None:
        return self.sdk.files_under(folder)

    def require_bucket(self, path: str) -> None:
        self.sdk.require_bucket(path)

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return posixpath.split(path)

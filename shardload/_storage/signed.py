"""Stores where fsspec holds the credentials and lists folders, and we make the requests."""

import posixpath

from shardload._storage.filesystem import FilesystemStore
from shardload._storage.transport import Transport
from shardload._storage.web import WebStore


class SignedStore(WebStore):
    def __init__(self, sdk: FilesystemStore, transport: Transport) -> None:
        super().__init__(transport)
        self.sdk = sdk

    def name(self, path: str) -> str:
        return self.sdk.name(path)

    def names_in(self, folder: str) -> list[str] | None:
        return self.sdk.names_in(folder)

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return posixpath.split(path)

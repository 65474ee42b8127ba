"""The Hugging Face Hub: its client resolves a path, and our transport reads it."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import HfFileSystem, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers

from shardload._base.config import Config
from shardload._base.errors import ShardloadError
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.signed import SignedStore
from shardload._storage.backends.web import Request
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Reply, Transport
from shardload._storage.secrets import unsigned
from shardload._storage.store import NoChecksum, Store, not_found
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

_SHA_256 = re.compile(r"[0-9a-f]{64}")


def connect(uri: str, options: Mapping[str, Any], config: Config) -> Store:
    sdk = _HubClientStore(HfFileSystem(**options), uri, options)
    if config.transport == "fsspec" or uri.startswith("hf://buckets/"):
        return sdk
    return _HubStore(sdk, config.timeout_s)


def _sha_256(file: File, text: str | None) -> StoredChecksum:
    if not text or not _SHA_256.fullmatch(text):
        raise NoChecksum("the Hub keeps a SHA-256 only of files in its large-file storage")
    return StoredChecksum.whole("the Hub", "SHA-256", file.size, bytes.fromhex(text))


class _HubClientStore(FilesystemStore):
    def checksum(self, file: File) -> StoredChecksum:
        return _sha_256(file, getattr(self.described.get(file, {}).get("lfs"), "sha256", None))

    def address(self, path: str) -> str | None:
        return f"{unsigned(self.fs.endpoint)}/{path}"

    def touch_bucket(self, path: str) -> None:
        self.fs.resolve_path(path)  # its repository and revision

    def translate(self, name: str, error: Exception) -> Exception:
        if isinstance(error, OfflineModeIsEnabled):
            return ShardloadError(
                f"{name}: HF_HUB_OFFLINE is set. Unset it, or pass the path of a downloaded copy."
            )
        # A mirror may leave out the header by which the client tells what is absent.
        is_absent = isinstance(error, HfHubHTTPError) and error.response.status_code == 404
        if is_absent or isinstance(error, EntryNotFoundError):
            return not_found(name)
        return super().translate(name, error)


class _HubStore(SignedStore):
    # The Hub limits how often a file is resolved, so a signed URL serves until it is refused.
    request_lifetime_s = float("inf")

    def __init__(self, sdk: _HubClientStore, timeout_s: float) -> None:
        super().__init__(sdk, Transport())
        self._timeout_s = timeout_s
        self._resolved: dict[str, str | None] = {}  # each path's ETag on the Hub
        self._pinned: dict[File, str | None] = {}

    def request(self, path: str, *, ranged: bool) -> Request:
        fs = self.sdk.fs
        with self.sdk.translating(path):
            place = fs.resolve_path(path)
        if not place.path_in_repo:
            raise not_found(self.name(path))
        url = hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=place.revision,
            endpoint=fs.endpoint,
        )
        with self.sdk.translating(path):
            # With no Range, or the CDN's URL would be bound to it. With the client's own Accept,
            # the Hub describes a Xet file and does not redirect.
            found = get_hf_file_metadata(
                url, fs.token, self._timeout_s, headers={"Accept": "*/*"}, endpoint=fs.endpoint
            )
        self._resolved[path] = found.etag
        on_the_hub = urlsplit(found.location)[:2] == urlsplit(url)[:2]
        return Request(found.location, build_hf_headers(token=fs.token) if on_the_hub else {})

    def is_stale(self, refusal: Refusal) -> bool:
        # If the right to read is gone, resolving again says so.
        return refusal.status in (401, 403, 410)

    def note_checksum(self, file: File, reply: Reply, *, ranged: bool) -> None:
        self._pinned[file] = self._resolved[file.path]

    def checksum(self, file: File) -> StoredChecksum:
        return _sha_256(file, self._pinned.get(file))

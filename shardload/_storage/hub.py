"""The Hugging Face Hub: its filesystem resolves a path, and our transport reads it."""

from collections.abc import Mapping
from typing import Any

from huggingface_hub import HfFileSystem, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from shardload._base.config import Config
from shardload._storage.filesystem import FilesystemStore
from shardload._storage.signed import SignedStore
from shardload._storage.store import Store, not_found
from shardload._storage.transport import Transport
from shardload._storage.web import Request


def connect(uri: str, options: Mapping[str, Any], config: Config) -> Store:
    sdk = FilesystemStore(HfFileSystem(**options), uri, options)
    if config.transport == "fsspec" or uri.startswith("hf://buckets/"):
        return sdk
    return _HubStore(sdk, Transport())


class _HubStore(SignedStore):
    def request(self, path: str) -> Request:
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
        return Request(url, build_hf_headers(token=fs.token))

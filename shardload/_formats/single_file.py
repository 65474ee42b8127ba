"""The formats that are one file, told apart by their first bytes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardload._formats import diagnose
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.hugging_face import safetensors
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.paddle import lod_tensors
from shardload._formats.torch import torch_legacy, torch_zip


class _Format(NamedTuple):
    name: str
    matches: Callable[[bytes], bool]
    read: Callable[[ManifestBuilder, CachedFile], Any]
    prefetch: Callable[[ManifestBuilder, CachedFile], Any] | None = None


_FORMATS = (
    _Format("torch", torch_zip.matches, torch_zip.read, torch_zip.prefetch),
    _Format("torch-legacy", torch_legacy.matches, torch_legacy.read),
    _Format("safetensors", safetensors.matches, safetensors.read, safetensors.header_of),
    _Format("paddle", lod_tensors.matches, lod_tensors.read),
)


def _format_of(head: bytes) -> _Format | None:
    return next((known for known in _FORMATS if known.matches(head)), None)


def matches(head: bytes) -> bool:
    return _format_of(head) is not None


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    head = cached.head()
    if (found := _format_of(head)) is None:
        raise diagnose.what_it_is(cached.name, head)
    builder.format = found.name
    return found.read(builder, cached)


def prefetch(builder: ManifestBuilder, files: Iterable[CachedFile]) -> None:
    """Fetch many files' descriptions at once, so that `read` need not wait for each in turn."""

    def fetch(cached: CachedFile) -> None:
        if (found := _format_of(cached.head())) and found.prefetch:
            found.prefetch(builder, cached)

    if not builder.source.store.is_local:
        in_parallel(builder.source, fetch, list(dict.fromkeys(files)))

"""fsspec's chains, such as `zip://model.pt::s3://bucket/all.zip`, and the layers that they make."""

import logging
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

log = logging.getLogger("shardload")

_CACHES = {"blockcache", "cached", "filecache", "simplecache"}
# Where a wrapper keeps what it wraps: in fsspec, then in pyarrow.
_INNER = ("fs", "of", "sync_fs", "base_fs", "handler")


def without_caches(uri: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The same object, read from its store.

    A cache gives the store's size and version with bytes that may be an older version's, or half
    written by another rank. And it would answer a repeated read with the same damage.
    """
    links = uri.split("::")
    protocols = [link.partition("://")[0] for link in links]
    if not _is_chain(uri, protocols) or not (caches := _CACHES.intersection(protocols[:-1])):
        return uri, dict(options)
    log.warning("%s:: is passed over, and the store is read directly", ":: and ".join(caches))
    kept = [link for link in links if link.partition("://")[0] not in caches]
    # Options that are under no protocol's name are for the first link.
    is_first_kept = protocols[0] not in caches
    left = {
        k: v for k, v in options.items() if k not in caches and (is_first_kept or k in protocols)
    }
    first = left.pop(kept[0].partition("://")[0], {})
    return "::".join(kept), {**first, **left}


def joined(uri: str, name: str) -> str:
    """`name` inside the folder `uri`, with every link of a chain kept."""
    links = uri.split("::")
    protocols = [link.partition("://")[0] for link in links]
    if not _is_chain(uri, protocols):
        return posixpath.join(uri, name)
    at = next((at for at, protocol in enumerate(protocols) if protocol not in _CACHES), -1)
    links[at] = posixpath.join(links[at], name)
    return "::".join(links)


def _is_chain(uri: str, protocols: list[str]) -> bool:
    # In a URI with one "://" and no cache before it, "::" is part of a key or of an address.
    return protocols[0] in _CACHES or uri.count("://") > 1


def layers(fs: Any) -> Iterator[Any]:
    """`fs`, and all that it reads through."""
    while fs is not None:
        if isinstance(fs, fsspec.AbstractFileSystem) or hasattr(fs, "type_name"):
            yield fs
        if isinstance(fs, CachingFileSystem):  # it would answer for what it wraps
            fs = fs.fs
        else:
            fs = next((getattr(fs, name) for name in _INNER if hasattr(fs, name)), None)

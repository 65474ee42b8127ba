"""A pyarrow filesystem, as Ray Train's checkpoints carry one, turned into a URI and options.

Through pyarrow itself a read has no version to be pinned to, and takes a slower path, and a file
has only one writer.
"""

import importlib.util
import os
import posixpath
from typing import Any, NamedTuple
from urllib.parse import quote

from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem


class Native(NamedTuple):
    uri: str
    options: dict[str, Any]


def as_uri(filesystem: Any, path: str) -> Native | None:
    """None where only pyarrow can reach the store, or log in to it."""
    kind = filesystem.type_name
    if kind == "local":
        return Native(os.path.abspath(path), {})
    if kind == "subtree":
        return as_uri(filesystem.base_fs, posixpath.join(filesystem.base_path, path.lstrip("/")))
    if kind in ("s3", "gcs"):
        # Pickling is the only way in which pyarrow gives its settings back.
        [settings] = filesystem.__reduce__()[1]
        return _s3(settings, path) if kind == "s3" else _gcs(settings, path)
    return _fsspec(getattr(getattr(filesystem, "handler", None), "fs", None), path)


def _fsspec(fs: Any, path: str) -> Native | None:
    """Not for a subclass, which may store other bytes than it is given."""
    if type(fs) is LocalFileSystem:
        return Native(os.path.abspath(path), {})
    if type(fs) is DirFileSystem:
        return _fsspec(fs.fs, posixpath.join(fs.path, path.lstrip("/")))
    if type(fs).__module__.startswith(("s3fs.", "gcsfs.")) and not fs.storage_args:
        return Native(fs.unstrip_protocol(path), dict(fs.storage_options))
    return None


def _s3(settings: dict[str, Any], path: str) -> Native | None:
    if settings["role_arn"]:
        return None
    client = {"region_name": settings["region"], "verify": settings.get("tls_ca_file_path")}
    config: dict[str, Any] = {}
    if settings["force_virtual_addressing"]:
        config["s3"] = {"addressing_style": "virtual"}
    if (proxy := settings["proxy_options"])["host"]:
        login = f"{quote(proxy['username'], safe='')}:{quote(proxy['password'], safe='')}@"
        url = (
            f"{proxy['scheme']}://{login * bool(proxy['username'])}{proxy['host']}:{proxy['port']}"
        )
        config["proxies"] = {"http": url, "https": url}
    metadata = settings["default_metadata"] or {}
    options = {
        "anon": settings["anonymous"],
        "key": settings["access_key"],
        "secret": settings["secret_key"],
        "token": settings["session_token"],
        "endpoint_url": _endpoint(settings),
        "client_kwargs": _given(client),
        "config_kwargs": config,
        # A bucket's policy may refuse a write without it.
        "s3_additional_kwargs": _given({"ACL": metadata.get(b"ACL", b"").decode()}),
    }
    return Native(f"s3://{path}", _given(options))


def _gcs(settings: dict[str, Any], path: str) -> Native | None:
    if settings["access_token"] or settings["target_service_account"]:
        return None
    if importlib.util.find_spec("gcsfs") is None:
        return None
    options = {"token": settings["anonymous"] and "anon", "endpoint_url": _endpoint(settings)}
    return Native(f"gs://{path}", _given(options))


def _endpoint(settings: dict[str, Any]) -> str:
    host = settings["endpoint_override"]
    return f"{settings['scheme'] or 'https'}://{host}" if host and "://" not in host else host


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}

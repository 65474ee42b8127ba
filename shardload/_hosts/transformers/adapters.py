"""Where the base model of a PEFT adapter is."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from transformers.utils import is_peft_available

from shardload._base.errors import UnsafeCheckpointError, UnsupportedFormatError
from shardload._base.text import quoted
from shardload._hosts.transformers.folder import ADAPTER_CONFIG, CONFIG, ModelFolder
from shardload._storage import origin
from shardload._storage.location import Location
from shardload._storage.secrets import shown_uri

_BUCKETS = ("s3", "s3a", "gs", "gcs", "hf")
_SAFE_TO_FOLLOW = (*_BUCKETS, "file", "memory", "http", "https")


def base_of(adapter: ModelFolder) -> ModelFolder | Location | str:
    """Its own folder if that holds a model too. Otherwise a location, or an id on the Hub."""
    own, said_in = adapter.location, adapter.location.child(ADAPTER_CONFIG).name
    if not is_peft_available():
        raise ImportError(f"{own.name} holds a PEFT adapter. To load it: pip install peft")
    if adapter.has(CONFIG):
        return adapter
    settings = json.loads(Path(adapter.path, ADAPTER_CONFIG).read_bytes())
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise UnsupportedFormatError(
            f"{said_in} names no base model. Set base_model_name_or_path in it to that model's "
            "URI, folder or id on the Hub."
        )
    if "://" not in name and not (os.path.isabs(name) or os.path.exists(name)):
        return name
    # The name comes from the checkpoint, and other protocols would log in to a host of its choice.
    scheme = name.partition("://")[0] if "://" in name else "file"
    if scheme not in _SAFE_TO_FOLLOW and ("::" in name or not _is_same_store(own, name)):
        raise UnsafeCheckpointError(
            f"{said_in} puts its base model in another store, {quoted(shown_uri(name))}. Load that "
            "model, and then the adapter with model.load_adapter(str(shardload.snapshot(uri)))."
        )
    return located(name, own)


def located(uri: str, beside: Location) -> Location:
    """A further folder of the same call. It gets the store's options only if they are for it."""
    is_bucket = uri.partition("://")[0] in _BUCKETS
    is_meant = _is_same_store(beside, uri) or (beside.scheme == "file" and is_bucket)
    options = beside.options if is_meant else None
    return origin.followed(Location.of(uri, options), options)


def _is_same_store(location: Location, uri: str) -> bool:
    return uri.startswith(f"{location.scheme}://") and (
        location.scheme in _BUCKETS or urlsplit(uri).netloc == urlsplit(location.uri).netloc
    )

"""A model's folder as Transformers sees it: the real one, or a temporary copy of its configs.

In the copy, an empty file stands for each weights file, so that Transformers can choose among them.
Unlike a snapshot, it takes one round of requests, on one rank, and no right to list.
"""

import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from transformers import modeling_utils, utils

from shardload._base.config import Config
from shardload._base.errors import LimitError, damaged
from shardload._base.text import format_size
from shardload._distributed.channel import Channel
from shardload._formats import listing
from shardload._formats.cached_file import in_parallel
from shardload._formats.discovery import trainer_state
from shardload._formats.discovery.folder import INDEX
from shardload._read.settings_files import LARGEST, read_small
from shardload._snapshot.headers import holds_tensors
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._storage.store import not_found

CONFIG, ADAPTER_CONFIG = utils.CONFIG_NAME, utils.ADAPTER_CONFIG_NAME
CONFIGS = (CONFIG, utils.GENERATION_CONFIG_NAME, ADAPTER_CONFIG)
_WEIGHTS = (
    *(utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME),
    *(utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME),
)
_ADAPTER_WEIGHTS = (utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
_ALWAYS_A_FILE = (".safetensors", ".bin", ".pt", ".pth", ".json")
_MAIN_WEIGHTS = re.compile(r"(\w+_)?model[-._].*|consolidated.*|.*[0-9]-of-[0-9].*")
_CUSTOM_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
MOST_FURTHER_FILES = 100  # beyond that, the folder is not one model's


class ModelFolder:
    """Get one from `opened`. Every rank of the channel makes each call that may read."""

    def __init__(
        self, location: Location, file: str | None, path: str, config: Config, channel: Channel
    ) -> None:
        self.location, self.file, self.path = location, file, path
        self._config, self._channel = config, channel
        self._is_complete = self.is_original = path == location.uri

    def has(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.path, name))

    def location_of(self, path: str) -> Location:
        """What a path in this folder stands for."""
        name = os.path.relpath(path, self.path)
        return self.location if name == "." else self.location.child(name)

    def require_config(self) -> None:
        """Raises the store's own error, which may be about the credentials."""
        if self.has(CONFIG):
            return
        with Source(self.location, self._config) as source:
            try:
                source.stat(source.store.join(self.location.path, CONFIG), 1)
            except (FileNotFoundError, PermissionError) as error:
                hint = "If the model's config is elsewhere, pass it or its folder as config=."
                raise type(error)(f"{error} {hint}") from None

    def config_path(self, *, with_code: bool) -> str:
        """For a folder, or a file in it, that was named for its config."""
        if with_code:
            self.fetch_the_rest()
        if self.file in (None, CONFIG):
            self.require_config()
            return self.path
        assert self.file
        self.fetch([self.file])
        return os.path.join(self.path, self.file)

    def fetch(
        self, whole: Collection[str] = (), empty: Collection[str] = (), *, alone: bool = False
    ) -> None:
        """Of these files, those that exist."""
        if whole or empty:
            self._copy(lambda source: _read(source, whole, empty), alone=alone)

    def fetch_the_rest(self) -> None:
        """The other small files at the top, for a class whose own code may read them."""
        if self._is_complete:
            return
        self._is_complete = True
        # Beside a trainer's checkpoint, any other file of tensors is a part of it, or another one.
        is_model = not self.file and any(map(is_main_weights, os.listdir(self.path)))

        def read(source: Source) -> dict[str, bytes]:
            names = [
                name
                for name in names_in(source, "")
                if "/" not in name and not self.has(name) and not may_be_weights(name)
                if is_model or not holds_tensors(name)
            ]
            if len(names) > MOST_FURTHER_FILES:
                names = [name for name in names if name.endswith(".py")]
            return _read(source, [*names, *_CUSTOM_GENERATE], ())

        self._copy(read, alone=False)

    def _copy(self, read: Callable[[Source], dict[str, bytes]], *, alone: bool) -> None:
        def connect_and_read() -> dict[str, bytes]:
            with Source(self.location, self._config) as source:
                return read(source)

        if not self.is_original:
            channel = Channel() if alone else self._channel
            for name, data in channel.from_leader(connect_and_read).items():
                (path := Path(self.path, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)


@contextmanager
def opened(
    location: Location, config: Config, channel: Channel, variant: str | None = None
) -> Iterator[ModelFolder]:
    """`location` is the folder, or a file in it. Errors that leave the block name the real one."""
    location, file = split(location, config, channel)
    if location.scheme == "file" and _is_plain_utf8(location):
        yield ModelFolder(location, file, location.uri, config, channel)
        return
    with tempfile.TemporaryDirectory(prefix="shardload-") as scratch:
        # Transformers names the modules of a folder's own code after that folder.
        name = re.sub(r"\W", "_", posixpath.basename(location.name.rstrip("/")), flags=re.ASCII)
        os.mkdir(path := os.path.join(scratch, name[:100] or "model"))
        folder = ModelFolder(location, file, path, config, channel)
        weights = [] if file else [modeling_utils._add_variant(name, variant) for name in _WEIGHTS]
        if any("/" in name for name in weights):
            raise ValueError(f"variant must be a part of a file's name, not {variant!r}")
        folder.fetch(CONFIGS, weights)
        if folder.has(ADAPTER_CONFIG):
            folder.fetch(empty=_ADAPTER_WEIGHTS)
        try:
            yield folder
        except (OSError, ValueError) as error:
            if any(isinstance(said, str) and path in said for said in error.args):
                error.args = tuple(str(said).replace(path, location.name) for said in error.args)
            raise


def split(location: Location, config: Config, channel: Channel) -> tuple[Location, str | None]:
    """The folder, and the file in it if `location` names one. A checkpoint may be a folder too."""
    if location.handle is not None:
        raise ValueError("from_pretrained needs a model's folder, not an open file")

    def holds_config() -> bool:
        with Source(location, config) as source:
            return bool(_read(source, (), [CONFIG]))

    if location.scheme == "file" and os.path.exists(location.uri):
        is_file = not os.path.isfile(location.child(CONFIG).uri)
        is_file &= os.path.isfile(location.uri) or location.uri.endswith(listing.SUFFIXES)
    elif location.uri.endswith(_ALWAYS_A_FILE):
        is_file = True
    else:
        is_file = location.uri.endswith(listing.SUFFIXES) and not channel.from_leader(holds_config)
    folder, name = posixpath.split(location.uri) if is_file else (location.uri, None)
    if location.scheme == "file" and not os.path.isdir(folder):
        raise not_found(location.name)  # Transformers would take it for an id on the Hub
    return replace(location, uri=folder), None if name in _ADAPTER_WEIGHTS else name


def names_in(source: Source, below: str) -> list[str]:
    """Relative paths, of subfolders with a final "/". Nothing where the store cannot list."""
    path = source.location.path
    try:
        names = source.names_in(source.store.join(path, below[:-1]) if below else path) or []
    except (FileNotFoundError, PermissionError):
        return []
    return [below + name for name in names if name[:1] not in "./" and name.isprintable()]


def is_main_weights(name: str) -> bool:
    name = posixpath.basename(name)
    return bool(INDEX.fullmatch(name) or (holds_tensors(name) and _MAIN_WEIGHTS.fullmatch(name)))


def may_be_weights(name: str) -> bool:
    """Not so of other files of tensors, such as a model's voices."""
    is_trainers = holds_tensors(name) and trainer_state.is_named(posixpath.basename(name))
    return is_main_weights(name) or is_trainers


def _is_plain_utf8(folder: Location) -> bool:
    """Transformers cannot read a config that has a byte order mark, as Windows may write."""
    for name in CONFIGS:
        if (path := Path(folder.uri, name)).is_file():
            with path.open("rb") as file:
                data = file.read(LARGEST + 1)
            if _plain_json(folder.child(name).name, data) != data:
                return False
    return True


def _read(source: Source, whole: Collection[str], empty: Collection[str]) -> dict[str, bytes]:
    def read(name: str) -> bytes | None:
        path = source.store.join(source.location.path, name)
        try:
            if name not in whole:
                source.stat(path, 1)
                return b""
            data = read_small(source, path)
        except (FileNotFoundError, PermissionError):  # without the right to list, S3 says 403
            return None
        return _plain_json(source.store.name(path), data) if name in CONFIGS else data or b""

    names = [*whole, *empty]
    found = zip(names, in_parallel(source, read, names), strict=True)
    return {name: data for name, data in found if data is not None}


def _plain_json(name: str, data: bytes | None) -> bytes:
    if data is None or len(data) > LARGEST:
        raise LimitError(
            f"{name} has more than the {format_size(LARGEST)} that a config may have. "
            "Check that it is the right file."
        )
    try:
        parsed = {**json.loads(data)}
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(name, f"it is not a JSON object ({error})") from None
    return data if json.detect_encoding(data) == "utf-8" else json.dumps(parsed).encode()

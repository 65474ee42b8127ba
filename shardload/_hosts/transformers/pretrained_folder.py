"""A Transformers model's folder: its small files, and which of its files has the weights."""

import json
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

from shardload._base.config import MIB, Config
from shardload._base.errors import LimitError, UnsupportedFormatError, damaged
from shardload._base.text import format_size, listed
from shardload._formats import shard_files
from shardload._formats.cached_file import in_parallel
from shardload._read.restarts import read_confirmed
from shardload._storage.location import Location
from shardload._storage.source import Source

CONFIG, GENERATION_CONFIG, _ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".json")
# A config with 22,000 labels takes 2 MiB.
_LARGEST_SMALL_FILE = 64 * MIB
_USUAL_SMALL_FILE = 16 << 10


@dataclass(frozen=True)
class PretrainedFiles:
    small_files: dict[str, bytes]
    weights: str | None  # the first of the names asked for that exists

    def copy_to(self, folder: Path) -> None:
        for name, data in self.small_files.items():
            (folder / name).write_bytes(data)


def split(location: Location, subfolder: str) -> tuple[Location, str | None]:
    """The folder, and the weights' file in it if `location` names that."""
    if location.handle is not None:
        raise ValueError("from_pretrained needs a model's folder, not an open file")
    if location.uri.endswith(_WEIGHT_ENDINGS) and not subfolder:
        folder, name = posixpath.split(location.uri)
        return replace(location, uri=folder), name
    return location.child(subfolder) if subfolder else location, None


def weight_names(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """In the order in which Transformers looks for them."""
    stems = [("model", "safetensors"), ("model.safetensors.index", "json")]
    stems *= use_safetensors is not False
    stems += [("pytorch_model", "bin"), ("pytorch_model.bin.index", "json")] * (not use_safetensors)
    return [".".join(filter(None, (stem, variant, ending))) for stem, ending in stems]


def named_by_config(folder: Location, name: object) -> Location:
    """The config comes from the checkpoint, so it may not point elsewhere."""
    return folder.child(shard_files.relative_path(folder.child(CONFIG).name, name))


def read(
    folder: Location, config: Config, weights: list[str], *, needs_config: bool, with_code: bool
) -> PretrainedFiles:
    with Source(folder, config) as source:
        small = [CONFIG, GENERATION_CONFIG]
        if with_code:
            listing = source.names_in(folder.path) or ()
            small += (name for name in listing if name.endswith(".py") and "/" not in name)

        def fetch(name: str) -> bytes | None:
            path = source.store.join(folder.path, name)
            try:
                return _small_file(source, path) if name in small else source.stat(path, 1)[1]
            except (FileNotFoundError, PermissionError):  # without the right to list, S3 says 403
                return None

        names = [*small, _ADAPTER, *weights]
        found = dict(zip(names, in_parallel(source, fetch, names), strict=True))
        if found[_ADAPTER] is not None:
            raise UnsupportedFormatError(
                f"{folder.name} holds a PEFT adapter. Load its base model, wrap that with PEFT, "
                "and fill peft.get_peft_model_state_dict(model) with shardload.load_into."
            )
        if needs_config and found[CONFIG] is None:  # raises the store's own error
            found[CONFIG] = _small_file(source, source.store.join(folder.path, CONFIG))
    return PretrainedFiles(
        {name: data for name in small if (data := found[name]) is not None},
        next((name for name in weights if found[name] is not None), None),
    )


def no_weights(folder: Location, names: list[str]) -> FileNotFoundError:
    return FileNotFoundError(
        f"{folder.name} has none of {listed(names)} that can be read. Check variant= and "
        "subfolder=, or name the weights' file in the URI."
    )


def _small_file(source: Source, path: str) -> bytes:
    file, head = source.stat(path, _USUAL_SMALL_FILE, for_checksum=True)
    if file.size > _LARGEST_SMALL_FILE:
        raise LimitError(
            f"{file.name} has {format_size(file.size)}, and no config or source file may have "
            f"more than {format_size(_LARGEST_SMALL_FILE)}. Check that it is the right file."
        )
    data = read_confirmed(source, file, head)
    if not path.endswith(".json"):
        return data
    try:  # here, so that an error names the real file and not the copy
        return json.dumps({**json.loads(data)}).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(file.name, f"it is not a JSON object ({error})") from None

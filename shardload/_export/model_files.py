"""The small files beside a checkpoint that make it a model: its configs and its tokenizer."""

import json
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from shardload._base.errors import ShardloadError
from shardload._planning.dequantization import without_quantization
from shardload._read.settings_files import read_small
from shardload._storage.source import Source
from shardload._types.manifest import Manifest

CONFIG = "config.json"
_OF_QUANTIZERS = ("quantize_config.json", "hf_quant_config.json")
NAMES = (
    *(CONFIG, "generation_config.json", *_OF_QUANTIZERS),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_GLOBS = (*NAMES, "*.tiktoken", "tokenizer.model.v?")


class ModelFiles(NamedTuple):
    found: dict[str, bytes]
    left: list[str] | None  # what else is there. None if a folder cannot be listed.


def beside(source: Source, manifest: Manifest) -> ModelFiles:
    """From the folder that was named, the weights' own, and verl's `huggingface/`."""
    if source.location.handle is not None:
        return ModelFiles({}, [])
    store, named = source.store, source.location.path
    own = {file.path for file in manifest.files}
    of_weights = store.split(manifest.files[0].path)[0]
    folders = dict.fromkeys([named, of_weights, store.join(of_weights, "huggingface")])
    found: dict[str, bytes] = {}
    left, is_listed = [], True
    for folder in (folder for folder in folders if folder not in own):
        config = _read(source, store.join(folder, CONFIG))
        try:
            names = source.names_in(folder)
        except FileNotFoundError:
            continue
        except (PermissionError, ShardloadError):
            names = None
        if names is None:
            is_listed &= config is None and folder != named
            names = list(NAMES) if config else []
            own.update(store.join(folder, name) for name in names)  # they may not exist
        has_code = config is not None and b'"auto_map"' in config
        globs = (*_GLOBS, "*.py") if has_code else _GLOBS
        for name in sorted(names):
            path, data = store.join(folder, name.removesuffix("/")), None
            if name not in found and any(fnmatchcase(name, glob) for glob in globs):
                data = config if name == CONFIG else _read(source, path)
            if data is not None:
                found[name] = data
            # Around a lone file, the rest of the folder is not the model's.
            elif (config or folder == named) and path not in own and path not in folders:
                left.append(name)
    return ModelFiles(found, list(dict.fromkeys(left)) if is_listed else None)


def dequantized(files: ModelFiles) -> ModelFiles:
    """Without all that would make a loader look for codes."""
    found = {name: data for name, data in files.found.items() if name not in _OF_QUANTIZERS}
    with suppress(KeyError, ValueError, AttributeError):  # there is none that a loader could read
        if (plain := without_quantization(saved := json.loads(found[CONFIG]))) != saved:
            found[CONFIG] = f"{json.dumps(plain, indent=2)}\n".encode()
    dropped = [name for name in files.found if name not in found]
    return ModelFiles(found, None if files.left is None else files.left + dropped)


def _read(source: Source, path: str) -> bytes | None:
    with suppress(FileNotFoundError, PermissionError):
        return read_small(source, path) or None
    return None

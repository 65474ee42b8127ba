"""The names of the tensors in a `.pdiparams`, from the model file beside it."""

import posixpath

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._formats import json_text
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.paddle import protobuf
from shardload._formats.pickles.tensors import parsing

_DENSE_TENSOR = 7  # `feed` and `fetch` are persistable too, but have other types


def read(builder: ManifestBuilder, params: CachedFile, count: int) -> list[str]:
    """The names in record order, which is their plain string order."""
    stem = posixpath.splitext(builder.source.store.split(params.file.path)[1])[0]
    for suffix, parse in ((".json", _from_json), (".pdmodel", _from_protobuf)):
        try:
            model = builder.open(builder.beside(params, stem + suffix))
        except FileNotFoundError:
            continue
        builder.allow_bytes(model.name, "the model", model.size, "max_directory_bytes")
        data = model.read(0, model.size)
        with parsing(model.name, "its Paddle program"):
            names = sorted(set(parse(model.name, data)))
        if len(names) != count:
            raise damaged(params.name, f"it has {count} tensors, but {model.name} has {len(names)}")
        return names
    raise UnsupportedFormatError(
        f"{params.name} holds {count} Paddle tensors, but not their names. "
        "Put the model's .json or .pdmodel file beside it, with the same stem."
    )


def _from_json(name: str, text: bytes) -> list[str]:
    program = json_text.parse_object(name, "it", text)["program"]
    ops = program["regions"][0]["blocks"][0]["ops"]
    return [str.__str__(op["A"][3]) for op in ops if op["#"] == "p"]


def _from_protobuf(name: str, message: bytes) -> list[str]:
    return [
        variable[1][0].decode()
        for block in protobuf.messages(protobuf.fields(message), 1)
        for variable in protobuf.messages(block, 3)
        if variable[3] == [1] and protobuf.messages(variable, 2)[0][1] == [_DENSE_TENSOR]
    ]

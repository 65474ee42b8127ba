"""A small checkpoint in each format."""

import json
import struct
import warnings
import zipfile

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

from tests.support import rank_samples
from tests.support.cases import rezip, save

PADDLE_CODES = {torch.float32: 5, torch.int64: 3, torch.float16: 4, torch.bool: 0, torch.int8: 21}


def weights():
    seeded = torch.Generator().manual_seed(0)
    return {
        "a.bias": torch.randn(7, generator=seeded).half(),
        "a.weight": torch.randn(7, 9, generator=seeded),
        "b.count": torch.arange(5),
        "b.weight": torch.randn(300, 3, generator=seeded),
    }


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def paddle_tensor(tensor, lod=(), *, year=2025, version=0, code=None):
    descriptor = b"\x08" + varint(PADDLE_CODES[tensor.dtype] if code is None else code)
    descriptor += b"".join(b"\x10" + varint(size) for size in tensor.shape)
    body = struct.pack("<Ii", version, len(descriptor)) + descriptor + tensor.numpy().tobytes()
    levels = struct.pack("<Q", len(lod))
    levels += b"".join(struct.pack(f"<Q{len(level)}Q", 8 * len(level), *level) for level in lod)
    return body + levels if year == 2017 else struct.pack("<I", version) + levels + body


def paddle_program(names):
    """A `.pdmodel`: one block, with a `feed` variable and a persistable tensor for each name."""

    def field(number, payload):
        return varint(number << 3 | 2) + varint(len(payload)) + payload

    def variable(name, kind):
        return field(3, field(1, name.encode()) + field(2, b"\x08" + varint(kind)) + b"\x18\x01")

    return field(1, b"".join([variable("feed", 9), *(variable(n, 7) for n in reversed(names))]))


def write_shards(folder, state, suffix):
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    write = safetensors.torch.save_file if suffix == "safetensors" else torch.save
    shard_of = {name: f"{stem}-0000{at % 2 + 1}-of-00002.{suffix}" for at, name in enumerate(state)}
    for shard in set(shard_of.values()):
        write({name: state[name] for name in state if shard_of[name] == shard}, folder / shard)
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}, indent=2))
    return index


def _single(name, encode):
    def write(folder, state):
        (folder / name).write_bytes(encode(state))
        return folder / name

    return write


def dcp_writer(writer=dcp.FileSystemWriter, use_collectives=True, **options):
    def write(folder, state):
        storage = writer(str(folder), **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save(state, storage_writer=storage, no_dist=True, use_collectives=use_collectives)
        return folder

    return write


def _paddle(folder, state):
    ops = [{"#": "p", "A": [0, 1, 1, name]} for name in reversed(state)]
    program = {"program": {"regions": [{"blocks": [{"ops": [*ops, {"#": "1.data"}]}]}]}}
    (folder / "model.json").write_text(json.dumps(program))
    params = b"".join(paddle_tensor(state[name]) for name in sorted(state))
    (folder / "model.pdiparams").write_bytes(params)
    return folder / "model.pdiparams"


# Each writes a flat state dict into a folder, and returns the path to load.
FORMATS = {
    "torch": _single("model.pt", save),
    "deflated": _single("model.pt", lambda s: rezip(save(s), method=zipfile.ZIP_DEFLATED)),
    "legacy": _single("model.pt", lambda state: save(state, legacy=True)),
    "safetensors": _single("model.safetensors", safetensors.torch.save),
    "safetensors-shards": lambda folder, state: write_shards(folder, state, "safetensors").parent,
    "torch-shards": lambda folder, state: write_shards(folder, state, "bin"),
    "dcp": dcp_writer(),
    "dcp-no-collectives": dcp_writer(use_collectives=False),
    "dcp-safetensors": dcp_writer(serialization_format=SerializationFormat.SAFETENSORS),
    "dcp-hf": dcp_writer(dcp.HuggingFaceStorageWriter, save_distributed=True),
    "ranks": rank_samples.write_dtensors,
    "zero2": lambda folder, state: rank_samples.write_zero(folder, state, 2),
    "zero3": lambda folder, state: rank_samples.write_zero(folder, state, 3),
    "paddle": _paddle,
}
WITH_CHECKSUMS = {"torch", "deflated", "torch-shards", "dcp", "dcp-no-collectives"}
WITH_CHECKSUMS |= {"ranks", "zero2", "zero3"}
# No name in these folders can be guessed, so plain HTTP cannot open them.
NEED_A_LISTING = {"dcp-hf", "ranks"}


def write(kind, folder, state=None):
    folder.mkdir(parents=True, exist_ok=True)
    return FORMATS[kind](folder, weights() if state is None else state)


def by_name(state):
    return dict(sorted(state.items()))

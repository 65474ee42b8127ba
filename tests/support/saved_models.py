"""Folders that `save_pretrained` wrote, held against Transformers' own."""

import copy
import json

import torch
from safetensors.torch import load_file

from shardload.transformers import save_pretrained
from tests.support import model_types
from tests.support.compare import assert_same
from tests.support.saved_layouts import by_rows
from tests.support.simulated import run_ranks


def contents_of(folder):
    """Tensors by name, and any other file's bytes."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): dict(sorted(load_file(path).items()))
        if path.suffix == ".safetensors"
        else path.read_bytes()
        for path in files
    }


def assert_same_folder(ours, theirs):
    ours, theirs = contents_of(ours), contents_of(theirs)
    assert list(ours) == list(theirs)
    for files in ours, theirs:
        for name in [name for name in files if name.endswith("adapter_config.json")]:
            files[name] = config = json.loads(files[name])
            if isinstance(targets := config.get("target_modules"), list):
                targets.sort()  # PEFT lists a set, in any order
    assert_same(ours, theirs, layout=False)


def sharded(model, size, rank, seed=0):
    """A copy whose parameters are one rank's DTensors, cut along one dimension or another."""
    shards = {}
    for index, parameter in enumerate(model.parameters()):
        if parameter.dim():
            shard = by_rows(parameter.detach(), size, rank, seed * (index + 1) % parameter.dim())
            shard.device_mesh._thread_id = rank  # or torch's caches give it another rank's mesh
            shards[id(parameter)] = torch.nn.Parameter(shard, requires_grad=False)
    return copy.deepcopy(model, shards)


def save_from_threads(model, size, seed=0, **arguments):
    models = [sharded(model, size, rank, seed) for rank in range(size)]
    return run_ranks(size, lambda g: save_pretrained(models[g.rank()], group=g, **arguments))


def compare(model_type, seed, folder):
    """Plain, and from three ranks."""
    limit = {"max_shard_size": "50GB" if seed % 4 == 3 else "100KB"}
    try:
        _, model = model_types.built(model_type, seed)
        copy.deepcopy(model).save_pretrained(folder / "theirs", **limit)
    except Exception as error:
        raise model_types.Unusable(f"{type(error).__name__}: {error}"[:80]) from error
    save_pretrained(copy.deepcopy(model), folder / "plain", **limit)
    assert_same_folder(folder / "plain", folder / "theirs")
    save_from_threads(model, 3, seed, uri=folder / "sharded", **limit)
    assert_same_folder(folder / "sharded", folder / "theirs")

"""Finds the checkpoint in a folder."""

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder

# In order of preference, as in transformers.
_WELL_KNOWN = (
    ".metadata",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pdiparams", ".pdtensor")


def open_checkpoint_in(builder: ManifestBuilder, folder: str) -> CachedFile | None:
    """None if there is no such folder."""
    store = builder.source.store
    try:
        names = builder.source.names_in(folder)
    except (FileNotFoundError, PermissionError):  # reading need not include the right to list
        return None
    if names is not None:
        return builder.open(store.join(folder, _choose(store.name(folder), sorted(names))))
    if not store.split(folder)[1].endswith((*_SUFFIXES, ".json")):
        for name in _WELL_KNOWN:
            try:
                return builder.open(store.join(folder, name))
            except (FileNotFoundError, PermissionError):
                continue
    return None


def _choose(folder: str, names: list[str]) -> str:
    for name in _WELL_KNOWN:
        if name in names:
            return name
    visible = [name for name in names if not name.startswith(".")]
    candidates = (
        [name for name in visible if name.endswith(".index.json")]
        or [name for name in visible if name.endswith(_SUFFIXES)]
    )  # fmt: skip
    if len(candidates) == 1 and "-of-" not in candidates[0]:
        return candidates[0]
    if any(name.endswith(".distcp") for name in names):
        problem = "Distributed Checkpoint shards but no .metadata, so the save did not finish"
        advice = "Use an earlier checkpoint"
    elif any("-of-" in name for name in candidates):
        problem, advice = f"shards ({listed(candidates)}) but no index", "Copy the whole folder"
    elif candidates:
        problem = f"several checkpoints: {listed(candidates)}"
        advice = "Name one in the URI or, for a Ray Train checkpoint, with filename="
    else:
        problem = f"no checkpoint; it holds {listed(names) or 'no files'}"
        advice = "Pass the path of the checkpoint itself"
    raise UnsupportedFormatError(f"{folder} is a folder with {problem}. {advice}.")

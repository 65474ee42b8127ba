"""What a folder holds, as far as its store will say."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardload._formats.manifest_builder import ManifestBuilder

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pdiparams", ".pdtensor")
METADATA = ".metadata"
# In order of preference, as in transformers.
WELL_KNOWN = (
    METADATA,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
LATEST = "latest"
_PROBED = (
    *WELL_KNOWN,
    "adapter_model.safetensors",
    "__0.metadata",
    LATEST,
    "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "zero_pp_rank_0_mp_rank_00_optim_states.pt",
)


@dataclass(frozen=True)
class Listing:
    path: str
    name: str  # the path as it may be shown
    files: list[str]
    folders: list[str]
    # False where the folder cannot be listed. `files` then has one well-known name at most.
    is_complete: bool

    @classmethod
    def of_names(cls, path: str, name: str, names: Iterable[str]) -> "Listing":
        """Among `names`, those of subfolders end in "/"."""
        names = sorted(names, key=in_natural_order)
        files = [each for each in names if not each.endswith("/")]
        return cls(path, name, files, [each[:-1] for each in names if each.endswith("/")], True)


def of(builder: ManifestBuilder, path: str) -> Listing | None:
    """None if there is no such folder."""
    store = builder.source.store
    try:
        names = builder.source.names_in(path)
    except FileNotFoundError:
        return None
    except PermissionError:  # reading need not include the right to list
        names = None
    if names is not None:
        return Listing.of_names(path, store.name(path), names)
    if not looks_like_a_file(store.split(path)[1]):
        for name in _PROBED:
            if builder.exists(store.join(path, name)):
                return Listing(path, store.name(path), [name], [], False)
    return None


def looks_like_a_file(name: str) -> bool:
    return name.endswith((*SUFFIXES, ".json"))


def in_natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts "checkpoint-500" before "checkpoint-1000"."""
    return [(text, int(n or -1)) for text, n in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]

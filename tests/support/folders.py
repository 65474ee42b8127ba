"""A model's folder with files of every kind, and what a folder holds."""

from pathlib import Path

import safetensors.torch
import torch


def write_model(folder, seed=0):
    """Returns the tensors of its model.safetensors."""
    generator = torch.Generator().manual_seed(seed)
    weights = {name: torch.randn(256, 256, generator=generator) for name in ("a", "b")}
    for subfolder in ("2_Dense", "deep/er"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    safetensors.torch.save_file({"w": torch.ones(3)}, folder / "2_Dense/model.safetensors")
    torch.save({"voice": weights["a"][:64].clone(), "none": torch.ones(0)}, folder / "spk_dict.pt")
    (folder / "config.json").write_text('{"model_type": "toy"}')
    (folder / "deep/er/a b+é.txt").write_text("text")
    (folder / ".empty").touch()
    return weights


def contents_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def copies_in(config):
    """All that the cache holds of any snapshot, finished or not."""
    return [path for path in Path(config.cache_dir).glob("v1/*/*") if path.name != "lock"]


def flip_once(bucket, name, offset, skip=0):
    """In the first answer that holds that byte, after `skip` of them."""
    seen = []

    def intercept(request):
        first, _, last = (request.headers["Range"] or "=0-0").partition("=")[2].partition("-")
        if request.path.endswith(name) and int(first) <= offset <= int(last) and int(last):
            seen.append(request)
            request.flip_at = offset if len(seen) == skip + 1 else None

    bucket.intercept = intercept
    return seen

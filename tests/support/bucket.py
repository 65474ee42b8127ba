"""The built-in store, with one bucket and ways to fill it."""

import os

import torch

from shardload._demo.store import BucketStore


class Bucket(BucketStore):
    def __init__(self, root, latency_s=0.0, bytes_per_s=0.0):
        self.folder = root / "bucket"
        self.folder.mkdir(parents=True, exist_ok=True)
        super().__init__(root, latency_s, bytes_per_s)

    def put(self, name, content):
        """Replace the object in one step, as a real store does."""
        path, draft = self.folder / name, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            draft.write_bytes(content)
        else:
            torch.save(content, draft)
        os.replace(draft, path)
        return path

    def at(self, name, scheme="s3"):
        """The keywords that load `name`."""
        if scheme == "file":
            return {"uri": str(self.folder / name)}
        base = f"{self.url}/bucket" if scheme == "http" else f"{scheme}://bucket"
        return {"uri": f"{base}/{name}", "storage_options": self.storage_options(scheme)}

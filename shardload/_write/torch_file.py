"""Any object as one `torch.save` file. The pickle is rank 0's, with the names that it lacks."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._formats.torch.zip_writer import Stored, layout_of
from shardload._model.layout import is_dtensor, is_strided
from shardload._types.file_layout import FileLayout, Key
from shardload._types.geometry import Box
from shardload._write import pickling, tree
from shardload._write.catalog import Catalog
from shardload._write.contents import Contents, Leaf
from shardload._write.memory import storage_bytes
from shardload._write.pickling import Call, Pickled, Pickler
from shardload._write.shares import Share, require_memory, share_of
from shardload._write.tree import Path

# They hold no tensor, and the same object turns up in the pickles of other leaves.
_SKIPPED = {str, int, float, bool, bytes, type, type(None), torch.dtype, torch.layout}
_NOTHING = ()
_STORAGES = torch.storage.TypedStorage, torch.UntypedStorage


class TorchFile(Contents):
    """A leaf's key is `(path,)`, and that of the nth record pickled within it `(path, n)`."""

    @gc_paused()
    def __init__(self, uri: str, obj: object, *, is_alone: bool) -> None:
        super().__init__({})
        self._uri, nodes = uri, tree.walk(obj)
        paths = defaultdict(list)
        for path, value, is_entered in nodes:
            if not (is_entered or type(value) in _SKIPPED or value is _NOTHING):
                paths[id(value)].append(path)
        self._pickled = _Finder(uri, paths, self.shares).pickled(obj)
        for first, *others in paths.values():  # pickle goes through an object only once
            count = 0
            while others and (share := self.shares.get((first, count))):
                self.shares.update({(path, count): share for path in others})
                count += 1
        entered = {id(value) for _, value, is_entered in nodes if is_entered}
        self._leaves: dict[Key, Leaf] = {
            (path,): tree.leaf_of(value, is_entered, entered)
            for path, value, is_entered in ([] if is_alone else nodes)
        }

    @property
    def pickle(self) -> bytes:
        """Of this rank's own object."""
        return self._pickled.data

    def leaves(self) -> dict[Key, Leaf]:
        return self._leaves

    def name_of(self, key: Any) -> str:
        return tree.name_of(key[0])

    def lay_out(self, catalog: Catalog, channel: Channel) -> list[FileLayout]:
        additions = []
        if any(rank for rank, _ in catalog.leaves.values()):
            additions = channel.gather(self._additions(catalog, channel.rank))
        if channel.rank:
            return channel.broadcast([])
        pickled = (
            Pickler().pickled(_joined(self._pickled, additions)) if additions else self._pickled
        )
        return channel.broadcast([layout_of(*pickled)])

    def _additions(self, catalog: Catalog, rank: int) -> Pickled | None:
        """What this rank is the lowest to have, in dicts that a lower rank has too."""
        by_parent = defaultdict(list)
        key: Any
        for key in self._leaves if rank else ():
            (path,) = key
            if catalog.leaves[key][0] == rank and catalog.leaves[path[:-1],][0] != rank:
                by_parent[path[:-1]].append(path[-1])
        if not by_parent:
            return None
        root, additions = pickling.unpickled(self._pickled), []
        for path, names in by_parent.items():
            parent = _find(root, path)
            items = [(name, _items(parent)[name]) for name in names]
            additions.append((path, items, _versions(parent)))
        data, storages = Pickler().pickled(additions)
        keys = defaultdict(list)
        for key, share in self.shares.items():
            keys[share].append(key)
        own = (self._own(catalog, rank, s, keys[self.shares[s.key]]) for s in storages)
        return Pickled(data, list(own))

    def _own(self, catalog: Catalog, rank: int, stored: Stored, keys: list[Key]) -> Stored:
        """Under a name that means this rank's values. Another rank may share its first name."""
        for key in keys:
            if catalog.records[key].lowest == rank or key not in catalog.differing:
                return stored._replace(key=key)
        raise MismatchError(
            f"{self._uri}: an object that only some ranks have refers to "
            f"{quoted(self.name_of(stored.key))}, which differs between ranks. Clone it."
        )


def _joined(own: Pickled, additions: list[Pickled | None]) -> Any:
    root = pickling.unpickled(own)
    for theirs in filter(None, additions):
        for path, items, versions in pickling.unpickled(theirs):
            parent = _find(root, path)
            for name, value in items:
                _items(parent).setdefault(name, value)
            for name, value in versions.items():
                _versions(parent).setdefault(name, value)
    return root


def _items(node: Any) -> Any:
    return node.items if type(node) is Call else node


def _find(node: Any, path: Path) -> Any:
    for key in path:
        node = _items(node)[key]
    return node


def _versions(node: Any) -> dict[Any, Any]:
    """What `state_dict()` notes of each module, and `load_state_dict` converts old weights by."""
    state = node.state if type(node) is Call else None
    return _items(state.get("_metadata", {})) if type(state) is dict else {}


class _Finder(Pickler):
    """Notes a share for each storage and DTensor, under the leaf that is being pickled."""

    def __init__(self, uri: str, paths: dict[int, list[Path]], shares: dict[Key, Share]) -> None:
        self._uri, self._unmet, self._shares = uri, dict(paths), shares
        self._path: Path = ()
        self._counts: Counter[Path] = Counter()
        self._first: dict[Hashable, tuple[Path, int]] = {}  # by what makes two tensors the same
        self._dtypes: dict[Key, torch.dtype] = {}
        super().__init__()

    def persistent_id(self, obj: Any) -> Any:
        if (kind := type(obj)) in _SKIPPED:
            return None
        if paths := self._unmet.pop(id(obj), None):
            self._path = paths[0]
        if issubclass(kind, _STORAGES):
            return super().persistent_id(self._stored(obj))
        return super().persistent_id(obj) if kind is Stored else None

    def _note(self, identity: Hashable, share: Share) -> tuple[Path, int]:
        """Returns the key that the same values were first noted under."""
        key = self._path, self._counts[self._path]
        self._counts[self._path] += 1
        first = self._first.setdefault(identity, key)
        self._shares[key] = self._shares.get(first, share)
        return first

    def _stored(self, obj: Any) -> Stored:
        storage, dtype = torch_internals.untyped_storage(obj), pickling.dtype_of(obj)
        nbytes, name = storage.nbytes(), quoted(tree.name_of(self._path))
        if nbytes and storage.device.type == "meta":
            raise MismatchError(f"{self._uri}: {name} is a fake tensor, so it has no values.")
        flat = storage_bytes(storage)
        share = Share((nbytes,), torch.uint8, [(Box.whole((nbytes,)), flat)] if nbytes else [])
        key = self._note(torch_internals.storage_identity(flat) if nbytes else object(), share)
        if self._dtypes.setdefault(key, dtype or torch.uint8) != (dtype or torch.uint8):
            raise MismatchError(
                f"{self._uri}: {name} views the memory of {quoted(tree.name_of(key[0]))} as "
                "another dtype, which torch's format cannot hold. Clone one of them."
            )
        return Stored(key, nbytes, dtype, torch.serialization.location_tag(storage))

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), torch.Tensor):
            return NotImplemented
        name = tree.name_of(self._path)
        if torch_internals.is_sharded_tensor(obj):
            raise MismatchError(
                f"{self._uri}: {quoted(name)} is a ShardedTensor. Give FSDP a device_mesh, so "
                "that its state_dict() has DTensors."
            )
        if not is_dtensor(obj):
            if is_strided(obj):
                require_memory(self._uri, name, obj)
            return NotImplemented
        share = share_of(self._uri, name, obj)
        places = [
            (box, torch_internals.storage_identity(b), b.storage_offset(), b.stride())
            for box, b in share.blocks
        ]
        identity = (share.shape, share.dtype, share.mesh, *places) if places else object()
        return pickling.whole_tensor(obj, self._note(identity, share))

"""A `torch.save` file for each rank, holding DTensors or ShardedTensors, as verl writes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import quoted
from shardload._formats.listing import Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import membership, merge, sharded_tensors
from shardload._formats.torch import torch_pickle
from shardload._types.tree import nodes_in

_NAME = re.compile(r"(?is)(.*rank[_-]?)([0-9]{1,7}|\*)((?![0-9]).*\.(?:pt|pth|bin|ckpt))")
_WORLD = re.compile(r"(?i)(?:world_?size[_-]?|[_-]of[_-])([0-9]{1,7})")


class Family(NamedTuple):
    """File names that differ only in the rank."""

    before: str
    after: str
    width: int = 1  # of a rank's number, with its leading zeros

    @property
    def pattern(self) -> str:
        return f"{self.before}*{self.after}"

    @property
    def world(self) -> int | None:
        """The number of ranks, if the names say it."""
        stated = _WORLD.search(self.pattern)
        return (int(stated[1]) or None) if stated else None

    def name_of(self, rank: int) -> str:
        return f"{self.before}{rank:0{self.width}}{self.after}"

    def rank_of(self, name: str) -> int | None:
        found = _NAME.fullmatch(name)
        if found and found[2] != "*" and (found[1], found[3]) == (self.before, self.after):
            return int(found[2])
        return None

    def names_in(self, builder: ManifestBuilder, folder: Listing) -> list[str]:
        """Every rank's file, in order."""
        present = {r: name for name in folder.files if (r := self.rank_of(name)) is not None}
        width = min(map(len, present.values()), default=0) - len(self.before + self.after)
        name_of = self._replace(width=max(1, width)).name_of
        world = self.world or max(present, default=0) + 1
        if not (self.world or folder.is_complete):
            while builder.exists(builder.inside(folder.path, name_of(world))):
                world += 1
        for rank, name in present.items():
            if rank >= world:
                shown = builder.source.store.name(builder.inside(folder.path, name))
                raise membership.foreign(shown, f"a world of {world} has no rank {rank}")
        return membership.require_ranks(builder, folder, world, name_of)

    def read(self, builder: ManifestBuilder, folder: Listing) -> Any:
        names = self.names_in(builder, folder)
        ranks = membership.read_each(builder, folder, names)
        if len(ranks) > 1 and not any(_holds_sharded(rank.root) for rank in ranks):
            raise UnsupportedFormatError(
                f"{folder.name}: the files {quoted(self.pattern)} hold no DTensor or "
                "ShardedTensor, so nothing says how their tensors fit together. Pass one of them."
            )
        width = len(names[0]) - len(self.before + self.after)
        next_file = None if self.world else self._replace(width=width).name_of(len(names))
        root = merge.merge(builder, folder.name, ranks, next_file)
        if _holds_sharded(root):
            raise UnsupportedFormatError(
                f"{ranks[0].name} has sharded tensors inside an object that is not a dict or a "
                "list. Save a state_dict()."
            )
        torch_pickle.admit_tree(builder, ranks[0].name, root)
        builder.format = "torch-ranks"
        return root


def _holds_sharded(root: Any) -> bool:
    return any(map(sharded_tensors.is_sharded_class, nodes_in(root)))


def family_of(name: str) -> Family | None:
    found = _NAME.fullmatch(name)
    return Family(found[1], found[3]) if found and found[2] != "*" else None


def family_for(pattern: str) -> Family | None:
    found = _NAME.fullmatch(pattern)
    return Family(found[1], found[3]) if found and found[2] == "*" else None


def families(names: Iterable[str]) -> list[Family]:
    """Those that have several files among `names`, or whose names promise several."""
    members: dict[Family, list[int]] = defaultdict(list)
    for name in names:
        if family := family_of(name):
            members[family].append(family.rank_of(name) or 0)
    return [family for family, ranks in members.items() if family.world or _are_ranks(ranks)]


def _are_ranks(numbers: list[int]) -> bool:
    """Not so for "lora_rank8.pt" and "lora_rank16.pt"."""
    return len(numbers) > 1 and (0 in numbers or max(numbers) - min(numbers) < len(numbers))

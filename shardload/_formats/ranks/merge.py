"""Joins the ranks' trees into one: pieces into tensors, and copies into one copy."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from shardload._base.errors import CorruptCheckpointError, past_limit
from shardload._base.text import listed, quoted
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import parsing
from shardload._formats.ranks import fingerprint, membership, sharded_tensors
from shardload._formats.ranks.membership import Saved
from shardload._formats.tiling import tiles
from shardload._types.geometry import Box
from shardload._types.manifest import Path
from shardload._types.recursion import Recursive, evaluate
from shardload._types.tree import Call, Dense, Piece, Tiled, dense_in, mapping_of

# Ranks never agree on these, and torch's own full state dict takes rank 0's.
_EACH_RANKS_OWN = re.compile(r"(?i)running_(mean|var)$|(^|[._])(rng|random_states?)($|[._])")
_PROGRESS = ("step", "global_step", "global_steps", "iteration", "epoch")

# One place in the tree, on each rank that has it.
_Copies = list[tuple[Saved, Any]]


def merge(
    builder: ManifestBuilder, folder: str, ranks: Sequence[Saved], next_file: str | None
) -> Any:
    """A `Tiled` in a rank's tree is its part of a tensor.

    `next_file` is the name that one more rank's file would have, where their number is not known.
    """
    merger = _Merger(builder, folder, ranks, next_file)
    is_checked = all(rank.is_checked for rank in ranks)
    with parsing(folder, "a rank's description of a tensor", is_checked=is_checked):
        root = evaluate(merger.merge([(rank, rank.root) for rank in ranks], ()))
    if merger.differing:
        builder.unchecked.append(
            f"The ranks saved different values of {listed(merger.differing, 3)}; "
            "those of the lowest rank were taken."
        )
    if merger.uncompared:
        builder.unchecked.append(
            f"The ranks' copies of {listed(merger.uncompared, 3)} were not compared; "
            "those of the lowest rank were taken."
        )
    return root


class _Merger:
    def __init__(
        self, builder: ManifestBuilder, folder: str, ranks: Sequence[Saved], next_file: str | None
    ) -> None:
        self._builder, self._folder, self._ranks = builder, folder, ranks
        self._next_file = next_file
        self._places = 0
        self._tied: dict[Hashable, Dense] = {}
        self.differing: dict[str, None] = {}
        self.uncompared: dict[str, None] = {}

    def merge(self, copies: _Copies, path: Path) -> Recursive[Any]:
        self._count(path)
        nodes = [node for _, node in copies]
        first = nodes[0]
        if any(type(node) is Tiled or sharded_tensors.is_sharded(node) for node in nodes):
            return self._join(copies, _name(path))
        if all(mapping_of(node) is not None for node in nodes):
            by_key: dict[Any, _Copies] = defaultdict(list)
            for rank, node in copies:
                for key, value in (mapping_of(node) or {}).items():
                    by_key[key].append((rank, value))
            items = {}
            for key, below in by_key.items():
                items[key] = yield self.merge(below, (*path, key))
            return replace(first, items=items) if type(first) is Call else items
        if type(first) in (list, tuple) and all(
            type(node) is type(first) and len(node) == len(first) for node in nodes
        ):
            elements = []
            for at in range(len(first)):
                below = [(rank, node[at]) for rank, node in copies]
                elements.append((yield self.merge(below, (*path, at))))
            return type(first)(elements)
        if path and path[-1] in _PROGRESS and len(path) <= 2 and type(first) is int:
            numbers = [node if type(node) is int else None for node in nodes]
            membership.require_same([rank for rank, _ in copies], numbers, f"its {path[-1]}")
        if dispute := self._compare(copies, _name(path)):
            self._builder.disputed |= dict.fromkeys(dense_in(first), dispute)
        return first

    def _count(self, path: Path) -> None:
        config = self._builder.config
        if len(path) > config.max_nesting:
            what = "its objects nest too deeply"
            raise past_limit(self._folder, what, "max_nesting", config.max_nesting)
        self._places += 1
        if self._places > config.max_tensors:
            what = "it holds too many values"
            raise past_limit(self._folder, what, "max_tensors", config.max_tensors)

    def _compare(self, copies: _Copies, name: str) -> str | None:
        """Says which file differs, if these are tensors that should be equal and are not."""
        if len(copies) == 1:
            return None
        prints = [fingerprint.of(node, self._builder.records) for _, node in copies]
        found = membership.odd_one_out([each.form for each in prints])
        if not found and all(each.is_exact for each in prints):
            found = membership.odd_one_out(prints)
        elif not found and (membership.odd_one_out(prints) or not prints[0].has_crcs):
            self.uncompared[name] = None
        if not found:
            return None
        if not prints[0].crcs or _EACH_RANKS_OWN.search(name):
            self.differing[name] = None
            return None
        odd, usual = (copies[at][0] for at in found)
        return f"{odd.name} holds another {quoted(name)} than {quoted(usual.file)} does"

    def _join(self, copies: _Copies, name: str) -> Dense:
        parts = [self._part(rank, node, name) for rank, node in copies]
        forms = [part and (part.dtype, part.shape) for part in parts]
        holders = [rank for rank, _ in copies]
        membership.require_same(holders, forms, f"the shape or dtype of its {quoted(name)}")
        by_box: dict[Box, _Copies] = defaultdict(list)
        for rank, part in zip(holders, parts, strict=True):
            assert part is not None  # one of them is sharded, and all are alike
            for box, view in part.pieces:
                by_box[box].append((rank, view))
            whole = part
        if not tiles(whole.shape, list(by_box)):
            raise self._not_tiled(name, whole, holders, by_box)
        pieces = tuple(Piece(box, views[0][1]) for box, views in by_box.items())
        places = ((box, view.record, view.region, str(view.bits)) for box, view in pieces)
        stored = (whole.dtype, whole.shape, *places)
        joined = pieces[0].view if len(pieces) == 1 else replace(whole, pieces=pieces)
        joined = self._tied.setdefault(stored, joined) if pieces else joined
        for views in by_box.values():
            if dispute := self._compare(views, name):
                self._builder.disputed[joined] = dispute
        return joined

    def _part(self, rank: Saved, node: Any, name: str) -> Tiled | None:
        if sharded_tensors.is_sharded(node):
            return sharded_tensors.local_pieces(rank.name, name, node)
        return node if type(node) is Tiled else None

    def _not_tiled(
        self, name: str, whole: Tiled, holders: list[Saved], by_box: dict[Box, _Copies]
    ) -> CorruptCheckpointError:
        label, held = quoted(name), sum(math.prod(box.shape) for box in by_box)
        if held < math.prod(whole.shape):
            files = {rank.file for rank in holders}
            lacking = [rank for rank in self._ranks if rank.file not in files]
            if len(lacking) == 1:
                return membership.foreign(lacking[0].name, f"it has no part of {label}")
            most, fewest = (f(by_box.values(), key=len, default=[]) for f in (max, min))
            if len(most) > len(fewest) or (len(most) > 1 and not self._next_file):
                cause = f"it holds the same part of {label} as {quoted(most[0][0].file)}"
                return membership.foreign(most[1][0].name, cause)
            if self._next_file:
                return membership.missing(self._folder, [self._next_file])
        # Sorted, neighbours are the likeliest to overlap.
        for before, box in itertools.pairwise(sorted(by_box)):
            if box.overlap(before):
                other = quoted(by_box[before][0][0].file)
                cause = f"its part of {label} overlaps that of {other}"
                return membership.foreign(by_box[box][0][0].name, cause)
        return CorruptCheckpointError(
            f"{self._folder}: the parts of {label} in {listed([r.file for r in holders])} leave a "
            "gap or overlap. Check that the files are all there, and all from one save."
        )


def _name(path: Path) -> str:
    return ".".join(str(key)[:200] if type(key) in (str, int) else "?" for key in path)

"""Bundles: tensors that must stay together, on one rank or in one window, as they share bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from shardload._planning.blocks import Block
from shardload._types.manifest import Record, TensorInfo
from shardload._types.tree import Dense, View, pieces_of


@dataclass(slots=True, eq=False)
class Bundle:
    place: tuple[int, int]  # file and offset
    nbytes: int = 0
    members: list[int] = field(default_factory=list)
    merged_into: "Bundle | None" = None


def bundles_of(
    records: Sequence[Record],
    tensors: Sequence[TensorInfo],
    block_of: Callable[[Dense, View], Block],
) -> list[Bundle]:
    """Those that have a block in common. In the order in which their first tensors were saved."""
    bundles: list[Bundle] = []
    holders: dict[Block, Bundle] = {}
    for index, info in enumerate(tensors):
        bundle = Bundle((0, 0), 0, [index])
        bundles.append(bundle)
        for part in info.parts:
            for view in (part,) if isinstance(part, View) else (p.view for p in pieces_of(part)):
                block = block_of(part, view)
                if (holder := holders.get(block)) is None:
                    holders[block], record = bundle, records[block.record]
                    bundle.place = record.file, record.offset + block.start
                    bundle.nbytes += block.stop - block.start
                    continue
                while holder.merged_into is not None:
                    holder = holder.merged_into
                if holder is not bundle:
                    early, late = sorted((holder, bundle), key=lambda b: b.members[0])
                    early.members += late.members
                    early.nbytes += late.nbytes
                    late.merged_into = bundle = early
                holders[block] = bundle
    return [bundle for bundle in bundles if bundle.merged_into is None]


def in_file_order(bundles: Sequence[Bundle]) -> list[Bundle]:
    return sorted(bundles, key=lambda bundle: bundle.place)


def rounds_of(sizes: Sequence[int], most: float) -> list[slice]:
    """Cuts things into neighbours of up to `most` bytes together, unless one alone is more."""
    heads, held = list[int](), 0
    for index, size in enumerate(sizes):
        if not heads or (size and held and held + size > most):
            heads.append(index)
            held = 0
        held += size
    return [slice(*ends) for ends in pairwise([*heads, len(sizes)])]


def runs_of(bundles: Sequence[Bundle], longest: float) -> list[list[Bundle]]:
    return [list(bundles[run]) for run in rounds_of([b.nbytes for b in bundles], longest)]


def members_of(bundles: Sequence[Bundle], tensors: Sequence[TensorInfo]) -> list[TensorInfo]:
    return [tensors[index] for index in sorted(i for bundle in bundles for i in bundle.members)]

"""What the ranks have between them: every name, who holds it, and whether they agree on it."""

import functools
import math
import operator
import warnings
from collections.abc import Hashable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy
import torch

from shardload._base.errors import MismatchError
from shardload._base.text import listed, quoted
from shardload._distributed.channel import Channel
from shardload._types.file_layout import Key
from shardload._types.geometry import Shape
from shardload._write.contents import Contents, Leaf
from shardload._write.fingerprints import fingerprint
from shardload._write.memory import Queues
from shardload._write.shares import Share


class RecordEntry(NamedTuple):
    """A record as its lowest holder has it. A *copy* is a mesh's DTensor, or a rank's tensor."""

    shape: Shape
    dtype: torch.dtype
    copy: bytes | int  # the mesh, or the rank
    cuts: Hashable
    tied_to: Key  # the first name of the same share
    holders: int  # a bit for each rank
    has_copies: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def lowest(self) -> int:
        return (self.holders & -self.holders).bit_length() - 1


_Tables = tuple[dict[Key, tuple[int, Leaf]], dict[Key, RecordEntry]]


class Catalog:
    """Every rank makes one, together. Names that only some ranks have are joined."""

    def __init__(self, uri: str, contents: Contents, channel: Channel, queues: Queues) -> None:
        self._uri, self._contents, self._rank = uri, contents, channel.rank
        shares, leaves = contents.shares, contents.leaves() if channel.size > 1 else {}
        first: dict[Share, Key] = {}
        own = {key: self._entry(s, first.setdefault(s, key)) for key, s in shares.items()}
        tables = {key: (channel.rank, leaf) for key, leaf in leaves.items()}, dict(own)
        # Each leaf with the lowest rank that has it.
        self.leaves, self.records = channel.reduce(tables, _joined)
        unlike = self._check_leaves(leaves)
        self._check_records(own)
        places = {s.mesh.mesh: s.mesh.coordinate for s in shares.values() if s.mesh}
        self._coordinates = channel.all_gather(places)
        self._replicas: dict[Hashable, list[int]] = {}
        self.differing = channel.reduce(unlike, operator.or_) | self._compare(channel, queues)
        if self.differing and channel.rank == 0:
            names = sorted({contents.name_of(key) for key in self.differing})
            warnings.warn(
                f"{uri}: the ranks have different values for {listed(names)}, and the lowest "
                f"rank's are saved. {contents.if_ranks_differ}",
                stacklevel=1,
            )

    def _entry(self, share: Share, tied_to: Key) -> RecordEntry:
        copy, cuts = (share.mesh.mesh, share.mesh.cuts) if share.mesh else (self._rank, None)
        return RecordEntry(share.shape, share.dtype, copy, cuts, tied_to, 1 << self._rank)

    def _check_leaves(self, leaves: dict[Key, Leaf]) -> set[Key]:
        """Returns those whose values differ from the lowest rank's."""
        for key, leaf in leaves.items():
            rank, theirs = self.leaves[key]
            if leaf.form != theirs.form:
                raise self._mismatch(key, f"is {theirs.form} on rank {rank}, but {leaf.form}")
        return {key for key, leaf in leaves.items() if leaf != self.leaves[key][1]}

    def _check_records(self, own: dict[Key, RecordEntry]) -> None:
        shares = self._contents.shares
        for key, ours in own.items():
            theirs = self.records[key]
            if ours.copy != theirs.copy:
                continue
            if (ours.shape, ours.dtype, ours.cuts) != (theirs.shape, theirs.dtype, theirs.cuts):
                what = f"has one shape or placements on rank {theirs.lowest}, but others"
                raise self._mismatch(key, what)
            if shares[key].blocks and shares.get(theirs.tied_to, shares[key]) is not shares[key]:
                other = quoted(self._contents.name_of(theirs.tied_to))
                raise self._mismatch(key, f"is tied to {other} on rank {theirs.lowest}, but not")

    def _mismatch(self, key: Key, what: str) -> MismatchError:
        return MismatchError(
            f"{self._uri}: {quoted(self._contents.name_of(key))} {what} on rank {self._rank}. "
            "A name must mean the same on every rank that has it, and shards must be DTensors."
        )

    def _compare(self, channel: Channel, queues: Queues) -> set[Key]:
        """The records whose copies differ.

        If all are equal, the mean of their holders' hashes is the mean of the first copy's.
        """
        keys = [key for key, entry in self.records.items() if entry.has_copies]
        if not keys:
            return set()

        @functools.cache
        def hash_of(share: Share) -> int:
            blocks = [(box, fingerprint(block, queues)) for box, block in share.blocks]
            text = repr((share.shape, share.dtype, share.mesh is None, blocks))
            return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())

        sums = numpy.zeros((len(keys), 2, 2), numpy.uint64)
        for row, key in enumerate(keys):
            share = self._contents.shares.get(key)
            if share and not (share.mesh and share.mesh.coordinate is None):
                is_first = self._entry(share, key).copy == self.records[key].copy
                sums[row, : 1 + is_first] = numpy.array([hash_of(share), 1], numpy.uint64)
        (total, count), (first_total, first_count) = channel.sum(sums).transpose(1, 2, 0)
        return {keys[row] for row in numpy.flatnonzero(total * first_count != first_total * count)}

    def replicas(self, key: Key) -> list[int]:
        """The ranks that could write what this rank has of a record. Empty if it must not."""
        entry, share = self.records[key], self._contents.shares.get(key)
        if share is None or not share.blocks:
            return []
        is_first = self._entry(share, key).copy == entry.copy
        if (place := share.mesh) is None:
            if isinstance(entry.copy, bytes) or key in self.differing:
                return [self._rank] if is_first else []
        elif not is_first:
            return []
        kind = entry.holders, place and (place.mesh, place.cutting_axes)
        if kind not in self._replicas:
            ranks = (
                rank for rank in range(entry.holders.bit_length()) if entry.holders >> rank & 1
            )
            self._replicas[kind] = [r for r in ranks if not place or self._has_same(r, place)]
        return self._replicas[kind]

    def _has_same(self, rank: int, place: Any) -> bool:
        theirs = self._coordinates[rank].get(place.mesh)
        axes = place.cutting_axes
        return theirs is not None and all(theirs[n] == place.coordinate[n] for n in axes)


def _joined(lower: _Tables, upper: _Tables) -> _Tables:
    leaves, records = lower
    for key, leaf in upper[0].items():
        leaves.setdefault(key, leaf)
    for key, theirs in upper[1].items():
        if (ours := records.setdefault(key, theirs)) is not theirs:
            has_copies = ours.has_copies or theirs.has_copies or ours.copy != theirs.copy
            records[key] = RecordEntry(*ours[:5], ours.holders | theirs.holders, has_copies)
    return lower

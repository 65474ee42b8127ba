"""Compares what ranks saved without reading it, by the CRCs of its records."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from shardload._types.manifest import Record
from shardload._types.tree import BRANCHES, View, children


class Fingerprint(NamedTuple):
    form: tuple[Hashable, ...]  # all but the tensors' values
    crcs: tuple[Hashable, ...]
    has_crcs: bool  # equal fingerprints then mean equal values
    is_exact: bool  # the CRCs cover nothing else, so unequal ones mean unequal values


def of(node: Any, records: Sequence[Record]) -> Fingerprint:
    form: list[Hashable] = []
    crcs: list[Hashable] = []
    has_crcs = is_exact = True
    seen: dict[int, int] = {}
    pending = [node]
    while pending:
        node = pending.pop()
        if type(node) is View:
            form.append((node.dtype, node.shape, tuple(node.bits or ())))
            if 0 not in node.shape:
                record = records[node.record]
                crcs.append((record.crc, node.region))
                has_crcs &= record.crc is not None
                is_exact &= math.prod(node.shape) * node.dtype.itemsize == record.nbytes
        elif type(node) not in BRANCHES:
            form.append(node if type(node) in (str, int, bytes) else repr(node))
        elif id(node) in seen:
            form.append(("again", seen[id(node)]))
        else:
            seen[id(node)] = len(seen)
            below = list(children(node))
            form.append((type(node).__name__, len(below)))
            pending += below
    return Fingerprint(tuple(form), tuple(crcs), has_crcs, has_crcs and is_exact)

"""Decides which rank reads which bytes, so that the store serves each of them once."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shardload._base.config import KIB, MIB
from shardload._types.manifest import Record
from shardload._types.work import GRAIN, Demand, ReadItem

# A piece smaller than this costs more as a request of its own than as part of a message.
_LEAST_PIECE = 256 * KIB
_WIDEST_STRIPE = 4 * MIB


class Span(NamedTuple):
    """Bytes of a record, and who reads them."""

    record: int
    start: int
    stop: int
    rank: int
    is_shared: bool = False  # the reader passes them on to other ranks
    twins: tuple[int, ...] = ()  # other ranks that read them too


def wants_by_record(demands: Sequence[Demand]) -> dict[int, list[tuple[int, ReadItem]]]:
    found: dict[int, list[tuple[int, ReadItem]]] = defaultdict(list)
    for rank, demand in enumerate(demands):
        for item in demand.items:
            found[item.record].append((rank, item))
    return found


def spans_of(
    records: Sequence[Record],
    wanted: dict[int, list[tuple[int, ReadItem]]],
    skipped: Collection[int],
    world_size: int,
    *,
    exchanges: bool,
) -> list[Span]:
    """A record outside `skipped` is read whole, wanted or not, so that its CRC can be checked."""
    total = sum(records[index].nbytes for index in wanted)
    stripe = max(KIB, min(_WIDEST_STRIPE, total // (4 * world_size)))
    spans: list[Span] = []
    for index, items in wanted.items():
        record = records[index]
        rank, first = items[0]
        if len(items) == 1 and first.stop - first.start == record.nbytes:
            spans.append(Span(index, 0, record.nbytes, rank))
        else:
            spans += _divide(index, record, items, index not in skipped, stripe, exchanges)
    return spans


def _divide(
    index: int,
    record: Record,
    items: list[tuple[int, ReadItem]],
    whole: bool,
    stripe: int,
    exchanges: bool,
) -> Iterator[Span]:
    clusters = _clusters(items)
    everyone = sorted({rank for rank, _ in items})
    if record.deflated_bytes is not None:  # it can only be read from its start to its end
        yield Span(index, 0, record.nbytes, everyone[0], twins=tuple(everyone[1:]))
        return
    if exchanges and len(everyone) > 1 and record.nbytes < _LEAST_PIECE * len(everyone):
        clusters = [(clusters[0][0], clusters[-1][1], everyone)]
    at = 0
    for start, stop, ranks in clusters:
        if whole and at < start:
            yield Span(index, at, start, ranks[0])
        at = stop
        if len(ranks) == 1 or not exchanges:
            yield Span(index, start, stop, ranks[0], twins=tuple(ranks[1:]))
            continue
        # Going by position gives neighbouring small records one reader, and so one request.
        turn = record.file + (record.offset + start) // stripe
        count = max(1, min(len(ranks), (stop - start) // _LEAST_PIECE))
        for step, (low, high) in enumerate(even_cuts(start, stop, count)):
            rank = ranks[step if count == len(ranks) else (turn + step) % len(ranks)]
            yield Span(index, low, high, rank, is_shared=True)
    if whole and at < record.nbytes:
        yield Span(index, at, record.nbytes, clusters[-1][2][0])


def _clusters(items: list[tuple[int, ReadItem]]) -> list[tuple[int, int, list[int]]]:
    """Runs of overlapping wants, each with the ranks that want some of it."""
    runs: list[tuple[int, int, set[int]]] = []
    for start, stop, rank in sorted((item.start, item.stop, rank) for rank, item in items):
        if runs and start < runs[-1][1]:
            low, high, ranks = runs[-1]
            ranks.add(rank)
            runs[-1] = low, max(high, stop), ranks
        else:
            runs.append((start, stop, {rank}))
    return [(start, stop, sorted(ranks)) for start, stop, ranks in runs]


def even_cuts(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    inner = ((start + (stop - start) * step // count) // GRAIN * GRAIN for step in range(1, count))
    edges = sorted({start, stop, *(edge for edge in inner if edge > start)})
    return list(pairwise(edges))

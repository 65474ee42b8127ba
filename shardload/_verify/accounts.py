"""Adds up what was read towards each check: on one rank, and over all. Only sums travel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy

from shardload._distributed.channel import Channel
from shardload._planning.ranges import FINGERPRINT_MASK, fingerprint, ranges_of
from shardload._types.checksum import PartialCrc
from shardload._types.work import Chunk
from shardload._verify.checks import Check
from shardload._verify.scanning import Scan


class LedgerEntry(NamedTuple):
    """What one reading gave towards one check."""

    reading: Chunk | Scan
    crc: PartialCrc
    flaw: str  # what was wrong with it, whatever its CRC
    is_settled: bool  # it has read the same twice


class Account(NamedTuple):
    nbytes: int
    crc: int
    # Counts of entries.
    flawed: int
    unsettled: int
    unsettled_flawed: int
    is_tiled: bool  # they cover the check's bytes, each once


def own_account(check: Check, entries: Sequence[LedgerEntry]) -> Account:
    """Of entries that are known not to overlap."""
    nbytes = flawed = unsettled = both = 0
    for _, crc, flaw, is_settled in entries:
        nbytes += crc.stop - crc.start
        unsettled += not is_settled
        if flaw:
            flawed, both = flawed + 1, both + (not is_settled)
    total = check.total(entry.crc for entry in entries)
    return Account(nbytes, total, flawed, unsettled, both, nbytes == check.stop - check.start)


def shared_accounts(
    channel: Channel, checks: Mapping[int, Check], entries: Mapping[int, Sequence[LedgerEntry]]
) -> dict[int, Account]:
    """Every rank calls it, with the same checks in the same order."""
    if not checks:
        return {}
    own = [own_account(check, entries[number]) for number, check in checks.items()]
    crcs = channel.xor(numpy.array([account.crc for account in own], numpy.uint64))
    table = numpy.array([account._replace(crc=0) for account in own], numpy.int64)
    rows, start, stop = ranges_of(
        (row, entry.crc.start, entry.crc.stop)
        for row, number in enumerate(checks)
        for entry in entries[number]
    ).T
    edges = table[:, 1]  # in the place of the CRCs, so that one sum carries all
    numpy.add.at(edges, rows, fingerprint(start, stop))
    edges &= FINGERPRINT_MASK
    nbytes, edges, *counts, _ = channel.sum(table).T
    _, start, stop = ranges_of(check[:3] for check in checks.values()).T
    is_tiled = (nbytes == stop - start) & (edges & FINGERPRINT_MASK == fingerprint(start, stop))
    columns = (column.tolist() for column in (nbytes, crcs, *counts, is_tiled))
    return dict(zip(checks, map(Account._make, zip(*columns, strict=True)), strict=True))

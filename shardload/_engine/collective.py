"""A whole load in two calls, which every rank makes: get the manifest, and fill the targets."""

from collections.abc import Collection

import numpy
from zlib_ng import zlib_ng

from shardload._base.errors import MismatchError
from shardload._base.text import printable, quoted
from shardload._distributed.channel import Channel
from shardload._engine.allocation import Allocation
from shardload._engine.job import Job
from shardload._engine.report import Report
from shardload._engine.session import Session
from shardload._types.manifest import Manifest

_LONGEST_SHOWN = 80


def shared_manifest(channel: Channel, job: Job, **keywords: object) -> Manifest:
    """Read once, by rank 0. `keywords` are those of the call that must be the same on all ranks."""
    reading = job.reading
    keywords |= {"checksum": reading.checksum_keyword, "byteorder": reading.byteorder}
    keywords |= {"weights_only": reading.weights_only}
    with channel.sharing_errors():
        calls = channel.gather((job.location.name, {k: _brief(v) for k, v in keywords.items()}))
        _require_agreement(calls)
        if job.source:
            job.source.expect_load()
        return channel.from_leader(job.read_manifest)


def _brief(value: object) -> str:
    text = repr(value)
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[:_LONGEST_SHOWN]}... (CRC-32 {zlib_ng.crc32(text.encode()):08x})"


def _require_agreement(calls: list[tuple[str, dict[str, str]]]) -> None:
    for rank, (name, keywords) in enumerate(calls):
        first_name, first = calls[0]
        if name != first_name:
            raise MismatchError(
                f"rank 0 loads {quoted(first_name)}, but rank {rank} loads {quoted(name)}. All "
                "ranks of a group load one checkpoint; for one each, pass each its own group."
            )
        for key in first | keywords:
            if (ours := first.get(key, "nothing")) != (theirs := keywords.get(key, "nothing")):
                difference = f"rank 0 passes {key}={ours}, but rank {rank} passes {key}={theirs}"
                raise MismatchError(
                    f"{name}: {printable(difference)}. Pass the same on all ranks of a group."
                )


def fill(
    channel: Channel,
    job: Job,
    manifest: Manifest,
    allocation: Allocation,
    skipped: Collection[int],
    device: str,
) -> Report:
    """Read into the allocation's targets. Returns once all ranks' bytes have passed validation."""
    with channel.sharing_errors():
        with Session(job, manifest, allocation.devices) as session:
            report = run(session, channel, allocation, skipped, device)
        allocation.commit(report.checksum)
        channel.vote()
    return report


def run(
    session: Session,
    channel: Channel,
    allocation: Allocation,
    skipped: Collection[int],
    device: str,
) -> Report:
    """All of a load as one transfer."""
    with channel.sharing_errors():
        session.join(channel)
        session.findings.statuses |= allocation.statuses
        transfer = session.start(allocation.demand.items, allocation.destinations, skipped)
        nbytes = sum(chunk.stop - chunk.start for chunk in transfer.requests.chunks)
        [session.progress.total] = channel.sum(numpy.array([nbytes])).tolist()
        session.finish(transfer)
        return session.report(device)

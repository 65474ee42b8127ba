"""`shardload diff`: the tensors in which two checkpoints differ.

Holding a tensor of each at once would take twice the largest, and the two may be stored in any
order. So each is streamed alone into digests of blocks, and only unequal blocks are read again.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch

from shardload._base.config import MIB
from shardload._base.text import printable, quoted
from shardload._cli import values
from shardload._distributed.channel import Channel
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.job import Job
from shardload._formats.ranks import fingerprint
from shardload._planning.blocks import box_slot
from shardload._planning.selection import Selected, can_cast
from shardload._storage.store import changed
from shardload._types.geometry import Box, add
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.work import Share

_ROUND_BYTES = 128 * MIB  # of each checkpoint, when blocks are read again


class _Block(NamedTuple):
    tensor: str
    part: int  # a sparse or quantized tensor has several
    box: Box
    dtype: torch.dtype  # in which it is compared


@dataclass
class _Values:
    """How one tensor's elements differ."""

    count: int = 0
    first: list[int] | None = None
    largest: float | None = None


class _Side:
    """One of the two checkpoints."""

    def __init__(self, job: Job) -> None:
        self._job = job
        hopeful, _ = job.tries()
        self.manifest: Manifest = hopeful.read_manifest()
        self._selected = job.select(self.manifest)
        self.checksum: str | None = None

    def form(self, name: str) -> tuple[Any, ...] | None:
        """All but the values of a tensor that is not dense."""
        info = self.manifest.tensors[name]
        return (
            None
            if values.dense_value(info)
            else fingerprint.of(info.node, self.manifest.records).form
        )

    def parts(self, name: str) -> list[TensorInfo]:
        info = self.manifest.tensors[name]
        dense = values.dense_value(info)
        return [
            values.bare(f"{at}:{name}", p) for at, p in enumerate([dense] if dense else info.parts)
        ]

    def digests(self, dtypes: dict[str, list[torch.dtype]]) -> dict[_Block, bytes]:
        """`dtypes` names the tensors, and says in which dtype to take each of their parts."""

        def select(job: Job) -> Selected:
            if not job.reading.predict:  # it has had to start again
                earlier, self.manifest = self.manifest, job.read_manifest()
                if self.manifest.files != earlier.files:
                    raise changed(earlier.files[0])
                self._selected = job.select(self.manifest)
            wanted = (name for name in self.manifest.tensors if name in dtypes)
            parts = {part.name: part for name in wanted for part in self.parts(name)}
            return replace(self._selected, tensors=parts)

        found = {}
        with values.open_stream(self._job, select) as stream:
            for label, tensor in stream:
                part, _, name = label.partition(":")
                for box in values.blocks_of(tuple(tensor.shape)):
                    block = _Block(name, int(part), box, dtypes[name][int(part)])
                    data = values.bytes_of(tensor[box.slices], block.dtype)
                    found[block] = hashlib.sha256(data).digest()
                del tensor  # before the next one is read
        self.checksum = stream.report.checksum
        return found

    def read(self, blocks: Iterable[_Block]) -> list[torch.Tensor]:
        """They were checked the first time, so the records around them are not read again."""
        share, manifest = Share(), self.manifest
        for block in blocks:
            dense = self.parts(block.tensor)[block.part].node
            box_slot(share, dense, block.box, dense.dtype)
        cpus = [torch.device("cpu")] * len(share.demand.targets)
        allocation = Allocation(manifest.uri, share.demand, cpus, None)
        job = replace(self._job, reading=replace(self._job.reading, checksum=False), progress=False)
        skipped = {item.record for item in share.demand.items}
        collective.fill(Channel(), job, manifest, allocation, skipped, "cpu")
        return allocation.targets


def run(job_a: Job, job_b: Job) -> dict[str, Any]:
    a, b = _Side(job_a), _Side(job_b)
    in_a, in_b = a.manifest.tensors, b.manifest.tensors
    common = [name for name in in_a if name in in_b]
    changes: dict[str, dict[str, Any]] = {name: {} for name in common}
    dtypes: dict[str, list[torch.dtype]] = {}
    for name in common:
        ours, theirs = in_a[name], in_b[name]
        if ours.shape != theirs.shape:
            changes[name]["shape"] = [list(ours.shape), list(theirs.shape)]
        if ours.dtype != theirs.dtype:
            changes[name]["dtype"] = [values.dtype_name(t.dtype) for t in (ours, theirs)]
        if a.form(name) != b.form(name):
            if ours.kind != theirs.kind or not changes[name]:
                changes[name]["structure"] = [ours.kind, theirs.kind]
        elif ours.shape == theirs.shape:
            pairs = zip(a.parts(name), b.parts(name), strict=True)
            shared = [_common_dtype(x.node.dtype, y.node.dtype) for x, y in pairs]
            if all(shared):
                dtypes[name] = [dtype for dtype in shared if dtype]
    unequal = []
    if dtypes:
        first, second = a.digests(dtypes), b.digests(dtypes)
        unequal = [block for block, digest in first.items() if second[block] != digest]
    found = _measure(a, b, unequal)
    for name, taken in dtypes.items():
        if name in found or changes[name]:
            differing = found.get(name, _Values())
            changes[name]["values"] = {
                "compared_as": values.dtype_name(taken[0]) if len(taken) == 1 else None,
                "differing": differing.count,
                "elements": sum(math.prod(part.shape) for part in a.parts(name)),
                "first_at": differing.first,
                "max_abs_diff": differing.largest,
            }
    only_a, only_b = [n for n in in_a if n not in in_b], [n for n in in_b if n not in in_a]
    different = [{"name": name, **change} for name, change in changes.items() if change]
    return {
        "a": a.manifest.uri,
        "b": b.manifest.uri,
        "equal": not (only_a or only_b or different),
        "same": len(common) - len(different),
        "only_in_a": only_a,
        "only_in_b": only_b,
        "different": different,
        "checksums": [a.checksum, b.checksum],
    }


def _common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype | None:
    """Of two floating dtypes, the narrower, so that a cast copy can be told from other weights."""
    if a == b or (can_cast(a) and can_cast(b)):
        return a if a.itemsize < b.itemsize else b
    return None


def _rounds(blocks: list[_Block]) -> Iterator[list[_Block]]:
    start = size = 0
    for at, block in enumerate(blocks, 1):
        size += math.prod(block.box.shape) * max(4, block.dtype.itemsize)
        if size >= _ROUND_BYTES or at == len(blocks):
            yield blocks[start:at]
            start, size = at, 0


def _measure(a: _Side, b: _Side, blocks: list[_Block]) -> dict[str, _Values]:
    found = {block.tensor: _Values() for block in blocks}
    for some in _rounds(blocks):
        for block, ours, theirs in zip(some, a.read(some), b.read(some), strict=True):
            _add(found[block.tensor], block, ours, theirs)
    return found


def _add(total: _Values, block: _Block, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Bit for bit: a NaN equals itself, and 0.0 differs from -0.0."""
    dtype = block.dtype
    x, y = (
        numpy.frombuffer(values.bytes_of(t, dtype), f"V{dtype.itemsize}") for t in (ours, theirs)
    )
    unequal = torch.from_numpy(x != y)
    if not (count := int(unequal.sum())):
        return
    total.count += count
    if total.first is None:
        at = numpy.unravel_index(int(unequal.numpy().argmax()), block.box.shape)
        total.first = list(add(block.box.origin, tuple(map(int, at))))
    if dtype != torch.float4_e2m1fn_x2:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        gaps = (ours.to(dtype).to(wide) - theirs.to(dtype).to(wide)).abs().flatten()[unequal]
        if len(finite := gaps[gaps.isfinite()]):
            total.largest = max(total.largest or 0.0, float(finite.max()))


def show(found: dict[str, Any]) -> None:
    lines = [f"only in A: {quoted(name)}" for name in found["only_in_a"]]
    lines += (f"only in B: {quoted(name)}" for name in found["only_in_b"])
    lines += (f"{quoted(c['name'])}: {'; '.join(_phrases(c))}" for c in found["different"])
    counts = [f"{found['same']} tensors equal", f"{len(found['different'])} different"]
    counts += f"{len(found['only_in_a'])} only in A", f"{len(found['only_in_b'])} only in B"
    lines.append(f"all {counts[0]}" if found["equal"] else ", ".join(counts))
    print(*map(printable, lines), sep="\n")


def _phrases(change: dict[str, Any]) -> Iterator[str]:
    for what in ("shape", "dtype"):
        if what in change:
            yield f"{what} {change[what][0]} in A, {change[what][1]} in B"
    if kinds := change.get("structure"):
        yield f"{kinds[0]} in A and {kinds[1]} in B, of another structure"
    if found := change.get("values"):
        cast = f" as {found['compared_as']}" * ("dtype" in change)
        if found["first_at"] is None:
            yield f"values equal{cast}" if cast else "values differ"
            return
        size = "" if found["max_abs_diff"] is None else f", by up to {found['max_abs_diff']:.3g}"
        counted = f"{found['differing']} of {found['elements']} values differ"
        yield f"{counted}{cast}{size}, first at {found['first_at']}"

"""Turns the items that `.metadata` lists into nodes, reading as few of their bytes as it can."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from shardload._base.config import KIB
from shardload._base.errors import damaged
from shardload._base.text import quoted
from shardload._formats.cached_file import CachedFile, in_parallel
from shardload._formats.dcp import hugging_face, prediction
from shardload._formats.dcp.metadata import Entry, Item
from shardload._formats.hugging_face import safetensors
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.torch import torch_zip
from shardload._types.geometry import contiguous_stride
from shardload._types.manifest import Record
from shardload._types.tree import View

# An item's pickle and its directory each take under 1 KiB.
END_BYTES = 2 * KIB
# So few are read in a round of requests or two, and then no load has to start again.
_FEWEST_TO_PREDICT = 65


class Stored(NamedTuple):
    entry: Entry
    item: Item
    cached: CachedFile

    @property
    def nbytes(self) -> int:
        """Of the tensor's data; -1 for another value."""
        whole, box = self.entry.whole, self.item.box
        return math.prod(box.shape) * whole.dtype.itemsize if whole and box else -1

    @property
    def is_bare(self) -> bool:
        """Whether it is in safetensors form: a zip is always longer than its data."""
        return self.item.stop - self.item.start == self.nbytes

    @property
    def kind(self) -> tuple[torch.dtype, int] | None:
        """Pieces of one dtype and number of dimensions are likely to be laid out alike."""
        whole = self.entry.whole
        return (whole.dtype, len(whole.shape)) if whole else None


def read(builder: ManifestBuilder, stored: Sequence[Stored], exact: Collection[str]) -> list[Any]:
    """A node for each item. No entry named in `exact` is predicted."""
    nodes: dict[int, Any] = {}
    zipped = {at: each for at, each in enumerate(stored) if not each.is_bare}
    _require_apart(zipped.values())
    nodes |= _read_safetensors(builder, {at: s for at, s in enumerate(stored) if s.is_bare})
    if builder.reading.predict and len(zipped) >= _FEWEST_TO_PREDICT:
        alike = {at: s for at, s in zipped.items() if s.nbytes > 0 and s.entry.name not in exact}
        nodes |= _predict(builder, alike)
        nodes |= {at: None for at, each in zipped.items() if _adds_nothing(each)}
    nodes |= _read_zips(builder, {at: each for at, each in zipped.items() if at not in nodes})
    return [nodes[at] for at in range(len(stored))]


def _adds_nothing(stored: Stored) -> bool:
    """An empty piece, of a tensor whose other pieces confirm what `.metadata` says of it."""
    whole = stored.entry.whole
    return stored.nbytes == 0 and whole is not None and 0 not in whole.shape


def _by_file(stored: Collection[Stored]) -> dict[CachedFile, list[Stored]]:
    found: dict[CachedFile, list[Stored]] = defaultdict(list)
    for each in stored:
        found[each.cached].append(each)
    return found


def _require_apart(stored: Collection[Stored]) -> None:
    for cached, inside in _by_file(stored).items():
        spans = sorted((each.item.start, each.item.stop) for each in inside)
        if any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
            raise damaged(cached.name, "its items overlap")
        if spans[-1][1] > cached.size:
            cause = f"its items end at byte {spans[-1][1]} of {cached.size}"
            raise damaged(cached.name, f"it is truncated: {cause}")


def _read_zips(builder: ManifestBuilder, stored: dict[int, Stored]) -> dict[int, Any]:
    files = _by_file(stored.values())

    def fetch(cached: CachedFile) -> None:
        # One item's directory and the next one's pickle are neighbours, and share a request.
        spans = [
            span
            for _, (_, start, stop, _), _ in files[cached]
            for span in (
                (start, min(stop, start + END_BYTES)),
                (max(start, stop - END_BYTES), stop),
            )
        ]
        cached.prefetch(spans, builder.config.gap_bytes)

    # Each fetch is itself parallel, so take fewer files at once where they have many items.
    pending = list(files)
    step = max(4, 128 * len(files) // max(1, len(stored)))
    for at in range(0, len(pending), step):
        in_parallel(builder.source, fetch, pending[at : at + step])
    return {
        at: torch_zip.read_embedded(builder, cached, item.start, item.stop, END_BYTES)
        for at, (_, item, cached) in stored.items()
    }


def _predict(builder: ManifestBuilder, stored: dict[int, Stored]) -> dict[int, Any]:
    """Read one piece of each kind, and predict those of the others that are the expected length."""

    def telling(at: int) -> int:  # only dimensions above 1 can show a permuted layout
        return sum(size > 1 for size in stored[at].item.box.shape)  # type: ignore[union-attr]

    by_kind: dict[Any, list[int]] = defaultdict(list)
    for at, each in stored.items():
        by_kind[each.kind].append(at)
    samples = {kind: max(members, key=telling) for kind, members in by_kind.items()}
    nodes = _read_zips(builder, {at: stored[at] for at in samples.values()})
    for kind, members in by_kind.items():
        if template := _template(builder, stored[samples[kind]], nodes[samples[kind]]):
            for at in members:
                if at not in nodes and (view := _predicted(builder, template, stored[at])):
                    nodes[at] = view
    return nodes


def _template(builder: ManifestBuilder, sample: Stored, node: Any) -> prediction.Template | None:
    if type(node) is not View:
        return None
    record, item = builder.records[node.record], sample.item
    if record.crc is None or record.swap_width > 1 or builder.byteorder != "little":
        return None
    if record.offset - item.start > END_BYTES:
        return None
    head = sample.cached.read(item.start, record.offset)
    return prediction.template_from(head, item.stop - item.start, node.dtype, node.shape)


def _predicted(
    builder: ManifestBuilder, template: prediction.Template, stored: Stored
) -> View | None:
    (_, start, stop, box), whole = stored.item, stored.entry.whole
    assert whole is not None and box is not None
    if template.length(whole.dtype, box.shape) != stop - start:
        return None
    head = template.head(whole.dtype, box.shape)
    offset, file = start + len(head), stored.cached.index
    record = Record(file, "data/0", offset, stored.nbytes, None, head, start)
    builder.records.append(record._replace(trailer_bytes=prediction.TRAILER_BYTES))
    return View(len(builder.records) - 1, whole.dtype, 0, box.shape, contiguous_stride(box.shape))


def _read_safetensors(builder: ManifestBuilder, stored: dict[int, Stored]) -> dict[int, View]:
    """A file's tensors are one safetensors file at its end, and each gives that as its start."""
    starts = {cached: inside[0].item.start for cached, inside in _by_file(stored.values()).items()}

    def fetch(cached: CachedFile) -> None:
        safetensors.header_of(builder, cached, starts[cached])

    in_parallel(builder.source, fetch, list(starts))
    pieces = {c: hugging_face.read_pieces(builder, c, start) for c, start in starts.items()}
    views = {}
    for at, (entry, item, cached) in stored.items():
        piece = pieces[cached].pop(entry.name, None)
        if piece is None or piece.box != item.box or item.start != starts[cached]:
            cause = f"it lacks the piece of {quoted(entry.name)} that the metadata puts in it"
            raise damaged(cached.name, cause)
        views[at] = piece.view
    return views

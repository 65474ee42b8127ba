"""`shardload export`: any checkpoint as safetensors shards with a Hugging Face index."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch

from shardload._api.stream import TensorStream
from shardload._base.config import MIB
from shardload._base.errors import MismatchError, UnsupportedFormatError
from shardload._base.text import format_size, listed, printable, quoted
from shardload._cli import values
from shardload._engine.job import Job
from shardload._formats import hf_shards, listing
from shardload._formats.folder import INDEX
from shardload._formats.hf_shards import Slot
from shardload._planning.batches import batches_of
from shardload._planning.selection import Selected, can_cast
from shardload._storage.destination import Destination
from shardload._storage.location import Location
from shardload._storage.store import changed
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import View, mapping_of

_CONFIG = "config.json"
_LARGEST_CONFIG = 64 * MIB


class _Plan:
    """What goes in which shard. A stream asks again if it has to start again."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.shards: dict[str, list[Slot]] = {}
        self.manifest: Manifest
        self.tied: dict[str, str] = {}
        self.other_values: list[str] = []

    def select(self, job: Job) -> Selected:
        manifest = job.read_manifest()
        selected = job.select(manifest)
        tensors = _plain_tensors(selected)
        if not self.shards:
            self.manifest, self.tied = manifest, _ties(tensors)
            self.other_values = list(_names_in(selected.extra()))
            # In the order in which they will arrive, so that none has to wait in memory.
            plain = replace(selected, tensors=tensors)
            batches = batches_of(plain, job.config.stream_bytes, in_order=True).shares
            slots = (_slot(info, selected.dtype) for batch in batches for info in batch.tensors)
            self.shards = hf_shards.shards_of(slots, self._most_bytes)
        elif manifest.files != self.manifest.files:
            raise changed(manifest.files[0])
        order = (slot.name for slots in self.shards.values() for slot in slots)
        return replace(selected, tensors={name: tensors[name] for name in order})


def run(job: Job, folder: str, options: dict[str, Any], most_bytes: int) -> dict[str, Any]:
    destination = Destination(Location.of(folder, options))
    present = destination.names()
    _require_no_checkpoint(destination, present)
    plan, waiting = _Plan(most_bytes), dict[str, torch.Tensor]()
    try:
        with values.open_stream(job, plan.select) as stream:
            config = None if _CONFIG in present else _config_beside(job, plan.manifest)
            for name, slots in plan.shards.items():
                destination.create(name, _shard_bytes(slots, stream, waiting))
            next(stream, None)  # its last checks
        if config is not None:
            destination.create(_CONFIG, [config])
        # Last, because shards without an index do not pass for a checkpoint.
        destination.create(hf_shards.INDEX, [hf_shards.index(plan.shards)])
    except BaseException:
        destination.remove_created()
        raise
    slots = [slot for slots in plan.shards.values() for slot in slots]
    return {
        "source": plan.manifest.uri,
        "folder": destination.name,
        "shards": list(plan.shards),
        "tensors": len(slots),
        "nbytes": sum(slot.nbytes for slot in slots),
        "tied_copies": plan.tied,
        "left_out": plan.other_values,
        "copied_config": config is not None,
        "checksum": stream.report.checksum,
        "unchecked": list(stream.report.unchecked),
    }


def show(done: dict[str, Any]) -> None:
    shards = f"{len(done['shards'])} shard{'s' * (len(done['shards']) > 1)}"
    size = format_size(done["nbytes"])
    lines = [f"{done['folder']}: {done['tensors']} tensors, {size}, in {shards}"]
    lines.append(f"read from {done['source']}, checksum {done['checksum']}")
    if tied := done["tied_copies"]:
        pairs = [f"{quoted(name)} (of {quoted(first)})" for name, first in list(tied.items())[:8]]
        more = f" and {len(tied) - 8} more" * (len(tied) > 8)
        lines.append(f"tied tensors were written as copies: {', '.join(pairs)}{more}")
    if done["left_out"]:
        lines.append(f"values that are not tensors were left out: {listed(done['left_out'])}")
    if done["copied_config"]:
        lines.append(f"{_CONFIG} was copied unchanged")
    print(*map(printable, lines + [f"unchecked: {s}" for s in done["unchecked"]]), sep="\n")


def _require_no_checkpoint(destination: Destination, present: list[str]) -> None:
    """Not only our own names: beside another checkpoint, it is unclear which one a loader takes."""
    known = (*listing.WELL_KNOWN, listing.LATEST)
    suffixes = (*listing.SUFFIXES, ".distcp")
    if found := [n for n in present if n in known or n.endswith(suffixes) or INDEX.fullmatch(n)]:
        raise FileExistsError(
            f"{destination.name} already holds {listed(found, 3)}, and export never overwrites. "
            "Give a new folder, or remove those files."
        )


def _plain_tensors(selected: Selected) -> dict[str, TensorInfo]:
    tensors, refused = {}, {}
    for name, info in selected.tensors.items():
        if dense := values.dense_value(info):
            tensors[name] = values.bare(name, dense)
        if not dense or not hf_shards.can_hold(_slot(tensors[name], selected.dtype)):
            refused[name] = values.dtype_name(dense.dtype) if dense else info.kind
    uri = selected.manifest.uri
    if refused:
        kinds = ", ".join(dict.fromkeys(map(str, refused.values())))
        advice = "Leave them out with --exclude"
        if part_of := selected.manifest.part_of:
            advice = f"It is {part_of}"
        raise UnsupportedFormatError(
            f"{uri}: safetensors cannot hold {listed(refused)} ({kinds}). {advice}."
        )
    if not tensors:
        raise MismatchError(f"{uri} has no tensors to export. Check the path and the filters.")
    return tensors


def _slot(info: TensorInfo, cast_to: torch.dtype | None) -> Slot:
    dtype = info.parts[0].dtype
    return Slot(info.name, cast_to if cast_to and can_cast(dtype) else dtype, info.shape)


def _ties(tensors: dict[str, TensorInfo]) -> dict[str, str]:
    """For each tensor that is an earlier one under another name, that name."""
    first_with: dict[Hashable, str] = {}
    tied = {}
    for name, info in tensors.items():
        node = info.node
        key = (node.record, node.dtype, node.region, str(node.bits)) if type(node) is View else node
        if info.nbytes and first_with.setdefault(key, name) != name:
            tied[name] = first_with[key]
    return tied


def _names_in(extra: Any, prefix: str = "", depth: int = 2) -> Iterator[str]:
    if (items := mapping_of(extra)) is None:
        yield prefix.removesuffix(".") or "(the saved object's other values)"
        return
    for key, value in items.items():
        name = f"{prefix}{key if type(key) in (str, int) else '?'}"
        if depth > 1 and mapping_of(value):
            yield from _names_in(value, f"{name}.", depth - 1)
        else:
            yield name


def _shard_bytes(
    slots: list[Slot], stream: TensorStream, waiting: dict[str, torch.Tensor]
) -> Iterator[Any]:
    yield hf_shards.header(slots)
    for slot in slots:
        while slot.name not in waiting:
            waiting.update([next(stream)])
        for box in values.blocks_of(slot.shape):
            yield values.bytes_of(waiting[slot.name][box.slices], slot.dtype)
        del waiting[slot.name]


def _config_beside(job: Job, manifest: Manifest) -> bytearray | None:
    """Transformers needs it. verl keeps it in a subfolder."""
    with job.connect() as source:
        store = source.store
        beside = store.split(manifest.files[0].path)[0]
        for folder in dict.fromkeys([job.location.path, beside, store.join(beside, "huggingface")]):
            try:
                file, _ = source.stat(store.join(folder, _CONFIG), 0)
            except (FileNotFoundError, PermissionError):
                continue
            if 0 < file.size <= _LARGEST_CONFIG:
                return source.read(file, 0, file.size)
    return None

"""`export`: any checkpoint as safetensors shards with a Hugging Face index."""

import contextlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from shardload._api.options import StorageOptions, Uri, options_for_values
from shardload._api.stream import TensorStream
from shardload._base.config import Config
from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed, parse_size
from shardload._diff.extras import attributes_of
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._export import casting, model_files
from shardload._export.writing import ExportFolder
from shardload._formats.hugging_face import hf_shards
from shardload._formats.hugging_face.hf_shards import ShardEntry
from shardload._planning.batches import batches_of
from shardload._planning.quantization import may_be_codes
from shardload._planning.selection import Globs, Selected
from shardload._read import bare_values
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.restarts import require_same_listing
from shardload._storage.location import Location
from shardload._types.file_layout import FileLayout
from shardload._types.manifest import TensorInfo
from shardload._types.tree import View, mapping_of


@dataclass(frozen=True)
class ExportResult:
    """What `export` returns.

    Attributes:
        source: The file or folder that was read.
        folder: Where it was written.
        shards: The names of the safetensors files.
        tensors: How many tensors they hold.
        nbytes: The size of those tensors.
        checksum: The source's `Report.checksum`.
        unchecked: Its `Report.unchecked`.
        part_of: What the source is one part of, or None.
        tied_copies: For each tensor that was written as a copy of another, that other's name.
        left_out: The values that are not tensors.
        not_cast: The floating tensors that were left as saved, because the model needs them so.
        may_need_float32: The tensors that were rounded to 16 bits with no model to ask.
        overflowed: By tensor, how many values the cast made infinite.
        files_copied: The model's other files, such as its tokenizer.
        files_left: What else is in the source's folder. None if that cannot be listed.
        copied_config: Whether config.json is among those copied.
    """

    source: str
    folder: str
    shards: list[str] = field(repr=False)
    tensors: int
    nbytes: int
    checksum: str
    unchecked: list[str] = field(repr=False)
    part_of: str | None = field(repr=False)
    tied_copies: dict[str, str] = field(repr=False)
    left_out: list[str] = field(repr=False)
    not_cast: list[str] = field(repr=False)
    may_need_float32: list[str] = field(repr=False)
    overflowed: dict[str, int] = field(repr=False)
    files_copied: list[str] = field(repr=False)
    files_left: list[str] | None = field(repr=False)
    copied_config: bool = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `shardload export --json` prints."""
        return {"format_version": 1, **asdict(self)}


def export(
    source: Uri,
    folder: str | os.PathLike[str],
    *,
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
    max_shard_size: int | str = "5GB",
    config: Config | None = None,
) -> ExportResult:
    """Write any checkpoint as safetensors shards with a Hugging Face index, in bounded memory.

    The model's configs and tokenizer come along. No code of the checkpoint's runs, and this process
    acts alone even if it has a process group, so call it on one rank.

    Args:
        source: A path, a URI or a seekable binary file.
        folder: A path or a bucket's URI. If it holds a checkpoint, that is a `FileExistsError`.
        storage_options: Settings for fsspec, for both.
        include: Globs of the saved names to write. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of each name, after filtering.
        dtype: Cast floating tensors to this, but not quantized codes, their scales, or what
            Transformers keeps in float32. It warns of overflows, and of what it cannot tell.
        dequantize: Multiply FP8 codes by their scales, and leave the scales out. The values have
            `dtype`, or else the dtype in the model's config.json, or else float32. The config.json
            that is written no longer calls the model quantized.
        max_shard_size: In bytes, or like "5GB". A larger tensor gets a shard of its own.
        config: Tuning and limits.
    """
    if dtype is not None and dtype not in casting.DTYPES:
        raise ValueError(f"dtype must be one of {casting.DTYPES}, not {dtype!r}")
    most_bytes = parse_size(str(max_shard_size))
    filters = {"include": include, "exclude": exclude, "strip_prefix": strip_prefix}
    options = options_for_values(source, storage_options=storage_options, config=config, **filters)
    if dequantize:  # all other casts are made later, by `Casts`
        selection = replace(options.selection, dequantize=True, dequantize_to=dtype)
        options = replace(options, selection=selection)
    out = ExportFolder(Location.of(folder, storage_options), options.config)
    present = out.present
    with contextlib.closing(_Reading(options, dtype, most_bytes, _warner())) as reading:
        plan = reading.plan
        if plan.note:
            warnings.warn(plan.note, stacklevel=2)
        copied = {name: data for name, data in plan.files.found.items() if name not in present}
        out.write(plan.shards, copied, reading.blocks, reading.interrupt)
    stream = reading.stream
    slots, left = [slot for slots in plan.shards.values() for slot in slots], plan.files.left
    return ExportResult(
        source=plan.manifest.uri,
        folder=out.name,
        shards=list(plan.shards),
        tensors=len(slots),
        nbytes=sum(slot.nbytes for slot in slots),
        checksum=stream.report.checksum,
        unchecked=list(stream.report.unchecked),
        part_of=plan.manifest.part_of,
        tied_copies=plan.tied,
        left_out=plan.left_out,
        not_cast=plan.casts.kept,
        may_need_float32=plan.casts.may_need_float32,
        overflowed=dict(plan.casts.overflowed),
        files_copied=list(copied),
        files_left=None if left is None else [n for n in plan.files.found if n in present] + left,
        copied_config=model_files.CONFIG in copied,
    )


class _ShardPlan:
    """What goes in which shard, and in which dtype."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None, most_bytes: int) -> None:
        selected, self.note = checkpoint.selected, bare_values.note_on_a_part(checkpoint)
        self.manifest, tensors = selected.manifest, _plain_tensors(selected)
        bare_values.require_values(self.manifest.uri, tensors.values(), "export")
        self.files = model_files.beside(checkpoint.source, self.manifest)
        if checkpoint.options.selection.dequantize:
            self.files = model_files.dequantized(self.files)
        self.casts = casting.Casts(selected, dtype, self.files.found.get(model_files.CONFIG))
        self.tied = _ties(tensors)
        self.left_out = list(_names_in(selected.extra()))
        self.left_out += (name for t in selected.tensors.values() for name in attributes_of(t))
        # In the order in which they will arrive, so that none has to wait in memory.
        plain = replace(selected, tensors=tensors)
        batches = batches_of(plain, checkpoint.options.config.stream_bytes, in_order=True).shares
        arriving = (info for batch in batches for info in batch.tensors)
        slots = (
            ShardEntry(info.name, self.casts.dtypes[info.name], info.shape) for info in arriving
        )
        self.shards = hf_shards.shards_of(slots, most_bytes)

    def in_order(self, selected: Selected) -> Selected:
        require_same_listing(self.manifest, selected.manifest)
        tensors = _plain_tensors(selected)
        order = (slot.name for slots in self.shards.values() for slot in slots)
        return replace(selected, tensors={name: tensors[name] for name in order})


class _Reading:
    """The source's tensors, cast and in the shards' order, for the writer's thread."""

    def __init__(
        self,
        options: LoadOptions,
        dtype: torch.dtype | None,
        most_bytes: int,
        warn: Callable[[str], None],
    ) -> None:
        self._options, self._warn, self._passes = options, warn, 0
        self._planned: list[_ShardPlan] = []
        self._plan_of = lambda checkpoint: _ShardPlan(checkpoint, dtype, most_bytes)
        self.stream = TensorStream(options, Channel(), CPU, self._arrange)
        [self.plan] = self._planned

    def _arrange(self, checkpoint: Checkpoint) -> Selected:
        """A stream asks again if it has to start again."""
        self._source = checkpoint.source
        self._planned = self._planned or [self._plan_of(checkpoint)]
        return self._planned[0].in_order(checkpoint.selected)

    def blocks(self, _: Sequence[FileLayout]) -> Generator[torch.Tensor, None, None]:
        """Copies, so that a part which waits to be sent keeps no whole tensor alive."""
        plan, waiting = self.plan, dict[str, torch.Tensor]()
        self._passes += 1
        if self._passes > 1:  # a store that is written in order needs the CRCs first
            self.stream = TensorStream(self._options, Channel(), CPU, self._arrange)
            plan.casts.overflowed.clear()
        for name, dtype, shape in itertools.chain(*plan.shards.values()):
            while name not in waiting:
                waiting.update([next(self.stream)])
            for box in bare_values.blocks_of(shape):
                data = bare_values.bytes_of(
                    plan.casts.apply(name, waiting[name][box.slices]), dtype
                )
                yield torch.frombuffer(data, dtype=torch.uint8)
            del waiting[name]
        next(self.stream, None)  # its last checks
        # Before the commit, since a filter may make a warning an error.
        for message in plan.casts.warnings() if self._passes == 1 else ():
            self._warn(f"{plan.manifest.uri}: {message}")

    def interrupt(self) -> None:
        self._source.interrupt()

    def close(self) -> None:
        self.stream.close()


def _warner() -> Callable[[str], None]:
    """Warns from any thread, at the line that called `export`."""
    frame = sys._getframe(1)
    frame = frame.f_back or frame
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    return lambda message: warnings.warn_explicit(message, UserWarning, *place)


def _plain_tensors(selected: Selected) -> dict[str, TensorInfo]:
    tensors, refused = {}, {}
    for name, info in selected.tensors.items():
        if (dense := bare_values.dense_value(info)) is None:
            refused[name] = info.kind
            continue
        tensors[name] = bare_values.bare(name, dense)
        slot = ShardEntry(name, tensors[name].node.dtype, dense.shape)
        if why := hf_shards.refusal(slot):
            refused[name] = why
        elif len(info.parts) > 1 and may_be_codes(dense.dtype):
            refused[name] = "quantized codes with tensors as attributes"
    if refused:
        kinds, part_of = ", ".join(dict.fromkeys(refused.values())), selected.manifest.part_of
        advice = f"It is {part_of}" if part_of else "Leave them out with --exclude or exclude="
        raise UnsupportedFormatError(
            f"{selected.manifest.uri}: safetensors cannot hold {listed(refused)} ({kinds}). "
            f"{advice}."
        )
    return tensors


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

"""One checkpoint's tensors, in the order in which Transformers asks for them."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy
import torch
from transformers.core_model_loading import dot_natural_key

from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._hosts.transformers.pending import Feed, PendingTensor
from shardload._planning.checking import require_checksums
from shardload._planning.selection import Selected, records_under, select
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._read.restarts import require_same_listing
from shardload._read.streaming import BatchStream
from shardload._types.manifest import Manifest
from shardload._types.tree import mapping_of

# Where trainers put the model's state dict, beside the optimizer's and their own.
_MODEL_KEYS = ("model", "state_dict", "model_state_dict")


@dataclass(frozen=True)
class Weights:
    manifest: Manifest
    feed: Feed
    pending: dict[str, PendingTensor]
    first_file: dict[str, PendingTensor]  # as that file lists them

    def whole(self) -> dict[str, torch.Tensor]:
        return {name: tensor[...] for name, tensor in self.pending.items()}


@contextmanager
def arriving(
    asked: LoadOptions, channel: Channel, reports: list[Report], *, as_saved: bool = False
) -> Iterator[Weights]:
    """The reads begin at once. Leaving the block reads on to the end, and makes the last checks."""
    readings: list[Selected] = []

    def arrange(checkpoint: Checkpoint) -> Selected:
        selected = checkpoint.selected if as_saved else model_in(checkpoint)
        names = sorted(selected.tensors, key=dot_natural_key)
        readings.append(replace(selected, tensors={n: selected.tensors[n] for n in names}))
        return readings[-1]

    def forgo(unwanted: Collection[str]) -> None:
        names = list(readings[0].tensors)
        is_wanted = numpy.array([name not in unwanted for name in names], numpy.int8)
        stream.omit(set(compress(names, channel.maximum(is_wanted) == 0)))

    stream = BatchStream(CPU, arrange)
    # The other ranks must hear of an error in Transformers before the stream closes on them.
    with closing(stream.run(asked, channel, vars(asked.selection))) as tensors:
        next(tensors)
        with channel.sharing_errors():
            first = readings[0]
            uri, budget = first.manifest.uri, asked.config.stream_bytes
            feed = Feed(uri, first.tensors, filter(None, tensors), budget, forgo)
            pending = {name: PendingTensor(feed, info) for name, info in first.tensors.items()}
            in_first_file = {name: pending[name] for name in _in_first_file(first)}
            try:
                yield Weights(first.manifest, feed, pending, in_first_file)
                feed.finish()
            finally:
                feed.stop()
            # The stream starts again by itself, but Transformers has only seen the first listing.
            require_same_listing(first.manifest, readings[-1].manifest)
    assert stream.report is not None
    reports.append(stream.report)


def model_in(checkpoint: Checkpoint) -> Selected:
    """Out of a trainer's checkpoint, the model alone, unless the caller has said where it is."""
    manifest, options = checkpoint.manifest, checkpoint.options
    members = mapping_of(manifest.root) or {}
    keys: list[Any] = [key for key in _MODEL_KEYS if mapping_of(members.get(key))]
    if len(keys) != 1 or options.selection.strip_prefix:
        return checkpoint.selected
    include = options.selection.include or (f"{keys[0]}.*",)
    selection = replace(options.selection, include=include, strip_prefix=f"{keys[0]}.")
    selected = select(manifest, selection, options.config)
    if options.reading.required:
        require_checksums(selected)
    return selected


def _in_first_file(selected: Selected) -> list[str]:
    """Of shards, the first by name. safetensors lists its tensors by name, and torch as saved."""
    manifest = selected.manifest
    is_sharded = manifest.format.endswith(("-shards", "-safetensors"))
    places = {}
    for name, info in selected.tensors.items():
        if records := records_under([info]):
            files = (manifest.files[manifest.records[record].file].path for record in records)
            places[name] = min(files) if is_sharded else "", min(records)
    first = min(places.values(), default=("",))[0]
    names = [name for name, (file, _) in places.items() if file == first]
    return sorted(names, key=None if "safetensors" in manifest.format else places.__getitem__)

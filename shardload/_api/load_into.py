"""`load_into`: fills a model and its optimizer, on every rank of a process group."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from shardload._api.options import ByteOrder, Checksum, StorageOptions, Uri, load_options
from shardload._base.config import Config
from shardload._base.errors import release_frames
from shardload._distributed.devices import Device
from shardload._distributed.process_groups import channel_for
from shardload._memory.cache import TensorCache
from shardload._model.atomic import commit, signals_held
from shardload._model.changes import Changes
from shardload._model.layout import accelerator_of
from shardload._model.restoration import Restored, RestoreRequest, restore, stage
from shardload._planning.selection import Globs
from shardload._read.checkpoint import run
from shardload._read.progress import ProgressOption
from shardload._storage.location import Location

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def load_into(
    model: torch.nn.Module | Mapping[str, Any],
    uri: Uri | Any,
    *,
    optimizer: Optimizers = None,
    key: str | None = None,
    optimizer_key: str | Sequence[str | None] | None = None,
    optimizer_uri: Uri | Any = None,
    adapter_name: str | None = None,
    strict: bool = True,
    atomic: bool = False,
    filename: str | None = None,
    group: Any = None,
    storage_options: StorageOptions = None,
    device: Device = "auto",
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dequantize: bool = False,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: Checksum = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Restored:
    """Fill a model, or a dict of tensors, and its optimizer in place, however they are sharded.

    The result is that of `load_state_dict(torch.load(...))`. Every rank of the group must make the
    call. Every error says whether the model is unchanged, or may be partly overwritten.

    Args:
        model: A module, wrapped or sharded or not, or a dict of tensors or DTensors. A PEFT model
            also takes its base model's checkpoint, or an adapter's folder.
        uri: The checkpoint: a path, URI, seekable binary file or `ray.train.Checkpoint`.
        optimizer: The optimizer to resume, or a list of them.
        key: Where the model is in the saved object, such as "ema". None finds the best fit.
        optimizer_key: Where the optimizer is, if several fit. For a list, a list of keys.
        optimizer_uri: The optimizer's own file. If the checkpoint has no optimizer and `uri` is a
            folder, the file that Transformers' Trainer or Accelerate leaves in it is found unaided.
            Filters and prefixes do not apply to it.
        adapter_name: Which of a PEFT model's adapters the checkpoint is for, if it has several.
        strict: Whether missing and unexpected names are errors. Wrong shapes always are, and so
            are quantized codes without their scales.
        atomic: Read and check all beside the model, and only then copy it in, on every rank or on
            none. After an error, the model and the optimizer are as they were. It takes host
            memory for this rank's share, and refuses a model with loading code of its own.
        filename: The file to load, if `uri` is a folder that holds several.
        group: The process group whose ranks share the read. None is the default group, if any.
            With False this process reads alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        device: Where tensors on `meta` go. "auto" is this rank's GPU, or else the CPU. A DTensor
            goes where its mesh or its FSDP offload policy says.
        include: Globs of the saved names to load. None loads all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Removed from the saved names that start with it.
        add_prefix: Then put before every saved name.
        dequantize: Multiply FP8 codes by their scales, for a model that is not quantized.
        byteorder: The file's byte order, "little" or "big", where it does not say.
        weights_only: False lets the checkpoint run code. Only for files that you trust.
        checksum: Check the file's checksums, or else its store's. "required" also reads whatever
            more that takes, and refuses a load that nothing can verify.
        cache: A `TensorCache` to read through. Not together with `optimizer`.
        progress: True for a bar, False for none, or a function of the bytes done and in all. None
            shows a bar on a terminal.
        config: Limits and tuning.

    Returns:
        The rest of the saved object, the names that did not match, and the report.
    """
    changes = Changes(has_optimizer=optimizer is not None)
    with changes.stated_on_error():
        channel = channel_for(group, accelerator_of(model) or device)
    # `last` ends after the errors are shared: what is raised once all ranks have left is not.
    with changes.stated_on_error(), ExitStack() as last, channel.sharing_errors():
        if not isinstance(model, torch.nn.Module | Mapping):
            raise TypeError("load_into takes a module or a dict of tensors first, then the uri")
        if cache is not None and optimizer is not None:
            raise ValueError("training would change the cached tensors; drop cache= or optimizer=")
        if optimizer_uri is not None and optimizer is None:
            raise ValueError("optimizer_uri= needs the optimizer to fill; pass optimizer= too")
        options = load_options(
            uri,
            filename=filename,
            storage_options=storage_options,
            byteorder=byteorder,
            weights_only=weights_only,
            config=config,
            include=include,
            exclude=exclude,
            strip_prefix=strip_prefix,
            add_prefix=add_prefix,
            checksum=checksum,
            cache=cache,
            progress=progress,
        )
        if dequantize:  # so that each product is rounded once, to its parameter's dtype
            selection = replace(options.selection, dequantize=True, dequantize_to=torch.float32)
            options = replace(options, selection=selection)
        folder = Location.of(uri, storage_options)
        elsewhere = (
            None if optimizer_uri is None else _beside(folder, optimizer_uri, storage_options)
        )
        optimizers = _with_keys(optimizer, optimizer_key)
        goal = RestoreRequest(
            model, key, strict, device, optimizers, elsewhere, folder, changes, atomic, adapter_name
        )
        # Starting again is safe: no code of the model's runs until every read has passed.
        same = {"atomic": bool(atomic)}
        if not atomic:
            return run(options, channel, lambda checkpoint: restore(checkpoint, goal), same)
        try:
            return commit(
                channel,
                changes,
                run(options, channel, lambda checkpoint: stage(checkpoint, goal), same),
                last.enter_context(signals_held()),
            )
        except BaseException as failure:
            release_frames(failure)
            raise


def _beside(checkpoint: Location, uri: Any, storage_options: StorageOptions) -> Location:
    """The checkpoint's `storage_options` apply, unless they are another kind of store's."""
    location = Location.of(uri)
    if location.scheme != checkpoint.scheme:
        return location if checkpoint.options else Location.of(uri, storage_options)
    return replace(location, options={**checkpoint.options, **location.options})


def _with_keys(optimizer: Any, key: Any) -> list[tuple[torch.optim.Optimizer, str | None]]:
    if optimizer is None:
        return []
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    keys = key if isinstance(key, list | tuple) else [key] * len(optimizers)
    if len(keys) != len(optimizers):
        raise ValueError(f"optimizer_key has {len(keys)} keys for {len(optimizers)} optimizers")
    return list(zip(optimizers, keys, strict=True))

"""Transformers: a model straight from a bucket or into one, with no local copy of its weights."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from shardload._api.options import Checksum, StorageOptions, Uri, load_options
from shardload._api.save import device_of
from shardload._base import hosts
from shardload._base.config import Config, config_of
from shardload._base.errors import UnsupportedFormatError
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._model.hugging_face.conversions import OLDEST_TRANSFORMERS
from shardload._planning.selection import Globs
from shardload._read.options import LoadOptions
from shardload._read.progress import ProgressOption
from shardload._read.report import Report, joined
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._write import saving

hosts.require("transformers", OLDEST_TRANSFORMERS, extra="transformers")

from shardload._hosts.transformers import adapters, folder, small_files  # noqa: E402
from shardload._hosts.transformers.loading import AutoClass, ModelLoad  # noqa: E402
from shardload._hosts.transformers.saving import ModelSave  # noqa: E402

__all__ = ["from_pretrained", "save_pretrained"]


def from_pretrained(
    cls: Any,
    uri: Uri,
    *model_args: Any,
    storage_options: StorageOptions = None,
    group: Any = None,
    checksum: Checksum = True,
    progress: ProgressOption = False,
    shardload_config: Config | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    on_report: Callable[[Report], object] | None = None,
    **options: Any,
) -> Any:
    """`cls.from_pretrained(uri, ...)`, from any store. A model gets its tensors as they arrive.

    If a process group exists, all its ranks must make the call for a model, and each byte is read
    once. For any other class, each process acts alone.

    Args:
        cls: The class of a model, tokenizer, processor or config, or an auto class.
        uri: The folder of a model or a PEFT adapter, as a path or URI. Or a checkpoint in any
            format that shardload reads, with a config beside it or passed as `config`.
        *model_args: For the class's constructor.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        group: The process group whose ranks share the read. None is the default group, if there is
            one. With False this process reads alone.
        checksum: Check the file's checksums, or else its store's. "required" refuses a load that
            nothing can verify.
        progress: True for a bar of bytes, or a function of the bytes done and in all.
        shardload_config: shardload's limits and tuning; `config` is the model's.
        include: Globs of the saved names to load. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of each name, after filtering. By default the key under
            which a trainer saved the model: "model.", "state_dict." or "model_state_dict.".
        add_prefix: Put in front of each name, after that.
        on_report: Called with the `Report` of a model's load.
        **options: Keywords of Transformers' `from_pretrained`, such as `dtype`, `device_map`,
            `variant`, `subfolder` and `config`, which may be a URI too.

    Returns:
        What `cls.from_pretrained` returns.
    """
    is_model = isinstance(cls, type) and issubclass(cls, torch.nn.Module | AutoClass)
    channel = channel_for(group) if is_model else Channel()
    with channel.sharing_errors():
        if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
            raise TypeError("the first argument must be a class that has from_pretrained")
        _check(options)
        asked = load_options(
            _location(uri, storage_options, options),
            storage_options=None,
            byteorder=None,
            weights_only=options.get("weights_only", True),
            config=shardload_config,
            include=include,
            exclude=exclude,
            strip_prefix=strip_prefix,
            add_prefix=add_prefix,
            checksum=checksum,
            progress=progress,
        )
        if options.get("gguf_file"):
            raise UnsupportedFormatError(
                f"{asked.location.name}: shardload does not read GGUF. Give Transformers the "
                "folder that shardload.snapshot returns."
            )
        if not is_model:
            return cls.from_pretrained(small_files.path_for(asked), *model_args, **options)
        result, reports = _model(cls, asked, channel, model_args, options)
        channel.vote()
    if on_report and reports:
        on_report(functools.reduce(joined, reports))
    return result


def save_pretrained(
    model: torch.nn.Module,
    uri: Uri,
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = "50GB",
    save_original_format: bool = True,
    group: Any = None,
    storage_options: StorageOptions = None,
    shardload_config: Config | None = None,
) -> Report:
    """The folder of `model.save_pretrained`, in any store, with no rank gathering a tensor.

    Every rank of the group must make the call. When it returns, the folder is whole and durable.
    After a failure, which is raised on all ranks, it holds the old weights or all the new ones.
    Each other file is replaced in a step of its own, just after the weights.

    Args:
        model: A model of Transformers or PEFT: plain, sharded into DTensors, or wrapped by DDP or
            `torch.compile`.
        uri: A folder, as a path or a URI, the same on all ranks.
        tokenizer: A tokenizer or processor, whose files are committed with the model's.
        overwrite: Whether to replace a model in that folder. Otherwise it is a `FileExistsError`.
        max_shard_size: As in Transformers: bytes, or a size such as "5GB".
        save_original_format: As in Transformers. False keeps the model's own names and fusions.
        group: The process group whose ranks save together. None is the default group, if any.
            With False this process saves alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        shardload_config: shardload's limits and tuning.
    """
    device = device_of(model)
    is_leader = channel_for(group, device, saving=True).rank == 0

    def prepare() -> saving.Job:
        location = Location.of(uri, storage_options)
        config = config_of(shardload_config, "shardload_config")
        if location.handle is not None:
            raise ValueError(f"{location.name} is an open file. Give a folder, as a path or a URI.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise TypeError("tokenizer must be an object that has save_pretrained")
        contents = ModelSave(location.name, model).contents(
            tokenizer,
            functools.partial(Sink, location, config) if is_leader else None,
            overwrite,
            max_shard_size=max_shard_size,
            save_original_format=save_original_format,
        )
        return saving.Job(location, config, overwrite, contents)

    return saving.save(prepare, group, device)


def _check(options: dict[str, Any]) -> None:
    """An auto class would ignore the first of these mistakes, and not explain the second."""
    if isinstance(options.get("config"), Config):
        raise TypeError("config= is the model's; pass a shardload.Config as shardload_config=")
    for dtype in map(options.get, ("dtype", "torch_dtype")):
        if isinstance(dtype, str) and dtype != "auto" and not hasattr(torch, dtype):
            raise ValueError(f"dtype must be 'auto', a torch.dtype or its name, not {dtype!r}")


def _location(uri: Any, storage_options: StorageOptions, options: dict[str, Any]) -> Location:
    location = Location.of(uri, storage_options)
    if (subfolder := options.pop("subfolder", None)) and location.handle is None:
        location = location.child(subfolder)
    if location.scheme == "file":  # they are for what it stands in for, or an adapter's base
        return Location.of(location, storage_options)
    if location.scheme != "hf":
        return location
    if options.pop("revision", None) not in (None, "main"):
        raise ValueError("give the revision in the URI, as in hf://owner/model@revision")
    token = options.get("token")
    return location if token is None else Location.of(location, {"token": token})


def _model(
    cls: Any, asked: LoadOptions, channel: Channel, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, list[Report]]:
    with ExitStack() as stack:

        def opened(location: Location) -> folder.ModelFolder:
            variant = options.get("variant")
            return stack.enter_context(folder.opened(location, asked.config, channel, variant))

        named = opened(asked.location)
        adapter = named if named.has(folder.ADAPTER_CONFIG) else None
        base = adapters.base_of(adapter) if adapter else named
        base = opened(base) if isinstance(base, Location) else base
        config = options.get("config")
        config_path = None
        if isinstance(config, str | os.PathLike):
            config_path = os.fspath(options.pop("config"))
            if "://" in config_path:
                other = opened(adapters.located(config_path, asked.location))
                config_path = other.config_path(with_code=bool(options.get("trust_remote_code")))
        elif config is None and isinstance(base, folder.ModelFolder):
            base.require_config()
        load = ModelLoad(asked, channel, base, adapter)
        return load.run(cls, config_path, *args, **options), load.reports

"""Transformers: a model straight from a bucket, with no local copy of its weights."""

import copy
import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardload._api.options import Checksum, StorageOptions, Uri, load_options
from shardload._api.stream import TensorStream
from shardload._base import hosts
from shardload._base.config import Config
from shardload._base.errors import UnsupportedFormatError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._distributed.process_groups import channel_for
from shardload._hosts.transformers import pretrained_folder
from shardload._hosts.transformers.pending import Feed, PendingTensor
from shardload._model.hugging_face.conversions import OLDEST_TRANSFORMERS
from shardload._planning.selection import Selected
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.progress import ProgressOption
from shardload._read.restarts import require_same_listing
from shardload._storage.location import Location

hosts.require("transformers", OLDEST_TRANSFORMERS, extra="transformers")

import transformers  # noqa: E402
from transformers.core_model_loading import dot_natural_key  # noqa: E402
from transformers.integrations import is_deepspeed_zero3_enabled  # noqa: E402
from transformers.models.auto.auto_factory import _get_model_class  # noqa: E402

__all__ = ["from_pretrained"]

# A config would swallow these, but they are for the loader.
_NOT_OVERRIDES = ("dtype", "torch_dtype", "quantization_config", "trust_remote_code")


def from_pretrained(
    cls: Any,
    uri: Uri,
    *model_args: Any,
    storage_options: StorageOptions = None,
    group: Any = None,
    checksum: Checksum = True,
    progress: ProgressOption = False,
    shardload_config: Config | None = None,
    **options: Any,
) -> Any:
    """`cls.from_pretrained(uri, ...)`, fed with tensors as they arrive from any store.

    If a process group exists, all its ranks must make the call, and each byte is read once.

    Args:
        cls: A model class, or an auto class such as `AutoModelForCausalLM`.
        uri: The model's folder, as a path or URI, or the weights' file in it.
        *model_args: For the model's constructor.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        group: The process group whose ranks share the read. None is the default group, if there is
            one. With False this process reads alone.
        checksum: Check the file's checksums, or else its store's. "required" refuses a load that
            nothing can verify.
        progress: True for a bar of bytes, or a function of the bytes done and in all.
        shardload_config: shardload's limits and tuning; `config` is the model's.
        **options: Keywords of Transformers' `from_pretrained`, such as `dtype`, `device_map`,
            `variant`, `subfolder` and `config`.

    Returns:
        What `cls.from_pretrained` returns.
    """
    channel = channel_for(group)
    with channel.sharing_errors(), tempfile.TemporaryDirectory() as scratch:
        asked = load_options(
            _location(uri, storage_options, options),
            storage_options=None,
            byteorder=None,
            weights_only=options.get("weights_only", True),
            config=shardload_config,
            checksum=checksum,
            progress=progress,
        )
        folder, file = pretrained_folder.split(asked.location, options.pop("subfolder", None) or "")
        usual = pretrained_folder.weight_names(
            options.pop("variant", None), options.pop("use_safetensors", None)
        )
        names = [file] if file else usual
        contents = channel.from_leader(
            lambda: pretrained_folder.read(
                folder,
                asked.config,
                names,
                needs_config=options.get("config") is None,
                with_code=bool(options.get("trust_remote_code")),
            )
        )
        contents.copy_to(Path(scratch))
        # As in Transformers, an auto class spends its overrides on the model's config.
        overrides = options if issubclass(cls, torch.nn.Module) else {}
        cls, config, options = _class_and_config(cls, scratch, options)
        if not file and (named := getattr(config, "transformers_weights", None)) is not None:
            weights = pretrained_folder.named_by_config(folder, named)
        elif contents.weights is None:
            raise pretrained_folder.no_weights(folder, names)
        else:
            weights = folder.child(contents.weights)
        _require_supported(weights, config)
        with _arriving(channel, replace(asked, location=weights)) as state:
            result = cls.from_pretrained(
                None, *model_args, config=config, state_dict=state, **options
            )
        model = result[0] if isinstance(result, tuple) else result
        model.name_or_path = model.config.name_or_path = folder.name
        if model.can_generate() and options.get("generation_config") is None:
            _read_generation_config(model, Path(scratch), overrides)
        channel.vote()
    return result


def _location(uri: Any, storage_options: StorageOptions, options: dict[str, Any]) -> Location:
    location = Location.of(uri, storage_options)
    token, revision = options.pop("token", None), options.pop("revision", None)
    if location.scheme != "hf":
        return location  # as for a local folder, the two mean nothing
    if revision not in (None, "main"):
        raise ValueError("give the revision in the URI, as in hf://owner/model@revision")
    return location if token is None else Location.of(location, {"token": token})


def _class_and_config(cls: Any, folder: str, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Also returns the options that are left once the config has taken its own."""
    options = dict(options)
    config, is_auto = options.pop("config", None), not issubclass(cls, torch.nn.Module)
    trust = {"trust_remote_code": bool(options.get("trust_remote_code"))}
    if not isinstance(config, transformers.PreTrainedConfig):
        kept = {name: options.pop(name) for name in _NOT_OVERRIDES if name in options}
        config, options = (
            transformers.AutoConfig if is_auto else cls.config_class
        ).from_pretrained(
            config or folder, return_unused_kwargs=True, **(trust if is_auto else {}), **options
        )
        options = {**options, **kept}
        options.pop("name_or_path", None)
    return *(_chosen_by(cls, config, **trust) if is_auto else (cls, config)), options


def _chosen_by(auto: Any, config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    """An auto class takes no state dict, so ask it which class it would use, with which config."""
    is_remote = trust_remote_code and auto.__name__ in getattr(config, "auto_map", ())
    if is_remote or type(config) not in auto._model_mapping:
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        return type(model), config
    cls = _get_model_class(config, auto._model_mapping)
    if cls.config_class is not config.sub_configs.get("text_config"):
        return cls, config
    text = config.get_text_config()  # the language model alone, out of a multimodal checkpoint
    if (quantization := getattr(config, "quantization_config", None)) is not None:
        text.quantization_config = quantization
    return cls, text


def _require_supported(weights: Location, config: Any) -> None:
    """Transformers would read more than the tensors of one checkpoint for these."""
    quantization = getattr(config, "quantization_config", None)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method == "torchao" and ".safetensors" in weights.uri.rpartition("/")[2]:
        cause = "torchao keeps its tensors' layout in the files' metadata"
    elif getattr(type(config), "extra_files", ()):
        cause = "this kind of model has weights in further files"
    else:
        return
    raise UnsupportedFormatError(
        f"{weights.name} cannot be streamed: {cause}. Download the folder, and load it with "
        "Transformers itself."
    )


@contextmanager
def _arriving(channel: Channel, asked: LoadOptions) -> Iterator[dict[str, Any]]:
    """The state dict. It is read in the order that Transformers asks in, so that little waits."""
    saved: list[Selected] = []

    def arrange(checkpoint: Checkpoint) -> Selected:
        saved.append(selected := checkpoint.selected)
        names = sorted(selected.tensors, key=dot_natural_key)
        return replace(selected, tensors={name: selected.tensors[name] for name in names})

    tensors = TensorStream(asked, channel, CPU, arrange)
    # The other ranks must hear of an error in Transformers before the stream closes on them.
    with tensors, channel.sharing_errors():
        if is_deepspeed_zero3_enabled():  # it takes only real tensors
            yield dict(tensors)
            return
        manifest, infos = saved[0].manifest, saved[0].tensors
        # dtype="auto" takes the first tensor's, and safetensors lists them by name.
        names = sorted(infos) if manifest.format.startswith("safetensors") else list(infos)
        feed = Feed(manifest.uri, tensors)
        try:
            yield {name: PendingTensor(feed, infos[name]) for name in names}
            feed.finish()
        finally:
            feed.stop()
        # The stream starts again by itself, but Transformers has only seen the first listing.
        require_same_listing(manifest, saved[-1].manifest)


def _read_generation_config(model: Any, folder: Path, options: dict[str, Any]) -> None:
    settings = vars(transformers.GenerationConfig())
    overrides = {name: value for name, value in options.items() if name in settings}
    read = functools.partial(transformers.GenerationConfig.from_pretrained, folder, **overrides)
    if (folder / pretrained_folder.GENERATION_CONFIG).exists():
        model.generation_config = read()
    elif (folder / pretrained_folder.CONFIG).exists():  # older models keep those settings there
        model.generation_config = read(
            config_file_name=pretrained_folder.CONFIG, _from_model_config=True
        )

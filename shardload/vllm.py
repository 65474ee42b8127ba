"""`--load-format shardload` for vLLM, which finds it through an entry point."""

import copy
import fnmatch
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import torch

from shardload._api.options import load_options
from shardload._api.stream import TensorStream
from shardload._base import hosts
from shardload._base.config import Config
from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed
from shardload._distributed.channel import Channel
from shardload._distributed.node import this_device
from shardload._distributed.process_groups import channel_for
from shardload._formats.listing import in_natural_order
from shardload._planning.selection import Selected, records_under
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._storage import origin
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._storage.store import version_of

hosts.require("vllm", "0.35", extra="vllm")

from vllm import distributed  # noqa: E402
from vllm.logger import init_logger  # noqa: E402
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader  # noqa: E402
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight  # noqa: E402

from shardload._hosts.vllm.config_only import ConfigOnlyModel, Named  # noqa: E402

__all__ = ["ModelLoader", "register"]

NameTest = Callable[[str], bool]

_FOR_EVERY_READ = ("checksum", "weights_only", "device")
_FOR_THE_MODEL = ("include", "exclude", "strip_prefix", "add_prefix")
_FOR_VLLM = ("enable_weights_track",)
_KEYS = ("uri", "storage_options", "config", *_FOR_EVERY_READ, *_FOR_THE_MODEL, *_FOR_VLLM)
_MISTRAL_FILES = "consolidated*.safetensors"

logger = init_logger("vllm.shardload")  # only loggers under "vllm" are shown


def register() -> None:
    """Make "shardload" a load format. vLLM calls this in each of its processes."""
    register_model_loader("shardload")(ModelLoader)


class ModelLoader(DefaultModelLoader):
    """vLLM's own loader, with its check for missing weights, fed by `shardload.stream`.

    Args:
        load_config: vLLM's. The keys of its `model_loader_extra_config` are in docs/vllm.md.
    """

    def __init__(self, load_config: Any) -> None:
        self._settings = settings = _checked(load_config.model_loader_extra_config)
        inherited = copy.copy(load_config)
        inherited.model_loader_extra_config = _only(settings, _FOR_VLLM)
        super().__init__(inherited)
        self._config = _config(settings.get("config"))
        self._device = settings.get("device", "cpu")
        self._served: str | None = None  # the model that "uri" and the filters are for
        self._hf_config: Any = None  # of that model, before building it fills in a dtype
        self._feed: Generator[Named, None, None] | None = None
        self.reports: list[Report] = []  # of the last load, one for each checkpoint in it

    def download_model(self, model_config: Any) -> None:
        """Nothing is copied to disk."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # A draft model is loaded with its target's load config, and must not get its weights.
        target = getattr(vllm_config.speculative_config, "target_model_config", None)
        self._served = (target or vllm_config.model_config).model
        if model_config.model == self._served:
            self._hf_config = copy.deepcopy(model_config.hf_config)
        return super().load_model(vllm_config, model_config, prefix)

    def reload_model(self, *args: Any, **kwargs: Any) -> None:
        # Only a loader that overrides this is kept. A new one would read "uri" for any new path.
        super().reload_model(*args, **kwargs)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with closing(self._weights(model_config, model, self._group())) as self._feed:
            try:
                super().load_weights(model, model_config)
                # A model may stop early, but a store's checksum is known only at the end.
                deque(self._feed, maxlen=0)
            finally:
                self._feed = None

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[Named]:
        if self._feed:
            return self._feed
        # Outside `load_weights`, vLLM may ask on some ranks only, as it does after a fault. And
        # experts may have moved between the ranks since then.
        self.local_expert_ids = None
        return self._weights(model_config, model, None)

    def _group(self) -> Any:
        if not distributed.model_parallel_is_initialized():
            return None
        ranks = distributed.get_tp_group()
        return ranks.cpu_group if self._device == "cpu" else ranks.device_group

    def _weights(self, model_config: Any, model: Any, group: Any) -> Generator[Named, None, None]:
        self.reports, self.counter_before_loading_weights = [], time.perf_counter()
        main = self.Source(
            model_config.model,
            model_config.revision,
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        self._served = self._served or model_config.model
        for source in (main, *getattr(model, "secondary_weights", ())):
            is_served = source.model_or_path == self._served
            is_the_model = is_served and source is main
            filters = _only(self._settings, _FOR_THE_MODEL) if is_the_model else {}
            found = [self._options(each, filters) for each in self._checkpoints(source, is_served)]
            is_unused = None if filters else source.is_unused_weight
            tensors: Iterator[Named]
            with closing(self._read_all(found, is_unused, group)) as tensors:
                if is_the_model and "uri" in self._settings:
                    tensors = self._checked_model(model, model_config, found, tensors, group)
                for name, tensor in tensors:
                    yield source.prefix + name, tensor

    def _checked_model(
        self,
        model: Any,
        model_config: Any,
        found: list[LoadOptions],
        tensors: Iterator[Named],
        group: Any,
    ) -> Iterator[Named]:
        model_config = copy.copy(model_config)
        model_config.hf_config = self._hf_config or model_config.hf_config
        built = ConfigOnlyModel(model, model_config, self.load_config, found[0].location.name)
        if not built.depends_on_headers:
            return tensors
        listings = (self._selected(options, group).tensors for options in found)
        built.compare_with({name: info for each in listings for name, info in each.items()})
        return built.checking_head(tensors)

    def _checkpoints(self, source: Any, is_served: bool) -> list[Location]:
        uri = self._settings.get("uri") if is_served else None
        root = Location.of(uri or _own_uri(source.model_or_path, source.revision))
        # One store's credentials are no settings for another.
        snapshot = self._served if self._served and origin.source_name(self._served) else None
        own = Location.of(self._settings.get("uri") or snapshot or root)
        if origin.followed(root).scheme == origin.followed(own).scheme:
            root = Location.of(root, self._settings.get("storage_options"))
        root = root.child(source.subfolder) if source.subfolder else root
        patterns = source.allow_patterns_overrides
        # vLLM takes Mistral's own config from a folder that has Mistral's own weights.
        for pattern in patterns or (() if uri else (_MISTRAL_FILES,)):
            if found := _matching(root, pattern, self._config):
                return found
        if patterns:
            raise FileNotFoundError(
                f"{root.name} has no file like {listed(patterns)}, which this model needs, or "
                "cannot be listed. Pass the model's whole folder."
            )
        return [root]

    def _options(self, location: Location, filters: dict[str, Any]) -> LoadOptions:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise UnsupportedFormatError(
                f"{location.name} holds torchao's flattened tensors. Use --load-format auto."
            )
        return load_options(
            location,
            storage_options=None,
            byteorder=None,
            weights_only=self._settings.get("weights_only", True),
            checksum=self._settings.get("checksum", True),
            config=self._config,
            progress=None if self.load_config.use_tqdm_on_load else False,
            **filters,
        )

    def _channel(self, group: Any) -> Channel:
        return channel_for(False if group is None else group, self._device)

    def _selected(self, options: LoadOptions, group: Any) -> Selected:
        return run(options, self._channel(group), lambda opened: opened.selected, head_start=None)

    def _read_all(
        self, found: list[LoadOptions], is_unused: NameTest | None, group: Any
    ) -> Generator[Named, None, None]:
        for options in found:
            yield from self._read(options, is_unused, group)

    def _read(
        self, options: LoadOptions, is_unused: NameTest | None, group: Any
    ) -> Iterator[Named]:
        own = self.local_expert_ids
        # A store's checksum covers all experts, and only the ranks together read all.
        if not is_unused and (own is None or options.reading.required):
            yield from self._stream(options, group)
            return
        selected = self._selected(options, group)
        # A draft head may want a sliver of its target's checkpoint.
        used = [name for name in selected.tensors if is_unused is None or not is_unused(name)]
        names = used or list(selected.tensors)
        experts = {n for n in names if own is not None and should_skip_weight(n, set())}
        versions = {file.name: version_of(file) for file in selected.manifest.files}
        options = replace(options, location=replace(options.location, versions=versions))
        if shared := set(names) - experts:
            yield from self._stream(options, group, shared)
        if mine := {name for name in experts if not should_skip_weight(name, own)}:
            yield from self._stream(options, None, mine)

    def _stream(
        self, options: LoadOptions, group: Any, names: Collection[str] | None = None
    ) -> Iterator[Named]:
        def narrowed(checkpoint: Checkpoint) -> Selected:
            return _only_named(checkpoint.selected, names or ())

        device = this_device(options.location.name, self._device)
        with TensorStream(
            options, self._channel(group), device, narrowed if names else None
        ) as tensors:
            yield from (t for t in tensors if not should_skip_weight(t[0], self.local_expert_ids))
        self.reports.append(tensors.report)
        logger.info("%s", tensors.report)


def _only_named(selected: Selected, names: Collection[str]) -> Selected:
    """In the order of their records, which keeps neighbours in one request."""
    kept = [info for name, info in selected.tensors.items() if name in names]
    kept.sort(key=lambda info: min(records_under([info]), default=0))
    skipped = records_under(info for name, info in selected.tensors.items() if name not in names)
    tensors = {info.name: info for info in kept}
    return replace(selected, tensors=tensors, skipped=selected.skipped | skipped)


def _checked(settings: Any) -> dict[str, Any]:
    where = "--model-loader-extra-config"
    if not isinstance(settings, dict):
        raise ValueError(f"{where} must be a JSON object for --load-format shardload")
    if unknown := [key for key in settings if key not in _KEYS]:
        raise ValueError(
            f"{where} has {listed(unknown)}, but --load-format shardload takes only "
            f"{listed(_KEYS, len(_KEYS))}"
        )
    if "uri" in settings and not (
        isinstance(settings["uri"], str | os.PathLike) and settings["uri"]
    ):
        raise ValueError(
            f"{where}: 'uri' must be a path or a URI; leave it out for the model's own"
        )
    if not isinstance(settings.get("weights_only", True), bool):
        raise ValueError(f"{where}: 'weights_only' must be true or false, without quotes")
    return dict(settings)


def _only(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def _config(setting: Any) -> Config:
    if isinstance(setting, str | os.PathLike):
        return Config.from_file(setting)
    return setting if isinstance(setting, Config) else Config(**(setting or {}))


def _own_uri(model: str, revision: str | None) -> str:
    """To vLLM, a model that is not a path is a repository on the Hub."""
    if "://" in model or os.path.exists(model):
        return model
    return f"hf://{model}@{quote(revision, safe='')}" if revision else f"hf://{model}"


def _matching(root: Location, pattern: str, config: Config) -> list[Location]:
    """The files under `root` that a glob matches. A plain name needs no right to list."""
    found = [root]
    *folders, last = pattern.split("/")
    if not set(pattern) & set("*?["):
        return [root.child(pattern)]
    with Source(root, config) as source:
        for part in (*(f"{folder}/" for folder in folders), last):
            found = [
                folder.child(name.rstrip("/"))
                for folder in found
                for name in sorted(source.names_in(folder.path) or (), key=in_natural_order)
                if fnmatch.fnmatchcase(name, part) and name.endswith("/") == part.endswith("/")
            ]
    return found

"""Transformers' own `from_pretrained`, with the reading of tensors replaced."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, core_model_loading, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.models.auto import auto_factory
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from shardload._base.errors import MismatchError, UnsupportedFormatError
from shardload._base.text import listed, printable
from shardload._distributed.channel import Channel
from shardload._formats import shard_files
from shardload._hosts.transformers import mtp
from shardload._hosts.transformers.folder import ModelFolder
from shardload._hosts.transformers.rebinding import rebound, redirected, uses
from shardload._hosts.transformers.weights import Weights, arriving
from shardload._planning.selection import Selection
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._storage.location import Location

AutoClass = auto_factory._BaseAutoModelClass
# Transformers itself would read files of these names, and convert what it finds in them.
_HUB_ENDINGS = (".safetensors", ".bin")
_TRAINERS_FORMATS = ("dcp", "deepspeed", "torch-ranks")


class ModelLoad:
    """One call. `base` is the model's folder, or its id on the Hub."""

    def __init__(
        self,
        asked: LoadOptions,
        channel: Channel,
        base: ModelFolder | str,
        adapter: ModelFolder | None,
    ) -> None:
        self._asked, self._adapter = asked, adapter
        self._folder = base if isinstance(base, ModelFolder) else None
        self._path = base if isinstance(base, str) else base.path
        # Transformers downloads a model of the Hub into each machine's own cache.
        self._channel = channel if self._folder else Channel()
        self._reading, self._overrides = ExitStack(), ExitStack()
        self._checkpoint = ""  # the local path that stands for it
        self._is_found_by_host = False
        self._weights: Weights | None = None
        self._extra: dict[str, Any] = {}
        self.reports: list[Report] = []

    def run(self, cls: Any, config_path: str | None, *args: Any, **options: Any) -> Any:
        """With `config_path`, the config comes from there."""
        with self._overrides, self._reading:
            if self._folder and (options.get("trust_remote_code") or options.get("target_lang")):
                self._folder.fetch_the_rest()  # a speech model has a file for each language
            if issubclass(cls, AutoClass):
                options.setdefault("trust_remote_code", False)  # no rank may wait at a prompt
                result = self._auto(cls, config_path or self._path, *args, **options)
            else:
                options |= {"config": config_path} if config_path else {}
                result = self._redirected(cls, self._path).from_pretrained(
                    self._path, *args, **options
                )
        weights, self._weights = self._weights, None
        if self._folder and weights:
            model = result[0] if isinstance(result, tuple) else result
            _rename(model, self._path, self._folder.location.name)
            if not (self._is_plain and self._folder.is_original):
                mtp.read_on_first_use(model, self._options(self._checkpoint), weights.manifest)
        return result

    @property
    def _is_plain(self) -> bool:
        """Whether Transformers would have read the same tensors by itself."""
        return self._is_found_by_host and self._asked.selection == Selection()

    def _auto(self, cls: Any, path: str, *args: Any, **options: Any) -> Any:
        def then_redirected(choose: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: self._redirected(choose(*args), path)

        return rebound(
            vars(AutoClass)["from_pretrained"].__func__,
            find_adapter_config_file=lambda *_, **__: None,  # `path` is the base model's already
            _get_model_class=then_redirected(auto_factory._get_model_class),
            add_generation_mixin_to_remote_model=then_redirected(
                auto_factory.add_generation_mixin_to_remote_model
            ),
        )(cls, path, *args, **options)

    def _redirected(self, cls: Any, path: str) -> Any:
        if not issubclass(cls, PreTrainedModel):
            raise TypeError(
                f"{cls.__name__} is no PreTrainedModel, and reads its weights in its own way. "
                "Give it the folder that shardload.snapshot returns."
            )
        own = vars(PreTrainedModel)["from_pretrained"].__func__
        if self._folder and getattr(cls.from_pretrained, "__func__", None) is not own:
            self._folder.fetch_the_rest()

        def from_pretrained(
            subclass: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
        ) -> Any:
            if pretrained_model_name_or_path != path or self._weights:  # a further model
                return own(cls, pretrained_model_name_or_path, *args, **options)
            if self._adapter:
                given = options.get("adapter_kwargs") or {}
                options["adapter_kwargs"] = given | {"_adapter_model_path": self._adapter.path}
            return rebound(
                own,
                get_distributed_checkpoint_dir=lambda *_: None,  # a format like any other
                _get_resolved_checkpoint_files=self._find,
                _get_dtype=self._start,
            )(subclass, self._path, *args, **options)

        return redirected(cls, from_pretrained, self._load)

    def _find(self, **how: Any) -> tuple[list[str], Any]:
        """Transformers' choice of files, or else whatever checkpoint the folder stands for."""
        folder, named = self._folder, how.get("transformers_explicit_filename")
        if folder and named is not None and not folder.file:
            named = shard_files.relative_path(folder.location.child(CONFIG_NAME).name, named)
        if folder and (named := folder.file or named):
            self._checkpoint = os.path.join(folder.path, named)
            return [self._checkpoint], None
        look_up = rebound(
            modeling_utils._get_resolved_checkpoint_files, get_checkpoint_shard_files=self._index
        )
        try:
            files, metadata = look_up(**how)
        except OSError as error:
            if not folder:
                raise
            if self._adapter is folder or how["variant"] or how["use_safetensors"] is not None:
                said = printable(str(error).replace(folder.path, folder.location.name))
                raise FileNotFoundError(
                    f"{said} Check variant= and subfolder=, or name the weights' file in the URI."
                ) from None
            self._checkpoint = folder.path
            return [self._checkpoint], None
        self._checkpoint, self._is_found_by_host = self._checkpoint or files[0], True
        return files, metadata

    def _index(self, folder: str, index: str, **how: Any) -> tuple[list[str], Any]:
        """Our reader follows it. On the Hub, Transformers first downloads the shards."""
        self._checkpoint = index
        if self._folder:
            return [index], None
        return modeling_utils.get_checkpoint_shard_files(folder, index, **how)

    def _index_metadata(self, folder: ModelFolder) -> Any:
        """It may give the dtype."""
        folder.fetch([os.path.relpath(self._checkpoint, folder.path)], alone=True)
        try:
            return modeling_utils.get_checkpoint_shard_files(folder.path, self._checkpoint)[1]
        except (ValueError, LookupError, TypeError, AttributeError):
            return None  # our reader takes it, or says what is wrong with it

    def _start(
        self, dtype: Any, files: list[str], config: Any, metadata: Any, _: Any, *rest: Any
    ) -> Any:
        """Transformers asks for the dtype once it knows the files, and before it builds a model."""
        quantizer = rest[-1]
        if (
            quantizer is not None
            and quantizer.pre_quantized
            and quantizer.quantization_config.quant_method == "torchao"
            and ".safetensors" in os.path.basename(self._checkpoint)
        ):
            raise UnsupportedFormatError(
                f"{self._options(self._checkpoint).location.name} cannot be streamed: torchao "
                "keeps its tensors' layout in the files' metadata. Give Transformers the folder "
                "that shardload.snapshot returns."
            )
        folder, names = self._folder, type(config).extra_files
        if folder:
            folder.fetch(empty=names)
            if config.dtype is None and self._checkpoint.endswith(".json"):
                metadata = self._index_metadata(folder)
        top = folder.path if folder else os.path.dirname(self._checkpoint)
        for path in filter(os.path.isfile, (os.path.join(top, name) for name in names)):
            with arriving(self._options(path, Selection()), self._channel, self.reports) as extra:
                self._extra |= extra.whole()
        files[:] = [f"{path} (streamed)" for path in files]  # so that no quantizer opens them
        try:
            weights = self._open()
        except UnsupportedFormatError as error:
            if folder and self._checkpoint == folder.path:  # Transformers found no weights either
                raise FileNotFoundError(str(error)) from None
            raise
        return modeling_utils._get_dtype(dtype, None, config, metadata, weights.first_file, *rest)

    def _open(self, *, as_saved: bool = False) -> Weights:
        asked = self._options(self._checkpoint)
        reading = arriving(asked, self._channel, self.reports, as_saved=as_saved)
        self._weights = weights = self._reading.enter_context(reading)
        return weights

    def _load(self, model: Any, _state: Any, _files: Any, load_config: Any) -> Any:
        weights = self._weights
        assert weights is not None
        if self._fits_better_as_saved(model, weights):
            self._reading.close()
            weights = self._open(as_saved=True)
        self._override(model, "_load_pretrained_model", self._load_adapter)
        if self._folder and not any(map(self._folder.has, (CONFIG_NAME, GENERATION_CONFIG_NAME))):
            self._override(model, "adjust_generation_fn", functools.partial(_without_files, model))
        is_own = self._is_state_dict_of(model, weights, load_config)
        if is_own:
            load_config = replace(load_config, weight_mapping=[])
        result = _fill(model, weights, self._extra, load_config)
        self._extra = {}
        if is_own:  # save_pretrained then converts, as for a model that was built from its config
            vars(model).pop("_weight_conversions", None)
        if not (weights.feed.is_used or self._is_plain):
            raise MismatchError(
                f"{weights.manifest.uri} has no tensor of a {type(model).__name__}: it has "
                f"{listed(list(weights.pending), 3)}, and the model has "
                f"{listed(list(model.state_dict()), 3)}. Make the names fit with include=, "
                "strip_prefix= and add_prefix=."
            )
        self._reading.close()
        return result

    def _load_adapter(
        self, model: Any, state_dict: Any, checkpoint_files: list[str], load_config: Any, **how: Any
    ) -> Any:
        folder, [path] = self._adapter, checkpoint_files
        location = folder.location_of(path) if folder else Location.of(path)
        asked = replace(self._asked, location=location, selection=Selection())
        with arriving(asked, self._channel, self.reports) as weights:
            return _fill(model, weights, {}, load_config, **how)

    def _fits_better_as_saved(self, model: Any, weights: Weights) -> bool:
        """The key "model" may be no trainer's, but one of the model's own submodules."""
        if self._asked.selection != Selection():
            return False
        own, prefix = model.state_dict().keys(), model.base_model_prefix
        fitting = sum(name in own or f"{prefix}.{name}" in own for name in weights.pending)
        return len(own & weights.manifest.tensors.keys()) > fitting

    def _is_state_dict_of(self, model: Any, weights: Weights, load_config: Any) -> bool:
        """Some conversions keep a tensor's name, and must not be made a second time."""
        manifest = weights.manifest
        is_trainers = manifest.format.startswith(_TRAINERS_FORMATS)
        if not is_trainers and any(file.path.endswith(_HUB_ENDINGS) for file in manifest.files):
            return False
        if load_config.hf_quantizer is not None and load_config.hf_quantizer.pre_quantized:
            return False
        own, prefix = model.state_dict(), model.base_model_prefix
        transforms = load_config.weight_mapping
        converters = [t for t in transforms if isinstance(t, core_model_loading.WeightConverter)]
        renamings = [t for t in transforms if t not in converters]
        key_of = core_model_loading.rename_source_key
        return all(
            key_of(name, [], [], prefix, own)[0] in own
            for name in weights.pending
            if key_of(name, renamings, converters, prefix, own)[0] in own
        )

    def _options(self, path: str, selection: Selection | None = None) -> LoadOptions:
        location = self._folder.location_of(path) if self._folder else Location.of(path)
        return replace(self._asked, location=location, selection=selection or self._asked.selection)

    def _override(self, model: Any, method: str, replacement: Callable[..., Any]) -> None:
        """On this model alone, until the call ends."""
        vars(model)[method] = replacement
        self._overrides.callback(vars(model).pop, method)


def _fill(model: Any, weights: Weights, extra: dict[str, Any], load_config: Any, **how: Any) -> Any:
    load = type(model)._load_pretrained_model
    if uses(load, "convert_and_load_state_dict_in_model"):
        load = rebound(load, convert_and_load_state_dict_in_model=weights.feed.convert)
    state = weights.whole() if is_deepspeed_zero3_enabled() else weights.pending  # only real ones
    return load(model, state | extra, None, load_config, **how)


def _without_files(
    model: Any, generation_config: Any, is_auto: bool, pipeline: Any, _: str, **options: Any
) -> None:
    type(model).adjust_generation_fn(model, generation_config, is_auto, pipeline, None, **options)


def _rename(model: Any, path: str, name: str) -> None:
    """An adapter that is trained on the model records this name as its base."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.name_or_path == path:
            module.name_or_path = module.config.name_or_path = name

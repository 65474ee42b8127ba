"""Finds which part of a PEFT model a checkpoint holds, and gives its entries the model's keys."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shardload._base import hosts
from shardload._base.errors import MismatchError, ShardloadError
from shardload._base.text import listed, printable, quoted
from shardload._model.demand_builder import DemandBuilder
from shardload._model.hugging_face.tiling import Inexpressible, Tiling
from shardload._model.locating import SavedModel
from shardload._model.names import ModelNames, canonical
from shardload._model.peft import settings
from shardload._model.peft.stand_in import StandIn
from shardload._model.weights import NotExpected
from shardload._read.settings_files import settings_beside

OLDEST_PEFT = "0.22"

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model."
_USE_PEFT = "Load it with peft.set_peft_model_state_dict(model, shardload.load(uri))."


class Part(NamedTuple):
    saved: SavedModel
    not_expected: NotExpected


def peft_model_in(model: Any) -> Any:
    """The PEFT model that `model` is or only wraps, if any."""
    peft = sys.modules.get("peft")
    for path, inner in model.named_modules() if peft and isinstance(model, torch.nn.Module) else ():
        if canonical(path):
            break
        if peft and isinstance(inner, peft.PeftModel):
            return inner if hosts.installed("peft", OLDEST_PEFT) else None
    return None


class Parts:
    """`root` is the PEFT model `model`, or wraps it. Nothing here changes it."""

    def __init__(
        self, demands: DemandBuilder, root: torch.nn.Module, model: Any, names: ModelNames
    ) -> None:
        self._demands, self._uri, self._names = demands, demands.uri, names
        self._root, self._model = root, model

    def find(
        self,
        saved: SavedModel,
        adapter: str | None,
        as_base: Callable[[torch.nn.Module], SavedModel],
    ) -> Part | None:
        """None if it has the model's own names. `as_base` finds an unwrapped model in it."""
        tensors = [i.path[0] for i in self._demands.tensors_in(saved.entries) if len(i.path) == 1]
        foreign = {canonical(name) for name in tensors if not self._names.has(name)}
        if tensors and not foreign and adapter is None:
            return None
        file = self._demands.manifest.files[0].name.rpartition("/")[2]
        is_adapter = adapter is not None or file.startswith(_WEIGHTS)
        with self._refusing("tell which tensors are its adapters'"):
            stand_in = StandIn(self._root, self._model)
            keys = {name: stand_in.saved_keys(name) for name in self._model.peft_config}
        if is_adapter or any(not foreign.isdisjoint(names) for names in keys.values()):
            return self._adapter(stand_in, saved, self._chosen(adapter), keys)
        return None if len(foreign) < len(tensors) else self._base(stand_in, as_base)

    def _chosen(self, adapter: str | None) -> str:
        known = list(self._model.peft_config)
        if adapter in known or (adapter is None and len(known) == 1):
            return adapter or known[0]
        raise MismatchError(
            f"{self._uri} is a PEFT adapter, and the model has {listed(known)}. Say which of those "
            "it is for with adapter_name=."
        )

    def _adapter(
        self,
        stand_in: StandIn,
        saved: SavedModel,
        adapter: str,
        keys: Mapping[str, Mapping[str, str | None]],
    ) -> Part:
        self._require_unmerged()
        config, own = self._saved_config(adapter), set(keys[adapter].values())
        self._require_prompt_is_all(stand_in, adapter, own)
        if made := [name for name, key in keys[adapter].items() if key is None]:
            raise self._refusal(f"PEFT saves {listed(made, 3)} in another form than the model has")
        infos = self._demands.tensors_in(saved.entries)
        dense = {i.path[0]: i for i in infos if len(i.path) == 1 and i.kind == "dense"}
        tilings = {canonical(n): Tiling.of(i.parts[0], i.parts[0].dtype) for n, i in dense.items()}
        with self._refusing(f"load it into the adapter {quoted(adapter)}"):
            copies = stand_in.copies(adapter, tilings, config)
        filled = {key: t.node() for key, t in copies if key is not None}
        if any(key is None for key, _ in copies):
            raise self._refusal("PEFT would rebuild some of the model's modules for it")
        if unused := _unused(tilings, [source for _, source in copies]):
            # PEFT saves trained embeddings under a second name too, which it does not load.
            with self._refusing("tell which tensors are its embeddings"):
                twice = stand_in.saved_keys(adapter, with_embeddings=True)
            unused = {name for name in unused if twice.get(name) not in filled}
        entries = {
            name: node
            for name, node in saved.entries.items()
            if name not in dense or canonical(name) in unused
        }
        others = {key for name in keys if name != adapter for key in keys[name].values() if key}
        waiting = self._warn_of_meta(stand_in, others - own - filled.keys())
        not_expected = NotExpected(self._names.tensors.keys() - own, waiting, is_base=True)
        return Part(saved._replace(entries=entries | filled, versions={}), not_expected)

    def _saved_config(self, adapter: str) -> Any:
        demands = self._demands
        found = settings_beside(demands.checkpoint.source, demands.manifest, _CONFIG)
        if found is None:
            self._warn(
                f"has no {_CONFIG} beside it, so it is taken on trust that the adapter was trained "
                "with the model's settings, such as lora_alpha."
            )
            return None
        with self._refusing(f"read its {_CONFIG}"):
            config = sys.modules["peft"].PeftConfig.from_peft_type(**found)
        if differences := list(settings.differences(config, self._model.peft_config[adapter])):
            raise MismatchError(
                f"{self._uri} does not fit the adapter {quoted(adapter)}: in its {_CONFIG}, "
                f"{printable('; '.join(differences)[:400])}. Wrap the model with that config."
            )
        return config

    def _require_prompt_is_all(self, stand_in: StandIn, adapter: str, own: set[str | None]) -> None:
        """Of an encoder that computes its prompt, PEFT saves the prompt, and not the encoder."""
        if self._model.peft_config[adapter].is_prompt_learning:
            saved = {id(stand_in.originals[key]) for key in own if key}
            encoder = self._model.prompt_encoder[adapter]
            if left := [n for n, tensor in encoder.named_parameters() if id(tensor) not in saved]:
                raise MismatchError(
                    f"{self._uri} holds a prompt encoder's output, and not its {listed(left, 3)}"
                    ". Wrap the model with inference_mode=True, or load its whole state dict."
                )

    def _base(
        self, stand_in: StandIn, as_base: Callable[[torch.nn.Module], SavedModel]
    ) -> Part | None:
        with self._refusing("take its adapters off the model"):
            base = stand_in.base()
        tensors = base.state_dict()
        keys = {
            canonical(name): stand_in.key_of(t) for name, t in tensors.items() if torch.is_tensor(t)
        }
        saved = as_base(base)
        entries = {keys.get(canonical(name)) or name: node for name, node in saved.entries.items()}
        if entries.keys().isdisjoint(keys.values()):
            return None
        if len(entries) < len(saved.entries):
            raise self._refusal("two of its names stand for one tensor of the model")
        self._require_unmerged()
        for name, config in self._model.peft_config.items():
            if setting := settings.change_to_the_base(config):
                raise MismatchError(
                    f"{self._uri} is a base model, but the adapter {quoted(name)} was made with "
                    f"{setting}, which changes the base model. Load it first, and then wrap it."
                )
        own = {stand_in.key_of(tensor) for tensor in (*base.parameters(), *base.buffers())}
        of_base = {id(stand_in.originals[key]) for key in own if key}
        added = {key for key, tensor in self._names.tensors.items() if id(tensor) not in of_base}
        unsaved = (key for key, tensor in stand_in.originals.items() if id(tensor) not in of_base)
        if not (waiting := self._warn_of_meta(stand_in, unsaved)):
            self._warn_of_copies()
        saved_versions = {canonical(path): node for path, node in saved.versions.items()}
        versions = {
            stand_in.path_of(module): saved_versions[canonical(path)]
            for path, module in base.named_modules()
            if canonical(path) in saved_versions
        }
        return Part(saved._replace(entries=entries, versions=versions), NotExpected(added, waiting))

    def _require_unmerged(self) -> None:
        layer = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
        for path, module in self._model.named_modules():
            if isinstance(module, layer) and module.merged:
                raise MismatchError(
                    f"{self._uri}: an adapter is merged into the weights of {quoted(path)}, so one "
                    "cannot be loaded without the other. Call model.unmerge_adapter() first."
                )

    def _warn_of_meta(self, stand_in: StandIn, keys: Iterable[str]) -> set[int]:
        """Returns the ids of those adapters' tensors that have yet to get values."""
        left = {key: tensor for key in sorted(keys) if (tensor := stand_in.originals[key]).is_meta}
        if left:
            self._warn(
                f"has no values for the adapter's {listed(list(map(canonical, left)), 3)}, which "
                "stay on 'meta'. Before you run the model, load the adapter's folder too, or give "
                "them memory and initialise them."
            )
        return set(map(id, left.values()))

    def _warn_of_copies(self) -> None:
        """Wrapping gave these their first values, from base weights that are now replaced."""
        wrapper = sys.modules["peft.utils.other"].AuxiliaryTrainingWrapper
        made = [path for path, module in self._model.named_modules() if isinstance(module, wrapper)]
        for config in self._model.peft_config.values():
            if getattr(config, "use_dora", False):
                made.append("use_dora")
            if getattr(config, "prompt_tuning_init", "RANDOM") != "RANDOM":
                made.append("prompt_tuning_init")
        if made:
            self._warn(
                f"replaces the base weights, but not what PEFT made of the old ones for "
                f"{listed(made, 3)}. Load the adapter's folder too, or load the base model before "
                "you wrap it."
            )

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._uri} {message}", stacklevel=2)

    def _refusal(self, cause: str) -> MismatchError:
        return MismatchError(f"{self._uri}: {cause}, which load_into cannot follow. {_USE_PEFT}")

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ShardloadError, Warning):
            raise
        except Inexpressible as error:
            raise self._refusal(f"as PEFT loads it, {error}") from error
        except Exception as error:
            cause = printable(" ".join(f"{type(error).__name__}: {error}".split())[:400])
            raise MismatchError(
                f"{self._uri}: PEFT cannot {what} ({cause}). Wrap the model as it was wrapped "
                "when it was saved."
            ) from error


def _unused(saved: Mapping[str, Tiling], copied: list[Any]) -> set[str]:
    """A conversion makes new tilings over the records of those that it takes."""
    before, taken = set(map(id, saved.values())), set(map(id, copied))
    converted = {view.record for t in copied if id(t) not in before for _, view in t.pieces}
    return {
        name
        for name, tiling in saved.items()
        if id(tiling) not in taken and converted.isdisjoint(v.record for _, v in tiling.pieces)
    }

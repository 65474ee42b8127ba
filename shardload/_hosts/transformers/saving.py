"""Runs a model's own `save_pretrained` into a temporary folder, and keeps its tensors back."""

import functools
import posixpath
import sys
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import PreTrainedModel, modeling_utils

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed
from shardload._formats.hugging_face.hf_shards import ShardEntry
from shardload._hosts.transformers.rebinding import rebound
from shardload._hosts.transformers.saved_folder import SavedFolder
from shardload._hosts.transformers.tracing import TracedTensor
from shardload._hosts.transformers.unwrapping import unwrapped
from shardload._model.layout import is_dtensor
from shardload._storage.sink import Sink
from shardload._types.file_layout import Key
from shardload._write.shares import Share

_CARD = "README.md"
Tensors = dict[str, torch.Tensor]


class ModelSave:
    """Every rank makes one, and runs it alone."""

    def __init__(self, uri: str, model: Any) -> None:
        self._uri = uri
        self._model = unwrapped(uri, model) if isinstance(model, torch.nn.Module) else model
        peft = sys.modules.get("peft")
        self._is_peft = bool(peft and isinstance(self._model, peft.PeftModel))
        if not (self._is_peft or isinstance(self._model, PreTrainedModel)):
            raise TypeError(
                f"the first argument must be a model of Transformers or PEFT, not a "
                f"{type(self._model).__name__}. shardload.save takes any other's state_dict()."
            )
        if "save_pretrained" in vars(self._model):
            raise self._refusal("has had its save_pretrained replaced")
        self._shares: dict[Key, Share] = {}
        self._files: dict[str, list[ShardEntry]] = {}

    def contents(
        self, tokenizer: Any, sink: Callable[[], Sink] | None, overwrite: bool, **options: Any
    ) -> SavedFolder:
        """Only the rank that has a `sink` brings the small files."""
        with tempfile.TemporaryDirectory(prefix="shardload-") as name:
            folder, small = Path(name), {}
            if sink and overwrite and self._is_peft:
                with sink() as old:  # PEFT adds to the model card that it finds
                    if old.exists(_CARD):
                        (folder / _CARD).write_bytes(old.read(_CARD))
            with torch.inference_mode(False), torch.no_grad():
                self._run(name, options)
            if not self._shares:
                raise self._refusal("gives Transformers' save_pretrained no tensors")
            if sink and tokenizer is not None:
                tokenizer.save_pretrained(name)
            for path in sorted(filter(Path.is_file, folder.rglob("*"))) if sink else ():
                # An adapter may name the folder as its base.
                data = path.read_bytes().replace(name.encode(), self._uri.encode())
                small[path.relative_to(folder).as_posix()] = data
        return SavedFolder(self._uri, self._shares, self._files, small, overwrite)

    def _run(self, folder: str, options: dict[str, Any]) -> None:
        model, keep = self._model, functools.partial(self._keep, folder)
        if self._is_peft or getattr(model, "_hf_peft_config_loaded", False):
            # PEFT would gather DTensors.
            options["state_dict"] = {
                name: self._traced(name, tensor) if is_dtensor(tensor) else tensor
                for name, tensor in model.state_dict().items()
            }
        if self._is_peft:
            save = rebound(type(model).save_pretrained, safe_save_file=keep, id_tensor_storage=id)
            save(model, folder, state_dict=options["state_dict"])
            return
        save = rebound(
            PreTrainedModel.save_pretrained,
            remove_tied_weights_from_state_dict=self._untied_and_traced,
            split_torch_state_dict_into_shards=_split,
            safe_save_file=keep,
            logging=_NoProgress(),
        )
        # Behind the model's class, so that an override reaches it through super().
        base = type("Base", (PreTrainedModel,), {"save_pretrained": save})
        kind: Any = type(model)
        members = {
            "__module__": kind.__module__,
            "should_save_on_this_rank": lambda *_: True,
            "gather_sharded_state_dict_for_save": lambda _, model, tensors, *__, **___: tensors,
            "barrier_after_gathered_checkpoint_save": lambda *_: None,
        }
        model.__class__ = type(kind)(kind.__name__, (kind, base), members)
        model.save_pretrained(folder, **options)

    def _untied_and_traced(self, tensors: Tensors, model: Any) -> Tensors:
        """Transformers chooses among tied names by addresses, which DTensors do not have."""
        is_sharded = any(map(is_dtensor, tensors.values()))
        parameters = model.state_dict(keep_vars=True) if is_sharded else {}
        traced: dict[str, TracedTensor] = {}
        tokens: Tensors = {}
        by_identity: dict[Hashable, torch.Tensor] = {}
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise self._refusal(f"has {listed([name])} in its state, which is no tensor")
            traced[name] = self._traced(name, tensor)
            identity: Hashable = id(parameters.get(name, tensor))
            if not traced[name].share.mesh and tensor.numel():
                identity = tensor.device, tensor.data_ptr(), tensor.nbytes
            tokens[name] = by_identity.setdefault(identity, torch.empty(1, device="cpu"))
        kept = modeling_utils.remove_tied_weights_from_state_dict(tokens, model)
        return {name: traced[name] for name in kept}

    def _keep(self, folder: str, tensors: Tensors, path: str, metadata: dict[str, str]) -> None:
        if others := metadata.keys() - {"format"}:
            raise self._refusal(f"keeps {listed(sorted(others), 3)} in its files' metadata")
        file = Path(path).relative_to(folder).as_posix()
        self._files[file] = [ShardEntry(n, t.dtype, tuple(t.shape)) for n, t in tensors.items()]
        for name, tensor in tensors.items():
            key = posixpath.join(posixpath.dirname(file), name)
            self._shares[key] = self._traced(name, tensor).share

    def _traced(self, name: str, tensor: torch.Tensor) -> TracedTensor:
        if isinstance(tensor, TracedTensor):
            return tensor
        return TracedTensor.of(self._uri, name, tensor)

    def _refusal(self, cause: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(
            f"{self._uri}: this {type(self._model).__name__} {cause}, so shardload cannot write "
            "its folder. Call its own save_pretrained."
        )


def _split(tensors: Tensors, **options: Any) -> Any:
    """The Hub's shards, which go by storages."""

    def storage(tensor: torch.Tensor) -> torch.UntypedStorage:
        return (tensor.meta if isinstance(tensor, TracedTensor) else tensor).untyped_storage()

    storages = {id(tensor): storage(tensor) for tensor in tensors.values()}
    return split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: storages[id(tensor)].nbytes(),
        get_storage_id=lambda tensor: id(storages[id(tensor)]),
        **options,
    )


class _NoProgress:
    """Transformers' logging, without the bar for shards that it does not write."""

    def tqdm(self, items: Any, **_: Any) -> Any:
        return items

    def __getattr__(self, name: str) -> Any:
        return getattr(modeling_utils.logging, name)

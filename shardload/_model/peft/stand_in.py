"""A copy of a PEFT model on `meta`, with no shards or custom code, for PEFT's code to act on.

What that code does to the copy tells which of the model's tensors each saved name stands for.
"""

import copy
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardload._base import torch_internals
from shardload._model.hugging_face.conversions import unsharded_class
from shardload._model.hugging_face.tiling import Tiling
from shardload._model.names import modules_by_prefix


class StandIn:
    """`root` is the PEFT model `model`, or wraps it. Keys are those of `root`."""

    def __init__(self, root: torch.nn.Module, model: Any) -> None:
        self._prefixes = {id(m): prefix for prefix, m in reversed(list(modules_by_prefix(root)))}
        self._copies: dict[int, Any] = {}
        # By storage, which lasts when PEFT detaches a tensor or makes it a parameter anew.
        self._keys: dict[int, str] = {}
        self._storages: list[torch.UntypedStorage] = []
        self.originals: dict[str, torch.Tensor] = {}  # with the buffers that are never saved
        self._model = self._module(model)

    def key_of(self, tensor: torch.Tensor) -> str | None:
        return self._keys.get(id(tensor.untyped_storage()))

    def path_of(self, twin: torch.nn.Module) -> str:
        return self._prefixes[id(twin)].removesuffix(".")

    def base(self) -> torch.nn.Module:
        """The model as it was before it was wrapped. This uses the stand-in up."""
        model = self._model
        return (
            model.get_base_model()
            if model.active_peft_config.is_prompt_learning
            else model.unload()
        )

    def saved_keys(self, adapter: str, *, with_embeddings: bool = False) -> dict[str, str | None]:
        """By the name that PEFT saves it under, each tensor's key. None for a derived value."""
        config = self._model.peft_config[adapter]
        config.inference_mode = True  # or a prompt encoder would be run
        saved = {}
        # Not every model can say which its embeddings are.
        missing = [NotImplementedError] * with_embeddings
        with warnings.catch_warnings(action="ignore"), suppress(*missing):
            saved = sys.modules["peft"].get_peft_model_state_dict(
                self._model, adapter_name=adapter, save_embedding_layers=with_embeddings
            )
        return {name: self.key_of(tensor) for name, tensor in saved.items()}

    def copies(
        self, adapter: str, tensors: Mapping[str, Tiling], saved_config: Any
    ) -> list[tuple[str | None, Tiling]]:
        """Each copy that PEFT makes as it loads these: the key that it goes to, and its source."""
        if saved_config is not None:  # PEFT mends what its older versions saved
            self._model.peft_config[adapter] = saved_config
        with _Recording() as recording, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            sys.modules["peft"].set_peft_model_state_dict(self._model, dict(tensors), adapter)
        # Any other source is no saved tensor, so its destination will be found missing.
        return [
            (self.key_of(to), source) for to, source in recording.copies if type(source) is Tiling
        ]

    def _module(self, module: torch.nn.Module) -> Any:
        children = torch_internals.child_modules(module)
        if torch_internals.is_activation_wrapper(module) or list(children) == ["_orig_mod"]:
            return self._module(*children.values())
        if id(module) in self._copies:
            return self._copies[id(module)]
        twin: Any = object.__new__(unsharded_class(module))
        self._copies[id(module)] = twin
        vars(twin).update((name, self._field(value)) for name, value in vars(module).items())
        torch_internals.drop_custom_code(twin)
        prefix = self._prefixes[id(twin)] = self._prefixes[id(module)]
        modules, *tensors = torch_internals.members(twin)
        modules.update((name, self._module(child)) for name, child in children.items())
        for held in tensors:
            held.update((n, self._tensor(prefix + n, t)) for n, t in held.items() if t is not None)
        return twin

    def _field(self, value: Any) -> Any:
        """PEFT changes its configs and its layers' dicts in place."""
        if isinstance(value, sys.modules["peft"].PeftConfig):
            return copy.copy(value)
        if type(value) is dict:
            if id(value) not in self._copies:
                self._copies[id(value)] = made = dict[Any, Any]()
                made.update((key, self._field(inner)) for key, inner in value.items())
            return self._copies[id(value)]
        return copy.copy(value) if isinstance(value, dict | list | set) else value

    def _tensor(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._storages.append(storage := blank.untyped_storage())
        self._keys[id(storage)], self.originals[key] = key, tensor
        return torch.nn.Parameter(blank, False) if isinstance(tensor, torch.nn.Parameter) else blank


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # `module_load` stands in for `copy_` when torch is set to swap parameters.
        if func not in (torch.Tensor.copy_, torch.Tensor.module_load):
            return func(*args, **(kwargs or {}))
        self.copies.append((args[0], args[1]))
        return args[0].detach()

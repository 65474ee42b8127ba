"""A model's and its optimizers' state dicts, under names that no wrapper or world changes."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._model import writable
from shardload._model.layout import is_dtensor, is_plain
from shardload._model.names import modules_by_prefix, unwrapped
from shardload._runs.training_state import with_python_numbers
from shardload._write import tree
from shardload._write.fingerprints import fingerprint
from shardload._write.memory import Queues
from shardload._write.shares import share_of


class ModelState:
    def __init__(self, uri: str, model: torch.nn.Module) -> None:
        self._uri = uri
        writable.require_unmanaged(uri, model, dict(model.named_parameters()))
        saved: Any = model.state_dict()  # first, since it makes FSDP2 put its shards back
        self.entries = OrderedDict((unwrapped(model, k), v) for k, v in saved.items())
        if versions := getattr(saved, "_metadata", None):
            vars(self.entries)["_metadata"] = OrderedDict(
                (unwrapped(model, path), version) for path, version in versions.items()
            )
        parameters = {
            unwrapped(model, prefix + name): tensor
            for prefix, module in modules_by_prefix(model)
            for name, tensor in torch_internals.own_tensors(module).items()
            if isinstance(tensor, torch.nn.Parameter)
        }
        self._names = {id(param): name for name, param in reversed(parameters.items())}
        # Buffers and extra state, of which each rank may have its own.
        self.local = [
            name
            for name, value in self.entries.items()
            if name not in parameters
            and not any(is_dtensor(node) for _, node, _ in tree.walk(value))
        ]

    def fingerprints(self) -> dict[str, Hashable]:
        """Of those local entries that are plain tensors."""
        tensors = {name: self.entries[name] for name in self.local}
        shares = {
            name: share_of(self._uri, name, tensor)
            for name, tensor in tensors.items()
            if isinstance(tensor, torch.Tensor) and is_plain(tensor) and not tensor.is_meta
        }
        queues = Queues(shares.values())
        return {
            name: (share.shape, share.dtype, *(fingerprint(b, queues) for _, b in share.blocks))
            for name, share in shares.items()
        }

    def split_off(self, own: Mapping[str, Hashable], rank_0s: Mapping[str, Hashable]) -> Any:
        """Leaves the local entries to rank 0, and returns those that may differ from its."""
        local = {name: self.entries.pop(name) for name in self.local}
        return {k: v for k, v in local.items() if k not in own or own[k] != rank_0s.get(k)}

    def names_in(self, optimizer: torch.optim.Optimizer) -> list[list[str | None]]:
        """By group. None for a parameter outside the model."""
        groups = optimizer.param_groups
        return [[self._names.get(id(param)) for param in group["params"]] for group in groups]

    def state_of(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Names tell several optimizers apart. Loading code of its own may need the indices."""
        state = optimizer.state_dict()
        if "param_groups" in state:
            state = {**state, "param_groups": with_python_numbers(state["param_groups"])}
        names = [name for group in self.names_in(optimizer) for name in group]
        is_torchs = all(
            getattr(getattr(optimizer, method), "__func__", None)
            is getattr(torch.optim.Optimizer, method)
            for method in ("state_dict", "load_state_dict")
        )
        if not is_torchs or torch_internals.has_load_hooks(optimizer) or None in names:
            return state
        indices = [index for group in state["param_groups"] for index in group["params"]]
        name_of = dict(zip(indices, names, strict=True))
        return {
            **state,
            "state": {name_of.get(key, key): value for key, value in state["state"].items()},
            "param_groups": [
                {**group, "params": [name_of[index] for index in group["params"]]}
                for group in state["param_groups"]
            ],
        }

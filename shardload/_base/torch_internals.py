"""Every private torch name that shardload uses. tests/test_torch_internals.py guards them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _weights_only_unpickler

BLOCKED_MODULES = frozenset(_weights_only_unpickler._blocklisted_modules)


def default_globals() -> dict[str, Any]:
    """What `weights_only=True` allows out of the box, by dotted name."""
    return _weights_only_unpickler._get_allowed_globals()


def user_globals() -> dict[str, Any]:
    """What this process has added with `add_safe_globals`."""
    return _weights_only_unpickler._get_user_allowed_globals()


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def set_view_bits(tensor: torch.Tensor, bits: dict[str, bool]) -> None:
    """Set the lazy "conj" and "neg" flags."""
    torch._utils.set_tensor_metadata(tensor, bits)


def as_saved_subclass(tensor: torch.Tensor, kind: type, state: object) -> torch.Tensor:
    return torch._tensor._rebuild_from_type_v2(lambda: tensor, kind, (), state)


@contextmanager
def rebuilding_on(map_location: Any) -> Iterator[None]:
    """Tell torch's rebuild functions where wrapper subclasses go, as `torch.load` does."""
    state = torch.serialization._serialization_tls
    before, state.map_location = state.map_location, map_location
    try:
        yield
    finally:
        state.map_location = before
        torch._utils._sparse_tensors_to_validate.clear()  # it would keep them alive


def coo_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Also for an uncoalesced tensor, which `indices()` refuses."""
    return tensor._indices()


def strided_shard_factor(placement: object) -> int | None:
    """The split factor of a `_StridedShard`; None for any other placement."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return int(placement.split_factor) if isinstance(placement, _StridedShard) else None


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]


def nested_layout(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The sizes, strides and offsets of a strided nested tensor's members."""
    sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    return sizes, strides, tensor._nested_tensor_storage_offsets()


def swap_contents(left: torch.Tensor, right: torch.Tensor) -> None:
    """Unlike `swap_tensors`, takes a tensor that is weakly referred to, as an RNN's weights are."""
    torch._C._swap_tensor_impl(left, right)


def child_modules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, lists a module once for each name that it has."""
    return {name: child for name, child in module._modules.items() if child is not None}


def load_own_state(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    problems: tuple[list[str], list[str], list[str]],
) -> None:
    """One module's step of `load_state_dict`. `problems` is (missing, unexpected, errors)."""
    module._load_from_state_dict(state, prefix, metadata, True, *problems)


def run_load_post_hooks(module: torch.nn.Module, missing: list[str], unexpected: list[str]) -> None:
    keys = torch.nn.modules.module._IncompatibleKeys(missing, unexpected)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, keys)

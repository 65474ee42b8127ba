"""Every private torch name that shardload uses. tests/base/test_torch_internals.py guards them."""

import copy
import sys
from collections import OrderedDict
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


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers that a module loads itself, in torch's order."""
    for hook in module._load_state_dict_pre_hooks.values():
        if _origin(hook) == _FSDP_RESHARDS:  # after a forward pass, it may hold gathered copies
            hook()
    transient = module._non_persistent_buffers_set
    buffers = ((name, b) for name, b in module._buffers.items() if name not in transient)
    return {name: t for name, t in (*module._parameters.items(), *buffers) if t is not None}


def members(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The very dicts that hold its children, its parameters and its buffers."""
    return [module._modules, module._parameters, module._buffers]


def drop_custom_code(module: torch.nn.Module) -> None:
    """It then has no hooks, and saves and loads its tensors as a plain module does."""
    for step in PLAIN_STEP, torch.nn.Module._save_to_state_dict:
        vars(module)[step.__name__] = step.__get__(module)
    vars(module).update((k, v) for k, v in vars(torch.nn.Module()).items() if "_hooks" in k)


def load_step(module: torch.nn.Module) -> object:
    """The function that does one module's step of `load_state_dict`."""
    return getattr(module._load_from_state_dict, "__func__", None)


PLAIN_STEP = torch.nn.Module._load_from_state_dict
BATCH_NORM_STEP = torch.nn.BatchNorm1d._load_from_state_dict
INSTANCE_NORM_STEP = torch.nn.InstanceNorm1d._load_from_state_dict

_FSDP = "torch.distributed.fsdp._fully_shard"
_FSDP_RESHARDS = f"{_FSDP}._fsdp_param_group.FSDPParamGroup._register_state_dict_hooks"
_FSDP_REPADS = f"{_FSDP}._fsdp_param.FSDPParam.__init__"
_MATERIALIZES = "torch.nn.modules.lazy.LazyModuleMixin._lazy_load_hook"
_ADDS_WRAPPER_NAME = (
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
    ".ActivationWrapper._pre_load_state_dict_hook"
)


def _origin(hook: Any) -> str:
    """Where a hook was defined. Some of torch's are closures, so identity cannot tell."""
    if isinstance(hook, torch.nn.modules.module._WrappedHook):
        hook = hook.hook
    name = getattr(hook, "__qualname__", "").partition(".<locals>")[0]
    return f"{getattr(hook, '__module__', '')}.{name}"


def has_custom_pre_hook(module: torch.nn.Module) -> bool:
    known = _FSDP_RESHARDS, _MATERIALIZES, _ADDS_WRAPPER_NAME
    return any(_origin(hook) not in known for hook in module._load_state_dict_pre_hooks.values())


def has_custom_post_hook(module: torch.nn.Module) -> bool:
    hooks = module._load_state_dict_post_hooks.values()
    return any(_origin(hook) != _FSDP_REPADS for hook in hooks)


def is_activation_wrapper(module: torch.nn.Module) -> bool:
    """Such a wrapper leaves the name of its one child out of the state dict."""
    hooks = module._load_state_dict_pre_hooks.values()
    return any(_origin(hook) == _ADDS_WRAPPER_NAME for hook in hooks)


def run_load_post_hooks(module: torch.nn.Module) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, torch.nn.modules.module._IncompatibleKeys([], []))


def has_load_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return has_load_pre_hooks(optimizer) or bool(optimizer._optimizer_load_state_dict_post_hooks)


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
UNTRACKED_VIEW = torch.ops.aten._unsafe_view.default  # what `reshape` calls after a copy


def valueless_tensor(kind: type, shape: Any, dtype: torch.dtype) -> Any:
    """A tensor of a subclass that implements every operator itself."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype)


def has_own_operators(kind: type[torch.Tensor]) -> bool:
    """Whether a tensor class may give `copy_` another meaning."""
    return kind is not torch.Tensor and not (
        kind.__torch_function__ is NO_TORCH_FUNCTION
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and kind.copy_ is torch.Tensor.copy_
    )


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether a tensor class may keep its values elsewhere than in its storage."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def offloaded_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """Those of one FSDP2 module's shards that its `CPUOffloadPolicy` keeps on the CPU."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [p.sharded_param for group in groups for p in group.fsdp_params if p.offload_to_cpu]


def shard_order(dtensor: Any) -> dict[int, tuple[int, ...]]:
    """By tensor dimension, the mesh dimensions that cut it in turn. Empty if the spec has none."""
    return dict(dtensor._spec.shard_order or ())


def strides_mean_order(dtensor: Any) -> bool:
    """Whether its `_StridedShard`s stand for an order of cuts."""
    return bool(dtensor._spec.use_strided_shard_as_shard_order)


def cuts_of(dtensor: Any) -> tuple[Any, ...]:
    """All of its spec but the mesh and the shape, to look things up by."""
    spec = dtensor._spec
    kinds = tuple(map(type, spec.placements))  # a subclass of Shard may equal a Shard
    return spec.placements, kinds, spec.shard_order, spec.use_strided_shard_as_shard_order


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local`, at a fraction of its cost."""
    return dtensor._local_tensor


def dtensor_spec(dtensor: Any) -> Any:
    return dtensor._spec


def replicated_spec(spec: Any) -> Any:
    from torch.distributed.tensor import Replicate

    return type(spec)(spec.mesh, (Replicate(),) * spec.mesh.ndim)


def dtensor_over(local: torch.Tensor, spec: Any, like: torch.Tensor) -> Any:
    """Unlike `DTensor.from_local`, keeps the order of cuts, and leaves `local` on its device.

    `like` has the global shape.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    spec = copy.copy(spec)
    spec.tensor_meta = TensorMeta(like.shape, like.stride(), local.dtype)
    return DTensor(local, spec, requires_grad=False)


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def all_gather_single(group: Any, whole: torch.Tensor, part: torch.Tensor) -> Any:
    """Starts it, and returns its work. Before torch 2.13 the method had only a private name."""
    method = getattr(group, "all_gather_single", None) or group._allgather_base
    return method(whole, part)


def is_gloo(group: Any, device: torch.device) -> bool:
    """Of a process group, or of a bare backend."""
    if isinstance(group, torch.distributed.ProcessGroup):
        try:
            group = group._get_backend(device)
        except RuntimeError:  # a group that is written in Python has no backend to ask
            return False
    return type(group).__name__ == "ProcessGroupGloo"  # not every build of torch has the class


def timeout_s_of(group: Any, device: torch.device) -> float:
    """How long a process group waits for a rank. Some backends, such as MPI, do not say."""
    options = getattr(group._get_backend(device), "options", None)
    timeout = options._timeout if options else torch.distributed.constants.default_pg_timeout
    return float(timeout.total_seconds())


def gloo_group_on(host: str, store: Any, rank: int, size: int, timeout: Any) -> Any:
    """A gloo group that listens on one address."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
    return gloo(store, rank, size, options)


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """Of a typed one too, without the warning that those are deprecated."""
    return getattr(storage, "_untyped_storage", storage)


def storage_identity(tensor: torch.Tensor) -> int:
    """What `torch.save` tells shared storages by."""
    return tensor.untyped_storage()._cdata


def as_saved_parameter(data: object, requires_grad: bool) -> tuple[Any, tuple[Any, ...]]:
    """How a `Parameter` is pickled, with `data` in place of its tensor."""
    return torch._utils._rebuild_parameter, (data, requires_grad, OrderedDict())


def is_sharded_tensor(value: object) -> bool:
    """Whether it is FSDP1's `ShardedTensor`."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return module is not None and isinstance(value, module.ShardedTensorBase)


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective that may still be running, or else `tensor` itself."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return tensor.wait() if module and isinstance(tensor, module.AsyncCollectiveTensor) else tensor

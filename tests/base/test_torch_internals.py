"""Fails when a private torch name that shardload relies on moves or changes."""

import collections

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardload._base import torch_internals
from tests.support import dtensors


def test_the_allow_list():
    assert torch_internals.default_globals()["collections.OrderedDict"] is collections.OrderedDict
    assert "os" in torch_internals.BLOCKED_MODULES
    with torch.serialization.safe_globals([collections.deque]):
        assert torch_internals.user_globals()["collections.deque"] is collections.deque


def test_rebuilding():
    tensor = torch.ones(2, dtype=torch.complex64)
    torch_internals.set_view_bits(tensor, {"conj": True})
    assert tensor.is_conj()
    assert torch_internals.typed_storage(tensor.untyped_storage(), torch.half).dtype == torch.half
    assert torch_internals.as_saved_subclass(tensor, torch.Tensor, {"note": 1}).note == 1
    assert torch_internals.coo_indices(torch.eye(2).to_sparse()).tolist() == [[0, 1], [0, 1]]
    with torch_internals.rebuilding_on("meta"):
        assert torch._utils._get_restore_location("cpu") == "meta"


def test_a_groups_backend_and_its_all_gather():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert torch_internals.is_gloo(dist.group.WORLD, torch.device("cpu"))
        whole = torch.zeros(2)
        torch_internals.all_gather_single(dist.group.WORLD, whole, torch.ones(2)).wait()
        assert whole.tolist() == [1, 1]
    finally:
        dist.destroy_process_group()


def test_swapping():
    blank = torch.ones(2, device="meta")
    torch_internals.swap_contents(blank, torch.ones(2))
    assert blank.tolist() == [1, 1]


def test_members_and_hooks():
    module = torch.nn.BatchNorm1d(1)
    assert [len(held) for held in torch_internals.members(module)] == [0, 2, 3]
    module.register_load_state_dict_post_hook(print)
    torch_internals.drop_custom_code(module)
    assert torch_internals.load_step(module) is torch_internals.PLAIN_STEP
    assert not torch_internals.has_custom_post_hook(module)
    optimizer = torch.optim.SGD(module.parameters())
    assert not torch_internals.has_load_hooks(optimizer)
    optimizer.register_load_state_dict_post_hook(print)
    assert torch_internals.has_load_hooks(optimizer)


def test_placements():
    assert torch_internals.strided_shard_factor(_StridedShard(0, split_factor=2)) == 2
    assert torch_internals.strided_shard_factor(Shard(0)) is None


def test_a_dtensors_spec():
    tensor = dtensors.cut_from_the_right(torch.zeros(2))
    spec = torch_internals.dtensor_spec(tensor)
    again = torch_internals.dtensor_over(torch.zeros(2).half(), spec, torch.zeros(8))
    assert torch_internals.shard_order(again) == {0: (1, 0)}
    assert (again.dtype, spec.tensor_meta.dtype) == (torch.half, torch.float)
    assert torch_internals.replicated_spec(spec).is_replicated()
    assert not torch_internals.strides_mean_order(tensor)


def test_a_modules_own_tensors_and_children():
    layer = torch.nn.BatchNorm1d(1, affine=False)
    layer.register_buffer("transient", torch.ones(1), persistent=False)
    assert list(torch_internals.own_tensors(layer)) == list(layer.state_dict())
    assert list(torch_internals.child_modules(torch.nn.Sequential(layer, layer))) == ["0", "1"]


def test_torchs_own_load_hooks_are_told_from_others():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    lazy, wrapper = torch.nn.LazyLinear(1), checkpoint_wrapper(torch.nn.Linear(1, 1))
    assert list(map(torch_internals.is_activation_wrapper, (lazy, wrapper))) == [False, True]
    assert not any(map(torch_internals.has_custom_pre_hook, (lazy, wrapper)))
    lazy.register_load_state_dict_pre_hook(print)
    lazy.register_load_state_dict_post_hook(print)
    assert torch_internals.has_custom_pre_hook(lazy) and torch_internals.has_custom_post_hook(lazy)


def test_tensor_classes_with_operators_of_their_own():
    kinds = torch.Tensor, torch.nn.Parameter, type("Traced", (torch.Tensor,), {})
    assert list(map(torch_internals.has_own_operators, kinds)) == [False, False, True]


def test_what_saving_needs():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    tensor = torch.ones(2)
    assert torch_internals.storage_identity(tensor[1:]) == torch_internals.storage_identity(tensor)
    typed = torch_internals.typed_storage(tensor.untyped_storage(), torch.float)
    assert torch_internals.untyped_storage(typed) is tensor.untyped_storage()
    function, (data, *rest) = torch.nn.Parameter(tensor).__reduce_ex__(2)
    assert torch_internals.as_saved_parameter(data, True) == (function, (data, *rest))
    dtensor = dtensors.cut_from_the_right(tensor)
    assert torch_internals.local_tensor(dtensor) is tensor
    usual = dtensors.by_hand(tensor, (8,), dtensor.placements)
    assert len({torch_internals.cuts_of(dtensor), torch_internals.cuts_of(usual)}) == 2
    assert type(torch_internals.arrived(AsyncCollectiveTensor(tensor))) is torch.Tensor
    assert torch_internals.is_sharded_tensor(
        torch_internals.valueless_tensor(ShardedTensor, [], None)
    )

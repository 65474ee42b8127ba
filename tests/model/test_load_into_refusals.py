"""What `load_into` refuses, what it then says of the model, and what it advises."""

import copy
import warnings

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import FullyShardedDataParallel

import shardload
from shardload import MismatchError
from shardload._model.demand_builder import DemandBuilder
from shardload._types.restart import Restart
from shardload.dcp import Reader
from tests.support import dtensors, samples
from tests.support.cases import flip, save
from tests.support.compare import raw
from tests.support.dcp_planners import failure_of
from tests.support.training import into, net, same_state, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

UNCHANGED, OVERWRITTEN = "The model is unchanged", "The model may be partly overwritten"


class Traced(torch.Tensor):
    pass


def freed(kind=torch.Tensor, keep=0):
    tensor = torch.zeros(4, 4).as_subclass(kind)
    tensor.untyped_storage().resize_(keep)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.zeros(4, 4)


def partitioned():
    """As DeepSpeed leaves a small parameter that it keeps gathered; hosts/ has the real one."""
    tensor = torch.zeros(4, 4)
    tensor.ds_id = 0
    return tensor


UNFIT = {
    "freed": (freed, "storage was freed"),
    "shrunk": (lambda: freed(keep=60), "storage was freed"),
    "freed subclass": (lambda: freed(Traced), "storage was freed"),
    "expanded": (lambda: torch.zeros(4).expand(4, 4), "share memory"),
    "windows": (lambda: torch.zeros(20).as_strided((4, 4), (4, 2)), "share memory"),
    "fake": (fake, "FakeTensor"),
    "partitioned": (partitioned, "ZeRO stage 3"),
    "sparse": (lambda: torch.eye(4).to_sparse(), "dense in the checkpoint, not sparse"),
}


@pytest.mark.parametrize("kind", UNFIT)
@pytest.mark.parametrize("how", ["dict", "module", "reader"])
def test_a_destination_that_cannot_keep_its_values_is_refused_unchanged(kind, how, tmp_path):
    make, words = UNFIT[kind]
    torch.save({"a": torch.ones(2), "b": torch.ones(4, 4)}, path := tmp_path / "x.pt")
    tensors, module = {"a": torch.zeros(2), "b": make()}, nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    with pytest.raises(MismatchError, match=rf"\bb\b.*{words}") as raised:
        if how == "reader":
            raise failure_of(tensors, Reader(path))
        shardload.load_into(module if how == "module" else tensors, path)
    assert how == "reader" or UNCHANGED in str(raised.value)
    assert not tensors["a"].any()


@pytest.mark.parametrize("how", ["dict", "hooked", "cache", "reader"])
def test_subclasses_and_inference_tensors_are_filled(how, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, path := tmp_path / "x")
    with torch.inference_mode():
        tensors = {"a": torch.zeros(2), "b": torch.zeros(2).as_subclass(Traced)}
    tensors["c"], module = torch.zeros(2).as_subclass(Traced), nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    module.register_load_state_dict_pre_hook(lambda *_: None)
    if how == "reader":
        dcp.load(tensors, storage_reader=Reader(path))
    else:
        cache = shardload.TensorCache("1MiB") if how == "cache" else None
        shardload.load_into(module if how == "hooked" else tensors, path, cache=cache)
    assert all(tensor.all() for tensor in tensors.values())


@pytest.mark.parametrize("where", ["cpu", "disk", "device map"])
def test_a_model_that_accelerate_offloads(where, tmp_path):
    model, batch, cpu = net().eval(), torch.randn(3, 4), torch.device("cpu")
    before = model(batch)
    if where == "cpu":
        accelerate.cpu_offload(model, cpu)
    elif where == "disk":
        accelerate.disk_offload(model, tmp_path, cpu)
    else:
        accelerate.dispatch_model(
            model, {"0": "cpu", "1": "cpu", "2": "disk"}, offload_dir=tmp_path
        )
    with pytest.raises(MismatchError, match=f"offloaded by Accelerate.*{UNCHANGED}"):
        into(model, net().state_dict())
    assert model(batch).equal(before)


def test_a_model_that_accelerate_only_dispatches_is_filled():
    source, model = net(), accelerate.dispatch_model(net(), {"": "cpu"}, force_hooks=True)
    into(model, source.state_dict())
    same_state(model, source)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_and_the_module_inside_it(use_orig_params):
    with dtensors.mesh_of((2,)):
        cpu, alone = torch.device("cpu"), dist.new_group([0])
        model = FullyShardedDataParallel(net(), device_id=cpu, use_orig_params=use_orig_params)
        for destination in model, model.module:
            with pytest.raises(MismatchError, match=f"FSDP1.*{UNCHANGED}"):
                into(destination, net().state_dict(), group=alone)


def layers(device="cpu", *, tied):
    """So many that a Distributed Checkpoint's items are predicted, and have no CRC at first."""
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False, device=device) for _ in range(40)))
    if tied:
        model[-1].weight = model[-2].weight
    return model


@pytest.mark.parametrize("kind", ["torch", "legacy", "safetensors", "dcp"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tie_takes_two_equal_values_and_never_two_different_ones(kind, device, tmp_path):
    source, model = layers(tied=True), layers(device, tied=True)
    source[-1].weight.data[0, 0] = torch.nan
    apart = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    shardload.load_into(model, samples.write(kind, tmp_path / "equal", apart), device="cpu")
    same_state(model, source)
    apart["39.weight"][-1, -1] += 1
    with pytest.raises(MismatchError, match=r"'38\.weight' and '39\.weight', which the model ties"):
        path = samples.write(kind, tmp_path / "different", apart)
        shardload.load_into(layers(device, tied=True), path, device="cpu")


def test_tensors_that_share_memory_in_another_order():
    memory, values = torch.zeros(3, 3), torch.randn(3, 3)
    tensors = {"encoder": memory, "decoder": memory.T}
    into(tensors, {"encoder": values, "decoder": values.T.clone()})
    assert memory.equal(values)
    with pytest.raises(MismatchError, match=f"values for 'encoder'.*{OVERWRITTEN}"):
        into(tensors, {"encoder": values, "decoder": values.clone()})


def test_errors_before_any_write_say_so(tmp_path):
    with pytest.raises(FileNotFoundError, match=UNCHANGED):
        shardload.load_into(net(), tmp_path / "absent.pt")
    with pytest.raises(ValueError, match=UNCHANGED):
        into(net(), net().state_dict(), include=[])
    with pytest.raises(shardload.UnsupportedFormatError, match=UNCHANGED):
        into(net(), b"not a checkpoint" * 9)
    model = net()
    with pytest.raises(MismatchError, match=f"{UNCHANGED}, and the optimizer is unchanged"):
        into(model, net().state_dict(), optimizer=torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("how", ["in place", "meta", "cache"])
def test_a_failed_read_says_whether_it_wrote(how, tmp_path):
    source, model = nn.Linear(9, 9), nn.Linear(9, 9, device="meta" if how == "meta" else "cpu")
    (tmp_path / "x.pt").write_bytes(flip(save(source.state_dict()), raw(source.weight.detach())))
    cache, version = shardload.TensorCache("1MiB") if how == "cache" else None, model.bias._version
    with pytest.raises(shardload.CorruptCheckpointError) as raised:
        shardload.load_into(model, tmp_path / "x.pt", cache=cache, device="cpu")
    assert (OVERWRITTEN if how == "in place" else UNCHANGED) in str(raised.value)
    assert (model.bias._version > version) == (how == "in place")


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_errors_of_the_callers_own_code_say_how_far_the_load_got(error):
    def fail(*_):
        raise error("mine")

    source, model = net(), net()
    _, adam = trained(source, torch.optim.Adam(source.parameters()))
    saved, optimizer = (
        [source.state_dict(), adam.state_dict()],
        torch.optim.Adam(model.parameters()),
    )
    saved = dict(zip(("model", "adam"), saved, strict=True))
    optimizer.register_load_state_dict_post_hook(fail)
    with pytest.raises(error, match=f"{OVERWRITTEN}, and the optimizer may be partly"):
        into(model, saved, optimizer=optimizer)
    model.register_load_state_dict_post_hook(fail)
    with pytest.raises(error, match=f"{OVERWRITTEN}, and the optimizer is unchanged"):
        into(model, saved, optimizer=optimizer)


def test_a_refusal_on_the_second_try_remembers_what_the_first_wrote(tmp_path, monkeypatch):
    def misread(demands):
        read(demands)
        for index, layer in enumerate(net(7)):  # so that the second try finds a misfit
            model[index] = layer
        raise Restart(shardload.IncompleteLoadError("header"), is_misread=True)

    torch.save(net().state_dict(), tmp_path / "x.pt")
    model, read = net(), DemandBuilder.read
    monkeypatch.setattr(DemandBuilder, "read", misread)
    with pytest.raises(MismatchError, match=f"size mismatch.*{OVERWRITTEN}"):
        shardload.load_into(model, tmp_path / "x.pt")


def quantized(dtype=torch.float8_e4m3fn, scales=1):
    model = net()
    model[0].weight = nn.Parameter((model[0].weight.detach() * 100).to(dtype), requires_grad=False)
    model[0].register_buffer("weight_scale", torch.rand(scales))
    return model


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda _: net(), {}),
        (lambda _: net(), {"strict": False}),
        (lambda _: net(), {"exclude": "*_scale", "strip_prefix": "model."}),
        (quantized, {"exclude": "*_scale", "strict": False}),
        (lambda dtype: quantized(dtype, scales=6), {}),
    ],
)
def test_codes_are_not_loaded_without_their_scales(dtype, make, options):
    before = copy.deepcopy(model := make(dtype))
    with pytest.raises(MismatchError, match=f"weight_scale.*{UNCHANGED}") as raised:
        into(model, {"model": quantized(dtype).state_dict()}, **options)
    assert "strict=False" not in str(raised.value)
    same_state(model, before)


def test_codes_and_scales_are_loaded_or_left_out_together():
    source, model = quantized(), quantized()
    into(model, {"model": source.state_dict()}, strip_prefix="model.")
    same_state(model, source)
    restored = into(net(), source.state_dict(), exclude="0.weight", strict=False)
    assert restored.unexpected == ["0.weight_scale"]


@pytest.mark.parametrize("strict", [True, False])
def test_plain_values_do_not_go_under_the_models_old_scales(strict):
    with pytest.raises(MismatchError, match=r"has no '0\.weight_scale'.*before you quantize"):
        into(quantized(), net().state_dict(), strict=strict)


def test_a_hook_may_dequantize_but_not_ignore_a_scale():
    def dequantize(module, state, prefix, *_):
        state["0.weight"] = state["0.weight"].float() * state.pop("0.weight_scale")

    source, model = quantized(), net()
    with model.register_load_state_dict_pre_hook(dequantize):
        into(model, source.state_dict())
    assert model[0].weight.equal(source[0].weight.float() * source[0].weight_scale)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(MismatchError, match=f"is quantized.*{OVERWRITTEN}"):
        into(model, source.state_dict(), strict=False)


def test_only_an_adapters_file_is_called_one_and_the_advice_works():
    source, model = (
        peft.get_peft_model(net(99), peft.LoraConfig(r=1, target_modules=["0"])) for _ in range(2)
    )
    with pytest.raises(MismatchError, match="Pass strict=False") as raised:
        into(model, source.state_dict(), include="*lora_*")
    assert "adapter" not in str(raised.value)
    into(model, source.state_dict(), include="*lora_*", strict=False)
    adapter = peft.get_peft_model_state_dict(source)
    with pytest.raises(MismatchError, match="It is a PEFT adapter"):
        into(net(), adapter)
    with pytest.warns(UserWarning, match="no adapter_config.json.*lora_alpha"):
        into(model, adapter)
    into(peft.get_peft_model_state_dict(model), adapter)


def test_integer_keys_of_a_distributed_checkpoint_are_restored_or_named(tmp_path):
    model = net()
    schedule = torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(model.parameters()), [2, 2, 5])
    saved = {"model": model.state_dict(), "lr": schedule.state_dict()}
    known, unknown = (
        samples.write("dcp", tmp_path / name, saved | more)
        for name, more in (("known", {}), ("unknown", {"seen": {"by_shard": {0: 1, 3: 2}}}))
    )
    with warnings.catch_warnings(action="error"):
        assert shardload.load_into(model, known).extra["lr"] == saved["lr"]
        assert shardload.load(known)["lr"] == saved["lr"]
        into(model, saved | {"labels": {"1": "cat"}})
    with pytest.warns(UserWarning, match=r"keys of 'seen\.by_shard' are numbers as text"):
        shardload.load_into(model, unknown)
    with pytest.warns(UserWarning, match="numbers as text"):
        shardload.load(unknown)

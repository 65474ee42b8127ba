"""`load_into` in one process: finding, matching and hooks."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import shardload
from shardload._model.demand_builder import DemandBuilder
from shardload._model.layout import accelerator_of
from shardload._types.restart import Restart
from tests.support.bucket import patient
from tests.support.cases import big_endian, flip, save
from tests.support.compare import assert_same, raw
from tests.support.training import into, net, same_state


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


LAYOUTS = {
    "bare": lambda s: s,
    "bare with extras": lambda s: {**s, "step": 3},
    "model": lambda s: {"model": s, "step": 3},
    "state_dict": lambda s: {"state_dict": s},
    "lightning": lambda s: {"state_dict": prefixed("net.", s), "epoch": 1},
    "deepspeed": lambda s: {"module": s},
    "ddp and compile": lambda s: {"model": prefixed("module._orig_mod.", s)},
    "beside another model": lambda s: {"critic": net(5).state_dict(), "actor": s},
    "by submodule": lambda s: {n: {k[2:]: v for k, v in s.items() if k[0] == n} for n in "012"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wrap", [lambda m: m, torch.compile], ids=["plain", "compiled"])
def test_the_model_is_found_unaided(layout, wrap):
    source, model = net(), net()
    before = list(model.parameters())
    restored = into(wrap(model), LAYOUTS[layout](source.state_dict()))
    same_state(model, source)
    assert (restored.missing, restored.unexpected, restored.report.checksum) == ([], [], "verified")
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_two_readings_need_a_key():
    model, ema = net(), net()
    saved = {"model": net().state_dict(), "ema": ema.state_dict()}
    with pytest.raises(shardload.MismatchError, match=r"ambiguous.*'model', 'ema'.*key="):
        into(model, saved)
    with pytest.raises(shardload.MismatchError, match="nearest keys are 'ema'"):
        into(model, saved, key="emma")
    assert list(into(model, saved, key="ema").extra) == ["model"]
    same_state(model, ema)


@pytest.mark.parametrize(
    ("edit", "strict", "message"),
    [
        (lambda s: s | {"2.bias": torch.ones(3)}, False, "size mismatch for 2.bias"),
        (lambda s: prefixed("body.", s), False, r"no saved name.*'body\.0\.weight'"),
        (lambda s: s | {"3.bias": torch.ones(1)}, True, r"no place for '3\.bias'"),
        (
            lambda s: {k.replace("2.bias", "2.b"): v for k, v in s.items()},
            True,
            r"'2\.bias'.*'2\.b'",
        ),
        (lambda s: s | prefixed("module.", s), False, "ambiguous"),
    ],
)
def test_a_mismatch_changes_nothing(edit, strict, message):
    model = net()
    before = copy.deepcopy(model)
    with pytest.raises(shardload.MismatchError, match=message):
        into(model, edit(dict(net().state_dict())), strict=strict)
    same_state(model, before)


def test_not_strict_tells_the_truth():
    source, model = net(), net()
    saved = prefixed("module.", source.state_dict()) | {"module.new": torch.ones(1 << 18)}
    del saved["module.2.bias"]
    restored = into(torch.compile(model), saved, strict=False)
    assert (restored.missing, restored.unexpected) == (["2.bias"], ["module.new"])
    assert torch.equal(model[0].weight, source[0].weight)
    assert restored.report.bytes_read < 1 << 18


def test_strided_swapped_and_cast_tensors():
    values = torch.randn(40, 30, dtype=torch.float64)
    data = big_endian(save({"a": values.t(), "b": values[::2, 1:], "c": values[3]}), 8)
    tensors = {"a": torch.zeros(30, 40), "b": torch.zeros(29, 20).t(), "c": torch.zeros(30).half()}
    into(tensors, data)
    assert torch.equal(tensors["a"], values.t().float())
    assert torch.equal(tensors["b"], values[::2, 1:].float())
    assert torch.equal(tensors["c"], values[3].half())


def tied(device="cpu"):
    model = nn.Sequential(nn.Embedding(5, 3, device=device), nn.Linear(3, 5, device=device))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("names", [("0.weight", "1.weight", "1.bias"), ("0.weight", "1.bias")])
def test_ties_and_identity_survive(device, names):
    source, model = tied(), tied(device)
    weight = model[0].weight
    weight.note = "kept"
    into(model, {name: source.state_dict()[name] for name in names})
    assert model[0].weight is model[1].weight is weight
    assert (weight.note, weight.requires_grad) == ("kept", True)
    same_state(model, source)


def test_a_tie_that_the_file_contradicts():
    with pytest.raises(shardload.MismatchError, match=r"which the model ties.*is unchanged"):
        into(tied(), {**tied().state_dict(), "1.weight": torch.ones(5, 3)})


def test_a_buffer_that_would_stay_on_meta():
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(shardload.MismatchError, match=r"'table'.*uninitialised"):
        into(model, nn.Linear(2, 2).state_dict())
    assert model.weight.is_meta


class Stateful(nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state, self.weight_then = state, self.weight.detach().clone()


@pytest.mark.parametrize("state", [{"scale": torch.arange(3.0), "n": 2}, torch.arange(4), "text"])
def test_extra_state(state):
    source, model = nn.Sequential(Stateful(2, 2)), nn.Sequential(Stateful(2, 2))
    source[0].state = state
    into(model, source.state_dict())
    assert_same(model[0].state, state)
    assert torch.equal(model[0].weight_then, source[0].weight)


def test_hooks_rename_compute_and_see_the_result():
    model, calls = nn.Linear(2, 4), []
    old = {"top": torch.randn(2, 2), "bottom": torch.randn(2, 2), "beta": torch.randn(4)}

    def upgrade(module, state, prefix, *_):
        calls.append("pre")
        state["weight"] = torch.cat([state.pop("top"), state.pop("bottom")])
        state["bias"] = state.pop("beta")

    model.register_load_state_dict_pre_hook(upgrade)
    model.register_load_state_dict_post_hook(lambda m, keys: calls.append(m.bias.tolist()))
    assert into(model, old).report.checksum == "verified"
    assert torch.equal(model.weight, torch.cat([old["top"], old["bottom"]]))
    assert calls == ["pre", old["beta"].tolist()]


def test_a_post_hook_may_excuse_a_missing_key():
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    assert into(model, {"weight": torch.ones(2, 2)}).missing == []


def test_a_module_that_derives_state_from_its_loaded_weight():
    class Cached(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.kept = state.pop(f"{prefix}kept")
            super()._load_from_state_dict(state, prefix, *rest)
            self.total = self.weight.sum().item()

    model = Cached(2, 2, bias=False)
    into(model, {"weight": torch.ones(2, 2), "kept": torch.arange(3)})
    assert (model.total, model.kept.tolist()) == (4, [0, 1, 2])


def test_lazy_sparse_and_activation_checkpointed_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    source = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.LazyLinear(2), checkpoint_wrapper(nn.Linear(2, 2)))
    source.register_buffer("graph", torch.eye(3).to_sparse())
    model.register_buffer("graph", torch.zeros(3, 3).to_sparse())
    into(model, source.state_dict())
    same_state(model, source)


def test_autograd_notices_the_overwrite():
    model = nn.Linear(2, 2)
    loss = model.weight.square().sum()
    into(model, nn.Linear(2, 2).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_recurrent_model_on_meta():
    source, model, batch = nn.LSTM(3, 3), nn.LSTM(3, 3, device="meta"), torch.randn(2, 3)
    into(model, source.state_dict())
    assert torch.equal(model(batch)[0], source(batch)[0])


def test_a_model_made_in_inference_mode():
    source = nn.Linear(3, 3).half()
    with torch.inference_mode():
        model = nn.Linear(3, 3)
    into(model, source.state_dict())
    assert torch.equal(model.weight, source.weight.float())


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.ones(2), "not a state dict"),
        (nn.Linear(2, 2, device="meta").state_dict(), "saved from 'meta'"),
    ],
)
def test_a_file_with_no_weights_for_a_model(saved, message):
    with pytest.raises(shardload.MismatchError, match=message):
        into(nn.Linear(2, 2), saved)


def test_a_hook_that_wraps_a_value_gets_the_real_one():
    def wrap(module, state, prefix, *_):
        state[f"{prefix}weight"] = nn.Parameter(state[f"{prefix}weight"])

    source, model = net(), net()
    model[2].register_load_state_dict_pre_hook(wrap)
    into(model, source.state_dict())
    same_state(model, source)


def test_hooks_on_many_modules_share_one_read(bucket):
    source, model = (nn.Sequential(*(nn.Linear(64, 64) for _ in range(40))) for _ in range(2))
    for layer in model:
        layer.register_load_state_dict_pre_hook(lambda m, state, at, *_: state[f"{at}bias"].sum())
    bucket.put("x.pt", source.state_dict())
    shardload.load_into(model, **bucket.at("x.pt"), config=patient())
    same_state(model, source)
    assert bucket.take_counts()["requests"] < 10


class Transposed(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({**state, "weight": state["weight"].t()})


@pytest.mark.parametrize("wrap", [lambda m: m, torch.compile, nn.DataParallel])
def test_a_models_own_load_state_dict_runs(wrap):
    source, model = nn.Linear(4, 4), Transposed(4, 4)
    assert into(wrap(model), {**source.state_dict(), "step": 3}).extra == {"step": 3}
    assert torch.equal(model.weight, source.weight.t())


def test_a_model_whose_state_dict_nests_and_holds_its_optimizer():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()
            self.adam = torch.optim.Adam(self.net.parameters(), lr=torch.rand(()).item())

        def state_dict(self):
            return {"net": self.net.state_dict(), "adam": self.adam.state_dict()}

        def load_state_dict(self, state):
            self.net.load_state_dict(state["net"])
            self.adam.load_state_dict(state["adam"])

    source, model = Agent(), Agent()
    into(model, {"agent": source.state_dict()})
    same_state(model, source)


def test_extra_state_that_rebuilds_a_child():
    class Classifier(nn.Module):
        def get_extra_state(self):
            return self.head.out_features

        def set_extra_state(self, classes):
            self.head = nn.Linear(4, classes)

    model, head = Classifier(), nn.Linear(4, 3)
    into(model, {"_extra_state": 3, **prefixed("head.", head.state_dict())})
    same_state(model.head, head)


def test_a_hook_that_writes_to_a_later_module_is_overwritten_as_in_torch():
    source, model = (nn.ModuleDict({"online": net(), "target": net()}) for _ in range(2))

    def synchronize(online, _):
        model.target.load_state_dict(online.state_dict())

    model.online.register_load_state_dict_post_hook(synchronize)
    into(model, source.state_dict())
    same_state(model, source)


def test_a_refusal_says_truly_whether_the_model_has_changed():
    model = net()
    model[2].register_load_state_dict_pre_hook(lambda *_: None)
    before, saved = copy.deepcopy(model), net().state_dict()
    with pytest.raises(shardload.MismatchError, match="is unchanged"):
        into(model, saved | {"0.bias": torch.ones(1)})
    same_state(model, before)
    with pytest.raises(shardload.MismatchError, match=r"2\.bias.*partly overwritten"):
        into(model, saved | {"2.bias": torch.ones(1)})
    assert torch.equal(model[0].weight, saved["0.weight"])


def test_a_hook_cannot_change_the_cache(tmp_path):
    torch.save({"weight": torch.ones(1, 1)}, tmp_path / "x.pt")
    cache = shardload.TensorCache("1MiB")
    for _ in range(2):
        model = nn.Linear(1, 1, bias=False)
        model.register_load_state_dict_pre_hook(lambda m, state, *_: state["weight"].mul_(2))
        shardload.load_into(model, tmp_path / "x.pt", cache=cache)
        assert model.weight.item() == 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_torch_set_to_swap_parameters(device):
    source, model = net(), net().to(device)
    model[1].register_load_state_dict_pre_hook(lambda *_: None)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        into(model, source.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    same_state(model, source)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_scripted_and_quantized_models():
    def quantized():
        return torch.ao.quantization.quantize_dynamic(net().eval())

    batch = torch.randn(3, 4)
    for source, model in (net().eval(), torch.jit.script(net().eval())), (quantized(), quantized()):
        into(model, source.state_dict())
        assert torch.equal(model(batch), source(batch))


def test_parameters_tied_by_their_storage_need_one_name():
    source, model = tied(), tied()
    model[1].weight = nn.Parameter(model[0].weight.data)
    assert into(model, {"0.weight": source[0].weight, "1.bias": source[1].bias}).missing == []
    same_state(model, source)


@pytest.mark.parametrize("padding", [1, 1000])
def test_damage_in_a_tied_view_of_a_padded_storage(padding):
    flat = torch.randn(20 + padding)
    views = [flat[:15].view(5, 3), flat[:15].view(5, 3), flat[15:20]]
    data = save(dict(zip(tied().state_dict(), views, strict=True)))
    assert into(tied(), data).report.checksum == "verified"
    with pytest.raises(shardload.CorruptCheckpointError):
        into(tied(), flip(data, raw(flat[:4])))


@pytest.mark.parametrize(("unused", "checksum"), [(10, "verified"), (10_000, "partial")])
def test_a_storage_is_checked_unless_most_of_it_is_unwanted(unused, checksum):
    flat = torch.randn(100 + unused)
    saved = {"a": flat[:100], "b": torch.ones(1), "unused": flat[100:]}
    restored = into({"a": torch.zeros(100), "b": torch.zeros(1)}, saved, strict=False)
    assert restored.report.checksum == checksum


@pytest.mark.parametrize(
    ("device", "edit", "advice"),
    [
        ("cpu", lambda s: {k: v for k, v in s.items() if k != "2.bias"}, r"2\.9% of its values"),
        ("meta", lambda s: {k: v for k, v in s.items() if k != "2.bias"}, "on a real device"),
        ("cpu", lambda s: s | {"2.bias": torch.ones(9)}, "exclude="),
        ("cpu", lambda s: {"2.bias": s["2.bias"]}, None),
        ("cpu", lambda s: net(7).state_dict(), None),
    ],
)
def test_strict_false_is_advised_only_where_most_of_the_model_would_load(device, edit, advice):
    with pytest.raises(shardload.MismatchError, match=advice) as raised:
        into(net().to(device), edit(net().state_dict()))
    assert ("strict=False" in str(raised.value)) == bool(advice)


def test_a_gpu_group_is_told_the_models_device():
    with FakeTensorMode():
        model = nn.Sequential(nn.Linear(1, 1, device="meta"), nn.Linear(1, 1))
        assert accelerator_of(model) is None
        tensors = {"host": torch.ones(1), "inner": {"w": torch.empty(1, device="cuda:3")}}
    assert accelerator_of(tensors) == torch.device("cuda:3")


@pytest.mark.parametrize("strict", [True, False])
def test_a_misread_header_starts_the_load_again_only_if_all_is_rewritten(strict, monkeypatch):
    source, model, faults, read = (
        net(),
        net(),
        [Restart(shardload.IncompleteLoadError("header"), is_misread=True)],
        DemandBuilder.read,
    )

    def fail_once(demands):
        if faults:
            raise faults.pop()
        return read(demands)

    monkeypatch.setattr(DemandBuilder, "read", fail_once)
    if strict:
        into(model, source.state_dict())
        same_state(model, source)
    else:
        with pytest.raises(shardload.IncompleteLoadError, match="Build the model anew"):
            into(model, source.state_dict(), strict=False)

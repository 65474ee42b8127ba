"""`load_into` in one process: finding, matching, hooks and optimizers."""

import copy
import io

import pytest
import torch
from torch import nn

import shardload
from tests.support.cases import big_endian, save
from tests.support.compare import assert_same


def net(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def trained(model, optimizer, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.arange(12.0).view(3, 4) + step).square().sum().backward()
        optimizer.step()
    return model, optimizer


def into(model, saved, **options):
    data = saved if isinstance(saved, bytes) else save(saved)
    return shardload.load_into(model, io.BytesIO(data), **{"device": "cpu", **options})


def same_state(left, right):
    assert_same(dict(left.state_dict()), dict(right.state_dict()))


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
    with pytest.raises(shardload.MismatchError, match="which the model ties"):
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


def two_groups(model, kind=torch.optim.AdamW, named=False, **options):
    params = list(model.named_parameters())
    groups = [[(n, p) if named else p for n, p in params if (p.dim() > 1) == big] for big in (1, 0)]
    return kind([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], **options)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adafactor, {})],
)
def test_training_goes_on_as_if_unbroken(kind, options, device, named):
    source = net()
    optimizer = trained(source, two_groups(source, kind, named, lr=0.01, **options))[1]
    extra = {"step": 2, "rng": torch.get_rng_state(), "scheduler": {"last_epoch": 2}}
    saved = {"model": source.state_dict(), "optimizer": optimizer.state_dict(), **extra}
    model = net().to(device)
    resumed = two_groups(model, kind, lr=5.0, **options)
    assert_same(into(model, saved, optimizer=resumed).extra, extra)
    same_state(trained(model, resumed)[0], trained(source, optimizer)[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: torch.optim.AdamW(m.parameters()), "2 parameter groups, not 1"),
        (lambda m: two_groups(m, torch.optim.SGD), "another kind"),
        (
            lambda m: torch.optim.AdamW(
                {"params": g["params"][::-1]} for g in two_groups(m).param_groups
            ),
            "shape",
        ),
    ],
)
def test_an_optimizer_that_does_not_fit(make, message):
    source, model = net(), net()
    optimizer = trained(source, two_groups(source))[1]
    before = copy.deepcopy(model)
    with pytest.raises(shardload.MismatchError, match=message):
        into(model, {"m": source.state_dict(), "o": optimizer.state_dict()}, optimizer=make(model))
    with pytest.raises(shardload.MismatchError, match="no optimizer state"):
        into(model, source.state_dict(), optimizer=make(model))
    same_state(model, before)


def test_indices_follow_the_saved_models_order():
    def make(order, sizes):
        return nn.ParameterDict([(name, nn.Parameter(torch.randn(sizes[name]))) for name in order])

    def resume(sizes):
        source, model = make("ab", sizes), make("ba", sizes)
        optimizer = torch.optim.Adam(source.parameters())
        sum(p.square().sum() for p in source.parameters()).backward()
        optimizer.step()
        resumed = torch.optim.Adam(model.parameters())
        into(model, {"m": source.state_dict(), "o": optimizer.state_dict()}, optimizer=resumed)
        assert torch.equal(
            resumed.state[model["a"]]["exp_avg"], optimizer.state[source["a"]]["exp_avg"]
        )

    resume({"a": 2, "b": 3})
    with pytest.raises(shardload.MismatchError, match="indices are ambiguous"):
        resume({"a": 2, "b": 2})


def test_several_optimizers_need_a_key_and_unused_state_is_not_read():
    source, model = net(600), net(600)
    optimizer = trained(source, two_groups(source))[1]
    saved = {"state_dict": source.state_dict(), "optimizer_states": [optimizer.state_dict()] * 2}
    with pytest.raises(shardload.MismatchError, match="optimizer_key="):
        into(model, saved, optimizer=two_groups(model))
    full = into(model, saved, optimizer=two_groups(model), optimizer_key="optimizer_states.1")
    assert into(model, saved).report.bytes_read < full.report.bytes_read / 2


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

"""`load_into` resumes optimizers, however they were saved."""

import copy
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import shardload
from tests.support.cases import flip
from tests.support.compare import assert_same, raw
from tests.support.training import into, net, same_state, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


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


def stepped(make=two_groups):
    model = net()
    return trained(model, make(model))


def assert_goes_on(model, resumed, source, optimizer):
    same_state(trained(model, resumed)[0], trained(source, optimizer)[0])


def test_a_lazy_module_with_its_optimizer():
    source, model = nn.LazyLinear(3), nn.LazyLinear(3)
    optimizer, resumed = (torch.optim.Adam(m.parameters()) for m in (source, model))
    trained(source, optimizer)
    into(model, {"m": source.state_dict(), "o": optimizer.state_dict()}, optimizer=resumed)
    assert_goes_on(model, resumed, source, optimizer)


def test_state_keeps_the_strides_that_a_fused_step_relies_on():
    source, model = (nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last) for _ in range(2))
    optimizer, resumed = (torch.optim.Adam(m.parameters()) for m in (source, model))
    source(torch.ones(1, 2, 2, 2)).sum().backward()
    optimizer.step()
    into(model, {"m": source.state_dict(), "o": optimizer.state_dict()}, optimizer=resumed)
    assert_same(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("scheme", ["file", "s3"])
@pytest.mark.parametrize("name", ["optimizer.pt", "optimizer.bin"])
def test_an_optimizer_beside_the_weights_is_found(name, scheme, bucket):
    source, optimizer = stepped()
    file = bucket.put(f"run/{name}", optimizer.state_dict())
    save_file(source.state_dict(), file.with_name("model.safetensors"))
    resumed = two_groups(model := net(), lr=5.0)
    report = shardload.load_into(model, **bucket.at("run", scheme), optimizer=resumed).report
    # Only the optimizer's file has checksums.
    assert (report.checksum, report.ranks[0].bytes_read) == ("partial", report.bytes_read)
    assert report.bytes_read > shardload.load_into(net(), file.parent).report.bytes_read
    assert_goes_on(model, resumed, source, optimizer)


def test_optimizer_uri_comes_before_the_checkpoints_own(bucket):
    source, optimizer = stepped()
    stale = stepped()[1].state_dict()
    bucket.put("x.pt", {"net": source.state_dict(), "optimizer": stale, "junk": torch.ones(1)})
    bucket.put("other/adam.pt", {"adam": optimizer.state_dict()})
    resumed, uri = two_groups(model := net()), "s3://bucket/other/adam.pt"
    options = {"optimizer": resumed, "optimizer_uri": uri, "include": "net"}
    assert shardload.load_into(model, **bucket.at("x.pt"), **options).report.checksum == "verified"
    assert_goes_on(model, resumed, source, optimizer)


def test_a_bad_optimizer_file_leaves_the_model_alone(tmp_path):
    (source, optimizer), file = stepped(), tmp_path / "optimizer.pt"
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    before = copy.deepcopy(model := net())

    def refused(error, message, uri=tmp_path, **options):
        with pytest.raises(error, match=message):
            shardload.load_into(model, uri, optimizer=two_groups(model), **options)
        same_state(model, before)

    refused(shardload.MismatchError, r"none of 'optimizer\.pt'.*optimizer_uri=")
    refused(FileNotFoundError, "optimizer.pt", optimizer_uri=file)
    torch.save(source.state_dict(), file)
    refused(shardload.MismatchError, r"optimizer\.pt holds no optimizer")
    torch.save(optimizer.state_dict(), file)
    refused(shardload.MismatchError, "optimizer_uri=", tmp_path / "pytorch_model.bin")
    file.write_bytes(flip(file.read_bytes(), raw(optimizer.state[source[0].weight]["exp_avg"])))
    refused(shardload.CorruptCheckpointError, "optimizer.pt")
    os.truncate(file, 999)
    refused(shardload.CorruptCheckpointError, "optimizer.pt")


def muon_and_adamw(model, lr=0.01):
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == big] for big in (1, 0))
    groups = [{"params": rest[:1], "lr": lr / 2}, {"params": rest[1:]}]
    return [torch.optim.Muon(matrices, lr=lr), torch.optim.AdamW(groups, lr=lr)]


class Both(list):
    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self:
            optimizer.step()


@pytest.mark.parametrize("save", [torch.save, lambda state, at: dcp.save(state, checkpoint_id=at)])
@pytest.mark.parametrize("flat", [False, True], ids=["merged", "flattened"])
@pytest.mark.parametrize("at_once", [False, True])
def test_several_optimizers_saved_as_one(at_once, flat, save, tmp_path):
    source, optimizers = stepped(lambda model: Both(muon_and_adamw(model)))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, state = get_state_dict(source, optimizers, options=options)
    save({"model": weights, "optimizer": state, "step": 2}, tmp_path / "x")
    resumed = Both(muon_and_adamw(model := net(), lr=5.0))
    for optimizer in [resumed] if at_once else resumed:
        assert shardload.load_into(model, tmp_path / "x", optimizer=optimizer).extra == {"step": 2}
    assert_goes_on(model, resumed, source, optimizers)


@pytest.mark.parametrize("flat", [False, True])
def test_named_state_that_does_not_fit(flat):
    source = net()
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, state = get_state_dict(source, muon_and_adamw(source)[1], options=options)
    for params, message in [
        (lambda m: m.parameters(), r"does not have '0\.weight'"),
        (lambda m: [m[0].bias, m[2].bias], "saved in different groups"),
    ]:
        optimizer = torch.optim.AdamW(params(model := net()))
        with pytest.raises(shardload.MismatchError, match=message):
            into(model, {"model": weights, "optimizer": state}, optimizer=optimizer)


def test_named_state_of_twin_submodules_follows_the_key():
    twins = nn.ModuleDict({"actor": net(), "critic": net()})
    optimizer = torch.optim.AdamW(twins.parameters())
    for twin in twins.values():
        trained(twin, optimizer)
    weights, state = get_state_dict(twins, optimizer)
    for name, source in twins.items():
        resumed = torch.optim.AdamW((model := net()).parameters())
        into(model, {"model": weights, "o": state}, optimizer=resumed, key=f"model.{name}")
        assert_same(resumed.state[model[0].weight], optimizer.state[source[0].weight])


def test_two_optimizers_never_get_the_same_indexed_state():
    (source, first), second = stepped(), stepped()[1]
    saved = {"model": source.state_dict(), "a": first.state_dict()}
    resumed = [two_groups(model := net()), two_groups(model)]
    with pytest.raises(shardload.MismatchError, match="a key for each"):
        into(model, saved, optimizer=resumed)
    into(model, saved | {"b": second.state_dict()}, optimizer=resumed, optimizer_key=["b", "a"])
    assert_same([one.state_dict() for one in resumed], [second.state_dict(), first.state_dict()])


@pytest.mark.parametrize("filters", [{"include": "model"}, {"exclude": "optimizer"}])
def test_a_filter_does_not_pass_for_a_fresh_optimizer(filters):
    (source, optimizer), model = stepped(), net()
    saved = {"model": source.state_dict(), "optimizer": optimizer.state_dict()}
    with pytest.raises(shardload.MismatchError, match="leaves out the state"):
        into(model, saved, optimizer=two_groups(model), **filters)


def test_an_optimizer_is_found_deep_down_beside_a_list_that_holds_itself():
    (source, optimizer), model, loop = stepped(), net(), []
    loop += [loop] * 100
    deep = {"a": {"b": [{"c": {"d": optimizer.state_dict()}}]}}
    resumed = two_groups(model)
    into(model, {"model": source.state_dict(), "loop": loop, "trainer": deep}, optimizer=resumed)
    assert_goes_on(model, resumed, source, optimizer)

"""What a step holds, and that a restored run goes on as the unbroken one does."""

import collections
import copy
import io
import random
import threading
import warnings
from unittest import mock

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler, StatefulDistributedSampler

import shardload
from shardload import CheckpointManager, MismatchError
from shardload._runs import random_states
from shardload._storage.sink import Sink
from tests.support.compare import assert_same
from tests.support.runs import Box, Run, draws, make_model, said, seed_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning:shardload")


def save(folder, model, step=0, **keywords):
    with CheckpointManager(folder, model, **keywords) as run:
        run.save(step)
    return folder / f"step-{step}.pt"


def restore(folder, model, **keywords):
    return CheckpointManager(folder, model, **keywords).restore()


def take_step(model, *optimizers):
    dtype = next(model.parameters()).dtype
    model(torch.randn(4, 8, dtype=dtype)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


# Inside an epoch, at its last batch, and at the next one's first.
@pytest.mark.parametrize(("stop", "workers"), [(2, 0), (5, 0), (6, 0), (7, 1)])
def test_a_resumed_run_has_the_losses_of_one_that_never_saved(stop, workers, tmp_path):
    unbroken = Run(workers=workers)
    want = {step: unbroken.step() for step in range(12)}
    losses = Run(workers=workers).train(tmp_path, stop)
    assert losses | Run(seed=1, workers=workers).train(tmp_path, 12) == want


@pytest.mark.parametrize("stop", [0, 2, 3])
def test_a_loaders_generator_and_one_of_the_callers_are_restored(stop, tmp_path):
    def make(seed):
        order, noise = (torch.Generator().manual_seed(seed + n) for n in range(2))
        loader = StatefulDataLoader(torch.arange(12), 4, shuffle=True, generator=order)
        objects = {"state": {"noise": noise}, "rank_state": {"data": loader}}
        batches = (batch for _ in range(9) for batch in loader)
        return objects, lambda: (next(batches) + torch.rand(1, generator=noise)).tolist()

    _, draw = make(0)
    want = [draw() for _ in range(10)]
    objects, draw = make(0)
    assert [draw() for _ in range(stop)] == want[:stop]
    save(tmp_path, model := nn.Linear(2, 2), **objects)
    assert [draw() for _ in want[stop:]] == want[stop:]
    objects, draw = make(5)
    restore(tmp_path, model, **objects)
    assert [draw() for _ in want[stop:]] == want[stop:]


@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_whose_epoch_is_set_after_the_restore_keeps_its_order(kind, is_batched, tmp_path):
    def train(folder, steps):
        sampler, seen = kind(data := torch.arange(12), num_replicas=1, rank=0), []
        batching = {"batch_size": 4, "sampler": sampler}
        if is_batched:
            batching = {"batch_sampler": BatchSampler(sampler, 4, drop_last=False)}
        loader = StatefulDataLoader(data, **batching)
        with CheckpointManager(folder, nn.Linear(2, 2), rank_state={"data": loader}) as run:
            step = run.restore() or 0
            for epoch in range(step // 3, 3):
                sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append(batch.tolist())
                    if (step := step + 1) == steps:
                        run.save(step)
                        return seen
        raise AssertionError("too few batches")

    assert train(tmp_path / "a", 4) + train(tmp_path / "a", 9) == train(tmp_path / "b", 9)


def test_a_run_that_has_not_stepped_yet_resumes(tmp_path):
    unbroken = Run()
    want = [unbroken.step() for _ in range(7)]
    first = Run()
    with first.manager(tmp_path) as manager:
        manager.save(0)  # its loader has not begun, and so draws its seed now
    assert [first.step() for _ in range(7)] == want
    second = Run(seed=1)
    second.step()
    assert second.manager(tmp_path).restore() == 0
    assert not second.optimizer.state
    second._batches = second._epochs()
    assert [second.step() for _ in range(7)] == want


@pytest.mark.parametrize(
    ("scheme", "transport"), [("file", "auto"), ("s3", "auto"), ("s3", "fsspec"), ("gs", "auto")]
)
def test_saving_draws_no_random_number_even_when_it_retries(scheme, transport, bucket):
    run = Run()
    run.step()
    seed_all(3)
    want = draws()
    seed_all(3)
    bucket.writes.fail("part", "error")
    hiccups = [503]

    def fail_a_listing(request):
        if "delimiter" in request.query and bucket.writes.sent("commit") and hiccups:
            request.refuse(hiccups.pop(), "SlowDown")
            return True
        return False

    bucket.intercept = fail_a_listing
    config = shardload.Config(transport=transport)
    with run.manager(**bucket.at("run", scheme), keep=1, config=config) as manager:
        manager.save(0)
        manager.save(1)
    assert draws() == want
    assert scheme == "file" or not hiccups


def test_a_half_used_gaussian_pair_and_another_numpy_generator_are_restored(tmp_path):
    usual, model = numpy.random.get_bit_generator(), nn.Linear(2, 2)
    try:
        numpy.random.set_bit_generator(numpy.random.Philox(1))
        draws()
        save(tmp_path, model)
        want = draws(), draws()
        restore(tmp_path, model)
        assert (draws(), draws()) == want
    finally:
        numpy.random.set_bit_generator(usual)


def test_cuda_is_left_alone_unless_the_run_uses_it(tmp_path):
    with mock.patch.object(torch.cuda, "is_initialized", return_value=False):
        path = save(tmp_path, model := nn.Linear(2, 2))
    assert torch.load(path)["ranks"][0]["random"].keys() == {"torch", "numpy", "python"}
    with (
        mock.patch.object(torch.cuda, "init", side_effect=AssertionError),
        mock.patch.object(torch.cuda, "set_rng_state", side_effect=AssertionError),
    ):
        restore(tmp_path, model)


def test_a_rank_that_has_another_gpu_gets_its_old_gpus_generator():
    saved, live = [torch.full((16,), n, dtype=torch.uint8) for n in (10, 11)], {}
    cuda = {
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 2,
        "get_rng_state_all": lambda: saved,
        "set_rng_state": lambda state, index: live.update({index: state[0].item()}),
    }
    with mock.patch.multiple(torch.cuda, **cuda, current_device=lambda: 1):
        states = random_states.capture(None)
        random_states.restore(states, None)
        assert live == {0: 10, 1: 11}
        random_states.restore(states, torch.device("cuda", 0))
        assert live[0] == 11


def test_values_keep_their_types_and_keys(tmp_path):
    value = {
        3: collections.Counter({5: 2}),
        (1, "a"): (1.5, [torch.arange(3), None], {7}),
        "others": [b"\xff", torch.float16, torch.Size([2]), 1 << 100, {}, (), float("inf")],
    }
    save(tmp_path, model := nn.Linear(2, 2), state={"a": Box(value)}, rank_state={"a": Box(value)})
    shared, own = Box(), Box()
    restore(tmp_path, model, state={"a": shared}, rank_state={"a": own})
    assert_same(shared.value, value)
    assert_same(own.value, value)


def test_the_state_is_that_of_the_call(tmp_path):
    model, box, may_write = nn.Linear(2, 2), Box([torch.zeros(2), {"n": 0}]), threading.Event()
    want, begin = copy.deepcopy((model.state_dict(), box.value)), Sink.begin

    def held_back(*arguments, **keywords):
        assert may_write.wait(60)
        return begin(*arguments, **keywords)

    with (
        mock.patch.object(Sink, "begin", held_back),
        CheckpointManager(tmp_path, model, rank_state={"box": box}) as run,
    ):
        run.save(0)
        nn.init.zeros_(model.weight)
        box.value[0] += 1
        box.value[1]["n"] = 1
        may_write.set()
    run.restore()
    assert_same((model.state_dict(), box.value), want)


class Phased(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.phase = self.warm
        super().__init__(optimizer)

    def warm(self):
        self.phase = self.cool if self.last_epoch == 1 else self.warm
        return 1.0

    def cool(self):
        return 1 / self.last_epoch

    def get_lr(self):
        return [self.phase()]


def test_a_scheduler_that_keeps_its_own_method_gets_its_own_back(tmp_path):
    def make():
        optimizer = torch.optim.SGD((model := make_model()).parameters())
        return model, optimizer, Phased(optimizer)

    model, optimizer, scheduler = make()
    take_step(model, optimizer)
    scheduler.step()
    torch.load(save(tmp_path, model, state={"lr": scheduler}), weights_only=True)
    model, _, scheduler = make()
    restore(tmp_path, model, state={"lr": scheduler})
    assert scheduler.phase == scheduler.cool


def test_a_schedule_that_numpy_computes_resumes_exactly(tmp_path):
    def train(folder, steps):
        seed_all(0)
        optimizer = torch.optim.AdamW((model := make_model()).parameters())
        kinds = torch.optim.lr_scheduler
        parts = [
            kinds.LambdaLR(optimizer, lambda step: numpy.cos(step / 9)),
            kinds.MultiStepLR(optimizer, numpy.array([1, 3])),
        ]
        scheduler = kinds.ChainedScheduler(parts)
        with CheckpointManager(folder, model, optimizer=optimizer, state={"lr": scheduler}) as run:
            for step in range((run.restore() or 0) + 1, steps):
                take_step(model, optimizer)
                scheduler.step()
                run.save(step)
        assert type(optimizer.param_groups[0]["lr"]) is numpy.float64
        return model.state_dict()

    train(tmp_path / "broken", 3)
    assert_same(train(tmp_path / "broken", 5), train(tmp_path / "unbroken", 5))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({"best": numpy.float64(1)}, "value.best' holds a numpy.float64"),
        ([1, numpy.zeros(2)], "value.1' holds a numpy.ndarray"),
        (collections.defaultdict(int), "value' holds a collections.defaultdict"),
        ({numpy.int64(1): 2}, "value.1' holds a numpy.int64"),
        (lambda: 1, "value' holds a function"),
        (Box().state_dict, "value' holds a method"),
        (random.Random(), "value' holds a random.Random"),
        (torch.ones(2).as_subclass(Tagged), "value' holds a .*Tagged"),
    ],
)
def test_what_could_not_be_loaded_back_is_refused_by_name_when_it_is_saved(value, name, tmp_path):
    with pytest.raises(Exception):  # noqa: B017 - whichever torch has for it
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with pytest.raises(MismatchError, match=f"'state.box.{name}"):
        save(tmp_path, nn.Linear(2, 2), state={"box": Box(value)})
    assert not list(tmp_path.iterdir())


def test_a_class_that_the_caller_trusts_is_saved(tmp_path):
    model, box = nn.Linear(2, 2), Box()
    with torch.serialization.safe_globals([range]):
        save(tmp_path, model, state={"box": Box(range(3))})
        restore(tmp_path, model, state={"box": box})
    assert box.value == range(3)


class Odd(nn.Module):
    """With tied and frozen parameters, extra state, and a child that is called as a wrapper's."""

    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.module, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.module.weight
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.inner = wrap(nn.Sequential(collections.OrderedDict(module=make_model())))
        self.calls = {0: 0}

    def forward(self, x):
        self.calls[0] += 1
        return self.inner(self.frozen(self.tied(self.module(x)))) * self.calls[0]

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


_WRAPPED = {
    "plain": Odd,
    "compiled": lambda: torch.compile(Odd(lambda m: torch.compile(m, backend="eager"))),
    "recomputed": lambda: nn.DataParallel(Odd(checkpoint_wrapper)),
}


@pytest.mark.parametrize(("saver", "loader"), [("compiled", "recomputed"), ("recomputed", "plain")])
def test_a_model_is_saved_under_its_own_names(saver, loader, tmp_path):
    def make(kind):
        model = _WRAPPED[kind]()
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (other, others) = make(saver), make(loader)
    with torch.compiler.set_stance("force_eager"):
        take_step(model, optimizer)
        saved = torch.load(save(tmp_path, model, optimizer=optimizer), weights_only=True)
        take_step(model, optimizer)
        plain = Odd()
        plain.load_state_dict(saved["model"])
        torch.optim.Adam(plain.parameters()).load_state_dict(saved["optimizers"][0])
        assert saved["model"]._metadata.keys() == plain.state_dict()._metadata.keys()
        restore(tmp_path, other, optimizer=others)
        assert_same([*other.state_dict().values()], [*saved["model"].values()])
        take_step(other, others)
    assert_same([*other.parameters()], [*model.parameters()])
    assert_same(others.state_dict(), optimizer.state_dict())


def test_optimizers_of_equal_shapes_and_of_parameters_outside_the_model(tmp_path):
    def make():
        model, scale = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.PReLU()
        optimizers = [torch.optim.Adam(each.parameters()) for each in (*model, scale)]
        return model, scale, optimizers

    model, scale, optimizers = make()
    take_step(nn.Sequential(model, scale), *optimizers)
    want = [each.state_dict() for each in optimizers]
    path = save(tmp_path, model, optimizer=optimizers, state={"scale": scale})
    model, scale, optimizers = make()
    restore(tmp_path, model, optimizer=optimizers, state={"scale": scale})
    assert_same([each.state_dict() for each in optimizers], want)
    model, _, optimizers = make()
    shardload.load_into(model, path, optimizer=optimizers[1])
    assert_same(optimizers[1].state_dict(), want[1])


def test_an_optimizers_state_keeps_a_dtype_that_torch_would_round(tmp_path):
    def make(dtype):
        model = make_model().to(dtype)
        return model, torch.optim.NAdam(model.parameters())

    model, optimizer = make(torch.bfloat16)
    take_step(model, optimizer)
    want = optimizer.state_dict()
    assert want["state"][0]["mu_product"].dtype == torch.float32
    save(tmp_path, model, optimizer=optimizer)
    model, optimizer = make(torch.bfloat16)
    restore(tmp_path, model, optimizer=optimizer)
    assert_same(optimizer.state_dict(), want)
    model, optimizer = make(torch.float64)  # as in torch, the state then follows the model
    restore(tmp_path, model, optimizer=optimizer)
    assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == torch.float64


def test_a_model_on_meta_is_restored(tmp_path):
    save(tmp_path, saved := make_model())
    with torch.device("meta"):
        model = make_model()
    restore(tmp_path, model)
    assert_same(model.state_dict(), saved.state_dict())


def test_the_other_calls_take_a_step_as_it_is(tmp_path):
    model = make_model()
    average, optimizer = (
        torch.optim.swa_utils.AveragedModel(model),
        torch.optim.Adam(model.parameters()),
    )
    take_step(model, optimizer)
    path = save(tmp_path / "run", model, 7, optimizer=optimizer, state={"average": average})
    other = make_model()
    restored = shardload.load_into(other, path, optimizer=torch.optim.Adam(other.parameters()))
    assert_same(other.state_dict(), model.state_dict())
    assert restored.extra["step"] == 7
    assert "model.0.weight" in shardload.inspect(path).tensors
    assert shardload.verify(path).checksum == "verified"
    assert shardload.export(path, tmp_path / "all").checksum == "verified"
    shardload.export(path, tmp_path / "model", include="model", strip_prefix="model.")
    [shard] = (tmp_path / "model").glob("*.safetensors")
    other.load_state_dict(safetensors.torch.load_file(shard))


def test_what_the_step_lacks_is_an_error_and_what_the_run_lacks_a_warning(tmp_path):
    model = make_model()
    optimizer = torch.optim.SGD(model[0].parameters())
    optimizer.add_param_group({"params": model[3].parameters()})
    save(tmp_path, model, optimizer=optimizer, state={"a": Box(1)}, rank_state={"b": Box(2)})
    other = make_model()
    before = copy.deepcopy(other.state_dict())
    misfits = {
        "no 'c' in its state": {"state": {"a": Box(), "c": Box()}},
        "no 'a' in its rank_state": {"rank_state": {"a": Box()}},
        r"\[\[2, 2\]\] parameters, not \[\[2\]\]": {
            "optimizer": torch.optim.SGD(other[0].parameters())
        },
    }
    for text, keywords in misfits.items():
        with pytest.raises(MismatchError, match=f"{text}.*The model is unchanged"):
            restore(tmp_path, other, **keywords)
    assert_same(other.state_dict(), before)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        restore(tmp_path, other)
    assert ["also holds 'a', 'b', 'optimizers'" in text for text in said(caught)] == [True]


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"model": {}}, TypeError, "must be a torch.nn.Module"),
        ({"folder": nn.Linear(1, 1)}, TypeError, "path or URI first"),
        ({"optimizer": Box()}, TypeError, "takes torch optimizers"),
        ({"state": [Box()]}, TypeError, "a dict from names"),
        ({"rank_state": {"epoch": 3}}, TypeError, "'epoch'.* lacks state_dict"),
        ({"keep": 0}, ValueError, "keep must be 1 or more"),
        ({"config": {}}, TypeError, "must be a shardload.Config"),
    ],
)
def test_bad_arguments(keywords, error, text, tmp_path):
    with pytest.raises(error, match=text):
        CheckpointManager(**{"folder": tmp_path, "model": nn.Linear(1, 1), **keywords})

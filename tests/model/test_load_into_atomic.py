"""`load_into(atomic=True)`: after any failure, every rank's model and optimizer are as before."""

import contextlib
import copy
import gc
import io
import signal
import threading
import weakref

import pytest
import torch
from torch import nn

import shardload
from shardload import CorruptCheckpointError, LimitError, MismatchError, SourceChangedError
from shardload._distributed.channel import Channel
from shardload._memory import allocator
from shardload._model import atomic
from tests.model.test_load_into_differential import by_torch, move_to_meta
from tests.support import models
from tests.support.bucket import patient
from tests.support.cases import save
from tests.support.compare import assert_same, raw
from tests.support.simulated import outcomes_of_ranks

UNCHANGED = "The model is unchanged, and the optimizer is unchanged"


def trained(seed, *, on_meta=False):
    torch.manual_seed(seed)
    layers = nn.Linear(300, 300), nn.BatchNorm1d(300), nn.Linear(300, 300), nn.Linear(300, 300)
    model = nn.Sequential(*layers)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=seed + 1)
    move_to_meta(model) if on_meta else models.step(optimizer)
    return model, optimizer


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def picture(model, optimizer):
    """The values, and the objects and memory that hold them."""
    tensors = model.state_dict(keep_vars=True).values()
    held = [t for entry in optimizer.state.values() for t in entry.values()]
    settings = [{**group, "params": None} for group in optimizer.param_groups]
    places = [
        (id(t), t.device, t.data_ptr(), t.is_meta or raw(t.detach())) for t in (*tensors, *held)
    ]
    return places, settings, id(optimizer.state), dict(optimizer.defaults)


@contextlib.contextmanager
def failing(error, *pair):
    before = picture(*pair)
    with pytest.raises(error) as raised:
        yield
    assert picture(*pair) == before
    assert UNCHANGED in " ".join([str(raised.value), *getattr(raised.value, "__notes__", ())])


def load(model, optimizer, **keywords):
    return shardload.load_into(model, optimizer=optimizer, atomic=True, device="cpu", **keywords)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that a shell starts in the background inherits an ignored SIGINT."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def where(bucket):
    bucket.put("x.pt", state_of(*trained(0)))
    return bucket.at("x.pt")


def assert_loaded(*pair):
    assert_same(state_of(*pair), state_of(*trained(0)), layout=False)


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("fault", ["damaged", "replaced"])
def test_a_bad_file_changes_nothing(fault, size, on_meta, bucket, where):
    data = (bucket.folder / "x.pt").read_bytes()
    offset, other = data.index(raw(trained(0)[0][3].weight.detach())), save(state_of(*trained(5)))
    lock, left = threading.Lock(), [other]

    def replace_midway(request):
        first, _, last = (request.headers["Range"] or "").removeprefix("bytes=").partition("-")
        with lock:
            if left and first and int(first) <= offset + 200_000 <= int(last):
                bucket.put("x.pt", left.pop())

    if fault == "damaged":
        bucket.flip_at_rest("x.pt", offset)
    else:
        bucket.intercept = replace_midway
    pairs, config = [trained(1, on_meta=on_meta) for _ in range(size)], patient(chunk_bytes=1 << 16)

    def refresh(group):
        pair = pairs[group.rank()]
        with failing(CorruptCheckpointError if fault == "damaged" else SourceChangedError, *pair):
            load(*pair, **where, group=size > 1 and group, config=config)

    assert outcomes_of_ranks(size, refresh) == [None] * size
    bucket.put("x.pt", data)
    for pair in pairs:
        load(*pair, **where)
        assert_loaded(*pair)
        assert pair[0][2].weight is pair[0][0].weight


class Refusing(torch.optim.AdamW):
    """Torch calls this last, once the model has been written."""

    def __setstate__(self, state):
        super().__setstate__(state)
        raise torch.OutOfMemoryError("at the very end")


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_late_failure_on_one_rank_is_undone_on_all(on_meta, where):
    pairs = [trained(1, on_meta=on_meta) for _ in range(3)]
    pairs[1][1].__class__ = Refusing

    def refresh(group):
        with failing(torch.OutOfMemoryError, *pairs[group.rank()]):
            load(*pairs[group.rank()], **where, group=group)

    assert outcomes_of_ranks(3, refresh) == [None] * 3


def test_ranks_must_agree(where):
    for error in outcomes_of_ranks(
        2, lambda g: shardload.load_into(trained(1)[0], **where, group=g, atomic=g.rank() == 1)
    ):
        assert "atomic=True" in str(error)


def test_too_little_memory_changes_nothing(where, monkeypatch):
    monkeypatch.setattr(allocator, "free_bytes", lambda _: 1 << 20)
    pair = trained(1)
    with failing(LimitError, *pair):
        load(*pair, **where)


def test_a_failed_load_keeps_no_memory(where, monkeypatch):
    made, allocate, pair = [], allocator.allocate, trained(1)

    def watched(*arguments, **keywords):
        targets = allocate(*arguments, **keywords)
        made.extend(map(weakref.ref, targets))
        return targets

    monkeypatch.setattr(allocator, "allocate", watched)
    monkeypatch.setattr(atomic.UndoLog, "keep", lambda *_: [].pop())
    with pytest.raises(IndexError) as raised:
        load(*pair, **where)
    gc.collect()
    assert raised.value and made and not any(ref() is not None for ref in made)


def interrupting(monkeypatch, owner, name, when=lambda: True, number=signal.SIGINT):
    original = getattr(owner, name)

    def interrupted(*arguments, **keywords):
        if when():
            signal.raise_signal(number)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, interrupted)


def test_ctrl_c_during_the_read_changes_nothing(where):
    pair = trained(1)
    with failing(KeyboardInterrupt, *pair):
        load(*pair, **where, progress=lambda *_: signal.raise_signal(signal.SIGINT))


@pytest.mark.parametrize("on_meta", [False, True])
def test_ctrl_c_during_the_copy_and_again_during_its_undoing(on_meta, where, monkeypatch):
    pair, handler = trained(1, on_meta=on_meta), signal.getsignal(signal.SIGINT)
    interrupting(monkeypatch, atomic.UndoLog, "keep")
    interrupting(monkeypatch, atomic, "_copy_back")
    with failing(KeyboardInterrupt, *pair):
        load(*pair, **where)
    assert signal.getsignal(signal.SIGINT) is handler


def test_any_handler_that_raises_is_held_back(where, monkeypatch):
    pair, before = trained(1), signal.signal(signal.SIGUSR1, lambda *_: [].pop())
    for owner, name in (atomic.UndoLog, "keep"), (atomic, "_copy_back"):
        interrupting(monkeypatch, owner, name, number=signal.SIGUSR1)
    try:
        with failing(IndexError, *pair):
            load(*pair, **where)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_once_all_ranks_have_agreed_says_so(where, monkeypatch):
    pair = trained(1)
    interrupting(monkeypatch, Channel, "vote", lambda: pair[1].param_groups[0]["lr"] == 1)
    with pytest.raises(KeyboardInterrupt, match="had already succeeded"):
        load(*pair, **where)
    assert_loaded(*pair)


def test_a_tensor_cache_keeps_the_new_values(where):
    cache = shardload.TensorCache()
    for seed in 1, 2:
        model, _ = trained(seed)
        shardload.load_into(model, **where, atomic=True, cache=cache)
        assert_same(model.state_dict(), trained(0)[0].state_dict(), layout=False)


@pytest.mark.parametrize("second", [lambda t: t, torch.t, lambda t: t[1:]])
def test_a_contradiction_between_tensors_in_one_memory_changes_nothing(second, tmp_path):
    from safetensors.torch import save_file

    memory = torch.zeros(3, 3)
    tensors = {"a": memory, "b": second(memory), "c": torch.zeros(2)}
    save_file(
        {name: torch.rand(t.shape) for name, t in tensors.items()}, tmp_path / "x.safetensors"
    )
    with pytest.raises(MismatchError, match=r"different values.*The model is unchanged"):
        shardload.load_into(tensors, tmp_path / "x.safetensors", atomic=True)
    assert not any(tensor.any() for tensor in tensors.values())


def test_every_dtype_arrives_bit_for_bit():
    kinds = torch.bool, torch.float4_e2m1fn_x2, torch.float8_e5m2, torch.bfloat16, torch.cfloat
    saved = {
        str(k): torch.randint(2 if k is torch.bool else 256, (4, 8), dtype=torch.uint8).view(k)
        for k in kinds
    }
    tensors = {
        name: torch.zeros(4, 8, dtype=torch.uint8).view(t.dtype) for name, t in saved.items()
    }
    shardload.load_into(tensors, io.BytesIO(save(saved)), atomic=True)
    assert all(tensors[n].view(torch.uint8).equal(t.view(torch.uint8)) for n, t in saved.items())


def with_hook(owner):
    owner.register_load_state_dict_post_hook(lambda *_: None)
    return owner


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: models.Scaled(3, 3), r"'1' \(Scaled\) has loading code"),
        (lambda: with_hook(nn.Linear(3, 3)), r"'1' \(Linear\) has loading code"),
        (lambda: nn.LazyLinear(3), "'1.weight' is lazy"),
    ],
)
def test_what_could_not_be_undone_is_refused_by_name(make, named):
    data = save(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).state_dict())
    with pytest.raises(MismatchError, match=f"{named}.*The model is unchanged"):
        shardload.load_into(nn.Sequential(nn.Linear(3, 3), make()), io.BytesIO(data), atomic=True)


def test_an_optimizer_with_loading_code_is_refused_by_name(where):
    model, optimizer = trained(1)
    for own in with_hook(optimizer), models.Counting(model.parameters()):
        with pytest.raises(MismatchError, match=rf"\({type(own).__name__}\) has loading code"):
            load(model, own, **where)


def test_generated_models_load_as_torch_does_or_stay_as_they_were(monkeypatch):
    loaded = 0
    for seed in range(150):
        recipe = models.Recipe(seed)
        if recipe.hook_rate:
            continue
        recipe.wrapper, source = None, recipe.model(is_source=True)
        stepped = recipe.optimizer(source, is_source=True)
        models.step(stepped)
        data = save(
            {"model": recipe.damaged(source.state_dict()), "optimizer": stepped.state_dict()}
        )
        want, got = (recipe.model(is_source=False) for _ in range(2))
        wanted, resumed = (recipe.optimizer(model, is_source=False) for model in (want, got))
        if recipe.is_simple:
            move_to_meta(got)
        before = models.contents(got), copy.deepcopy(resumed.state_dict())
        with (
            monkeypatch.context() as patch,
            pytest.raises((KeyboardInterrupt, MismatchError)) as end,
        ):
            interrupting(patch, atomic.UndoLog, "keep")
            load(got, resumed, uri=io.BytesIO(data), strict=False)
        assert_same((models.contents(got), resumed.state_dict()), before, layout=False)
        if end.type is KeyboardInterrupt:
            load(got, resumed, uri=io.BytesIO(data), strict=False)
            assert by_torch(want, wanted, data, strict=False) is not None
            assert_same(models.contents(got), models.contents(want), layout=False)
            assert_same(resumed.state_dict(), wanted.state_dict(), layout=False)
            loaded += 1
    assert loaded > 10

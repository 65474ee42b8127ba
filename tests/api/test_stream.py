"""`stream`: each tensor is checked before it is yielded, and reads run ahead under a budget."""

import gc
import io
import random
import threading
import weakref

import pytest
import torch

import shardload
from integration.support.workers import wait_until
from shardload import Config
from shardload._memory import allocator
from tests.support import samples
from tests.support.bucket import patient
from tests.support.cases import flip, save
from tests.support.compare import assert_same, raw
from tests.support.simulated import outcomes_of_ranks, run_ranks
from tests.support.trees import random_checkpoint, tensors_in

SMALL = patient(stream_bytes="1MiB")


def state(count=40, size=25_000):
    seeded = torch.Generator().manual_seed(0)
    return {f"t{n}": torch.randn(size, generator=seeded) for n in range(count)}


def flat_state():
    """Views of one storage that is several times the budget, with padding between them."""
    flat = torch.randn(1_000_000, generator=torch.Generator().manual_seed(1))
    return {f"v{n}": flat[n * 25_000 + 3 : (n + 1) * 25_000] for n in range(40)}


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("shardload")]


@pytest.mark.parametrize("seed", range(60))
def test_random_objects(seed):
    data, expected = random_checkpoint(seed, scale=5)
    budget, tensors = random.Random(seed).choice([64, 4096, 1 << 20]), dict(tensors_in(expected))
    found = list(shardload.stream(io.BytesIO(data), config=Config(stream_bytes=budget)))
    assert sorted(name for name, _ in found) == sorted(tensors)
    assert_same({name: dict(found)[name] for name in tensors}, tensors, layout=budget == 1 << 20)


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_every_format(kind, tmp_path):
    path = samples.write(kind, tmp_path / "ckpt")
    reports = []
    loaded = samples.by_name(shardload.load(path, on_report=reports.append))
    with shardload.stream(path, config=Config(stream_bytes=256)) as tensors:
        found = dict(tensors)
    assert sorted(map(raw, found.values())) == sorted(map(raw, loaded.values()))
    assert tensors.report.checksum == reports[0].checksum


def test_keywords_and_ties(bucket):
    weight, seen = torch.randn(300, 300), []
    bucket.put("x.pt", {"model": {"a": weight, "b": weight, "c": torch.ones(3)}, "step": 1})
    options = {"exclude": "model.c", "strip_prefix": "model.", "dtype": torch.half}
    tensors = shardload.stream(**bucket.at("x.pt"), **options, progress=lambda *p: seen.append(p))
    with pytest.raises(RuntimeError, match="to its end"):
        tensors.report  # noqa: B018
    found = dict(tensors)
    assert list(found) == ["a", "b"]
    assert torch.equal(found["a"], weight.half())
    assert found["a"].data_ptr() == found["b"].data_ptr()
    assert (tensors.report.checksum, seen[-1]) == ("verified", (weight.nbytes, weight.nbytes))
    assert list(tensors) == []


def test_a_missing_file_is_an_error_of_the_call(tmp_path):
    with pytest.raises(FileNotFoundError):
        shardload.stream(tmp_path / "absent.pt")


@pytest.mark.parametrize("saved", [state, flat_state])
def test_a_damaged_tensor_is_never_yielded(saved, bucket):
    name, tensor = list(saved().items())[30]
    bucket.put("x.pt", flip(save(saved()), raw(tensor[:4])))
    found = {}
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        found.update(shardload.stream(**bucket.at("x.pt"), config=SMALL))
    assert name in caught.value.tensors
    # One CRC covers all views of a storage, so none of them can be told to be sound.
    assert len(found) == (30 if saved is state else 0)
    assert all(torch.equal(tensor, saved()[name]) for name, tensor in found.items())
    wait_until(lambda: not our_threads())


@pytest.mark.parametrize("saved", [state, flat_state])
@pytest.mark.parametrize("size", [1, 3])
def test_bits_flipped_on_the_way_are_repaired(size, saved, bucket):
    bucket.put("x.pt", saved())
    bucket.faults = {"flip": 0.1}

    def read(group):
        config = Config(stream_bytes="1MiB", chunk_bytes="128KiB", retries=20)
        tensors = shardload.stream(**bucket.at("x.pt", "http"), group=group, config=config)
        return dict(tensors), tensors.report

    for found, report in run_ranks(size, read):
        assert_same(found, saved(), layout=False)
        assert (report.checksum, report.retries > 0) == ("verified", True)


@pytest.mark.parametrize("saved", [state, flat_state])
def test_memory_stays_within_the_budget_plus_the_largest_tensor(saved, monkeypatch):
    allocate, live, peaks = allocator.allocate, [], []

    def counted(*arguments, **options):
        made = allocate(*arguments, **options)
        live.extend((weakref.ref(t.untyped_storage()), t.nbytes) for t in made)
        peaks.append(sum(nbytes for storage, nbytes in live if storage() is not None))
        return made

    monkeypatch.setattr(allocator, "allocate", counted)
    giants = {f"giant{n}": torch.zeros(1 << 20) for n in range(2)}
    gc.disable()  # no cycle may keep a tensor
    try:
        names = [
            name for name, _ in shardload.stream(io.BytesIO(save(giants | saved())), config=SMALL)
        ]
    finally:
        gc.enable()
    assert len(names) == 42
    assert not names[0].startswith("giant")
    assert 4 << 20 < max(peaks) <= 5 << 20


def test_reads_run_ahead_of_the_consumer_and_stop_when_it_leaves(bucket):
    bucket.put("x.pt", state(count=200))
    served = 0

    def has_read_ahead():
        nonlocal served
        served += bucket.take_counts()["bytes"]
        return served > 2_000_000

    for _ in shardload.stream(**bucket.at("x.pt"), config=patient(stream_bytes="2MiB")):
        wait_until(has_read_ahead)
        break
    assert not our_threads()
    assert served + bucket.take_counts()["bytes"] < 4_000_000


def test_with_a_group_every_rank_gets_every_tensor_and_each_byte_is_read_once(bucket):
    size = bucket.put("x.pt", state(count=200)).stat().st_size

    def read(group):
        return list(shardload.stream(**bucket.at("x.pt", "http"), group=group, config=SMALL))

    first, *others = run_ranks(3, read)
    assert_same(dict(first), state(count=200))
    for other in others:
        assert_same(other, first)
    assert bucket.take_counts()["bytes"] <= 1.02 * size


@pytest.mark.parametrize("leavers", [{1}, {0, 1, 2}])
def test_a_rank_that_leaves_early_tells_the_others(leavers, tmp_path):
    torch.save(state(), tmp_path / "x.pt")

    def read(group):
        with shardload.stream(tmp_path / "x.pt", group=group, config=SMALL) as tensors:
            for _ in tensors:
                if group.rank() in leavers:
                    return "left"
        return "ended"

    for rank, outcome in enumerate(outcomes_of_ranks(3, read)):
        if rank in leavers:
            assert outcome == "left"
        else:
            assert isinstance(outcome, shardload.WorldError)
            assert "rank 1 left the stream early" in str(outcome)


def test_a_consumer_that_keeps_everything_is_told_when_memory_runs_out(tmp_path, monkeypatch):
    def free_bytes(device):
        asked.append(len(kept))
        return max(0, 60 - 2 * len(kept)) << 20

    kept, asked = [], []
    for module in ("_read.batch_queue", "_memory.allocator"):
        monkeypatch.setattr(f"shardload.{module}.free_bytes", free_bytes)
    torch.save({f"t{n}": torch.zeros(1 << 19) for n in range(40)}, tmp_path / "x.pt")
    with pytest.raises(shardload.LimitError, match="free"):
        for pair in shardload.stream(
            tmp_path / "x.pt", config=shardload.Config(stream_bytes="4MiB")
        ):
            kept.append(pair)
    assert 25 <= len(kept) <= 30
    assert not set(asked) & {1, 2, 3}  # while there is plenty, one answer lasts


@pytest.mark.parametrize("taken", range(4))
def test_the_rest_can_be_omitted_at_any_tensor(taken, tmp_path):
    state = {f"t{n}": torch.randn(3_000_000 if n % 2 else 9) for n in range(6)}
    torch.save(state, path := tmp_path / "model.pt")
    for budget in "1MiB", "8MiB":
        tensors = shardload.stream(path, config=shardload.Config(stream_bytes=budget))
        got = dict(next(tensors) for _ in range(taken))
        tensors._batches.omit(state.keys() - got.keys())
        got.update(tensors)
        assert all(torch.equal(tensor, state[name]) for name, tensor in got.items())
        assert tensors.report.checksum == "verified"

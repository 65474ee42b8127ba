"""Ranks as threads, with real bytes: any layout, hundreds of ranks, and a failure at any step."""

import itertools
import random
import threading

import pytest
import torch

import shardload
from shardload import Config
from shardload._api.options import load_options
from shardload._distributed import group_channel, process_groups
from shardload._distributed.process_groups import channel_for, device_of_group
from shardload._read.checkpoint import run
from shardload._types.geometry import Box
from shardload._types.mesh_cuts import Cut, count, held_runs, placed_boxes
from shardload._types.work import Demand, Target
from tests.support.cases import flip
from tests.support.compare import raw
from tests.support.simulated import ThreadGroup, outcomes_of_ranks, run_ranks


def random_weights(rng, tensors):
    """Plain, permuted and sliced tensors, in dtypes of each width, some on a common storage."""
    torch.manual_seed(rng.random() * 1e9)
    flat, saved = torch.randn(20_000), {}
    for n in range(tensors):
        shape = [rng.choice([1, 3, 17, 40]) for _ in range(rng.randint(0, 2))] + [
            rng.randint(1, 300)
        ]
        tensor = (torch.randn(shape) * 99).to(rng.choice([torch.int8, torch.half, torch.double]))
        views = [tensor, tensor, tensor.transpose(0, -1), tensor[..., ::2], flat[n * 99 :][:150]]
        saved[f"t{n}"] = rng.choice(views)
    return saved


def boxes_held(shape, seed, size, rank):
    """A random mesh with random placements, of which a pipeline stage may hold nothing."""
    rng, cuts = random.Random(seed), [[] for _ in shape]
    inner = rng.choice([n for n in (1, 2, 4, 8) if size % n == 0])
    for ranks, position in ((size // inner, rank // inner), (inner, rank % inner)):
        if (dim := rng.randint(-1, len(shape) - 1)) >= 0:
            cuts[dim].append(Cut(ranks, position, rng.choice([1, 1, 1, 2])))
    held = list(map(held_runs, shape, cuts))
    if rng.random() < 0.2 and rank >= size // 2:
        held = [[] for _ in shape]
    return tuple(map(count, held)), placed_boxes(held)


def load_layout(group, where, seed, config, skipped=()):
    def held(name, shape, rank):
        return boxes_held(shape, f"{seed}{name}", group.size(), rank)

    return load_boxes(group, where, held, config, skipped)


def load_boxes(group, where, held, config, skipped=()):
    """`held(name, shape, rank)` gives a target's shape, and each box with its place in it."""

    def load(checkpoint):
        tensors, demand = checkpoint.manifest.tensors, Demand()
        for name, info in tensors.items():
            shape, boxes = held(name, info.shape, group.rank())
            target = demand.add_target(Target(info.dtype, shape))
            for box, origin in boxes:
                demand.add_box(info.parts[0], box, target, origin)
        allocation = checkpoint.allocate(demand, [torch.device("cpu")] * len(demand.targets))
        report = checkpoint.read(allocation, skipped, "cpu")
        return dict(zip(tensors, allocation.targets, strict=True)), report, group

    options = {"storage_options": None, "byteorder": None, "weights_only": True} | where
    return run(load_options(**options, config=config), channel_for(group), load)


def assert_each_has_its_part(results, expected, seed):
    for rank, (tensors, _, _) in enumerate(results):
        for name, whole in expected.items():
            for box, origin in boxes_held(whole.shape, f"{seed}{name}", len(results), rank)[1]:
                assert torch.equal(tensors[name][Box(origin, box.shape).slices], whole[box.slices])


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "x.pt"
    torch.save(random_weights(rng, 8), path)
    config = Config(
        staging_bytes=rng.choice([1 << 15, 1 << 17, 1 << 27]), chunk_bytes=rng.choice([None, 999])
    )
    skipped = range(8) if seed % 4 == 0 else ()
    results = run_ranks(
        rng.choice([2, 3, 4, 8]), lambda g: load_layout(g, {"uri": path}, seed, config, skipped)
    )
    assert_each_has_its_part(results, torch.load(path), seed)
    assert results[0][1].bytes_read <= path.stat().st_size + 8 * 8192
    assert results[0][1].checksum == "verified" or skipped


@pytest.mark.parametrize("seed", range(6))
def test_bits_flipped_on_the_way_are_repaired_in_any_layout(seed, bucket):
    path = bucket.put("x.pt", random_weights(random.Random(seed), 16))
    bucket.faults = {"flip": 0.2}
    config = Config(staging_bytes="256KiB", chunk_bytes="16KiB", retries=30)
    results = run_ranks(4, lambda g: load_layout(g, bucket.at("x.pt", "http"), seed, config))
    assert_each_has_its_part(results, torch.load(path), seed)
    assert results[0][1].checksum == "verified"


def test_256_ranks_and_what_each_must_be_told(tmp_path, monkeypatch):
    """Tensor bytes and the votes of waiting ranks are not counted; all else that arrives is."""
    path, most = tmp_path / "x.pt", {}
    torch.save(random_weights(random.Random(7), 24), path)
    monkeypatch.setattr("shardload._read.session.MEETING_S", 60)
    monkeypatch.setattr(group_channel, "MEETING_S", 60)
    for size in (64, 256):
        results = run_ranks(size, lambda group: load_layout(group, {"uri": path}, 7, Config()))
        assert_each_has_its_part(results, torch.load(path), 7)
        assert results[0][1].checksum == "verified"
        assert results[0][1].bytes_read <= 1.02 * path.stat().st_size
        most[size] = max(group.received for _, _, group in results)
    print(f"bytes received for planning and validation: {most}")
    assert most[256] <= 5 * most[64]


@pytest.fixture
def path(tmp_path):
    torch.save({f"t{n}": torch.full((3000,), n) for n in range(4)}, tmp_path / "x.pt")
    return tmp_path / "x.pt"


def replicate(path, group, **options):
    options = {"split": "replicate", "config": Config(staging_bytes="64KiB")} | options
    return shardload.load_shard(path, group=group, **options)


@pytest.mark.parametrize("blow", [OSError("the disk is gone"), KeyboardInterrupt(), "death"])
def test_a_failure_before_any_call_reaches_every_rank(blow, path, monkeypatch):
    step = group_channel.GroupChannel._step
    expected = OSError if isinstance(blow, OSError) else shardload.WorldError

    def failing(self, *arguments, error=None, **keywords):
        if self.rank == 1 and error is None and next(calls) == moment:
            if blow == "death":
                self._path.hang_up()
                self._group._world.barrier.abort()
            else:
                raise type(blow)(*blow.args)
        return step(self, *arguments, error=error, **keywords)

    monkeypatch.setattr(group_channel.GroupChannel, "_step", failing)
    moment = -1
    while True:
        moment, calls = moment + 1, itertools.count()
        first, _, last = outcomes_of_ranks(3, lambda group: replicate(path, group))
        if isinstance(first, shardload.Shard):
            break
        assert (type(first), type(last)) == (expected, expected)
        assert "rank" in str(first) or str(first) == "the disk is gone"
    assert moment > 20  # several windows
    assert not [
        t for t in threading.enumerate() if t.name.startswith(("shardload_", "shardload-p"))
    ]


@pytest.mark.parametrize(
    "spoil", [lambda data: data[-20:].add_(1), lambda data: data[:8].fill_(255)]
)
@pytest.mark.parametrize("split", ["replicate", "rows"])
def test_bytes_spoiled_between_ranks_are_noticed(spoil, split, path):
    torch.save(torch.ones(300, 30).T, path)

    def load(group: ThreadGroup):
        if group.rank() == 2:
            group.tamper = lambda data: len(data) > 1024 and spoil(data)
        return replicate(path, group, split=split)

    for outcome in outcomes_of_ranks(3, load):
        assert isinstance(outcome, shardload.IncompleteLoadError)
        assert "that rank 2 was to get from rank" in str(outcome)


def test_damage_in_a_record_that_crosses_ranks_names_the_tensor_on_all(path):
    path.write_bytes(flip(path.read_bytes(), raw(torch.full((40,), 2))))
    for outcome in outcomes_of_ranks(3, lambda group: replicate(path, group)):
        assert (type(outcome), outcome.tensors) == (shardload.CorruptCheckpointError, ("t2",))


def test_large_pieces_of_ones_own_need_no_collective(tmp_path):
    torch.save([torch.ones(1024, 512) for _ in range(3)], tmp_path / "x.pt")

    def load(group):
        report = shardload.load_shard(tmp_path / "x.pt", group=group, split="rows").report
        return report.checksum, group.collectives.total()

    assert run_ranks(4, load) == [("verified", 0)] * 4


@pytest.mark.parametrize(
    ("keyword", "odd"),
    [
        ("checksum", False),
        ("split", "rows"),
        ("byteorder", "big"),
        ("include", "t1"),
        ("weights_only", False),
    ],
)
def test_ranks_that_pass_different_keywords_are_told_which(keyword, odd, path):
    def load(group):
        return shardload.load_shard(path, group=group, **({keyword: odd} if group.rank() else {}))

    for outcome in outcomes_of_ranks(2, load):
        assert isinstance(outcome, shardload.MismatchError)
        assert f"but rank 1 passes {keyword}=" in str(outcome)


def test_replicas_may_differ_in_their_filters_and_settings(path):
    def load(group):
        config = Config(staging_bytes=4096 << group.rank(), concurrency=1 + group.rank())
        shard = replicate(path, group, exclude=f"t{group.rank()}", config=config)
        return {name: tensor.unique().item() for name, tensor in shard.items()}

    assert run_ranks(3, load) == [{f"t{n}": n for n in range(4) if n != r} for r in range(3)]


def test_a_gpu_groups_device_is_its_own_then_the_callers_then_a_guess(monkeypatch):
    monkeypatch.setattr(process_groups, "this_device", lambda _, device: f"asked for {device}")
    bound = torch.device("cuda:3")
    assert device_of_group("cuda", bound, "cuda:1") == bound
    assert device_of_group("cuda", None, torch.device("cuda:1")) == "asked for cuda:1"
    assert device_of_group("cuda", None, "cpu") == "asked for auto"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # as `set_device` leaves it
    assert device_of_group("cuda", None, "cpu") == "asked for cuda"
    assert device_of_group("cpu", bound, "cuda:1") == torch.device("cpu")

"""What ranks have between them becomes one object, or they are told why it cannot."""

import collections
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import shardload
from shardload._distributed import peers
from shardload._memory.ring import Buffer
from shardload._storage.sink import Sink
from shardload._write import plan, writer
from tests.support.compare import assert_same
from tests.support.dtensors import as_seen_by, by_hand, chain, mesh_of
from tests.support.saved_layouts import as_parameter, assert_sound, by_rows, cut, detached
from tests.support.simulated import outcomes_of_ranks, run_ranks

TINY = shardload.Config(chunk_bytes=1024)
WHOLE = torch.arange(64 * 48.0).view(64, 48)
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def saved(tmp_path):
    """Saves `make(rank)` from each rank, and returns what torch loads, and the warnings."""

    def save(size, make, config=TINY):
        def on_rank(group):
            return shardload.save(objects[group.rank()], path, group=group, config=config)

        objects = list(map(make, range(size)))
        (path := tmp_path / "a.pt").unlink(missing_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save.report = run_ranks(size, on_rank)[-1]
        assert_sound(path)
        assert save.report.bytes_written == path.stat().st_size
        return torch.load(path, weights_only=False), " ".join(str(w.message) for w in caught)

    return save


@pytest.fixture
def refused(tmp_path):
    """The error that all ranks raise. Nothing is left behind."""

    def save(size, make, name=lambda rank: "a.pt"):
        def on_rank(group):
            shardload.save(make(group.rank()), tmp_path / name(group.rank()), group=group)

        errors = outcomes_of_ranks(size, on_rank)
        assert {(type(e), str(e)) for e in errors} == {(shardload.MismatchError, str(errors[0]))}
        assert not any(tmp_path.iterdir())
        return str(errors[0])

    return save


@pytest.fixture
def traffic():
    """The sizes of the pieces that travel between ranks."""
    sizes, send = [], peers.Connection.send_bytes
    with mock.patch.object(
        peers.Connection, "send_bytes", lambda c, data: (sizes.append(len(data)), send(c, data))
    ):
        yield sizes


def test_layouts_that_torchs_own_operations_make(saved):
    with mesh_of((2, 3)) as mesh:
        made = [chain(mesh, seed) for seed in range(10)]
        made = [pair for pair in made if not any(p.is_partial() for p in pair[0].placements)]
        by_rank = [[as_seen_by(rank, dtensor) for dtensor, _ in made] for rank in range(6)]
    assert_same(saved(6, by_rank.__getitem__)[0], [whole for _, whole in made], layout=False)


@pytest.mark.parametrize("kind", ["plain", "DTensor"])
def test_replicas_take_equal_turns_and_send_each_other_nothing(kind, saved, traffic):
    def make(rank):
        return WHOLE.clone() if kind == "plain" else cut(WHOLE, [Replicate()], [0, 1, 2], rank)

    assert_same(saved(3, make)[0], WHOLE)
    written = [rank.bytes_written for rank in saved.report.ranks]
    assert (max(written) - min(written) <= 2048, traffic) == (True, [])


def test_rows_are_sent_to_the_store_from_the_tensors_own_memory(saved, traffic):
    shards, in_place, write = [by_rows(WHOLE, 2, rank) for rank in (0, 1)], [], Sink.write

    def watched(sink, upload, index, views):
        views = list(views)
        starts = (
            torch.frombuffer(v, dtype=torch.uint8).data_ptr() for v in views if not v.readonly
        )
        own = [shard.to_local().data_ptr() for shard in shards]
        in_place.extend(at for at in starts if any(0 <= at - p < WHOLE.nbytes // 2 for p in own))
        return write(sink, upload, index, views)

    with mock.patch.object(Sink, "write", watched):
        assert_same(saved(2, shards.__getitem__)[0], WHOLE)
    assert (len(in_place) >= 12, sum(traffic) <= 2048) == (True, True)


def test_staging_is_bounded(saved):
    config, made = shardload.Config(chunk_bytes=1024, staging_bytes=3072), []

    class Watched(Buffer):
        @classmethod
        def of_size(cls, nbytes):
            made.append(nbytes)
            return Buffer.of_size(nbytes)

    with mock.patch.object(writer, "Buffer", Watched):
        assert_same(saved(2, lambda r: by_rows(WHOLE, 2, r, dim=1), config)[0], WHOLE)
    assert 0 < sum(made) <= 2 * 3072


def test_no_rank_connects_to_one_that_it_needs_nothing_from(saved):
    pairs, connect = set(), peers.Peers._connect

    def watched(own, rank):
        pairs.add((own._rank, rank))
        return connect(own, rank)

    with mock.patch.object(peers.Peers, "_connect", watched):
        saved(8, lambda rank: by_rows(WHOLE, 8, rank), shardload.Config())
    assert (len(pairs), len({owner for owner, _ in pairs})) == (7, 1)


def test_ties_of_dtensors_and_views_of_plain_tensors_survive(saved):
    def make(rank):
        shard, plain = by_rows(WHOLE[:1], 3, rank), WHOLE.clone()
        tensors = as_parameter(shard), detached(shard), by_rows(WHOLE[:1], 3, rank)
        return [*tensors, plain, plain[3:, ::2]]

    first, plain = WHOLE[:1].clone(), WHOLE.clone()
    want = [torch.nn.Parameter(first), first, first.clone(), plain, plain[3:, ::2]]
    got, warned = saved(3, make)
    assert_same(got, want)
    assert not warned


@dataclasses.dataclass
class Holder:
    tensors: dict


def test_dtensors_inside_other_objects(saved, refused):
    def make(rank, names="ab"):
        return {"it": Holder({name: by_rows(WHOLE + ord(name), 2, rank) for name in names})}

    assert "'it' is a Holder with DTensors" in refused(2, lambda r: make(r, ["ab", "ba"][r]))
    assert_same(saved(2, make)[0], {"it": Holder({name: WHOLE + ord(name) for name in "ab"})})


def test_ranks_may_list_their_names_in_any_order(saved):
    def make(rank):
        return {name: by_rows(WHOLE + ord(name), 2, rank) for name in ["ab", "ba"][rank]}

    assert_same(saved(2, make)[0], {name: WHOLE + ord(name) for name in "ab"})


def test_pipeline_stages_are_joined_with_their_module_versions_and_other_objects(saved):
    stages = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.LSTM(4, 2)
    )
    extras = [torch.Generator().manual_seed(1), collections.Counter("aab"), {1, 2}]

    def make(rank):
        stage = torch.nn.ModuleDict({str(rank): stages[rank]})
        return {"model": stage.state_dict(), "ranks": [{rank: (WHOLE + rank, extras[2 - rank])}]}

    got, warned = saved(3, make)
    assert_same(got["model"], stages.state_dict())
    assert got["ranks"][0].pop(2)[1].get_state().equal(extras[0].get_state())
    assert_same(got["ranks"], [{rank: (WHOLE + rank, extras[2 - rank]) for rank in (0, 1)}])
    assert not warned


def test_a_stages_own_tensor_is_not_taken_from_a_storage_of_the_same_name(saved):
    def make(rank):
        flat = torch.tensor([7.0, rank])
        return {"shared": flat[:1], f"own{rank}": flat[1:]}

    got = saved(2, make)[0]
    assert {name: t.item() for name, t in got.items()} == {"shared": 7, "own0": 0, "own1": 1}


def nearly(rank):
    tensor = WHOLE.clone()
    tensor[37, 5] += rank == 2
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        nearly,
        lambda rank: WHOLE.chunk(4)[rank].clone(),
        lambda rank: WHOLE.chunk(4)[rank],
        lambda rank: WHOLE.clone().roll(rank),
        lambda rank: 0.5 * rank,
        lambda rank: [{"params": [f"layer{rank}"]}],
        lambda rank: Pair(WHOLE.chunk(4)[rank], 0),
    ],
    ids=["one element", "shards", "views", "order", "number", "list", "views within"],
)
def test_where_ranks_differ_the_lowest_is_saved_whole_with_a_warning(make, saved):
    got, warned = saved(4, lambda r: {"same": WHOLE * 2, "state": {"it": make(r)}, "s": {"x", "y"}})
    assert_same(got["state"]["it"], make(0))
    assert "different values for 'state.it', and" in warned


@pytest.mark.parametrize("is_alike", [True, False])
def test_one_name_on_several_meshes_is_compared_too(is_alike, saved):
    def make(rank):
        whole = WHOLE + (rank > 1 and not is_alike)
        return {"w": cut(whole, [Shard(1)], [rank // 2 * 2, rank // 2 * 2 + 1], rank)}

    got, warned = saved(4, make)
    assert_same(got, {"w": WHOLE})
    assert ("'w'" not in warned) == is_alike


def tied_on_rank_0(rank):
    shard = by_rows(WHOLE, 2, rank)
    return {"v": shard, "w": by_rows(WHOLE + 1, 2, rank) if rank else shard}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda r: {"w": torch.ones(2 + r)}, "is float32[2] on rank 0, but float32[3] on rank 1"),
        (lambda r: {"w": by_rows(WHOLE.half() if r else WHOLE, 2, r)}, "but float16[64, 48]"),
        (lambda r: {"w": WHOLE if r else None}, "is a value on rank 0"),
        (lambda r: {"w": [WHOLE] * (r + 1)}, "a list of 2"),
        (lambda r: {"w": by_rows(WHOLE, 2, r, dim=r)}, "placements"),
        (lambda r: {"w": by_rows(WHOLE, 3, r)}, "Every rank of its mesh"),
        (lambda r: {} if r else {"w": by_rows(WHOLE, 2, r)}, "Every rank of its mesh"),
        (lambda r: {"w": by_hand(WHOLE, WHOLE.shape, (Partial(),), (0, 1), r)}, "'Partial'"),
        (lambda r: {"w": by_hand(WHOLE.to("meta"), (64, 48), (Replicate(),), (0, 1), r)}, "meta"),
        (tied_on_rank_0, "is tied to 'model.v' on rank 0"),
    ],
)
def test_all_ranks_are_told_which_name_is_at_fault(make, cause, refused):
    error = refused(2, lambda rank: {"fine": WHOLE, "model": make(rank)})
    assert ("a.pt: 'model.w' " in error, cause in error) == (True, True), error


def test_ranks_must_name_one_file(refused):
    assert "group=False" in refused(2, lambda rank: WHOLE, lambda rank: f"{rank}.pt")


def test_a_store_that_takes_parts_in_order_gets_them_from_rank_0():
    def save(group):
        shard = by_rows(WHOLE, 3, group.rank(), dim=1)
        return shardload.save(shard, "memory://one/a.pt", group=group, overwrite=True, config=TINY)

    assert [bool(r.bytes_written) for r in run_ranks(3, save)[0].ranks] == [True, False, False]
    assert_same(shardload.load("memory://one/a.pt"), WHOLE)


@pytest.mark.parametrize("is_held", [True, False])
def test_no_rank_owns_more_parts_than_its_share(is_held):
    owners = plan.owners_of([0] * 50 + [3] * 50, [is_held] * 100, 7)
    assert max(collections.Counter(owners).values()) == 15

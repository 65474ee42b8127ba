"""Plans are balanced, repeatable, and read each wanted byte once."""

import io
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardload
from shardload._planning.plan import Footprints, requests_by_rank
from shardload._planning.ranges import merged, ranges_of
from shardload._planning.selection import Selection, select
from shardload._planning.splits import Assignment, share_of
from shardload._types.geometry import Box, Region, add, merge_spans, subtract
from shardload._types.work import NodeInfo, file_span
from tests.support.bucket import patient
from tests.support.cases import save
from tests.support.trees import random_checkpoint

SPLITS = ["records", "ordered", "rows", "replicate"]


def manifest_of(saved):
    return shardload.inspect(io.BytesIO(save(saved)))


def selected_at_random(seed):
    manifest = shardload.inspect(io.BytesIO(random_checkpoint(seed)[0]))
    return select(manifest, Selection(), shardload.Config())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 500),
    split=st.sampled_from(SPLITS),
    world_size=st.integers(1, 64),
    chunk_bytes=st.sampled_from([None, 16, 200, 5000]),
)
def test_chunks_tile_each_wanted_record_once(seed, split, world_size, chunk_bytes):
    selected, nodes = selected_at_random(seed), [NodeInfo("node", 4)] * world_size
    records, config = (
        selected.manifest.records,
        shardload.Config(chunk_bytes=chunk_bytes, staging_bytes=4096),
    )
    wanted = list(
        map(Footprints(Assignment(selected, split, world_size)).wanted, range(world_size))
    )
    plans = list(requests_by_rank(selected, wanted, nodes, config))
    chunks = sorted(chunk for plan in plans for chunk in plan.chunks)
    assert {chunk.record for chunk in chunks} == {r for own in wanted for r in own[:, 0].tolist()}
    for index, group in itertools.groupby(chunks, lambda chunk: chunk.record):
        spans = [chunk[1:] for chunk in group]
        if records[index].deflated_bytes is not None:  # each holder inflates it for itself
            spans = list(set(spans))
        assert [start for start, _ in spans] == [0, *(stop for _, stop in spans[:-1])]
        assert spans[-1][1] == records[index].nbytes
    for read in (read for plan in plans for read in plan.all):
        inner = (e for c in read.chunks for e in file_span(records[c.record], c.start, c.stop))
        edges = [read.start, *inner, read.stop]
        assert edges == sorted(edges)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 500), split=st.sampled_from(SPLITS), world_size=st.integers(1, 5))
def test_a_dry_run_knows_each_share_without_making_it(seed, split, world_size):
    selected = selected_at_random(seed)
    deal = Assignment(selected, split, world_size)
    footprints = Footprints(deal)
    for rank in range(world_size):
        share = share_of(selected, world_size, rank, split)
        assert footprints.wanted(rank).tolist() == merged(ranges_of(share.demand.items)).tolist()
        assert footprints.memory(rank) == sum(target.nbytes for target in share.demand.targets)
        assert deal.names(rank) == [info.name for info in share.tensors]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40), st.integers(1, 9)), max_size=12))
def test_merging_many_records_at_once_is_merging_each(spans):
    ranges = [(record, start, start + size) for record, start, size in spans]
    expected = [
        [record, *span]
        for record in range(4)
        for span in merge_spans([r[1:] for r in ranges if r[0] == record], 0)
    ]
    assert merged(ranges_of(ranges)).tolist() == expected


def test_large_pieces_are_read_directly_and_small_or_shared_ones_in_stripes():
    def striped_share(saved, split):
        selected = select(manifest_of(saved), Selection(), config := shardload.Config())
        wanted = list(map(Footprints(Assignment(selected, split, 4)).wanted, range(4)))
        plans = list(requests_by_rank(selected, wanted, [NodeInfo("node", 4)] * 4, config))
        return 1 - sum(len(p.direct) for p in plans) / sum(len(p.all) for p in plans)

    large, small = (
        [torch.empty(1024, 1024) for _ in range(2)],
        [torch.empty(256, 32) for _ in range(99)],
    )
    assert striped_share(large, "rows") == striped_share(large, "records") == 0
    assert striped_share(small, "rows") == striped_share(large, "replicate") == 1
    assert striped_share([tensor.t() for tensor in large], "rows") == 1


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), max_size=3),
    st.integers(0, 100),
    st.integers(0, 100),
)
def test_boxes_hold_exactly_the_elements_in_a_range(dims, low, size):
    shape, stride = tuple(d[0] for d in dims), tuple(d[1] for d in dims)
    positions = torch.arange(1000).as_strided(shape, stride, 3)
    covered = torch.zeros(shape, dtype=torch.int64)
    for box in Region(3, shape, stride).boxes_within(low, low + size):
        covered[box.slices] += 1
    assert torch.equal(covered, ((positions >= low) & (positions < low + size)).long())


@pytest.mark.parametrize(
    "mixed",
    [
        lambda: add((1, 2), (1,)),
        lambda: subtract((1, 2), (1,)),
        lambda: Region(0, (2, 2), (2, 1)).part(Box((1,), (1,))),
    ],
)
def test_geometry_refuses_to_mix_numbers_of_dimensions(mixed):
    with pytest.raises(ValueError, match="zip"):
        mixed()


@pytest.mark.parametrize("world", [2, 3, 8])
def test_records_are_balanced_and_the_plan_repeats(world):
    rng = random.Random(world)
    saved = {f"t{n}": torch.empty(rng.choice([10, 1000, 20_000])) for n in range(200)}
    plan = shardload.plan(manifest_of(saved), world)
    assert sum(plan.bytes_per_rank) == sum(tensor.nbytes for tensor in saved.values())
    assert max(plan.bytes_per_rank) <= 1.1 * sum(plan.bytes_per_rank) / world
    assert plan == shardload.plan(manifest_of(saved), world)


def test_one_flat_storage_is_split_by_view_and_overlaps_stay_together():
    flat = torch.empty(64_000)
    saved = {f"v{n}": view for n, view in enumerate(flat.split(1000))} | {"both": flat[500:1500]}
    plan = shardload.plan(manifest_of(saved), 4)
    assert plan.bytes_per_rank == [64_000] * 4
    assert any({"v0", "v1", "both"} <= set(names) for names in plan.names_per_rank)


def test_ordered_gives_runs_of_neighbours():
    saved = {f"t{n}": torch.empty(size) for n, size in enumerate([9, 1, 1, 4, 3, 5, 4])}
    names = shardload.plan(manifest_of(saved), 3, split="ordered").names_per_rank
    assert list(itertools.chain(*names)) == list(saved)
    assert [len(run) for run in names] == [1, 4, 2]
    assert all(shardload.plan(manifest_of(saved), 7, split="ordered").names_per_rank)


def test_large_records_are_cut_and_small_ones_merged():
    config = shardload.Config(chunk_bytes="64KiB")
    assert shardload.plan(
        manifest_of(torch.empty(160_000)), 1, config=config
    ).requests_per_rank == [10]
    assert shardload.plan(
        manifest_of([torch.empty(4) for _ in range(999)]), 1
    ).requests_per_rank == [1]


def test_the_manifest_takes_the_same_few_requests_for_any_number_of_records(bucket):
    for count in (3, 5000):
        bucket.put("x.pt", {f"layer.{n}": torch.ones(100) for n in range(count)})
        assert len(shardload.inspect(**bucket.at("x.pt"), config=patient()).tensors) == count
        assert bucket.take_counts()["requests"] <= 4


@pytest.mark.parametrize("world", [0, -1, [], True, "2"])
def test_a_world_must_have_a_worker(world):
    with pytest.raises(ValueError, match="world"):
        shardload.plan(manifest_of(torch.ones(1)), world)

"""What can go wrong with a file for each rank. integration/ has those that real ranks write."""

import argparse
import shutil

import pytest
import torch

import shardload
from tests.support.compare import assert_same
from tests.support.rank_samples import write_dtensors
from tests.support.samples import weights

NAME = "model_world_size_3_rank_{}.pt".format


@pytest.mark.parametrize(
    "name", ["rank{rank}.pt", "shard_rank_{rank:02}.bin", "rank-{rank}-of-{world}.pt"]
)
def test_the_usual_ways_to_name_them(name, tmp_path):
    assert_same(shardload.load(write_dtensors(tmp_path, weights(), 11, name)), weights())


@pytest.mark.parametrize("scheme", ["file", "s3", "http"])
@pytest.mark.parametrize("name", ["b_world_size_3_rank_{rank}.pt", "b_rank{rank}.pt"])
def test_a_star_picks_one_set_of_files(name, scheme, bucket):
    write_dtensors(bucket.folder, {"other": torch.ones(3)})
    write_dtensors(bucket.folder, weights(), 3, name)
    assert_same(shardload.load(**bucket.at(name.format(rank="*"), scheme)), weights())
    with pytest.raises(FileNotFoundError):
        shardload.load(**bucket.at("c_rank*.pt", scheme))


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("name", ["model_world_size_3_rank_{rank}.pt", "rank_{rank:02}.pt"])
def test_a_missing_file_is_named(name, rank, tmp_path):
    (write_dtensors(tmp_path, weights(), 3, name) / name.format(rank=rank)).unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match=f"lacks '{name.format(rank=rank)}'"):
        shardload.load(tmp_path)


def test_verify_misses_no_file_of_the_optimizer(tmp_path):
    write_dtensors(tmp_path, weights())
    write_dtensors(tmp_path, weights(), name="optim_world_size_3_rank_{rank}.pt")
    (tmp_path / "optim_world_size_3_rank_2.pt").unlink()
    assert_same(shardload.load(tmp_path), weights())
    with pytest.raises(shardload.CorruptCheckpointError, match="lacks 'optim_world_size_3_rank_2"):
        shardload.verify(tmp_path)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (
            {"state": {**weights(), "a.weight": torch.ones(7, 8)}},
            "shape or dtype of its 'a.weight'",
        ),
        ({"state": {"unrelated": torch.ones(3)}}, "no part of 'a.bias'"),
        ({"world": 2}, "its part of 'a.bias' overlaps"),
        ({"step": lambda rank: 9}, "its step is 9, but 7"),
    ],
)
def test_a_foreign_file_is_named(other, cause, tmp_path):
    ours = {"state": weights(), "step": lambda rank: 7, "name": "model_world_size_3_rank_{rank}.pt"}
    (tmp_path / "other").mkdir()
    write_dtensors(tmp_path / "other", **ours | other)
    shutil.copy(tmp_path / "other" / NAME(1), write_dtensors(tmp_path, **ours))
    with pytest.raises(shardload.CorruptCheckpointError, match=cause) as caught:
        shardload.load(tmp_path)
    assert NAME(1) in str(caught.value)


def test_a_file_past_the_world_and_one_saved_twice(tmp_path):
    write_dtensors(tmp_path, weights())
    shutil.copy(tmp_path / NAME(0), tmp_path / NAME(3))
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{NAME(3)} does not belong"):
        shardload.load(tmp_path)
    torch.save(torch.load(tmp_path / NAME(0)), tmp_path / NAME(1))
    (tmp_path / NAME(3)).unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{NAME(1)}.*the same part"):
        shardload.load(tmp_path)


def test_a_plain_tensor_that_differs_between_ranks_is_never_guessed(tmp_path):
    write_dtensors(tmp_path, weights(), experts=lambda rank: torch.full((2,), rank // 2))
    with pytest.raises(
        shardload.CorruptCheckpointError, match=f"{NAME(2)} holds another 'experts'"
    ):
        shardload.load(tmp_path)
    assert_same(shardload.load(tmp_path, exclude="experts"), weights())


def test_what_is_each_ranks_own_comes_from_rank_0_and_is_reported(tmp_path):
    own = {"bn.running_mean": lambda rank: torch.full((2,), rank), "rank": lambda rank: rank}
    write_dtensors(tmp_path, weights(), **own)
    assert_same(shardload.load(tmp_path), weights() | {key: of(0) for key, of in own.items()})
    assert "values of 'bn.running_mean', 'rank'" in shardload.verify(tmp_path).unchecked[0]


def test_copies_with_no_crc_are_reported_as_not_compared(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        write_dtensors(tmp_path, weights(), plain=lambda rank: torch.ones(2))
    finally:
        torch.serialization.set_crc32_options(True)
    assert "'plain' were not compared" in shardload.verify(tmp_path).unchecked[0]


def test_files_of_plain_tensors_are_not_joined(tmp_path):
    for rank in range(2):
        torch.save({"w": torch.ones(2)}, tmp_path / f"mp_rank_0{rank}_model_states.pt")
    with pytest.raises(shardload.UnsupportedFormatError, match="no DTensor or ShardedTensor"):
        shardload.load(tmp_path)


def test_the_allow_list_covers_what_is_kept(tmp_path):
    write_dtensors(tmp_path, weights(), args=lambda rank: argparse.Namespace(lr=1))
    with pytest.raises(shardload.UnsafeCheckpointError, match=r"refers to 'argparse\.Namespace',"):
        shardload.inspect(tmp_path)
    assert shardload.load(tmp_path, weights_only=False)["args"].lr == 1


def test_a_cycle_is_refused(tmp_path):
    cycle = []
    cycle.append(cycle)
    write_dtensors(tmp_path, weights(), cycle=lambda rank: cycle)
    with pytest.raises(shardload.LimitError, match="max_nesting"):
        shardload.load(tmp_path)


def test_one_file_says_what_it_is_a_part_of(tmp_path):
    path = write_dtensors(tmp_path, weights()) / NAME(1)
    assert "rank 1's file of a checkpoint with a file for each" in repr(shardload.inspect(path))
    assert "one rank's part" in repr(shardload.inspect(path.rename(tmp_path / "model.pt")))


def edited_rank_files(folder, edit):
    """`edit` changes the spec of each saved DTensor."""
    for path in write_dtensors(folder, weights()).iterdir():
        saved = torch.load(path)
        for tensor in saved.values():
            edit(tensor._spec)
        torch.save(saved, path)
    return folder


def test_a_mesh_whose_shape_is_a_torch_size(tmp_path):
    """As torch 2.11 pickles one that `DeviceMesh(...)` made."""

    def edit(spec):
        spec.mesh._layout = argparse.Namespace(shape=torch.Size([3]), stride=(1,))

    assert_same(shardload.load(edited_rank_files(tmp_path, edit)), weights())


@pytest.mark.parametrize(
    "edit",
    [
        lambda spec: vars(spec.mesh).update(_layout=argparse.Namespace(extents=[3])),
        lambda spec: vars(spec).update(placements=("rows",)),
        lambda spec: vars(spec).update(mesh=3),
    ],
    ids=["layout", "placements", "mesh"],
)
def test_a_description_from_another_torch_is_unsupported_and_not_damaged(edit, tmp_path):
    with pytest.raises(shardload.UnsupportedFormatError, match="is sharded in a way that"):
        shardload.load(edited_rank_files(tmp_path, edit))

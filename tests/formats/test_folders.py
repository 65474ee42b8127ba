"""Which checkpoint a folder stands for, and what `verify` makes of the rest of it."""

import argparse
import os
import pickle
import shutil

import pytest
import torch

import shardload
from shardload._storage.backends.disk import DiskStore
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.rank_samples import write_dtensors
from tests.support.samples import by_name, weights

MOMENT = torch.full((64,), 0.25)


@pytest.fixture
def trainer(tmp_path):
    """As Transformers' Trainer leaves it."""
    samples.write("torch-shards", tmp_path)
    torch.save({"state": {0: {"exp_avg": MOMENT}}}, tmp_path / "optimizer.pt")
    torch.save({"last_epoch": 3}, tmp_path / "scheduler.pt")
    torch.save(argparse.Namespace(lr=1), tmp_path / "training_args.bin")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "runs").mkdir()
    return tmp_path


def damage(path, tensor):
    data, intact = path.read_bytes(), tensor.numpy().tobytes()
    assert intact in data
    path.write_bytes(data.replace(intact, b"\x01" + intact[1:]))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json"], r"no checkpoint.*config\.json"),
        (["a.pt", "b.pt"], "several checkpoints"),
        (["__0_0.distcp"], "did not finish"),
        (["model-00001-of-00002.safetensors"], "no index"),
        (["a_rank0.pt", "a_rank1.pt", "b_rank0.pt", "b_rank1.pt"], r"'a_rank\*.pt', 'b_rank\*.pt'"),
        (["lora_rank8.pt", "lora_rank16.pt"], "several checkpoints"),
        (["latest"], "names the folder 'text', which is not beside it"),
    ],
)
def test_a_folder_that_is_not_one_checkpoint(names, cause, tmp_path):
    for name in names:
        (tmp_path / name).write_text("text")
    with pytest.raises(shardload.UnsupportedFormatError, match=cause):
        shardload.load(tmp_path)
    with pytest.raises(shardload.UnsupportedFormatError):
        shardload.verify(tmp_path)


@pytest.mark.parametrize("scheme", ["file", "s3", "gs"])
def test_a_folder_of_steps_names_them(scheme, bucket):
    for step in (500, 1000):
        samples.write("safetensors", bucket.folder / "run" / f"checkpoint-{step}")
    cause = "'checkpoint-500', 'checkpoint-1000'.*shardload.latest gives"
    with pytest.raises(shardload.UnsupportedFormatError, match=cause):
        shardload.load(**bucket.at("run", scheme))


def test_the_index_of_a_variant(tmp_path):
    index = samples.write_shards(tmp_path, weights(), "safetensors")
    index.rename(tmp_path / "model.safetensors.index.fp16.json")
    assert_same(shardload.load(tmp_path), weights())


def test_a_trainers_own_files_are_not_taken_for_weights(tmp_path):
    samples.write("safetensors", tmp_path).rename(tmp_path / "adapter_model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({}, tmp_path / name)
    assert_same(by_name(shardload.load(tmp_path)), weights())


@pytest.mark.parametrize("kind", ["safetensors-shards", "dcp", "dcp-no-collectives", "zero3"])
def test_a_folder_that_cannot_be_listed(kind, tmp_path, monkeypatch):
    def stat(store, path, *rest, allowed=DiskStore.stat):
        if not os.path.isfile(path):
            raise PermissionError(f"denied: {path}")
        return allowed(store, path, *rest)

    monkeypatch.setattr(DiskStore, "stat", stat)
    monkeypatch.setattr(DiskStore, "names_in", lambda store, path: stat(store, path))
    assert_same(by_name(shardload.load(samples.write(kind, tmp_path))), weights())
    assert "cannot be listed" in " ".join(shardload.verify(tmp_path).unchecked)
    with pytest.raises(PermissionError, match=r"absent$"):
        shardload.load(tmp_path / "absent")


def test_verify_checks_every_checkpoint_file_and_lists_the_rest(trainer):
    report = shardload.verify(trainer)
    assert report.checksum == "verified"
    assert report.unchecked == (f"Skipped in {trainer}: 'config.json', 'runs/'.",)
    damage(trainer / "optimizer.pt", MOMENT)
    damage(trainer / "pytorch_model-00002-of-00002.bin", weights()["a.weight"])
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        shardload.verify(trainer)
    assert caught.value.tensors == ("a.weight", "optimizer.pt:state.0.exp_avg")


def test_verify_with_a_filter_says_that_it_left_the_other_files(trainer):
    damage(trainer / "optimizer.pt", MOMENT)
    assert "'optimizer.pt'" in shardload.verify(trainer, include="a.*").unchecked[0]


def test_verify_claims_no_more_than_every_file_allows(trainer):
    samples.write("safetensors", trainer)
    assert shardload.verify(trainer).checksum == "partial"


def test_verify_takes_a_folder_of_several_checkpoints(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt")
    torch.save({"w": MOMENT}, tmp_path / "b.pt")
    assert shardload.verify(tmp_path).checksum == "verified"
    damage(tmp_path / "b.pt", MOMENT)
    with pytest.raises(shardload.CorruptCheckpointError, match=r"'b\.pt:w'"):
        shardload.verify(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git-LFS"),
        (b"QK\3\4", "not a checkpoint"),
        (b"PK\3\4" + bytes(99), "truncated"),
    ],
)
def test_verify_fails_on_a_checkpoint_file_that_is_none(content, cause, trainer):
    (trainer / "optimizer.pt").write_bytes(content)
    with pytest.raises(shardload.ShardloadError, match=rf"optimizer\.pt.*{cause}"):
        shardload.verify(trainer)


def test_verify_skips_files_of_other_kinds_with_the_reason(trainer):
    (trainer / "tokenizer.bin").write_bytes(b"abc")
    (trainer / "random.pt").write_bytes(pickle.dumps([1]))
    random, tokenizer, _ = shardload.verify(trainer).unchecked
    assert "random.pt is a plain pickle" in random
    assert "tokenizer.bin is not a checkpoint" in tokenizer


def test_verify_follows_latest_beside_gathered_weights(trainer):
    samples.write("zero3", trainer)
    assert shardload.verify(trainer).unchecked == (
        f"Skipped in {trainer}: 'config.json', 'runs/'.",
    )
    next(trainer.glob("global_step2/bf16_zero_pp_rank_2*")).unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match="lacks 'bf16_zero_pp_rank_2"):
        shardload.verify(trainer)


def test_verify_fails_when_the_only_weights_are_in_a_step_that_is_gone(tmp_path):
    torch.save({"last_epoch": 3}, tmp_path / "scheduler.pt")
    (tmp_path / "latest").write_text("global_step2")
    with pytest.raises(shardload.UnsupportedFormatError, match="not beside it"):
        shardload.verify(tmp_path)
    samples.write("torch", tmp_path)
    assert "'latest'" in shardload.verify(tmp_path).unchecked[0]


def _trainer_states():
    optimizer = torch.optim.Adam([weight := torch.ones(3, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict()
    return {
        "scheduler": scheduler,
        "optimizer": optimizer.state_dict(),
        "generators": {"cpu": torch.get_rng_state(), "step": torch.tensor(3)},
        "loader": {"_num_yielded": 2, "order": torch.randperm(9)},
        "all": {"optimizer": optimizer.state_dict(), "scheduler": scheduler},
        "refused class": argparse.Namespace(lr=1),
    }


@pytest.mark.parametrize("name", ["scheduler.bin", "data.pt", "pytorch_model.bin"])
def test_a_trainers_state_never_stands_for_its_folder(name, tmp_path):
    for state in _trainer_states().values():
        torch.save(state, tmp_path / name)
        with pytest.raises(shardload.UnsupportedFormatError, match=f"'{name}' holds no weights"):
            shardload.load(tmp_path)
        shardload.load(tmp_path / name, weights_only=False)


def test_tensors_of_no_clear_kind_do_not_hide_weights_in_a_subfolder(tmp_path):
    torch.save({"epoch": 3, "order": torch.randperm(9)}, tmp_path / "position.pt")
    assert shardload.load(tmp_path)["epoch"] == 3
    samples.write("safetensors", tmp_path / "actor")
    with pytest.raises(shardload.UnsupportedFormatError, match=r"'actor'.*'position\.pt' may not"):
        shardload.load(tmp_path)


def test_a_file_that_is_passed_over_leaves_no_trace(tmp_path):
    torch.save(_trainer_states()["optimizer"], tmp_path / "pytorch_model.bin")
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    samples.write("safetensors", tmp_path).rename(path)
    got, want = shardload.inspect(tmp_path), shardload.inspect(path)
    assert (got.files, got.records, got.globals) == (want.files, want.records, want.globals)


def test_another_programs_metadata_is_ignored(tmp_path):
    samples.write("safetensors", tmp_path)
    (tmp_path / ".metadata").write_text("owner: someone")
    assert_same(by_name(shardload.load(tmp_path)), weights())


def test_a_file_of_the_wrong_kind_under_a_well_known_name(tmp_path):
    (tmp_path / "model.safetensors").write_text("{}")
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    with pytest.raises(shardload.UnsupportedFormatError, match=r"also holds 'pytorch_model\.bin'"):
        shardload.load(tmp_path)


def test_the_only_shard_needs_no_index(tmp_path):
    samples.write("safetensors", tmp_path).rename(tmp_path / "model-00001-of-00001.safetensors")
    assert_same(by_name(shardload.load(tmp_path)), weights())


def test_a_checkpoint_named_latest(tmp_path):
    torch.save(weights(), tmp_path / "latest")
    assert_same(shardload.load(tmp_path / "latest"), weights())
    assert shardload.verify(tmp_path).checksum == "verified"
    with pytest.raises(shardload.UnsupportedFormatError, match=r"'latest'\. Name one"):
        shardload.load(tmp_path)


@pytest.mark.parametrize("name", ["model_rank_{rank}.pt", "model-{rank}.pt"])
def test_a_folder_never_stands_for_one_ranks_file(name, tmp_path):
    write_dtensors(tmp_path, weights(), world=2, name=name)
    (tmp_path / name.format(rank=1)).unlink()
    with pytest.raises(shardload.UnsupportedFormatError, match="other files are missing"):
        shardload.inspect(tmp_path)
    assert "other files are missing" in shardload.verify(tmp_path).unchecked[0]
    write_dtensors(tmp_path, weights(), world=1, name=name)
    assert shardload.inspect(tmp_path).part_of is None


@pytest.mark.parametrize("kind", ["safetensors-shards", "torch-shards", "zero2", "zero3"])
def test_each_file_of_a_set_is_known_to_be_a_part(kind, tmp_path):
    assert shardload.inspect(samples.write(kind, tmp_path)).part_of is None
    files = [path for path in tmp_path.rglob("*") if path.suffix in (".safetensors", ".bin", ".pt")]
    assert len(files) > 1
    assert all(shardload.inspect(path, weights_only=False).part_of for path in files)


def test_the_first_of_accelerates_models_is_a_part(tmp_path):
    shutil.copy(samples.write("safetensors", tmp_path), tmp_path / "model_1.safetensors")
    assert "first of several models" in shardload.inspect(tmp_path).part_of

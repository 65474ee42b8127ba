"""`shardload.train.CheckpointManager` and `restore(fallback=True)`, on a real TorchTrainer.

Workers take long to start, so each run goes through several cases. A new manager in the same
worker stands for a restart. fuzz/ray_train.py has real ones.
"""

import shutil
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy
import pytest
import ray.train
import s3fs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FileSelector, FSSpecHandler, PyFileSystem
from ray.train import Checkpoint, CheckpointConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import shardload
from fuzz import ray_train as kills
from integration.support.ray_train import arrow_filesystem, manager_of
from shardload._hosts.ray_train import reports
from shardload._storage.sink import Sink
from shardload.train import CheckpointManager, LoadCallback, get_shard, restore
from tests.support.compare import assert_same
from tests.support.runs import Run, cut, flip, make_model


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.05")


def fit(cases, workers, tmp_path, **settings):
    def loop():
        for case in cases:
            case(tmp_path / "run")
            dist.barrier()

    torch.manual_seed(5)
    torch.save({"model": make_model().state_dict()}, first := tmp_path / "first.pt")
    run = RunConfig(
        "run",
        str(tmp_path),
        checkpoint_config=CheckpointConfig(**settings),
        callbacks=[LoadCallback(first, key="model")],
    )
    scaling = ScalingConfig(num_workers=workers)
    return TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()


def training(seed):
    return Run(seed, dist.get_rank(), torch.nn.parallel.DistributedDataParallel)


def on_rank_zero(*actions):
    dist.barrier()
    for action in actions if dist.get_rank() == 0 else ():
        action()
    dist.barrier()


def listed():
    return [each.metrics for each in ray.train.get_all_reported_checkpoints()]


def stored(folder):
    return sorted(int(path.name[5:].partition("_")[0]) for path in folder.glob("step-*"))


def file_of(folder, step):
    return max(folder.glob(f"step-{step}_*/step-{step}.pt"))


def restored(manager):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step = manager.restore()
    return step, [str(each.message) for each in said if "damaged" in str(each.message)]


def a_new_run_gets_the_first_weights_and_reports_beside_the_users_reports(folder):
    with manager_of(run := training(0)) as manager:
        assert manager.restore() is None
        assert_same(run.model.module.state_dict(), torch.load(folder.parent / "first.pt")["model"])
        with pytest.raises(TypeError, match=r"metrics=.*one is a set"):
            manager.save(0, metrics={"loss": {1} if dist.get_rank() else 1})
        metrics = {"loss": torch.zeros(()), "more": [numpy.float32(0.5)]}
        for step in range(4):
            run.step()
            metrics["loss"].fill_(9 - step + dist.get_rank())
            manager.save(step, metrics=metrics)
            metrics["loss"].fill_(-1)
            ray.train.report({"own": step})
        with pytest.warns(UserWarning, match="step 3 already"):
            manager.save(3)
        if dist.get_rank() == 1:
            assert manager.steps() == [1, 2, 3]
    assert listed() == [{"loss": loss, "more": [0.5]} for loss in (8, 7, 6)]
    assert stored(folder) == [1, 2, 3]
    with pytest.raises(FileExistsError, match=r"already has step 3.*restore\(\)"):
        manager_of(run).save(4)


def damaged_steps_are_passed_over_and_ray_neither_counts_nor_deletes_them(folder):
    damaged = file_of(folder, 3), file_of(folder, 2)
    on_rank_zero(lambda: cut(damaged[0]), lambda: flip(damaged[1]))
    with manager_of(run := training(1)) as manager:
        step, said = restored(manager)
        assert (step, len(said), manager.steps()) == (1, 2, [1])
        assert [metrics["loss"] for metrics in listed()] == [8]
        assert ray.train.get_checkpoint().path == str(file_of(folder, 1).parent)
        assert Result.from_path(folder).metrics["loss"] == 8
        assert shardload.latest(folder).startswith(str(file_of(folder, 1).parent))
        assert restored(manager) == (1, [])
        for step, loss in {2: 10, 3: 11, 4: 12, 5: 13}.items():  # worse than the damaged ones
            run.step()
            manager.save(step, metrics={"loss": loss})
        assert manager.steps() == [1, 2, 3, 5]
    assert all(path.exists() for path in damaged)
    assert restored(manager_of(training(2))) == (5, [])


def a_restore_reports_what_was_committed_and_removes_what_ray_never_will(folder):
    with manager_of(run := training(3)) as manager:
        manager.restore()
        with mock.patch.object(reports, "report"):
            manager.save(6, metrics={"loss": 1})
            manager.save(7, metrics={"loss": 20})
            manager.steps()
    expected, date = run.step(), "2020-01-01_00-00-00.000000"
    on_rank_zero(
        (folder / f"step-8_{date}").mkdir,
        (folder / f"step-8_{date}/.step-8.pt.0123456789abcdef.shardload-tmp").touch,
    )
    run = training(4)
    assert manager_of(run).restore() == 7
    assert run.step() == expected
    assert [metrics["loss"] for metrics in listed()] == [20, 10, 8, 1]
    assert stored(folder) == [1, 2, 2, 3, 6, 7]  # with the two that are damaged


def if_all_are_damaged_nothing_changes(folder):
    def flip_all():
        for step in 1, 2, 6, 7:
            flip(file_of(folder, step))

    before = listed(), sorted(folder.rglob("*"))
    on_rank_zero(flip_all)
    with pytest.raises(shardload.CorruptCheckpointError, match="no sound checkpoint"):
        restored(manager_of(training(5)))
    assert (listed(), sorted(folder.rglob("*"))) == before
    on_rank_zero(flip_all)


def training_goes_on_during_a_save_and_then_one_worker_fails(folder):
    commit, may_commit = Sink.commit, threading.Event()
    Sink.commit = lambda *arguments: may_commit.wait() and commit(*arguments)
    with manager_of(run := training(6)) as manager:
        manager.restore()
        manager.save(8, metrics={"loss": 30})
        run.step()
        may_commit.set()
        if dist.get_rank() == 1:
            raise RuntimeError("the last case")
        run.step()


@pytest.mark.slow
def test_a_run_on_two_workers(cluster, tmp_path):
    cases = [
        a_new_run_gets_the_first_weights_and_reports_beside_the_users_reports,
        damaged_steps_are_passed_over_and_ray_neither_counts_nor_deletes_them,
        a_restore_reports_what_was_committed_and_removes_what_ray_never_will,
        if_all_are_damaged_nothing_changes,
        training_goes_on_during_a_save_and_then_one_worker_fails,
    ]
    best = {"checkpoint_score_attribute": "loss", "checkpoint_score_order": "min"}
    with pytest.raises(ray.train.WorkerGroupError, match="RuntimeError: the last case"):
        fit(cases, 2, tmp_path, num_to_keep=3, **best)
    result = Result.from_path(tmp_path / "run")
    assert result.metrics == {"loss": 30}
    shardload.load_into(model := make_model(), result.checkpoint)
    assert_same(model.state_dict(), torch.load(file_of(tmp_path / "run", 8))["model"])


def report_own(step, name=None):
    """As a loop does that saves by itself. The older, the better its score."""
    state = {"model": {"w": torch.full((99,), float(step))}, "step": step}
    with tempfile.TemporaryDirectory() as local:
        if name and name.startswith("dcp"):
            dcp.save(state, checkpoint_id=local)
        else:
            torch.save(state, f"{local}/state.pt")
        ray.train.report({"loss": step}, Checkpoint.from_directory(local), name or f"own-{step}")


def restore_falls_back_only_when_asked(folder):
    shardload.load_into(model := make_model(), folder.parent / "first.pt")
    assert restore(model, fallback=True).report.uri.endswith("first.pt")
    for step in range(5):
        report_own(step)
    report_own(5, "dcp-5")
    report_own(6, "dcp-6")
    report_own(7)
    flip(folder / "own-7/state.pt", "model.w")
    (folder / "dcp-6/.metadata").unlink()
    (folder / "dcp-5/__0_0.distcp").unlink()
    (folder / "own-4/state.pt").unlink()
    (folder / "own-3/state.pt").write_bytes(b"")
    cut(folder / "own-2/state.pt")
    tensors = {"w": torch.zeros(99)}
    with pytest.raises(shardload.CorruptCheckpointError, match="own-7"):
        restore(tensors)
    with pytest.warns(match="damaged") as said:
        assert restore(tensors, fallback=True).extra["step"] == 1
    assert (len(said), tensors["w"].unique().item(), get_shard().extra["step"]) == (6, 1, 1)
    assert listed() == [{"loss": 1}, {"loss": 0}]


def a_misfit_is_no_reason_to_fall_back(folder):
    with pytest.raises(shardload.MismatchError, match="own-1"):
        restore({"w": torch.zeros(7)}, fallback=True)
    shutil.copy(folder / "own-1/state.pt", folder / "own-1/second.pt")
    with pytest.raises(shardload.UnsupportedFormatError, match="filename="):
        restore({"w": torch.zeros(99)}, fallback=True)
    (folder / "own-1/second.pt").unlink()


def nothing_of_a_damaged_one_stays_in_a_partial_load(folder):
    report_own(2, "more")
    torch.save({"model": {"w": torch.ones(99), "v": torch.ones(99)}}, folder / "more/state.pt")
    flip(folder / "more/state.pt", "model.v")
    tensors = {"w": torch.zeros(99), "v": torch.zeros(99)}
    with pytest.warns(match="damaged"):
        assert list(restore(tensors, fallback=True, strict=False).missing) == ["v"]
    assert not tensors["v"].any()


def a_manager_does_not_start_again_over_the_users_checkpoints(folder):
    with pytest.raises(shardload.MismatchError, match=r"own-0.*LoadCallback"):
        CheckpointManager(make_model()).restore()


def a_failed_save_fails_the_run_without_another_call(folder):
    Sink.commit = mock.Mock(side_effect=OSError("the last case"))
    CheckpointManager(make_model()).save(0)
    threading.Event().wait()


@pytest.mark.slow
def test_a_run_that_saves_by_itself(cluster, tmp_path):
    cases = [
        restore_falls_back_only_when_asked,
        a_misfit_is_no_reason_to_fall_back,
        nothing_of_a_damaged_one_stays_in_a_partial_load,
        a_manager_does_not_start_again_over_the_users_checkpoints,
        a_failed_save_fails_the_run_without_another_call,
    ]
    best = {"checkpoint_score_attribute": "loss", "checkpoint_score_order": "min"}
    with pytest.raises(ray.train.WorkerGroupError, match="OSError: the last case"):
        fit(cases, 1, tmp_path, **best)
    assert Path(Result.from_path(tmp_path / "run").checkpoint.path).name == "own-1"


@pytest.mark.slow
@pytest.mark.minio
def test_kills_change_no_loss_and_more_workers_hold_the_same_state(cluster, minio, tmp_path):
    kills.run(minio, tmp_path, count=2)


def test_outside_a_worker_the_plain_manager_is_named():
    with pytest.raises(shardload.WorldError, match=r"use shardload\.CheckpointManager"):
        CheckpointManager(make_model())


class Opaque(LocalFileSystem):
    """A filesystem of the user's own, which only pyarrow can reach."""


@pytest.mark.slow
@pytest.mark.minio
@pytest.mark.parametrize("kind", ["s3", "s3fs", "opaque"])
def test_saving_and_falling_back_on_other_filesystems(kind, cluster, minio, tmp_path, capfd):
    def empty_the_newest():
        newest = ray.train.get_checkpoint()
        newest.filesystem.open_output_stream(f"{newest.path}/step-2.pt").close()

    def loop():
        for start, steps in (None, [0, 1, 2]), (1, [2, 3]), (3, [4]):
            with manager_of(run := training(start or 0)) as manager:
                step, said = restored(manager)
                assert (step, len(said)) == (start, start == 1)
                for step in steps:
                    run.step()
                    manager.save(step, metrics={"step": step})
                assert manager.steps() == [step - 1, step]
            if start is None:
                on_rank_zero(empty_the_newest)
        return run.model.module[0].weight.tolist()

    filesystem = {
        "s3": arrow_filesystem(minio),
        "s3fs": PyFileSystem(FSSpecHandler(s3fs.S3FileSystem(**minio))),
        "opaque": PyFileSystem(FSSpecHandler(Opaque())),
    }[kind]
    path = str(tmp_path) if kind == "opaque" else "bucket"
    config = RunConfig(kind, path, filesystem, checkpoint_config=CheckpointConfig(num_to_keep=2))
    scaling = ScalingConfig(num_workers=2)
    result = TorchTrainer(loop, scaling_config=scaling, run_config=config).fit()
    shardload.load_into(model := make_model(), result.checkpoint)
    assert model[0].weight.tolist() == result.return_value
    files = filesystem.get_file_info(FileSelector(result.path, recursive=True))
    kept = sorted(file.base_name for file in files if file.is_file and "/step-" in file.path)
    assert kept == ["DAMAGED", "step-2.pt", "step-3.pt", "step-4.pt"]
    assert minio["secret"] not in "".join(capfd.readouterr())

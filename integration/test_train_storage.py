"""`shardload.train.CheckpointManager` as one worker, with Ray Train's own list and no cluster."""

import shutil
from types import SimpleNamespace

import pytest
import ray.train
import s3fs
import torch
from ray.train import CheckpointConfig
from ray.train.v2._internal.execution import context
from ray.train.v2._internal.execution.checkpoint import checkpoint_manager
from ray.train.v2._internal.execution.storage import StorageContext
from ray.train.v2._internal.execution.training_report import _TrainingReport

import shardload
from integration.support.ray_train import arrow_filesystem
from shardload._hosts.ray_train import fallback, reports
from shardload._ray import internals
from shardload.train import CheckpointManager, LoadCallback, restore
from tests.support.runs import flip, make_model

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")

DATE = "2020-01-01_00-00-00.000000"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Each call stands for a new driver. It gives the controller's list of checkpoints."""

    def new_driver(path=str(tmp_path), filesystem=None, **settings):
        storage, config = StorageContext(path, "run", filesystem), CheckpointConfig(**settings)
        listed = checkpoint_manager.CheckpointManager(config, storage)
        listed._notify = lambda: None
        worker = SimpleNamespace(
            get_storage=lambda: storage,
            checkpoint=None,
            controller_actor=SimpleNamespace(_checkpoint_manager=listed),
            train_run_context=SimpleNamespace(run_config=SimpleNamespace(checkpoint_config=config)),
        )

        def report(metrics, checkpoint, *, checkpoint_upload_fn, **_):
            worker.checkpoint = checkpoint_upload_fn(checkpoint, "")
            listed.register_checkpoint(_TrainingReport(checkpoint, metrics, False))

        monkeypatch.setattr(context, "_train_context", worker)
        monkeypatch.setattr(ray.train, "report", report)
        monkeypatch.setattr(ray.train, "get_checkpoint", lambda: worker.checkpoint)
        monkeypatch.setattr(
            ray.train, "get_all_reported_checkpoints", lambda *_: listed._checkpoint_results
        )
        return listed

    monkeypatch.setattr(reports, "require_group", lambda: None)
    monkeypatch.setattr(internals, "call_in", lambda actor, function: function(actor))
    monkeypatch.setattr(ray, "get", lambda result: result)
    return new_driver


def resume(*metrics):
    """Saves one more step for each. Returns the step that it went on from."""
    with CheckpointManager(make_model()) as run:
        last = run.restore()
        for step, each in enumerate(metrics, 0 if last is None else last + 1):
            run.save(step, metrics=each)
    return last


def stored(tmp_path):
    return sorted(int(path.stem[5:]) for path in tmp_path.glob("run/*/step-*.pt"))


def file_of(tmp_path, step):
    return max(tmp_path.glob(f"run/*/step-{step}.pt"))


@pytest.mark.parametrize("score", [torch.tensor(float("nan")), float("inf"), None], ids=str)
@pytest.mark.parametrize("nest", [False, True])
def test_a_score_that_ray_cannot_store_is_the_worst_after_a_restart_too(
    score, nest, start, tmp_path
):
    def metrics(loss):
        return {"val": {"loss": loss}} if nest else {"val/loss": loss}

    best = {"checkpoint_score_attribute": "val/loss", "checkpoint_score_order": "min"}
    start(num_to_keep=2, **best)
    resume(metrics(1), metrics(score))
    start(num_to_keep=2, **best)
    assert resume(metrics(2)) == 1
    assert stored(tmp_path) == [0, 2]


@pytest.mark.parametrize("score", [torch.ones(1), "low"], ids=str)
def test_a_score_that_is_no_number_is_refused_before_the_save(score, start, tmp_path):
    start(checkpoint_score_attribute="loss")
    with pytest.raises(TypeError, match=r"'loss'.*one number"):
        resume({"loss": score})
    assert stored(tmp_path) == []


def test_a_run_goes_on_when_an_unreported_step_has_no_number_for_a_new_score(start, tmp_path):
    start()
    resume({"loss": "low"})
    (tmp_path / "run/checkpoint_manager_snapshot.json").unlink()
    start(checkpoint_score_attribute="loss")
    assert resume({"loss": 1}) == 0


def test_a_restore_removes_only_what_an_unfinished_save_left(start, tmp_path):
    start(num_to_keep=1)
    resume({})
    shutil.copytree(file_of(tmp_path, 0).parent, tmp_path / "kept")
    resume({})
    (tmp_path / "kept").rename(tmp_path / f"run/step-0_{DATE}")
    names = {2: ".step-2.pt.0123456789abcdef.shardload-tmp", 3: "exported.pt", 4: None}
    for step, name in names.items():
        (folder := tmp_path / f"run/step-{step}_{DATE}").mkdir()
        if name:
            (folder / name).touch()
    assert resume() == 1
    left = sorted(str(path.relative_to(tmp_path / "run")) for path in tmp_path.glob(f"*/*{DATE}"))
    assert left == [f"step-0_{DATE}", f"step-3_{DATE}"]


@pytest.mark.minio
def test_a_restore_removes_an_unfinished_upload_in_s3(start, minio):
    filesystem, s3 = arrow_filesystem(minio), s3fs.S3FileSystem(**minio, use_listings_cache=False)
    start("bucket/unfinished", filesystem)
    resume({})
    folder = f"unfinished/run/step-1_{DATE}"
    filesystem.create_dir(f"bucket/{folder}")
    s3.call_s3("create_multipart_upload", Bucket="bucket", Key=f"{folder}/step-1.pt")
    assert resume() == 0
    assert not [name for name in s3.ls("bucket/unfinished/run") if DATE in name]
    found = s3.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=f"{folder}/step-1.pt")
    assert not found.get("Uploads")


def test_a_save_that_ends_during_a_restore_stays(start, tmp_path, monkeypatch):
    start()
    resume({})
    (folder := tmp_path / f"run/step-1_{DATE}").mkdir()
    load = fallback.load_newest
    monkeypatch.setattr(
        fallback, "load_newest", lambda *given: (folder / "step-1.pt").touch() or load(*given)
    )
    assert resume() == 0
    assert stored(tmp_path) == [0, 1]


def test_a_run_does_not_start_again_over_the_steps_of_the_plain_manager(start, tmp_path):
    with shardload.CheckpointManager(tmp_path / "run", make_model()) as run:
        run.save(7)
    start()
    with pytest.raises(shardload.MismatchError, match=r"step-7\.pt.*LoadCallback"):
        resume()


def test_a_damaged_step_is_kept_aside_and_an_unreported_one_is_reported(start, tmp_path):
    start()
    resume({"n": 0}, {"n": 1}, {"n": 2})
    flip(file_of(tmp_path, 2))
    with pytest.warns(match="damaged"):
        assert resume() == 1
    assert shardload.latest(tmp_path / "run").startswith(str(file_of(tmp_path, 1).parent))
    assert [each.metrics["n"] for each in start()._checkpoint_results] == [0, 1]
    (tmp_path / "run/checkpoint_manager_snapshot.json").unlink()
    listed = start(num_to_keep=1)
    assert resume() == 1
    assert listed.latest_checkpoint_result.metrics == {"n": 1}
    assert stored(tmp_path) == [1, 2]
    flip(file_of(tmp_path, 1))
    with pytest.raises(shardload.CorruptCheckpointError, match="no sound checkpoint"):
        resume()


class Without:
    """An object of a Ray in which one attribute has another name."""

    def __init__(self, real, name):
        vars(self).update(real=real, name=name)

    def __getattr__(self, name):
        if name == self.name:
            raise AttributeError(f"no attribute {name!r}", name=name)
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        if name != self.name:
            setattr(self.real, name, value)


@pytest.mark.parametrize(
    "name",
    [
        "_checkpoint_results",
        "_checkpoint_to_report_index",
        "_latest_checkpoint_result",
        "_pending_training_results",
        "_write_state_to_storage",
    ],
)
def test_where_a_name_has_moved_the_list_is_left_as_it_is(name, start, tmp_path, caplog):
    listed = start()
    resume({}, {})
    flip(file_of(tmp_path, 1))
    before = listed._save_state()
    context._train_context.controller_actor._checkpoint_manager = Without(listed, name)
    with pytest.warns(match="damaged"):
        assert resume() == 0
    assert "still lists the damaged" in caplog.text and name in caplog.text
    assert listed._save_state() == before


def test_restore_falls_back_only_when_asked(start, tmp_path, monkeypatch):
    start()
    resume({}, {})
    flip(file_of(tmp_path, 1))
    monkeypatch.setattr(shardload.train, "_installed", LoadCallback("first.pt"))
    with pytest.raises(shardload.CorruptCheckpointError, match="step-1"):
        restore(make_model())
    with pytest.warns(match="damaged"):
        assert restore(make_model(), fallback=True).extra["step"] == 0
    assert ray.train.get_checkpoint().path == str(file_of(tmp_path, 0).parent)


def test_a_ray_whose_order_of_reports_is_unknown_is_refused_by_name(start, monkeypatch):
    listed = start()
    resume({})
    del listed._checkpoint_to_report_index
    monkeypatch.setattr(shardload.train, "_installed", LoadCallback("first.pt"))
    with pytest.raises(ImportError, match=r"does not support Ray \d.*_checkpoint_to_report_index"):
        restore(make_model(), fallback=True)

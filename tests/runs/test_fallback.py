"""Only damage makes a restore take an older step, and nothing makes it start again."""

import os
import socket
import struct
import zipfile
from unittest import mock

import pytest
import torch

import shardload
from shardload import CheckpointManager, Config, CorruptCheckpointError
from shardload._runs.run_folder import RunFolder
from shardload._storage.uploads import s3
from tests.support.compare import assert_same
from tests.support.runs import Run, cut, flip, make_model
from tests.support.sinks import contents

pytestmark = pytest.mark.filterwarnings("error:Passing over")


def saved(folder, steps, **keywords):
    model = torch.nn.Linear(2, 2)
    with CheckpointManager(folder, model, **keywords) as run:
        run.restore()
        for step in steps:
            run.save(step)
    return model


def passed_over(caught):
    return [str(w.message) for w in caught if "Passing over" in str(w.message)]


@pytest.mark.parametrize("scheme", ["file", "s3", "gs", "dir::file"])
def test_a_cut_step_and_a_flipped_one_are_passed_over_and_saving_goes_on(scheme, bucket):
    folder, unbroken = bucket.folder / "run", Run()
    where = bucket.at("run", scheme)
    if "::" in scheme:  # any other filesystem
        where = {"uri": "dir://run", "storage_options": {"path": str(bucket.folder)}}
        where["storage_options"]["target_protocol"] = "file"
    want = {step: unbroken.step() for step in range(6)}
    Run().train(steps=4, keep=3, **where)
    cut(folder / "step-3.pt")
    flip(folder / "step-2.pt")
    before = contents(folder)
    bucket.writes.least_part_bytes = 1
    with pytest.warns(UserWarning) as caught, mock.patch.object(s3, "_COPY_BYTES", 20_000):
        losses = Run(seed=1).train(steps=6, keep=3, **where)
    newest, before_it = passed_over(caught)
    assert "step-3.pt is damaged: it is truncated" in newest
    assert "step-2.pt is damaged" in before_it and "model.0.weight" in before_it
    assert losses == {step: want[step] for step in range(2, 6)}
    after = {name.partition("-")[2].partition("-")[0]: d for name, d in contents(folder).items()}
    assert after.keys() == {"3.pt", "4.pt", "5.pt", "2.pt.damaged", "3.pt.damaged"}
    assert all(after[f"{n}.pt.damaged"] == before[f"step-{n}.pt"] for n in (2, 3))
    assert not bucket.writes.uploads


def _with(data, at, new):
    return data[:at] + new + data[at + len(new) :]


_DAMAGE = {
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "start": lambda data: _with(data, 0, b"garbage " * 20),
    "first byte": lambda data: _with(data, 0, b"Q"),
    "pickle": lambda data: data.replace(b"world_size", b"world_sizf"),
    "version": lambda data: data.replace(b"versionq\x03K\x01", b"versionq\x03K\x03"),
    "method": lambda data: _with(data, data.index(b"PK\1\2") + 10, b"\x20"),
    "size": lambda data: _with(data, data.index(b"PK\1\2") + 24, struct.pack("<I", 1 << 31)),
}


@pytest.mark.parametrize("kind", _DAMAGE)
def test_damage_to_any_part_of_a_file_is_damage(kind, tmp_path):
    model, newest = saved(tmp_path, [0, 1]), tmp_path / "step-1.pt"
    newest.write_bytes(_DAMAGE[kind](newest.read_bytes()))
    run = CheckpointManager(tmp_path, model)
    assert run.steps() == [0]
    with pytest.warns(UserWarning, match="step-1.pt is damaged"):
        assert run.restore() == 0


def test_a_sound_file_that_cannot_be_understood_is_an_error(tmp_path):
    model = saved(tmp_path, [0])
    with zipfile.ZipFile(tmp_path / "step-1.pt", "w") as archive:
        archive.writestr("archive/tomorrow", "")
    with pytest.raises(shardload.UnsupportedFormatError):
        CheckpointManager(tmp_path, model).restore()


@pytest.mark.parametrize(
    "name", ["model.3.bias", "optimizers.0.state.3.bias.exp_avg", "ranks.0.random.python.1"]
)
def test_a_failed_attempt_leaves_no_trace(name, tmp_path):
    first = Run()
    with first.manager(tmp_path) as manager:
        manager.save(0)  # the optimizer has no state yet
        want = [first.step() for _ in range(4)]
        manager.save(4)
    flip(tmp_path / "step-4.pt", name)
    second = Run(seed=1)
    manager = second.manager(tmp_path)
    assert manager.steps() == [0, 4]
    with pytest.warns(UserWarning, match="step-4.pt is damaged"):
        assert manager.restore() == 0
    assert manager.steps() == [0]
    assert not second.optimizer.state
    assert [second.step() for _ in range(4)] == want


def test_when_all_steps_are_damaged_nothing_starts_and_nothing_is_removed(tmp_path):
    model = saved(tmp_path, [0, 1])
    cut(tmp_path / "step-1.pt")
    flip(tmp_path / "step-0.pt", "model.weight")
    before, run = contents(tmp_path), CheckpointManager(tmp_path, model, keep=1)
    with (
        pytest.warns(UserWarning, match="step-1.pt"),
        pytest.raises(CorruptCheckpointError, match=r"no sound checkpoint among its 2.*step-0.pt"),
    ):
        run.restore()
    with pytest.raises(FileExistsError, match=r"Call restore\(\) first"):
        run.save(0)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("status", [503, 403])
@pytest.mark.parametrize("hit", ["listing", "newest", "its tensors"])
def test_an_outage_or_a_denial_is_an_error(scheme, status, hit, bucket):
    model = torch.nn.Linear(1 << 9, 1 << 9)
    with CheckpointManager(bucket.folder / "run", model) as run:
        run.save(0)
        run.save(1)
    before = contents(bucket.folder)

    def refuse(request):
        first = int((request.headers["Range"] or "=0-").partition("=")[2].partition("-")[0] or 0)
        is_tensors = 0 < first < 1 << 19
        is_hit = {"listing": "step-" not in request.path, "newest": "step-1" in request.path}
        if is_hit.get(hit, is_hit["newest"] and is_tensors):
            request.refuse(status, "AccessDenied" if status == 403 else "SlowDown")
            return True
        return False

    bucket.intercept, (uri, options) = refuse, bucket.at("run", scheme).values()
    run = CheckpointManager(uri, model, keep=1, storage_options=options, config=Config(retries=0))
    with pytest.raises(PermissionError if status == 403 else shardload.IncompleteLoadError):
        run.restore()
    assert contents(bucket.folder) == before


def test_a_store_that_is_down_is_no_new_run(bucket):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and it accepts nothing
        options = bucket.storage_options("s3")
        options["endpoint_url"] = f"http://127.0.0.1:{unused.getsockname()[1]}"
        run = CheckpointManager(
            "s3://bucket/run", make_model(), storage_options=options, config=Config(retries=0)
        )
        for call in run.restore, run.steps, lambda: run.save(0):
            with pytest.raises(shardload.IncompleteLoadError):
                call()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_missing_bucket_is_no_new_run(scheme, bucket):
    options, model = bucket.storage_options(scheme), make_model()
    assert (
        CheckpointManager(f"{scheme}://bucket/a", model, storage_options=options).restore() is None
    )
    with pytest.raises(FileNotFoundError):
        CheckpointManager(f"{scheme}://bukket/a", model, storage_options=options).restore()


def test_a_bit_that_flips_on_the_way_is_read_again(bucket):
    want, flips = saved(bucket.folder / "run", [0, 1]), [100]

    def flip_once(request):
        span = (request.headers["Range"] or "=0-0").partition("=")[2].split("-")
        if "step-1" in request.path and flips and int(span[0]) <= flips[0] < int(span[1]):
            request.flip_at = flips.pop()

    bucket.intercept, model = flip_once, torch.nn.Linear(2, 2)
    uri, options = bucket.at("run").values()
    assert CheckpointManager(uri, model, storage_options=options).restore() == 1
    assert not flips
    assert_same(model.state_dict(), want.state_dict())


def test_a_model_that_does_not_fit_is_an_error(tmp_path):
    Run(width=4).train(tmp_path, 1)
    with CheckpointManager(tmp_path / "other", make_model()) as run:
        run.save(1)
    os.replace(tmp_path / "other/step-1.pt", tmp_path / "step-1.pt")
    with pytest.raises(shardload.MismatchError, match=r"step-1\.pt"):
        CheckpointManager(tmp_path, make_model(4)).restore()


@pytest.mark.parametrize("name", ["step-5.pt", "checkpoint-5/model.pt", "epoch=0-step=5.ckpt"])
def test_another_trainers_folder_is_neither_a_new_run_nor_written_to(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save((model := make_model()).state_dict(), tmp_path / name)
    run = CheckpointManager(tmp_path, model)
    with pytest.raises(shardload.MismatchError, match="load_into"):
        run.restore()
    with pytest.raises((shardload.MismatchError, FileExistsError)):
        run.save(6)
    assert list(contents(tmp_path)) == [name]


def test_a_damaged_step_stays_until_the_run_reaches_its_number(tmp_path):
    model = saved(tmp_path, [0, 10])
    cut(tmp_path / "step-10.pt")
    with CheckpointManager(tmp_path, model, keep=1) as run:
        with pytest.warns(UserWarning, match="step-10.pt"):
            run.restore()
        run.save(7)
        assert (run.steps(), sorted(os.listdir(tmp_path))) == ([7], ["step-10.pt", "step-7.pt"])
        run.save(14)
    assert sorted(name[:18] for name in os.listdir(tmp_path)) == [
        "step-10.pt.damaged",
        "step-14.pt",
    ]


@pytest.mark.parametrize("scheme", ["file", "s3", "gs"])
def test_a_damaged_step_that_another_job_has_saved_anew_stays(scheme, bucket):
    folder, (uri, *_) = bucket.folder / "run", bucket.at("run", scheme).values()
    model, options = saved(folder, [0, 1]), bucket.at("run", scheme).get("storage_options")
    flip(folder / "step-1.pt", "model.weight")
    first, second = (CheckpointManager(uri, model, storage_options=options) for _ in range(2))
    with pytest.warns(UserWarning, match="step-1.pt"):
        assert first.restore() == second.restore() == 0
    with first:
        first.save(1)
    before = contents(folder)
    with pytest.raises(FileExistsError, match="Another job may be saving"), second:
        second.save(1)
    assert contents(folder) == before


def test_a_damaged_step_that_cannot_be_moved_stays_until_it_can(bucket):
    model, (uri, options) = saved(bucket.folder / "run", [0, 1]), bucket.at("run").values()
    cut(bucket.folder / "run/step-1.pt")
    options["s3_additional_kwargs"] = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    before, run = contents(bucket.folder), CheckpointManager(uri, model, storage_options=options)
    with pytest.warns(UserWarning, match="is damaged"):
        run.restore()
    bucket.writes.fail("copy", "deny")
    with pytest.raises(PermissionError, match="could not be moved aside"), run:
        run.save(1)
    assert (contents(bucket.folder), bucket.writes.uploads) == (before, {})
    run.save(1)
    assert run.steps() == [0, 1]
    headers = bucket.writes.sent("copy")[-1].headers
    assert headers["x-amz-copy-source-server-side-encryption-customer-key"]


def test_a_step_that_vanishes_with_none_after_it_is_an_error(tmp_path):
    model, version = saved(tmp_path, [0, 1]), RunFolder.version

    def after_removal(folder, number):
        (tmp_path / "step-1.pt").unlink(missing_ok=True)
        return version(folder, number)

    with mock.patch.object(RunFolder, "version", after_removal), pytest.raises(FileNotFoundError):
        CheckpointManager(tmp_path, model).restore()

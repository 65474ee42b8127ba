"""`latest`, on made-up runs. integration/test_step_folders.py has those of real trainers."""

import argparse
import json
import logging
import os
import pickle
import random
import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import save_file

import shardload
from shardload import Config, CorruptCheckpointError, UnsupportedFormatError
from shardload._runs import listing
from tests.support.aws import Aws
from tests.support.bucket import patient
from tests.support.simulated import outcomes_of_ranks, run_ranks

DATES = [f"2026-01-0{day}_10-00-00.000000" for day in range(1, 5)]
SNAPSHOT = "checkpoint_manager_snapshot.json"


def save(path, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.ones(4), **more}, path)
    return path


def make(run, *names):
    for name in names:
        save(run / name / "model.pt" if name.endswith("/") else run / name)
    return run


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def newest(run):
    found = shardload.latest(run)
    return found and os.path.relpath(found, run)


def in_bucket(bucket, name, scheme="s3", **more):
    options = bucket.at(name, scheme)
    return shardload.latest(options.pop("uri"), **options, **more)


def trainers_step(step, world=1, **arguments):
    step.mkdir(parents=True)
    save_file({"weight": torch.ones(4)}, step / "model.safetensors")
    state = argparse.Namespace(num_processes=world)
    torch.save(argparse.Namespace(distributed_state=state, **arguments), step / "training_args.bin")
    torch.save({"state": {0: {"exp_avg": torch.ones(100_000)}}}, step / "optimizer.pt")
    ranks = [f"_{rank}" for rank in range(world)] if world > 1 else [""]
    for name in ("scheduler.pt", *(f"rng_state{rank}.pth" for rank in ranks)):
        torch.save({}, step / name)
    (step / "trainer_state.json").write_text("{}")
    return step


def report(run, names, indices=None):
    results = [{"checkpoint_dir_name": name, "metrics": {}} for name in names]
    indices = indices or list(range(len(names)))
    state = {"checkpoint_results": results, "checkpoint_report_indices": indices}
    state["latest_checkpoint_result"] = results[indices.index(max(indices))]
    (run / SNAPSHOT).write_text(json.dumps(state))


@pytest.mark.parametrize(
    "names",
    [
        ["step-9.pt", "step-10.pt"],
        ["step-9.pt", "step-10/"],
        ["step-009/", "step-10/"],
        ["step_0.safetensors", "step_1.pt"],
        ["model_step_9.pt", "model_step_10.pt"],
        ["checkpoint_epoch9.pth", "checkpoint_epoch10.pth"],
        ["checkpoint-900/", "checkpoint-1000/"],
        ["checkpoint_000009/", "checkpoint_000010/"],
        ["global_step9/", "global_step10/"],
        ["iter_0000009/", "iter_0000010/"],
        [f"checkpoint_{DATES[0]}/", f"checkpoint_{DATES[1]}/"],
        [f"step-00000002_{DATES[3]}/", f"step-00000003_{DATES[0]}/", f"step-3_{DATES[1]}/"],
        ["epoch=0-step=9.ckpt", "epoch=0-step=9-v2.ckpt", "epoch=0-step=9-v10.ckpt"],
        ["epoch=0-step=9-v1.ckpt", "best-step=10-loss_epoch=0.5.ckpt"],
        ["epoch=9-loss_step=90.25.ckpt", "epoch=10-loss_step=0.12.ckpt"],
        ["checkpoints/checkpoint_9/", "checkpoints/checkpoint_10/"],
        [f"lightning_logs/version_0/checkpoints/epoch=0-step={n}.ckpt" for n in (9, 10)],
        [f"TorchTrainer_0a1b2_00000_0_2026-01-01_10-00-00/checkpoint_00000{n}/" for n in (0, 1)],
    ],
    ids=lambda names: names[-1][:40],
)
def test_each_step_in_turn_is_the_latest_once_those_after_it_are_cut(names, tmp_path, caplog):
    make(tmp_path, *names)
    for at, name in enumerate(reversed(names)):
        caplog.clear()
        assert newest(tmp_path) == name.rstrip("/")
        assert sum("passed over" in m and "truncated" in m for m in caplog.messages) == at
        cut(tmp_path / name / "model.pt" if name.endswith("/") else tmp_path / name)
    with pytest.raises(CorruptCheckpointError, match=r"none that is complete.*truncated"):
        shardload.latest(tmp_path)


def test_a_program_that_sets_up_no_logging_sees_the_warning(tmp_path, capsys):
    cut(make(tmp_path, "step-1.pt", "step-2.pt") / "step-2.pt")
    with mock.patch.object(logging.root, "handlers", []):
        assert newest(tmp_path) == "step-1.pt"
    assert "passed over 'step-2.pt'" in capsys.readouterr().err


def test_what_is_no_step_is_left_out(tmp_path):
    others = [".step-9.pt.0a1b-tmp", "step-9.pt.damaged", "step-9.damaged.pt", "damaged/step-9.pt"]
    others += [".epoch=1-step=9.ckpt", "step-9.json", "step-9.tmp/", "runs/", "best.ckpt"]
    others += ["best_step_9.pt", "._step-9.pt", "wandb/run-9/", "latest/"]
    assert newest(make(tmp_path, "step-1.pt", *others)) == "step-1.pt"


@pytest.mark.parametrize("scheme", ["file", "s3", "gs"])
def test_a_folder_with_no_steps_gives_none(scheme, bucket, caplog):
    assert in_bucket(bucket, "", scheme) is None
    bucket.put("logs/events.txt", b"text")
    assert in_bucket(bucket, "absent", scheme) is in_bucket(bucket, "logs", scheme) is None
    assert not caplog.messages
    make(bucket.folder / "run", "model.pt")
    with pytest.raises(UnsupportedFormatError, match="is a file"):
        in_bucket(bucket, "run/model.pt", scheme)


@pytest.mark.parametrize(
    "name",
    [
        *("model_100.pt", "ckpt.pt", "checkpoint.pth.tar", "best.ckpt", "optimizer.bin"),
        *("__0_0.distcp", "100/model.pt", "step-5.pt/model.pt", "checkpoints/model.pt"),
        *("saved/step-5.pt", "a/checkpoint-5/pytorch_model.bin", "a/b/checkpoints/last.ckpt"),
    ],
)
def test_progress_under_another_name_is_no_new_run(name, tmp_path):
    with pytest.raises(UnsupportedFormatError, match=f"holds '{name}', but nothing that is named"):
        shardload.latest(make(tmp_path, name))


def test_first_weights_data_samples_and_a_final_model_are_no_progress(tmp_path):
    names = ["resnet50.pth", "elastic.pt", "data/shard_001.pt", "train_001.bin", "._ckpt.pt"]
    names += ["samples/step-5/a.png", "model-00001-of-00002.safetensors", ".cache/last.pt"]
    assert shardload.latest(make(tmp_path, *names)) is None
    final = ["training_args.bin", "global_step5/mp_rank_00_model_states.pt"]
    assert shardload.latest(make(tmp_path, *final)) is None
    assert newest(make(tmp_path, "step-5.pt")) == "step-5.pt"


def test_a_folder_of_many_subfolders_is_not_searched_to_its_end(bucket):
    bucket.aliases = dict.fromkeys((f"run/{n}/a.txt" for n in range(99)), bucket.put("a", b""))
    assert in_bucket(bucket, "run", "gs") is None
    assert bucket.take_counts()["requests"] < 30


def test_what_only_looks_like_a_folders_name_is_no_new_run(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "run/step-1.pt"))
    for folder, cause in ((Path("s3://bucket/run"), "as a string"), ("run/step-*", "pattern")):
        with pytest.raises(FileNotFoundError, match=cause):
            shardload.latest(folder)
    with pytest.raises(UnsupportedFormatError, match="storage_options") as caught:
        in_bucket(bucket, "run?secret_key=hidden")
    assert "hidden" not in str(caught.value)


class Azure(MemoryFileSystem):
    """As in adlfs, a missing container lists like a missing folder."""

    protocol = "az"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("az://")

    def info(self, path, **_):
        if path == "shared":  # a container's own signature does not cover its properties
            raise PermissionError(path)
        return {"type": "directory"} if path == "container" else super().info(path)


def test_a_missing_azure_container_is_no_new_run(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "az", Azure)
    assert shardload.latest("az://container/run") is shardload.latest("az://shared/run") is None
    with pytest.raises(FileNotFoundError, match="its bucket does not exist"):
        shardload.latest("az://nowhere/run")


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("path", ["nowhere", "nowhere/run"])
def test_a_missing_bucket_is_no_new_run(scheme, path, bucket):
    with pytest.raises(FileNotFoundError, match="its bucket does not exist"):
        shardload.latest(f"{scheme}://{path}", storage_options=bucket.storage_options(scheme))


def test_a_folder_that_cannot_be_listed_is_no_new_run(bucket, tmp_path):
    with pytest.raises(UnsupportedFormatError, match="cannot be listed"):
        in_bucket(bucket, "run", "http")
    (tmp_path / "run").symlink_to("run")
    with pytest.raises(shardload.IncompleteLoadError, match="Check the disk"):
        shardload.latest(tmp_path / "run")


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [(503, "SlowDown", shardload.IncompleteLoadError), (403, "AccessDenied", PermissionError)],
)
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_whichever_request_fails_no_step_is_passed_over(scheme, status, code, error, bucket):
    make(bucket.folder / "run", "step-1/", "step-2/", "step-2/optimizer.pt")
    seen, refused = set(), set()

    def intercept(request):
        seen.add(request.path)
        return request.path in refused and not request.refuse(status, code)

    bucket.intercept = intercept
    assert in_bucket(bucket, "run", scheme) == f"{scheme}://bucket/run/step-2"
    for path in seen.copy():
        refused = {path}
        with pytest.raises(error):
            in_bucket(bucket, "run", scheme, config=Config(retries=0))


@pytest.mark.parametrize(
    "garbled",
    ['{"items": [', "[]", '{"items": [{"oame": "run/a"}]}', '{"prefixes": ["rUn/step-3/"]}'],
)
def test_a_listing_on_gcs_has_pages_and_retries_that_leave_the_random_state(garbled, bucket):
    make(bucket.folder / "run", "step-2.pt")
    first = {"items": [{"name": "run/"}, {"name": "run/step-1.pt"}], "nextPageToken": "a+b"}
    answers = [(200, json.dumps(first)), (200, garbled), (503, "{}")]

    def intercept(request):
        if request.query.get("prefix") and request.query.get("pageToken") != "a+b":
            return not request.reply(*(answers.pop() if len(answers) > 1 else answers[0]))
        return False

    bucket.intercept, state = intercept, random.getstate()
    assert in_bucket(bucket, "run", "gs") == "gs://bucket/run/step-2.pt"
    assert random.getstate() == state


def test_the_first_listing_finds_the_buckets_region(tmp_path):
    with Aws(tmp_path) as aws:
        aws.region = "eu-west-1"
        make(aws.folder / "run", "step-1/")
        for run, want in (("run", "s3://bucket/run/step-1"), ("absent", None)):
            options = aws.options("us-east-1")
            assert shardload.latest(f"s3://bucket/{run}", storage_options=options) == want


def test_a_bit_flipped_on_the_way_passes_no_step_over(bucket):
    make(bucket.folder / "run", "step-1.pt", "step-2.pt")
    flips = [100]

    def intercept(request):
        if request.path.endswith("step-2.pt") and flips:
            request.flip_at = flips.pop()

    bucket.intercept = intercept
    assert in_bucket(bucket, "run") == "s3://bucket/run/step-2.pt"
    assert not flips


def test_no_flipped_bit_makes_a_step_look_like_another_format(tmp_path):
    make(tmp_path, "step-1.pt")
    data = (path := save(tmp_path / "step-2.pt")).read_bytes()
    entry = data.index(b"PK\1\2")
    # The signature; and the pickle's flags, method and size in the directory.
    for at, bit in ((0, 1), (3, 1), (entry + 8, 1), (entry + 10, 1), (entry + 27, 64)):
        path.write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
        assert newest(tmp_path) == "step-1.pt"
        with pytest.raises(CorruptCheckpointError):
            shardload.load(path)


def test_a_limit_or_an_unknown_format_is_an_error(tmp_path):
    make(tmp_path, "step-1.pt", "step-2.pt")
    with pytest.raises(shardload.LimitError, match=r"step-2\.pt"):
        shardload.latest(tmp_path, config=Config(max_pickle_bytes=10))
    (tmp_path / "step-2.pt").write_bytes(pickle.dumps({"weight": 1}))
    with pytest.raises(UnsupportedFormatError, match="plain pickle"):
        shardload.latest(tmp_path)
    (tmp_path / "step-3").mkdir()
    (tmp_path / "step-3/model.keras").write_text("layers")
    with pytest.raises(UnsupportedFormatError, match="cannot tell whether"):
        shardload.latest(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint's code ran",)


def test_a_step_that_needs_opt_in_is_complete_and_runs_no_code(tmp_path):
    save(make(tmp_path, "step-1.pt") / "step-2.pt", trap=Trap())
    assert newest(tmp_path) == "step-2.pt"


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["checkpoint-5/", "step-10/"], "named in different ways"),
        (["checkpoint-5/", "checkpoint_000006/"], "named in different ways"),
        (["checkpoint_000006/", f"checkpoint_{DATES[0]}/"], "named in different ways"),
        (["model_step_5.pt", "optimizer_step_5.pt"], "named in different ways"),
        (["epoch=3.ckpt", "epoch=2-step=5.ckpt"], "named in different ways"),
        (["step-010.pt", "step-10.pt"], "the same number"),
        (["step-10/", "step-10.pt"], "the same number"),
        (["epoch=1-loss=0.3.ckpt", "epoch=1-loss=0.2.ckpt"], "the same number"),
        (["epoch=1-step=5.ckpt", "last.ckpt"], "holds no global_step"),
        ([f"version_{n}/checkpoints/epoch=0-step=5.ckpt" for n in (0, 1)], "several runs"),
    ],
)
def test_where_nothing_says_which_is_the_newest_it_is_an_error(names, cause, tmp_path):
    with pytest.raises(UnsupportedFormatError, match=cause):
        shardload.latest(make(tmp_path, *names))


def test_a_tie_counts_only_among_the_newest_complete_steps(tmp_path):
    make(tmp_path, "step-01.pt", "step-1.pt", "step-02.pt", "step-2.pt")
    cut(tmp_path / "step-02.pt")
    assert newest(tmp_path) == "step-2.pt"


@pytest.mark.parametrize(
    ("named", "count", "want"),
    [
        ("epoch=1-step=20.ckpt", {"global_step": 30}, "last.ckpt"),
        ("epoch=1-step=20.ckpt", {"global_step": 20}, "epoch=1-step=20.ckpt"),
        ("epoch=1-step=20.ckpt", {"global_step": 10}, "epoch=1-step=20.ckpt"),
        ("epoch_001.ckpt", {"global_step": 30, "epoch": 1}, "last.ckpt"),
        ("epoch_001.ckpt", {"global_step": 30, "epoch": 0}, "epoch_001.ckpt"),
        ("best.ckpt", {"global_step": 0}, "last.ckpt"),
    ],
)
def test_lightnings_last_counts_as_the_step_that_it_holds(named, count, want, tmp_path):
    save(make(tmp_path, named) / "last.ckpt", **count)
    assert newest(tmp_path) == want


def test_a_last_that_is_cut_or_links_to_nothing_is_passed_over(tmp_path, caplog):
    cut(save(make(tmp_path, "step=1.ckpt") / "last.ckpt", global_step=2))
    (tmp_path / "last-v1.ckpt").symlink_to("step=2.ckpt")
    assert newest(tmp_path) == "step=1.ckpt"
    assert len(caplog.messages) == 2


def test_a_temporary_name_an_empty_folder_and_a_mark_pass_a_step_over(tmp_path, caplog):
    make(tmp_path, "checkpoint-1/", "checkpoint-2/", "tmp-checkpoint-4/")
    (tmp_path / "checkpoint-2/DAMAGED").touch()
    (tmp_path / "checkpoint-3").mkdir()
    assert newest(tmp_path) == "checkpoint-1"
    for message, cause in zip(caplog.messages, ("temporary", "no files", "marked"), strict=True):
        assert cause in message


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_folders_marker_in_a_bucket_is_no_file(scheme, bucket):
    make(bucket.folder / "run", "step-1.pt", "step-2/")
    empty = bucket.put("empty", b"")
    bucket.aliases = dict.fromkeys(("run/", "run/step-2/", "run/step-3/", "run/step-3/a/"), empty)
    assert in_bucket(bucket, "run", scheme) == f"{scheme}://bucket/run/step-2"


def test_trainer_needs_every_ranks_random_state_in_a_world_that_may_change(tmp_path):
    trainers_step(tmp_path / "checkpoint-1", world=4)
    step = trainers_step(tmp_path / "checkpoint-2", world=3)
    assert newest(tmp_path) == "checkpoint-2"
    (step / "rng_state_2.pth").unlink()
    assert newest(tmp_path) == "checkpoint-1"
    step = trainers_step(tmp_path / "checkpoint-3", world=3, save_on_each_node=True)
    (step / "rng_state_2.pth").unlink()
    assert newest(tmp_path) == "checkpoint-3"


def test_trainer_needs_its_optimizer_and_a_whole_state(tmp_path):
    trainers_step(tmp_path / "checkpoint-1")
    (trainers_step(tmp_path / "checkpoint-2") / "optimizer.pt").unlink()
    cut(trainers_step(tmp_path / "checkpoint-3") / "trainer_state.json")
    assert newest(tmp_path) == "checkpoint-1"


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["step-1/model-00001-of-00002.bin"], "no index"),
        (["checkpoint_0/", "checkpoint_0/optimizer.bin"], "Accelerate"),
        ([f"checkpoint_{DATES[0]}/"], "no report of it"),
    ],
)
def test_a_first_step_is_unfinished_if_its_writer_shows(names, cause, tmp_path):
    (tmp_path / ".validate_storage_marker").touch()  # as in any run of Ray Train's
    with pytest.raises(CorruptCheckpointError, match=cause):
        shardload.latest(make(tmp_path, *names))


def test_a_step_that_changes_while_it_is_read_is_passed_over(bucket, caplog):
    path = save(make(bucket.folder / "run", "step-1.pt") / "step-2.pt", large=torch.ones(1 << 18))

    def intercept(request):
        if request.path.endswith("step-2.pt"):
            with path.open("ab") as file:
                file.write(b"more")

    bucket.intercept = intercept
    assert in_bucket(bucket, "run", config=Config(retries=0)) == "s3://bucket/run/step-1.pt"
    assert "being written" in caplog.text


def test_the_empty_file_that_trainer_writes_first_under_zero_3_is_no_step(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    save_file({}, tmp_path / "checkpoint-1/model.safetensors")
    with pytest.raises(CorruptCheckpointError, match="holds no tensors"):
        shardload.latest(tmp_path)


def test_trainer_needs_the_folder_that_deepspeed_names(tmp_path):
    trainers_step(tmp_path / "checkpoint-1")
    (trainers_step(tmp_path / "checkpoint-2") / "latest").write_text("global_step2")
    assert newest(tmp_path) == "checkpoint-1"


def test_trainer_may_save_only_the_model_and_a_final_one_is_no_step(tmp_path):
    trainers_step(tmp_path / "checkpoint-1")
    for path in trainers_step(tmp_path / "checkpoint-2").glob("*.pt*"):
        path.unlink()
    make(tmp_path, "global_step2/", "training_args.bin")
    assert newest(tmp_path) == "checkpoint-2"


def test_a_step_lacks_what_the_steps_before_it_have_but_not_what_was_added_to_one(tmp_path):
    make(tmp_path, "step-1/", "step-2/", "step-2/converted.pt", "step-3/")
    assert newest(tmp_path) == "step-3"
    make(tmp_path, "step-1/converted.pt")
    assert newest(tmp_path) == "step-2"
    make(tmp_path, "step-3/converted.pt", "step-2/optimizer.pt")
    assert newest(tmp_path) == "step-2"


def test_hidden_files_are_not_what_a_step_lacks(tmp_path):
    make(tmp_path, "step-1/", "step-1/._model.pt", "step-1/.cache/optimizer.pt", "step-2/")
    assert newest(tmp_path) == "step-2"


@pytest.mark.parametrize("left", ["notes.txt", "extra.pt"])
def test_an_unfinished_step_does_not_vouch_for_the_next(left, tmp_path):
    make(tmp_path, "step-1/", "step-1/extra.pt", "step-1/optimizer.pt", f"step-2/{left}")
    assert newest(make(tmp_path, "step-3/", "step-3/extra.pt")) == "step-1"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_trainers_step_does_not_lack_the_weights_that_were_merged_in_the_one_before(tmp_path):
    for number in (1, 2):
        shards = trainers_step(tmp_path / f"checkpoint-{number}") / "pytorch_model_fsdp_0"
        torch.distributed.checkpoint.save({"w": torch.ones(4)}, checkpoint_id=shards, no_dist=True)
    (tmp_path / "checkpoint-2/model.safetensors").unlink()
    assert newest(tmp_path) == "checkpoint-2"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_may_go_on_with_fewer_ranks(tmp_path):
    for step in (1, 2):
        torch.distributed.checkpoint.save(
            {"w": torch.ones(4)}, checkpoint_id=tmp_path / f"step-{step}", no_dist=True
        )
    make(tmp_path, "step-1/rng_0.pt", "step-1/rng_1.pt", "step-2/rng_0.pt")
    assert newest(tmp_path) == "step-2"


def test_deepspeeds_latest_says_where_the_finished_steps_end(tmp_path):
    make(tmp_path, "global_step1/", "global_step2/", "final/")
    for text, want in [
        ("global_step1", "global_step1"),
        ("final", "final"),
        ("removed", "global_step2"),
        ("", "global_step2"),
        ("/mnt/run/global_step2", "global_step2"),
    ]:
        (tmp_path / "latest").write_text(text)
        assert newest(tmp_path) == want


def test_ray_trains_reports_give_the_order_and_say_what_is_finished(tmp_path):
    unreported, ours = f"checkpoint_{DATES[3]}", f"step-00000007_{DATES[0]}"
    make(tmp_path, "b/", "nested/a/", f"{unreported}/")
    report(tmp_path, ["nested/a", "b", "removed"], [4, 2, 5])
    assert newest(tmp_path) == "nested/a"
    assert newest(make(tmp_path, f"{ours}/")) == ours
    shutil.rmtree(tmp_path / ours)
    cut(tmp_path / SNAPSHOT)
    assert newest(tmp_path) == unreported
    report(tmp_path, ["../outside"])
    with pytest.raises(UnsupportedFormatError, match="not a list of folders beside it"):
        shardload.latest(tmp_path)


def test_a_step_that_is_replaced_after_the_listing_is_looked_for_again(tmp_path, monkeypatch):
    names_in, stale = listing.names_in, [["step-1.pt"]]
    monkeypatch.setattr(listing, "names_in", lambda s: stale.pop() if stale else names_in(s))
    assert newest(make(tmp_path, "step-2.pt")) == "step-2.pt"


def test_names_stay_text(tmp_path, caplog):
    cut(save(tmp_path / "\x1b]0;title\x07\n-step=2.ckpt"))
    with pytest.raises(CorruptCheckpointError) as caught:
        shardload.latest(tmp_path)
    assert all(text.isprintable() for text in (str(caught.value), *caplog.messages))


def test_the_answer_loads_with_the_same_options(bucket, tmp_path):
    name, s3 = "a b+%20#[1]-step=2.ckpt", bucket.storage_options("s3")
    path = save(bucket.folder / "run" / name)
    with zipfile.ZipFile(bucket.folder / "all.zip", "w") as archive:
        archive.write(path, f"run/{name}")
    for folder, options in [
        (bucket.folder / "run", None),
        (f"file://{bucket.folder}/run/", None),
        ("s3://bucket/run/", s3),
        ("gs://bucket/run", bucket.storage_options("gs")),
        ("simplecache::s3://bucket/run", {"s3": s3}),
        ("zip://run::s3://bucket/all.zip", {"s3": s3}),
    ]:
        uri = shardload.latest(folder, storage_options=options)
        assert shardload.load(uri, storage_options=options)["weight"].sum() == 4
    with pytest.raises(TypeError, match="path or URI"), path.open("rb") as file:
        shardload.latest(file)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("kind", ["files", "folders"])
def test_a_thousand_steps_take_ten_requests_at_most(scheme, kind, bucket):
    run = bucket.folder / "run"
    if kind == "files":
        path = save(run / "step-999.pt", large=torch.ones(1 << 20))
        (run / "step-1000.pt").write_bytes(path.read_bytes()[:-100])
        bucket.aliases = {f"run/step-{n}.pt": path for n in range(1, 999)}
    else:
        (trainers_step(run / "checkpoint-1000") / "trainer_state.json").unlink()
        path = trainers_step(run / "checkpoint-999") / "model.safetensors"
        bucket.aliases = {f"run/checkpoint-{n}/{path.name}": path for n in range(1, 999)}
    assert "-999" in in_bucket(bucket, "run", scheme, config=patient())
    served = bucket.take_counts()
    assert served["requests"] <= 10
    assert served["bytes"] < 1 << 20


def test_all_ranks_get_one_answer_or_one_error(tmp_path, caplog):
    cut(make(tmp_path, "step-1.pt", "step-2.pt") / "step-2.pt")
    found = run_ranks(3, lambda group: shardload.latest(tmp_path, group=group))
    assert found == [str(tmp_path / "step-1.pt")] * 3
    assert len(caplog.messages) == 1
    assert run_ranks(2, lambda group: group.rank() or shardload.latest(tmp_path, group=False))[0]
    errors = outcomes_of_ranks(2, lambda g: shardload.latest(tmp_path / str(g.rank()), group=g))
    assert list(map(type, errors)) == [shardload.MismatchError] * 2
    cut(tmp_path / "step-1.pt")
    errors = outcomes_of_ranks(2, lambda group: shardload.latest(tmp_path, group=group))
    assert list(map(type, errors)) == [CorruptCheckpointError] * 2


def test_load_points_to_latest_on_a_runs_folder_only(tmp_path):
    with pytest.raises(UnsupportedFormatError, match=r"shardload\.latest gives"):
        shardload.load(make(tmp_path / "run", "step-1.pt", "step-2.pt"))
    with pytest.raises(UnsupportedFormatError, match=r"filename=\.$"):
        shardload.load(make(tmp_path / "pair", "student.pt", "teacher.pt"))

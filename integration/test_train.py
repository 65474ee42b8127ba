"""A real TorchTrainer."""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray.train
import torch
from pyarrow.fs import S3FileSystem
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardload
from shardload.train import LoadCallback, get_shard, restore
from tests.support.bucket import patient


def net():
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))


def step(model, optimizer, number):
    optimizer.zero_grad()
    model(torch.arange(10.0).view(2, 5) / (number + 1)).square().mean().backward()
    optimizer.step()


def loop(settings):
    context, notes = ray.train.get_context(), Path(settings["notes"])
    model = fully_shard(net().to("meta"), mesh=init_device_mesh("cpu", (context.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    first = restore(model, optimizer=optimizer).extra["step"]
    assert get_shard().extra["step"] == first
    if context.get_world_rank() == 0:
        with notes.open("a") as file:
            print(json.dumps([context.get_world_size(), first]), file=file)
    for number in range(first, settings["until"]):
        step(model, optimizer, number)
        weights, moments = get_state_dict(
            model, optimizer, options=StateDictOptions(full_state_dict=True)
        )
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"net": weights, "adam": moments, "step": number + 1}, f"{folder}/state.pt")
            torch.save({}, f"{folder}/other.pt")
            mine = Checkpoint.from_directory(folder) if context.get_world_rank() == 0 else None
            ray.train.report({}, checkpoint=mine)
        if (first, number, context.get_world_rank()) == (1, 2, 1):
            ray.train.get_all_reported_checkpoints()  # waits until the controller has it
            os._exit(1)


def fit(callback, workers, tmp_path, name, until, failures=0):
    run = RunConfig(
        name, str(tmp_path), failure_config=FailureConfig(failures), callbacks=[callback]
    )
    settings = {"notes": str(tmp_path / "notes"), "until": until}
    scaling = ScalingConfig(num_workers=workers)
    return TorchTrainer(
        loop, train_loop_config=settings, scaling_config=scaling, run_config=run
    ).fit()


def test_start_from_s3_lose_a_worker_and_resume_on_more(cluster, bucket, tmp_path):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(6):
        if number == 1:
            bucket.put(
                "x.pt",
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1},
            )
        step(model, optimizer, number)
    callback = LoadCallback(**bucket.at("x.pt"), filename="state.pt", key="model")
    fit(callback, 2, tmp_path, "run", until=4, failures=1)
    result = fit(callback, 3, tmp_path, "run", until=6)
    starts = list(map(json.loads, (tmp_path / "notes").read_text().splitlines()))
    assert starts == [[2, 1], [2, 3], [3, 4]]
    final = net()
    with pytest.raises(shardload.UnsupportedFormatError, match="filename="):
        shardload.load_into(final, result.checkpoint)
    shardload.load_into(final, result.checkpoint, filename="state.pt")
    torch.testing.assert_close(final.state_dict(), model.state_dict())


def test_a_load_error_counts_as_a_failure_of_training(cluster, bucket, tmp_path):
    callback = LoadCallback(**bucket.at("absent.pt", "http"), config=patient())
    with pytest.raises(ray.train.WorkerGroupError, match=r"absent\.pt does not exist"):
        fit(callback, 1, tmp_path, "run", until=1, failures=1)
    assert bucket.take_counts()["requests"] == 2


@pytest.mark.minio
def test_a_checkpoint_in_a_bucket_is_read_by_ranges(minio):
    host = minio["endpoint_url"].removeprefix("http://")
    login = {"access_key": minio["key"], "secret_key": minio["secret"], "region": "us-east-1"}
    fs, source, model = S3FileSystem(**login, endpoint_override=host, scheme="http"), net(), net()
    with fs.open_output_stream("bucket/run/checkpoint_1/state.pt") as file:
        torch.save({"model": source.state_dict(), "junk": torch.ones(1 << 20)}, file)
    restored = shardload.load_into(model, Checkpoint("bucket/run/checkpoint_1", fs), exclude="junk")
    assert torch.equal(model[0].weight, source[0].weight)
    assert restored.report.bytes_read < 10_000


def test_the_latest_checkpoint_in_a_bucket_is_pinned_and_has_its_optimizer(bucket, monkeypatch):
    source = net()
    step(source, optimizer := torch.optim.AdamW(source.parameters()), 0)
    for name, saved in {"weights": source, "other": net(), "optimizer": optimizer}.items():
        bucket.put(f"run/{name}.pt", {**saved.state_dict(), "padding": torch.ones(1 << 17)})
    login = {"access_key": "key", "secret_key": "secret", "region": "us-east-1"}
    latest = Checkpoint("bucket/run", S3FileSystem(**login, endpoint_override=bucket.url))
    callback = LoadCallback("first.pt", filename="weights.pt", optimizer_uri="first-optimizer.pt")
    monkeypatch.setattr(shardload.train, "_installed", callback)
    monkeypatch.setattr(ray.train, "get_checkpoint", lambda: latest)
    monkeypatch.setattr(ray.train, "get_context", lambda: Mock(get_world_size=lambda: 1))
    resumed = torch.optim.AdamW((model := net()).parameters())
    restore(model, optimizer=resumed, strict=False)
    torch.testing.assert_close(model.state_dict(), source.state_dict())
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])

    def rewrite_before_each_answer(request):
        bucket.put("run/weights.pt", {**net().state_dict(), "padding": torch.rand(1 << 17)})

    bucket.intercept = rewrite_before_each_answer
    with pytest.raises(shardload.SourceChangedError):
        restore(model, strict=False)


def test_misuse_is_named():
    with pytest.raises(shardload.WorldError, match=r"LoadCallback.*The model is unchanged"):
        restore(net())
    with pytest.raises(TypeError, match="stirct"):
        LoadCallback("x.pt", stirct=False)
    assert "hunter2" not in repr(LoadCallback("s3://b/x.pt", storage_options={"secret": "hunter2"}))

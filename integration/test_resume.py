"""`CheckpointManager` on real ranks, and on a real S3 server."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardload
from fuzz import resume
from shardload import Config
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.uploads import s3
from tests.support.compare import assert_same
from tests.support.runs import Box, Run, draws, make_model
from tests.support.upload import client_for


@pytest.mark.slow
def test_a_few_of_the_seeded_kills(bucket):
    with resume.Runs(bucket) as runs:
        moments = [runs.run(seed)[1].moment for seed in (3, 12)]
    assert moments == ["part", "training"]


def test_ddp_resumes_exactly_with_each_ranks_own_statistics(ranks, tmp_path):
    def train():
        def make(seed):
            return Run(seed, dist.get_rank(), DistributedDataParallel)

        first = make(0)
        first.train(tmp_path, 3)
        state = copy.deepcopy(first.model.state_dict())
        want = [first.step() for _ in range(4)]
        second = make(1)
        second.manager(tmp_path).restore()
        assert_same(second.model.state_dict(), state)
        assert [second.step() for _ in range(4)] == want
        return state["module.1.running_mean"].tolist()

    first, second = ranks(2).run(train)
    assert first != second
    make_model().load_state_dict(torch.load(tmp_path / "step-2.pt", weights_only=True)["model"])


def test_sharded_state_goes_to_the_same_world_and_to_another(ranks, tmp_path):
    def manage(seed, wrap=resume.sharded):
        run = Run(seed, dist.get_rank() if dist.is_initialized() else 0, wrap)
        average, own = wrap(make_model().eval()), Box(seed)
        state = {"average": average, "scheduler": run.scheduler}
        manager = shardload.CheckpointManager(
            tmp_path, run.model, optimizer=run.optimizer, state=state, rank_state={"own": own}
        )
        return run, manager, average, own

    def whole(run, average):
        moments = (state["exp_avg_sq"] for state in run.optimizer.state.values())
        tensors = *run.model.parameters(), *average.parameters(), *moments
        values = [getattr(t, "full_tensor", t.detach)().tolist() for t in tensors]
        return values, run.scheduler.last_epoch

    def save():
        run, manager, average, own = manage(1)
        run.step()
        with manager:
            manager.save(1)
            own.value = average[0].weight
            with pytest.raises(shardload.MismatchError, match="in rank_state is a DTensor"):
                manager.save(2)
        with pytest.raises(TypeError, match="optimizer of sharded parameters"):
            shardload.CheckpointManager(tmp_path, run.model, state={"adam": run.optimizer})
        return whole(run, average)

    def restore(**keywords):
        manage(2, **keywords)
        before = draws()
        run, manager, average, own = manage(2, **keywords)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert manager.restore() == 1
        said = [w for w in caught if "no rank's own state was restored" in str(w.message)]
        return whole(run, average), own.value, draws() == before, len(said)

    want, _ = ranks(2).run(save)
    assert ranks(2).run(restore) == [(want, 1, False, 0)] * 2
    assert ranks(3).run(restore) == [(want, 2, True, 1)] * 3
    assert restore(wrap=lambda model: model) == (want, 2, True, 1)


@pytest.mark.minio
def test_minio_sets_damaged_steps_aside_and_drops_dead_uploads(minio):
    client, model = client_for(minio), torch.nn.Linear(1200, 1200)

    def read(key):
        return client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def run():
        return shardload.CheckpointManager("s3://bucket/run", model, keep=3, storage_options=minio)

    with run() as first:
        for step in range(3):
            first.save(step)
    damaged = [read("run/step-1.pt")[:-100], b""]
    for step, data in enumerate(damaged, 1):
        client.put_object(Bucket="bucket", Key=f"run/step-{step}.pt", Body=data)
    with (
        Sink(Location.of("s3://bucket/run", minio), Config()) as killed,
        mock.patch.object(s3, "_COPY_BYTES", 5 << 20),
        run() as second,
    ):
        killed.begin("step-3.pt", 1)
        with pytest.warns(UserWarning, match="is damaged"):
            assert second.restore() == 0
        for step in (1, 2, 3):
            second.save(step)
        assert second.steps() == [1, 2, 3]
        uploads = client.list_multipart_uploads(Bucket="bucket", Prefix="run/step-3.pt")
        assert "Uploads" not in uploads
    keys = [
        each["Key"] for each in client.list_objects_v2(Bucket="bucket", Prefix="run/")["Contents"]
    ]
    assert [read(key) for key in keys if "damaged" in key] == damaged
    with pytest.raises(FileNotFoundError):
        shardload.CheckpointManager("s3://bukket/run", model, storage_options=minio).restore()

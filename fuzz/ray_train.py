"""One Ray Train run on MinIO, killed at seeded moments: python -m fuzz.ray_train [KILLS] [SEED]

FSDP2 on 2 workers has dropout, a scheduler and a shuffling loader. Each loss must equal that of a
run that neither saves nor fails. Then 3 workers take the run up, and must hold the same state.
"""

import collections
import json
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from tests.support import loopback

loopback.apply()

import ray.train  # noqa: E402
import s3fs  # noqa: E402
import torch  # noqa: E402
from pyarrow.fs import FileSelector  # noqa: E402
from ray.train.torch import TorchTrainer  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

import shardload  # noqa: E402
from integration.support.ray_train import arrow_filesystem, manager_of  # noqa: E402
from shardload._ray.start import start_local_ray  # noqa: E402
from shardload._storage.sink import Sink  # noqa: E402
from tests.support import minio  # noqa: E402
from tests.support.compare import assert_same  # noqa: E402
from tests.support.runs import Run, make_model  # noqa: E402

MOMENTS = ["committed", "part", "raise", "commit", "step", "saving", "restore"]
_KEEP = 2


def _training(seed):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return Run(seed, mesh.get_rank(), lambda model: fully_shard(model, mesh=mesh))


def _whole(training):
    """What all ranks share, however many they are."""
    parameters = dict(training.model.named_parameters())
    moments = [training.optimizer.state[parameter] for parameter in parameters.values()]
    gathered = [
        {name: getattr(t, "full_tensor", t.clone)().detach() for name, t in tensors.items()}
        for tensors in (parameters, *moments)
    ]
    return [*gathered, training.optimizer.param_groups[0]["lr"], training.scheduler.last_epoch]


def _note(notes, kind, *values):
    with (notes / kind).open("a") as file:
        print(json.dumps(values), file=file)


def _noted(notes, kind):
    path = notes / kind
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def _arm(notes, kill):
    """Returns `reach(moment, step)`, which ends this worker at the planned one."""

    def reach(moment, step=None):
        if kill and moment == kill["moment"] and (step is None or step >= kill["step"]):
            _note(notes, "kills", moment)
            if moment == "raise":
                raise RuntimeError("the planned failure")
            os.kill(os.getpid(), signal.SIGKILL)

    def around(method, before, after):
        def call(sink, *arguments):
            step = int(sink.location.name.rpartition("step-")[2].removesuffix(".pt"))
            reach(before, step)
            result = method(sink, *arguments)
            reach(after, step)
            return result

        return call

    Sink.write = around(Sink.write, None, "part")
    Sink.commit = around(Sink.commit, "commit", "committed")
    return reach


def _loop(settings):
    notes, rank, steps = settings["notes"], torch.distributed.get_rank(), settings["steps"]
    done = len(_noted(notes, "kills"))
    torch.distributed.barrier()
    if not done:
        unbroken = _training(0)
        for step in range(steps):
            _note(notes, "expected", rank, step, unbroken.step())
        torch.save(_whole(unbroken), notes / f"unbroken-{rank}.pt")
    kill = settings["kills"][done] if done < len(settings["kills"]) else None
    reach = _arm(notes, kill if kill and kill["rank"] == rank else None)
    # After the first save, all that the seed decides must come from the checkpoint.
    training = _training(100 * done)
    load_loader = training.loader.load_state_dict
    training.loader.load_state_dict = lambda state: (reach("restore"), load_loader(state))
    with manager_of(training) as run:
        last = run.restore()
        _note(notes, "starts", done, last)
        for step in range(0 if last is None else last + 1, steps):
            loss = training.step()
            _note(notes, "losses", rank, step, loss)
            reach("step", step)
            reach("raise", step)
            run.save(step, metrics={"step": step, "loss": float.fromhex(loss)})
            reach("saving", step)


def _on_more_workers(settings):
    training = _training(7)
    with manager_of(training) as run:
        assert run.restore() == settings["steps"] - 1
        expected = torch.load(settings["notes"] / "unbroken-0.pt")
        assert_same(_whole(training), expected)
        training.step()
        run.save(settings["steps"], metrics={"step": settings["steps"]})


def _plan(count, seed):
    """The kills' steps lie far enough apart that no attempt passes the next one's."""
    rng, kills, step = random.Random(seed), [], 0
    for number in range(count):
        moment, step = MOMENTS[number % len(MOMENTS)], step + rng.randint(2, 4)
        # Rank 0 commits, and a file this small is one part, which either rank may own.
        rank = 0 if moment in ("part", "commit", "committed") else rng.randrange(2)
        kills.append({"moment": moment, "step": step, "rank": rank})
    return kills, step + 3


def run(options, notes, count, seed=0):
    """`options` are those of a MinIO server."""
    filesystem = arrow_filesystem(options)
    kills, steps = _plan(count, seed)

    def fit(loop, workers, failures):
        config = ray.train.RunConfig(
            name=f"run-{seed}",
            storage_path="bucket",
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(failures),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=_KEEP),
        )
        return TorchTrainer(
            loop,
            train_loop_config={"notes": notes, "steps": steps, "kills": kills},
            scaling_config=ray.train.ScalingConfig(num_workers=workers),
            run_config=config,
        ).fit()

    result = fit(_loop, 2, count)
    assert _noted(notes, "kills") == [[kill["moment"]] for kill in kills]
    expected, losses = (sorted(map(tuple, _noted(notes, kind))) for kind in ("expected", "losses"))
    assert sorted(set(losses)) == expected
    starts = dict(_noted(notes, "starts"))
    for done, kill in enumerate(kills, 1):
        # No save that was whole is lost, whether or not Ray had heard of it.
        least = {"committed": 0, "step": 2, "restore": 5}.get(kill["moment"], 1)
        assert starts.get(done, steps) >= kill["step"] - least, (kill, starts)
    assert result.metrics == {"step": steps - 1, "loss": float.fromhex(expected[steps - 1][2])}
    shardload.load_into(model := make_model(), result.checkpoint)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    assert_same(weights, torch.load(notes / "unbroken-0.pt")[0])

    result = fit(_on_more_workers, 3, 0)
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [steps - 1, steps]
    left = filesystem.get_file_info(FileSelector(result.path))
    folders = {info.path for info in left if not info.is_file}
    assert folders == {checkpoint.path for checkpoint, _ in result.best_checkpoints}
    uploads = s3fs.S3FileSystem(**options).list_multipart_uploads("bucket")
    assert not [upload for upload in uploads if upload["Key"].startswith(f"run-{seed}/")]
    newest = shardload.latest(f"s3://{result.path}", storage_options=options)
    assert newest.startswith(f"s3://{result.checkpoint.path}")
    moments = dict(collections.Counter(kill["moment"] for kill in kills))
    return f"{len(losses)} equal losses of {steps} steps, after kills at {moments}"


def main(count=20, seed=0):
    from fuzz.ray_train import run  # under a name that the workers can import

    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.environ.update(RAY_worker_niceness="0", OMP_NUM_THREADS="1")  # as in conftest.py
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"
    start_local_ray(num_cpus=4)
    with tempfile.TemporaryDirectory() as folder, minio.serve(Path(folder, "minio")) as options:
        print(run(options, Path(folder), count, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

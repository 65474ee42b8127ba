"""Safetensors verified by a real S3 server's checksums, and by GCS's, through every call."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from tests.support import samples
from tests.support.bucket import Bucket, patient
from tests.support.compare import assert_same
from tests.support.upload import client_for, upload

CRCS = {"CRC32": "CRC-32", "CRC32C": "CRC-32C", "CRC64NVME": "CRC-64/NVME"}
UPLOADS = [
    pytest.param(algorithm, how, marks=pytest.mark.minio)
    for algorithm in CRCS
    for how in ("one part", "FULL_OBJECT", "COMPOSITE")
    if (algorithm, how) != ("CRC64NVME", "COMPOSITE")  # S3 has no such thing
]


def model():
    """Each of its two shards is large enough for an upload in two parts."""
    return nn.Sequential(nn.Linear(1201, 1100, bias=False), nn.Linear(1100, 1201))


def saved():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return samples.by_name(model().state_dict())


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    with Bucket(tmp_path_factory.mktemp("store")) as bucket:
        for kind in ("safetensors", "safetensors-shards"):
            samples.write(kind, bucket.folder / kind, {k: saved()[k] for k in model().state_dict()})
        bucket.keep_checksums("CRC32C")
        yield bucket


def uploaded(kind, algorithm, how, gcs, minio):
    client, folder = client_for(minio), f"{algorithm}/{how}/{kind}"
    for file in (gcs.folder / kind).iterdir():
        upload(client, f"{folder}/{file.name}", file.read_bytes(), algorithm, how)
    return {"uri": f"s3://bucket/{folder}", "storage_options": minio}


def under_fsdp2(where, options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        sharded = model()
    fully_shard(sharded, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    report = shardload.load_into(sharded, **where, device="cpu", config=patient(), **options).report
    whole = {name: tensor.full_tensor() for name, tensor in sharded.state_dict().items()}
    assert_same(samples.by_name(whole), saved(), layout=False)
    return report


def streamed(where, options):
    group = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
    config = patient(stream_bytes="1MiB")
    with shardload.stream(**where, group=group, config=config, **options) as tensors:
        assert_same(samples.by_name(dict(tensors)), saved())
    return tensors.report


@pytest.mark.parametrize("kind", ["safetensors", "safetensors-shards"])
@pytest.mark.parametrize(("algorithm", "how"), [*UPLOADS, ("CRC32C", "GCS")])
def test_every_call_is_verified(algorithm, how, kind, gcs, actors, ranks, request):
    if how == "GCS":
        where, shown = gcs.at(kind, "gs"), "GCS's CRC-32C"
    else:
        where = uploaded(kind, algorithm, how, gcs, request.getfixturevalue("minio"))
        shown = f"S3's {CRCS[algorithm]}" + " of each part" * (how == "COMPOSITE")
    reports, options = [], where | {"config": patient()}
    assert_same(samples.by_name(shardload.load(**options, on_report=reports.append)), saved())
    with shardload.load_distributed(**options, world=actors, split="rows") as loaded:
        assert_same(samples.by_name(loaded.gather()), saved(), layout=False)
        reports.append(loaded.report)
    reports += [streamed(where, {}), *ranks(2).run(streamed, where, {})]
    reports += ranks(2).run(under_fsdp2, where, {})
    assert {(r.checksum, r.checked_with, r.retries) for r in reports} == {("verified", (shown,), 0)}


@pytest.mark.minio
@pytest.mark.parametrize("how", ["one part", "COMPOSITE"])
@pytest.mark.parametrize("algorithm", ["SHA1", "SHA256"])
def test_hashes_on_several_workers(algorithm, how, gcs, minio, actors, ranks):
    where = uploaded("safetensors-shards", algorithm, how, gcs, minio)
    report = shardload.verify(**where, world=actors, config=patient())
    assert report.bytes_read < 1.01 * sum(tensor.nbytes for tensor in saved().values())
    reports = [report, *ranks(2).run(under_fsdp2, where, {"checksum": "required"})]
    assert {(r.checksum, r.checked_with[0][:8]) for r in reports} == {("verified", "S3's SHA")}


@pytest.mark.parametrize("part_bytes", [None, 300_001], ids=["full", "composite"])
@pytest.mark.parametrize("split", ["records", "rows", "replicate"])
def test_flips_and_damage_on_several_workers(split, part_bytes, bucket, actors):
    state = {f"t{n}": torch.arange(n * 40_000.0 + 5) for n in range(6)}
    path = samples.write("safetensors", bucket.folder, state)
    bucket.keep_checksums("CRC64NVME" if part_bytes is None else "CRC32", part_bytes)
    config = shardload.Config(chunk_bytes="128KiB", retries=20)
    options = {**bucket.at(path.name), "world": actors, "split": split, "config": config}
    bucket.faults = {"flip": 0.15}
    for wanted in ({}, {"include": "t3", "checksum": "required"}):
        with shardload.load_distributed(**options, **wanted) as loaded:
            expected = {"t3": state["t3"]} if wanted else state
            assert_same(samples.by_name(loaded.gather()), expected, layout=False)
            assert loaded.report.checksum == "verified"
    assert bucket.take_counts()["faults"] > 0
    bucket.faults = {}
    bucket.flip_at_rest(path.name, 1_000_000)
    with pytest.raises(shardload.CorruptCheckpointError, match=r"model\.safetensors is damaged"):
        shardload.load_distributed(**options)


def test_a_header_flipped_on_the_way_to_several_ranks(bucket, actors, ranks):
    path = samples.write("safetensors", bucket.folder)
    bucket.keep_checksums()

    def flip(request):
        bucket.intercept, request.flip_at = None, path.read_bytes().index(b"b.weight") + 2

    where = bucket.at(path.name)
    bucket.intercept = flip
    with shardload.load_distributed(**where, world=actors) as loaded:
        assert_same(samples.by_name(loaded.gather()), samples.weights())
    bucket.intercept = flip
    names = ranks(2).run(lambda: sorted(shardload.load_shard(**where, split="replicate")))
    assert names == [sorted(samples.weights())] * 2


def test_the_command_line(bucket, cluster):
    def run(*arguments):
        login = ["-okey=k", "-osecret=s", f"-oendpoint_url={bucket.url}"]
        command = [*arguments, "s3://bucket/model.safetensors", *login]
        return CliRunner().invoke(app, [*command, "-oclient_kwargs.region_name=us-east-1"])

    samples.write("safetensors", bucket.folder)
    assert run("verify").exit_code == 0
    for command in ("verify", "load"):
        refused = run(command, "--require-checksum")
        assert (refused.exit_code, "uploaded without one" in refused.stderr) == (1, True)
    bucket.keep_checksums("SHA256")
    assert "S3's SHA-256" in run("inspect").stdout
    assert "S3's SHA-256" in json.loads(run("inspect", "--json").stdout)["checksums"][0]
    report = json.loads(run("verify", "--require-checksum", "--json").stdout)
    assert (report["checksum"], report["checked_with"]) == ("verified", ["S3's SHA-256"])

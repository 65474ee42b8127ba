"""`shardload export` into a real S3 server."""

import json
from functools import partial

import pytest
import s3fs
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from shardload._storage.destination import Destination
from shardload._storage.location import Location
from tests.support.compare import assert_same

pytestmark = pytest.mark.minio


def run(options, *arguments):
    flags = [f"-o{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in options.items()]
    return CliRunner().invoke(app, [*map(str, arguments), *flags], catch_exceptions=False)


def test_export_in_several_parts_and_only_once(minio, tmp_path):
    state = {"large": torch.rand(14 << 20), "small": torch.arange(3)}
    torch.save(state, source := tmp_path / "x.pt")
    assert run(minio, "export", source, "s3://bucket/out", "--max-shard-size", "1MB").exit_code == 0
    assert_same(shardload.load("s3://bucket/out", storage_options=minio), state)
    assert run(minio, "diff", source, "s3://bucket/out").exit_code == 0
    assert "never overwrites" in run(minio, "export", source, "s3://bucket/out").stderr
    with pytest.raises(shardload.ShardloadError, match="cannot be written"):
        Destination(Location.of("s3://bucket/out", minio)).create(
            "model.safetensors.index.json", [b"x"]
        )
    assert_same(
        shardload.load("s3://bucket/out", storage_options=minio, include="small")["small"],
        state["small"],
    )


def test_an_interrupted_upload_leaves_no_object_and_no_parts(minio):
    def blocks():
        yield bytes(60 << 20)
        raise KeyboardInterrupt

    destination, fs = Destination(Location.of("s3://bucket/cut", minio)), s3fs.S3FileSystem(**minio)
    destination.create("first", [b"x"])
    with pytest.raises(KeyboardInterrupt):
        destination.create("second", blocks())
    assert destination.names() == ["first"]
    uploads = fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix="cut/second")
    assert not uploads.get("Uploads")
    destination.remove_created()
    assert destination.names() == []


def test_a_refusal_shows_no_secret(minio, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "x.pt")
    done = run(minio | {"secret": "not-the-secret"}, "export", tmp_path / "x.pt", "s3://bucket/no")
    assert (done.exit_code, "cannot be written" in done.stderr) == (1, True)
    assert "not-the-secret" not in done.output


def test_all_parts_but_the_last_are_equal_as_r2_demands(minio):
    options = minio | {"default_block_size": 5 << 20}
    blocks = [bytes(size << 20) for size in (6, 8, 3)]
    Destination(Location.of("s3://bucket/equal", options)).create("x", blocks)
    head = partial(
        s3fs.S3FileSystem(**minio).call_s3, "head_object", Bucket="bucket", Key="equal/x"
    )
    count = head(PartNumber=1)["PartsCount"]
    assert [head(PartNumber=n + 1)["ContentLength"] >> 20 for n in range(count)] == [5, 5, 5, 2]

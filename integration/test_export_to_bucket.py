"""`shardload export` into a real S3 server."""

import json

import pytest
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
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


def test_a_refusal_shows_no_secret(minio, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "x.pt")
    done = run(minio | {"secret": "not-the-secret"}, "export", tmp_path / "x.pt", "s3://bucket/no")
    assert (done.exit_code, "cannot be written" in done.stderr) == (1, True)
    assert "not-the-secret" not in done.output

"""A real S3 server, which checks signatures."""

import json
import subprocess
import sys

import pytest
import s3fs
import torch

import shardload
from integration.support.workers import once_under_way
from tests.support import minio as minio_server
from tests.support import samples
from tests.support.cases import save
from tests.support.compare import assert_same

pytestmark = pytest.mark.minio
TRANSPORTS = [shardload.Config(), shardload.Config(transport="fsspec")]


@pytest.mark.parametrize("config", TRANSPORTS, ids=["auto", "fsspec"])
@pytest.mark.parametrize("key", ["x.pt", "a b/c+d%20 #1 [2]?é=&.pt"])
def test_keys_as_people_name_them(key, config, minio):
    s3fs.S3FileSystem(**minio).pipe_file(f"bucket/{key}", save(samples.weights()))
    loaded = shardload.load(f"s3://bucket/{key}", storage_options=minio, config=config)
    assert_same(loaded, samples.weights())


@pytest.mark.parametrize("kind", ["dcp", "safetensors-shards"])
def test_folders(kind, minio, tmp_path):
    for file in samples.write(kind, tmp_path).iterdir():
        s3fs.S3FileSystem(**minio).put_file(file, f"bucket/{kind}/{file.name}")
    loaded = shardload.load(f"s3://bucket/{kind}/", storage_options=minio)
    assert_same(samples.by_name(loaded), samples.weights())


@pytest.mark.parametrize("config", TRANSPORTS, ids=["auto", "fsspec"])
def test_wrong_keys_and_missing_objects(config, minio):
    with pytest.raises(PermissionError) as caught:
        shardload.load(
            "s3://bucket/x.pt", storage_options={**minio, "secret": "wrong-secret"}, config=config
        )
    assert "wrong-secret" not in str(caught.value)
    for uri in ("s3://bucket/absent.pt", "s3://absent/x.pt"):
        with pytest.raises(FileNotFoundError):
            shardload.load(uri, storage_options=minio, config=config)


def test_a_presigned_url_and_an_old_version(minio):
    fs = s3fs.S3FileSystem(**minio, config_kwargs={"signature_version": "s3v4"})
    fs.call_s3("create_bucket", Bucket="versioned")
    fs.make_bucket_versioned("versioned")
    old = fs.call_s3("put_object", Bucket="versioned", Key="a b.pt", Body=save(torch.ones(1)))
    fs.pipe_file("versioned/a b.pt", save(torch.zeros(1)))
    assert shardload.load(fs.sign("versioned/a b.pt")).item() == 0
    uri = f"s3://versioned/a b.pt?versionId={old['VersionId']}"
    assert shardload.load(uri, storage_options=minio).item() == 1


def test_an_object_replaced_during_the_load(minio):
    def put(value):
        s3fs.S3FileSystem(**minio).pipe_file("bucket/live.pt", save(torch.full((1 << 20,), value)))

    put(1.0)
    options = {
        "storage_options": minio,
        "config": shardload.Config(chunk_bytes=2048, concurrency=1),
    }
    with pytest.raises(shardload.SourceChangedError):
        shardload.load("s3://bucket/live.pt", progress=once_under_way(lambda: put(2.0)), **options)
    assert shardload.load("s3://bucket/live.pt", storage_options=minio).eq(2).all()


def test_https_needs_a_trusted_certificate(minio, tmp_path, monkeypatch):
    values = torch.randn(5_000_000)
    with minio_server.serve(tmp_path, tls=True) as options:
        s3fs.S3FileSystem(**options).pipe_file("bucket/x.pt", save(values))
        assert torch.equal(shardload.load("s3://bucket/x.pt", storage_options=options), values)
        bare = {**options, "client_kwargs": {"region_name": "us-east-1"}}
        with pytest.raises(shardload.ShardloadError, match="not trusted"):
            shardload.load("s3://bucket/x.pt", storage_options=bare)
        monkeypatch.setenv("AWS_CA_BUNDLE", options["client_kwargs"]["verify"])
        assert torch.equal(shardload.load("s3://bucket/x.pt", storage_options=bare), values)


@pytest.mark.hub
@pytest.mark.manual
def test_every_command_on_gpt2_and_on_a_damaged_copy(minio, gpt2_file):
    def run(command, name, *more):
        login = [f"-o{key}={minio[key]}" for key in ("key", "secret", "endpoint_url")]
        arguments = [
            command,
            f"s3://bucket/{name}",
            *login,
            "-oclient_kwargs.region_name=us-east-1",
        ]
        done = subprocess.run(
            [sys.executable, "-m", "shardload", *arguments, *more, "--json"],
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        return done.returncode, json.loads(done.stdout)

    manifest, data = shardload.inspect(gpt2_file), bytearray(gpt2_file.read_bytes())
    victim = "transformer.h.3.mlp.c_fc.weight"
    fs = s3fs.S3FileSystem(**minio)
    fs.pipe_file("bucket/good.pt", bytes(data))
    data[manifest.records[manifest.tensors[victim].parts[0].record].offset + 1000] ^= 1
    fs.pipe_file("bucket/bad.pt", bytes(data))
    del data
    for name in ("good.pt", "bad.pt"):  # these read no tensor data
        assert len(run("inspect", name)[1]["tensors"]) == 149
        assert run("plan", name, "--device-memory", "200MiB")[1]["smallest_world"] == 3
    for command in (["verify"], ["verify", "--world", "2"], ["load", "--world", "2"]):
        code, report = run(command[0], "good.pt", *command[1:])
        assert (code, report["checksum"]) == (0, "verified")
        code, failure = run(command[0], "bad.pt", *command[1:])
        assert (code, failure["damaged_tensors"]) == (1, [victim])
    assert run("bench", "good.pt", "--sample", "1MiB")[1]["trials"]
    assert run("bench", "bad.pt")[1]["damaged_tensors"] == [victim]
    fs.rm(["bucket/good.pt", "bucket/bad.pt"])

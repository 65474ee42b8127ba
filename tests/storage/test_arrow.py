"""Saves to the pyarrow filesystems that Ray Train's runs are stored on."""

import logging
import types

import pytest
import s3fs
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs as arrow

import shardload
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.simulated import run_ranks

STATE = {"w": torch.arange(2_700_000.0)}  # three parts
SECRET = "arrow-test-secret"


def s3(bucket, **settings):
    login = {"access_key": "arrow-test-key", "secret_key": SECRET, "region": "us-east-1"}
    return arrow.S3FileSystem(**login, endpoint_override=bucket.url, **settings)


def wrapped(fs):
    return arrow.PyFileSystem(arrow.FSSpecHandler(fs))


def s3fs_of(bucket):
    return s3fs.S3FileSystem(**bucket.storage_options("s3") | {"secret": SECRET})


def gcsfs_of(bucket):
    import gcsfs

    return gcsfs.GCSFileSystem(**bucket.storage_options("gs"))


def gcs(bucket):
    host = bucket.url.removeprefix("http://")
    return arrow.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=host)


PLACES = {
    "s3": lambda b: (s3(b), "bucket/run"),
    "subtree": lambda b: (arrow.SubTreeFileSystem("bucket", s3(b)), "run"),
    "s3fs": lambda b: (wrapped(s3fs_of(b)), "bucket/run"),
    "dirfs": lambda b: (wrapped(DirFileSystem("bucket", s3fs_of(b))), "run"),
    "gcs": lambda b: (gcs(b), "bucket/run"),
    "gcsfs": lambda b: (wrapped(gcsfs_of(b)), "bucket/run"),
    "local": lambda b: (arrow.LocalFileSystem(), f"{b.folder}/run"),
    "fsspec-local": lambda b: (wrapped(LocalFileSystem()), f"{b.folder}/run"),
}


def file_in(filesystem, folder):
    return types.SimpleNamespace(filesystem=filesystem, path=f"{folder}/x.pt")


@pytest.mark.parametrize("kind", PLACES)
def test_every_rank_writes_parts(kind, bucket):
    where, config = file_in(*PLACES[kind](bucket)), patient(chunk_bytes="5MiB")
    reports = run_ranks(2, lambda group: shardload.save(STATE, where, group=group, config=config))
    assert all(rank.bytes_written for rank in reports[0].ranks)
    assert_same(torch.load(bucket.folder / "run/x.pt"), STATE)


def test_a_write_has_the_filesystems_acl(bucket):
    filesystem = s3(bucket, default_metadata={"ACL": "bucket-owner-full-control"})
    shardload.save({"step": 1}, where := file_in(filesystem, "bucket/run"))
    assert bucket.writes.sent("begin")[0].headers["x-amz-acl"] == "bucket-owner-full-control"
    assert shardload.load(where) == {"step": 1}


@pytest.mark.parametrize("kind", ["s3", "s3fs"])
def test_a_refused_write_shows_no_secret(kind, bucket, caplog):
    caplog.set_level(logging.DEBUG, "shardload")
    bucket.writes.fault = lambda request: "deny"
    with pytest.raises(PermissionError, match=r"s3://bucket/run/x\.pt") as raised:
        shardload.save({"step": 1}, file_in(*PLACES[kind](bucket)))
    assert SECRET not in f"{raised.getrepr(funcargs=False)}{caplog.text}"

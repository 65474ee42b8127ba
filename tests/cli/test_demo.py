"""The half of the demo that needs no Ray. integration/test_manual.py runs all of it."""

import pytest
import torch

import shardload
from shardload._demo import resuming
from shardload._demo.uploads import WritableStore


@pytest.fixture
def store(tmp_path):
    (tmp_path / "demo").mkdir()
    with WritableStore(tmp_path) as served:
        yield served


def test_it_saves_and_resumes_past_a_damaged_step(store):
    said = []
    resuming.run(store.root / "demo", store.storage_options("s3"), shardload.Config(), said.append)
    assert any("s3://demo/run/step-20.pt is damaged" in line for line in said)
    assert said[-1].startswith("Resumed from step 10")
    assert torch.load(store.root / "demo/run/step-10.pt")
    assert not store.writes.uploads


def test_its_store_writes_only_into_a_bucket(store):
    with pytest.raises(shardload.ShardloadError, match="NoSuchBucket"):
        shardload.save({}, "s3://other/x.pt", storage_options=store.storage_options("s3"))
    assert [path.name for path in store.root.rglob("*")] == ["demo"]

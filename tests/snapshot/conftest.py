import pytest

from tests.support.bucket import patient
from tests.support.folders import write_model


@pytest.fixture
def config(tmp_path):
    return patient(cache_dir=tmp_path / "cache")


@pytest.fixture
def folder(bucket):
    write_model(bucket.folder / "toy")
    return bucket.folder / "toy"

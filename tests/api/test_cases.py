"""Every generated case loads as torch.load does, or is refused with its cause."""

import io

import pytest

import shardload
from tests.support.cases import CASES, LOADABLE, REFUSED
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", LOADABLE)
def test_loads_as_torch_does(name, tmp_path):
    case, path = CASES[name], tmp_path / f"{name}.pt"
    path.write_bytes(case.data)
    tiny = shardload.Config(chunk_bytes=48, staging_bytes=1024, gap_bytes=0)
    assert_same(shardload.load(path, **case.kwargs), case.expected())
    assert_same(shardload.load(path, mmap=True, **case.kwargs), case.expected())
    assert_same(shardload.load(io.BytesIO(case.data), config=tiny, **case.kwargs), case.expected())
    assert path.read_bytes() == case.data


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_file_and_the_cause(name, tmp_path):
    case, path = CASES[name], tmp_path / "file.pt"
    path.write_bytes(case.data)
    with pytest.raises(shardload.ShardloadError) as caught:
        shardload.load(path, **case.kwargs)
    assert str(path) in str(caught.value)
    caught.value.args = (str(caught.value).replace(str(path), ""),)
    caught.match(f"(?i){case.cause}")

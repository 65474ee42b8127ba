"""Rank files and each kind of Distributed Checkpoint, as real ranks write them."""

import shutil

import pytest
import torch

import shardload
from tests.support import samples, sharded_folders
from tests.support.compare import assert_same

pytestmark = pytest.mark.xdist_group("sharded-folders")

KINDS = ["dtensors", "sharded-tensors", "fsdp-over-tp", "meshes", "dcp", "dcp-file-per-item"]
KINDS += ["dcp-no-collectives", "dcp-safetensors", "dcp-safetensors-no-collectives"]
KINDS += ["dcp-hf", "dcp-hf-indexed"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return sharded_folders.write_all(tmp_path_factory.mktemp("sharded"))


def ordered(node):
    if isinstance(node, dict):
        return {key: ordered(node[key]) for key in sorted(node)}
    return node


def assert_equal(got, want):
    assert_same(ordered(got), ordered(want), layout=False)


def blank(node):
    if isinstance(node, dict):
        return {key: blank(value) for key, value in node.items()}
    return torch.zeros_like(node)


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_unsharded_state(kind, root, bucket):
    want = torch.load(root / f"{kind}.pt")
    shutil.copytree(root / kind, bucket.folder / kind)
    assert_equal(shardload.load(**bucket.at(kind)), want)
    has_crcs = "safetensors" not in kind and "hf" not in kind
    assert shardload.verify(root / kind).checksum == ("verified" if has_crcs else "unavailable")
    weights = want.get("model", want)
    filled = blank(weights)
    shardload.load_into(filled, root / kind)
    assert_equal(filled, weights)


@pytest.fixture(scope="module")
def folders(root):
    """By path, the flat state of one folder of each family."""
    state = {f"w{n}": torch.rand(7 + n % 3, 5) for n in range(70)}
    found = {samples.write(kind, root / kind, state): state for kind in ("zero2", "zero3")}
    # So many pieces are predicted, and the last one is not as predicted.
    mispredicted = state | {"transposed": torch.rand(5, 7).t()}
    found[samples.write("dcp", root / "predicted", state)] = state
    found[samples.write("dcp", root / "mispredicted", mispredicted)] = mispredicted
    kinds = ("dtensors", "meshes", "dcp-hf-indexed")
    return found | {root / kind: dict(torch.load(root / f"{kind}.pt")) for kind in kinds}


def test_they_load_on_a_process_group_of_another_size(folders, ranks):
    def check(folders):
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2,))
        for path, want in folders.items():
            streamed = dict(shardload.stream(path, group=dist.group.WORLD))
            assert_same(dict(sorted(streamed.items())), dict(sorted(want.items())), layout=False)
            columns = {
                name: distribute_tensor(
                    t * 0, mesh, [Shard(t.dim() - 1) if t.dim() else Replicate()]
                )
                for name, t in want.items()
            }
            shardload.load_into(columns, path)
            assert_same({n: t.full_tensor() for n, t in columns.items()}, want, layout=False)
        return len(folders)

    assert ranks(2).run(check, folders) == [7, 7]


@pytest.mark.parametrize("split", ["records", "rows"])
def test_they_load_on_ray(split, folders, actors):
    for path, want in folders.items():
        with shardload.load_distributed(path, actors, split=split) as checkpoint:
            assert_equal(checkpoint.gather(), want)


def test_an_optimizer_resumes_from_its_ranks_files(root):
    model = sharded_folders.network()
    optimizer = torch.optim.AdamW(model.parameters())
    pattern = root / "dtensors" / "optim_world_size_3_rank_*.pt"
    shardload.load_into(model, root / "dtensors", optimizer=optimizer, optimizer_uri=pattern)
    assert_equal(optimizer.state_dict()["state"], torch.load(root / "optimizer.pt")["state"])


def test_tied_dtensors_stay_tied(root):
    loaded = shardload.load(root / "dtensors")
    assert loaded["0.weight"].data_ptr() == loaded["4.weight"].data_ptr()


def test_the_optimizers_files_by_a_pattern(root):
    loaded = shardload.load(root / "dtensors" / "optim_world_size_3_rank_*.pt")
    assert_equal(loaded, torch.load(root / "optimizer.pt"))


def test_partial_values_are_refused(root):
    with pytest.raises(shardload.UnsupportedFormatError, match="placement 'Partial'"):
        shardload.load(root / "partial")


def test_ranks_that_wrote_over_each_other(root):
    with pytest.raises(shardload.ShardloadError, match=r"save_distributed=True|is damaged"):
        shardload.load(root / "dcp-hf-not-distributed")


@pytest.mark.parametrize(
    ("kind", "removed", "named"),
    [
        ("dcp-no-collectives", "__1.metadata", "__1.metadata"),
        ("dcp-no-collectives", "__2.metadata", "__2.metadata"),
        ("dcp-no-collectives", "__2*", "__2.metadata"),
        ("dcp-hf", "shard-00001-*", "shard-00001-model-00001-of-00001.safetensors"),
        ("dcp-hf", "shard-00002-*", "shard-00002-model-00001-of-00001.safetensors"),
        ("dcp-hf-indexed", "shard-00003-model-00002-*", "shard-00003-model-00002-of-00002"),
    ],
)
def test_a_missing_file_is_named(kind, removed, named, root, tmp_path):
    for path in shutil.copytree(root / kind, tmp_path / kind).glob(removed):
        path.unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match=f"lacks '{named}"):
        shardload.load(tmp_path / kind)


def test_the_hugging_face_form_says_that_its_last_rank_cannot_be_missed(root):
    assert "files of 3 ranks; if a later" in shardload.verify(root / "dcp-hf").unchecked[0]


@pytest.mark.parametrize("kind", ["dcp", "dcp-safetensors"])
def test_a_data_file_in_anothers_place(kind, root, tmp_path):
    shutil.copytree(root / kind, tmp_path / kind)
    shutil.copy(root / kind / "__0_0.distcp", tmp_path / kind / "__2_0.distcp")
    with pytest.raises(shardload.CorruptCheckpointError, match=r"__2_0\.distcp"):
        shardload.load(tmp_path / kind)


@pytest.mark.parametrize("name", ["dcp/__1_0.distcp", "dcp-no-collectives/__1.metadata"])
def test_one_file_says_what_it_is_a_part_of(name, root):
    with pytest.raises(shardload.ShardloadError, match="one file of a Distributed Checkpoint"):
        shardload.inspect(root / name)


def test_one_safetensors_file_says_what_it_is_a_part_of(root):
    shown = repr(shardload.inspect(next((root / "dcp-hf").iterdir())))
    assert "one file of a Distributed Checkpoint" in shown

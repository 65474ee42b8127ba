"""Folders that real DeepSpeed writes, against its own `zero_to_fp32`: make test-deepspeed"""

import shutil
import subprocess
import sys

import pytest
import torch

import shardload
from hosts.deepspeed import runs
from integration.support.ranks import Ranks
from tests.support.bucket import patient
from tests.support.compare import assert_same

RUNS = [f"{name}-on-{world}" for name in runs.SETTINGS for world in runs.WORLDS]
# Stage 1 does not list frozen parameters, so these two lack some of the model.
WITHOUT_FROZEN = [run for run in RUNS if run.startswith("stage1-bf16")]

pytestmark = pytest.mark.filterwarnings("ignore:.*are left out")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    subprocess.run([sys.executable, "-m", runs.__name__, str(folder)], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("run", RUNS)
def test_it_gives_deepspeeds_own_weights(run, root):
    loaded, want = shardload.load(root / run), torch.load(root / f"{run}.pt")
    if "fp32-grads" in run:  # these come from the live engine, in another order
        loaded, want = dict(sorted(loaded.items())), dict(sorted(want.items()))
    assert_same(loaded, want, layout=False)
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    assert shardload.verify(root / run).checksum == "verified"
    assert "deepspeed" not in sys.modules


def test_frozen_parameters_that_stage_1_does_not_list(root):
    with pytest.warns(UserWarning, match=r"'middle\.weight', 'middle\.bias' are left out"):
        shardload.load(root / WITHOUT_FROZEN[0])


def _load_into_fsdp(folders):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for folder in folders:
        model = fully_shard(runs.Network(frozen=False), mesh=mesh)
        shardload.load_into(model, folder)
        want = torch.load(f"{folder}.pt")
        for name, tensor in model.state_dict().items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            assert_same(whole, want[name].to(whole.dtype), layout=False)
    return len(folders)


@pytest.mark.parametrize(("saved_on", "world"), [(3, 2), (2, 3)])
def test_it_loads_into_fsdp2_on_another_number_of_ranks(saved_on, world, root):
    names = [run for run in RUNS if run.endswith(f"-{saved_on}") and run not in WITHOUT_FROZEN]
    with Ranks(world) as ranks:
        assert ranks.run(_load_into_fsdp, [root / name for name in names]) == [8] * world


@pytest.mark.parametrize("stage", [2, 3])
def test_a_bucket_serves_little_but_the_weights(stage, root, bucket):
    shutil.move(root / f"wide-stage{stage}", bucket.folder / "run")
    want = torch.load(root / f"wide-stage{stage}.pt")
    nbytes = sum(tensor.nbytes for tensor in want.values())
    assert sum(file.stat().st_size for file in bucket.folder.glob("run/*/*")) > 3 * nbytes > 3e8
    assert_same(shardload.load(**bucket.at("run"), config=patient()), want, layout=False)
    served = bucket.take_counts()["bytes"]
    print(f"stage {stage}: served {served / nbytes:.4f} times {nbytes} bytes")
    assert served <= 1.1 * nbytes
    shutil.rmtree(bucket.folder / "run")


@pytest.mark.parametrize("layout", ["tensor", "pipeline", "expert"])
def test_other_layouts_are_refused_by_name(layout, root):
    with pytest.raises(shardload.UnsupportedFormatError, match=f"DeepSpeed with {layout}"):
        shardload.load(root / layout)


@pytest.mark.parametrize("run", ["stage1-on-3", "stage2-offload-on-3", "stage3-on-3"])
def test_a_file_of_an_earlier_step_is_named(run, root, tmp_path):
    folder = shutil.copytree(root / run, tmp_path / run)
    [earlier] = folder.glob("global_step1/*rank_1_*optim_states.pt")
    shutil.copy(earlier, folder / "global_step2")
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{earlier.name} does not belong"):
        shardload.load(folder)


def test_two_ranks_files_in_each_others_place(root, tmp_path):
    folder = shutil.copytree(root / "stage2-on-3", tmp_path / "run")
    first, second, _ = sorted(folder.glob("global_step2/*optim_states.pt"))
    # Saved again, so that the zips no longer hold the names that they were first given.
    script = "import sys, torch; a, b = sys.argv[1:]; x, y = (torch.load(p, weights_only=False) "
    script += "for p in (a, b)); torch.save(x, b); torch.save(y, a)"
    subprocess.run([sys.executable, "-c", script, first, second], check=True)
    with pytest.raises(shardload.CorruptCheckpointError, match=r"rank_0.*holds another part"):
        shardload.load(folder)

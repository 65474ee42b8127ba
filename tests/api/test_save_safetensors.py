"""`save` and `async_save` as safetensors, with the library's own reader as the oracle."""

import enum
import io
import json
import os
import random
import re
import shutil

import pytest
import safetensors.torch
import torch

import shardload
from shardload import Config, CorruptCheckpointError, MismatchError
from shardload._formats.hugging_face import hf_shards
from shardload._formats.hugging_face.safetensors import DTYPES
from tests.support.compare import raw
from tests.support.saved_layouts import by_rows, noise
from tests.support.simulated import outcomes_of_ranks, run_ranks

INDEX = "model.safetensors.index.json"


def save_shards(tensors, uri, size=400, **options):
    return shardload.save(tensors, uri, format="safetensors", max_shard_size=size, **options)


def filled(value, count=3):
    """Each takes a shard of 400 bytes."""
    return {f"w{n}": torch.full((100,), float(value)) for n in range(count)}


def plain(tensors):
    return {name: (t.dtype, tuple(t.shape), raw(t)) for name, t in tensors.items()}


def with_library(path):
    if path.is_file():
        return plain(safetensors.torch.load_file(path))
    index, found = json.loads((path / INDEX).read_text()), {}
    for shard in set(index["weight_map"].values()):
        tensors = with_library(path / shard)
        assert {index["weight_map"][name] for name in tensors} == {shard}
        found |= tensors
    assert index["metadata"]["total_size"] == sum(len(data) for *_, data in found.values())
    return found


def assert_holds(path, tensors):
    reports = []
    assert with_library(path) == plain(tensors)
    assert plain(shardload.load(path, on_report=reports.append)) == plain(tensors)
    assert reports[0].checksum == "verified"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("seed", range(6))
def test_ranks_write_the_bytes_that_one_process_writes(seed, tmp_path):
    rng, size, whole = random.Random(seed), 2 + seed % 3, {}
    for n, dtype in enumerate(DTYPES.values()):
        shape = [rng.choice([0, 1, 5, 8, 31]) for _ in range(rng.randint(1, 3))]
        whole[f"é{n}"] = noise(shape, dtype, seed + n)
    name, options = "x.safetensors", {}
    if seed % 2:
        name, options = "folder", {"format": "safetensors", "max_shard_size": "2KB"}
    stages = {f"stage{rank}": torch.tensor(rank) for rank in range(size)}

    def save(group):
        rank, config = group.rank(), Config(chunk_bytes=1001)  # a header is several parts
        own = {n: by_rows(t, size, rank, (t.dim() - 1) * (seed > 2)) for n, t in whole.items()}
        own[f"stage{rank}"] = torch.tensor(rank)
        return shardload.save(own, tmp_path / "many" / name, group=group, config=config, **options)

    run_ranks(size, save)
    shardload.save(whole | stages, tmp_path / "one" / name, **options)
    assert_holds(tmp_path / "many" / name, whole | stages)
    many, one = (tmp_path / each / ("folder" if options else "") for each in ("many", "one"))
    assert files_in(many) == files_in(one)


def test_ties_and_views_are_written_as_their_own_elements(tmp_path):
    grid, path = torch.arange(600.0).view(20, 30), tmp_path / "x.safetensors"
    state = {"a": grid, "tied": grid, "transposed": grid.t(), "column": grid[:, 3]}
    state |= {"expanded": torch.ones(1).expand(9, 9), "conjugate": (grid * 1j).conj()}
    state[enum.StrEnum("Names", ["parameter"]).parameter] = torch.nn.Parameter(torch.rand(2))
    shardload.save(state, path)
    assert_holds(path, {n: t.detach().resolve_conj().contiguous() for n, t in state.items()})


def test_data_and_tensors_of_whole_pages_start_on_pages(tmp_path):
    state = {"count": torch.tensor(3), "flag": torch.ones(3, dtype=torch.bool)}
    state |= {"a": torch.ones(1024).int(), "odd": torch.ones(3).half(), "b": torch.ones(1024)}
    shardload.save(state, tmp_path / "x.safetensors")
    save_shards(state, tmp_path / "folder", "1MB")
    for name in "x.safetensors", "folder":
        offsets = {r.name: r.offset for r in shardload.inspect(tmp_path / name).records}
        assert offsets == {"a": 4096, "b": 8192, "count": 12288, "odd": 12296, "flag": 12302}
    assert list(shardload.load(tmp_path / "folder")) == list(state)


@pytest.mark.parametrize(
    ("obj", "said"),
    [
        ({"w": torch.ones(1), "step": 3}, r"'step' \(int\)"),
        ({"model": {"w": torch.ones(1)}}, r"'model' \(dict\)"),
        ({7: torch.ones(1)}, "'7'.*not text"),
        ({"__metadata__": torch.ones(1)}, "'__metadata__'"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, r"'w' \(complex128\)"),
        ({"w": torch.ones(1).to_sparse()}, "'w' is sparse"),
        ({"w": torch.ones(1, device="meta")}, "'w' is on the meta"),
        (torch.nn.Linear(1, 1), "not a Linear"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(obj, said, tmp_path):
    with pytest.raises(MismatchError, match=said):
        shardload.save(obj, tmp_path / "x.safetensors")
    with pytest.raises(MismatchError, match=said):
        save_shards(obj, tmp_path / "folder")
    assert not os.listdir(tmp_path)


def test_one_ranks_refusal_reaches_all(tmp_path):
    def save(group):
        save_shards({"w": 1 if group.rank() else torch.ones(1)}, tmp_path / "out", group=group)

    assert all(isinstance(outcome, MismatchError) for outcome in outcomes_of_ranks(2, save))


def test_the_format_goes_by_the_suffix_unless_it_is_given(tmp_path, monkeypatch):
    for name, format, found in [
        ("a.safetensors", None, "safetensors"),
        ("b.safetensors", "torch", "torch"),
        ("c.tmp", "safetensors", "safetensors"),
    ]:
        shardload.save(filled(1), tmp_path / name, format=format)
        assert shardload.inspect(tmp_path / name).format == found
    shardload.save(filled(1), file := io.BytesIO(), format="safetensors")
    assert file.getvalue() == (tmp_path / "a.safetensors").read_bytes()
    shardload.save({}, tmp_path / "empty.safetensors")
    assert with_library(tmp_path / "empty.safetensors") == {}
    for uri, options in [
        (tmp_path / "d", {"format": "safetensor"}),
        (tmp_path / "d", {"max_shard_size": 1}),
        (tmp_path / "d.safetensors", {"format": "safetensors", "max_shard_size": 1}),
        (io.BytesIO(), {"format": "safetensors", "max_shard_size": 1}),
    ]:
        with pytest.raises(ValueError, match="format"):
            shardload.save(filled(1), uri, **options)
    with pytest.raises(MismatchError, match="no tensors"):
        save_shards({}, tmp_path / "d")
    monkeypatch.setattr(hf_shards, "_LARGEST_HEADER", 200)
    with pytest.raises(shardload.LimitError, match="max_shard_size"):
        shardload.save(filled(1), tmp_path / "d.safetensors")


def test_in_the_background_it_saves_the_values_at_the_call(tmp_path):
    state = filled(1)
    future = shardload.async_save(state, tmp_path, format="safetensors", max_shard_size=400)
    for tensor in state.values():
        tensor.zero_()
    assert future.result().bytes_written == sum(map(len, files_in(tmp_path).values()))
    assert_holds(tmp_path, filled(1))


def test_transformers_opens_the_shards(tmp_path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    state = transformers.LlamaForCausalLM(config).state_dict()
    config.save_pretrained(tmp_path)
    save_shards(filled(1), tmp_path)
    save_shards(state, tmp_path, "3KB", overwrite=True)
    assert plain(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()) == plain(
        state
    )


@pytest.mark.parametrize("scheme", ["s3", "gs", "memory"])
def test_a_folder_in_a_store_is_replaced(scheme, bucket, tmp_path):
    at = {"uri": f"memory:/{tmp_path}"} if scheme == "memory" else bucket.at("llama", scheme)
    save_shards(filled(1), **at)
    save_shards(filled(2, 2), **at, overwrite=True)
    assert plain(shardload.load(**at, checksum="required")) == plain(filled(2, 2))
    assert shardload.inspect(**at).part_of is None


@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "model-00007-of-00009.safetensors"])
def test_without_overwrite_it_joins_no_other_model(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_shards(filled(1), tmp_path)
    assert files_in(tmp_path) == {name: b"mine"}


def test_overwriting_removes_the_old_model_and_nothing_else(tmp_path):
    save_shards(filled(1), folder := tmp_path / "model")
    safetensors.torch.save_file(filled(0), folder / "model.safetensors")  # loaders prefer it
    kept = ["config.json", "optimizer.pt", "mtp.safetensors", "model-00007-of-00009.safetensors"]
    for name in [*kept, "../model-00001-of-00001.safetensors"]:
        (folder / name).write_text("mine")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= {"a": "mtp.safetensors", "b": "../model-00001-of-00001.safetensors"}
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="00009.safetensors', 'mtp.safetensors'"):
        save_shards(filled(2, 1), folder, overwrite=True)
    [shard] = set(os.listdir(folder)) - {*kept, INDEX}
    assert re.fullmatch(r"model-[0-9a-f]{8}-00001-of-00001\.safetensors", shard)
    assert {*kept} < set(os.listdir(folder))
    assert shardload.inspect(folder / shard).part_of is None
    assert (tmp_path / "model-00001-of-00001.safetensors").exists()
    assert_holds(folder, filled(2, 1))


@pytest.mark.parametrize("count", [2, 3])
def test_overwriting_a_folder_of_links_spares_the_model_that_they_lead_to(count, tmp_path):
    save_shards(filled(1), base := tmp_path / "base")
    (tuned := tmp_path / "tuned").mkdir()
    for path in base.iterdir():
        (tuned / path.name).symlink_to(f"../base/{path.name}")
    save_shards(filled(2, count), tuned, overwrite=True)
    assert with_library(base) == plain(filled(1))
    assert with_library(tuned) == plain(filled(2, count))
    assert len(os.listdir(tuned)) == count + 1


def test_it_does_not_hide_behind_a_dcp_checkpoint(tmp_path):
    for name in ".metadata", "__0_0.distcp":
        (tmp_path / name).touch()
    with pytest.raises(FileExistsError, match="DCP"):
        save_shards(filled(1), tmp_path, overwrite=True)


def test_shards_of_two_saves_are_not_taken_for_one_model(tmp_path):
    save_shards(filled(1), folder := tmp_path / "model")
    shard = folder / "model-00002-of-00003.safetensors"
    old = shutil.copy(shard, tmp_path)
    save_shards(filled(2), folder, overwrite=True)
    [shard] = folder.glob("model-*-00002-of-00003.safetensors")
    assert "sharded Hugging Face" in shardload.inspect(shard).part_of
    shutil.copy(old, shard)
    with pytest.raises(CorruptCheckpointError, match=r"different saves.*checksum=False"):
        shardload.load(folder)
    assert shardload.load(folder, checksum=False)["w1"][0] == 1
    shardload.save({"w1": torch.zeros(1)}, shard, overwrite=True)  # a shard that its owner edited
    assert shardload.load(folder)["w1"] == 0

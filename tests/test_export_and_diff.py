"""`shardload export` and `shardload diff`."""

import argparse
import json
import os

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli import values
from shardload._cli.app import app
from shardload._storage.destination import Destination
from shardload._storage.location import Location
from tests.support import samples
from tests.support.cases import CASES
from tests.support.compare import assert_same
from tests.support.samples import by_name, weights


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    done = run(*arguments, "--json")
    return done.exit_code, json.loads(done.stdout)


def with_safetensors(folder):
    """What the library itself reads."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    found = {}
    for shard in set(index["weight_map"].values()):
        tensors = safetensors.torch.load_file(folder / shard)
        assert {index["weight_map"][name] for name in tensors} == {shard}
        found |= tensors
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())
    return by_name(found)


@pytest.fixture
def saved(tmp_path):
    def save(name, state):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(values, "_BLOCK_ELEMENTS", 50)


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_every_format_exports_and_equals_its_export(kind, tmp_path):
    source, out = samples.write(kind, tmp_path / "in"), tmp_path / "out"
    code, done = as_json("export", source, out, "--max-shard-size", "1KB")
    assert (code, len(done["shards"]) > 1) == (0, True)
    assert_same(with_safetensors(out), weights())
    compared = run("diff", source, out)
    assert (compared.exit_code, compared.stdout) == (0, "all 4 tensors equal\n")


def test_odd_tensors_are_written_aligned_and_in_order(saved, tmp_path):
    grid = torch.arange(600.0).view(20, 30)
    state = {
        "flag": torch.ones(3, dtype=torch.bool),
        "transposed": grid.t(),
        "column": grid[:1, 3],
        "half": torch.rand(5).half(),
        "expanded": torch.ones(1, dtype=torch.float64).expand(9, 9),
        "conjugate": (grid * 1j).conj(),
        "parameter": torch.nn.Parameter(torch.rand(2)),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "f4": torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2),
    }
    source = saved("x.pt", state)
    assert run("export", source, tmp_path / "out").exit_code == 0
    assert_same(
        with_safetensors(tmp_path / "out"),
        by_name({n: t.detach() for n, t in state.items()}),
        layout=False,
    )
    manifest = shardload.inspect(tmp_path / "out")
    for info in manifest.tensors.values():
        assert manifest.records[info.node.record].offset % info.dtype.itemsize == 0
    assert run("diff", source, tmp_path / "out").exit_code == 0


def test_filters_prefix_and_dtype_and_what_is_said(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = weights() | {"head": (embed := torch.rand(4, 4)), "embed": embed}
    source = saved("x.pt", {"model": model, "adam": {"m": torch.ones(2)}, "step": 3, "x": Trap()})
    flags = ["--include", "model", "--exclude", "*.bias", "--strip-prefix", "model."]
    shown = run("export", source, tmp_path / "out", *flags, "--dtype", "bfloat16").stdout
    assert "tied tensors were written as copies: 'embed' (of 'head')" in shown
    assert "not tensors were left out: 'step', 'x'" in shown
    want = {n: t.bfloat16() if t.is_floating_point() else t for n, t in model.items()}
    del want["a.bias"]
    assert_same(with_safetensors(tmp_path / "out"), by_name(want), layout=False)
    assert not (tmp_path / "ran").exists()


def test_only_values_that_are_not_tensors_are_said_to_be_left_out(saved, tmp_path):
    source = saved("x.pt", {"model": weights(), "adam": {"m": torch.ones(2), "lr": 0.1}})
    done = as_json("export", source, tmp_path / "out")[1]
    assert (done["tensors"], done["left_out"], done["tied_copies"]) == (5, ["adam.lr"], {})


def test_views_of_a_flat_buffer_larger_than_the_read_ahead(saved, tmp_path):
    flat = torch.rand(40_000)
    state = {f"w{n}": flat[n * 1000 : (n + 1) * 1000] for n in reversed(range(40))}
    (tmp_path / "small.yaml").write_text("stream_bytes: 16KiB")
    source, small = saved("x.pt", state), ["--config", tmp_path / "small.yaml"]
    assert as_json("export", source, tmp_path / "out", *small)[1]["checksum"] == "verified"
    assert_same(with_safetensors(tmp_path / "out"), by_name(state), layout=False)
    assert as_json("diff", source, tmp_path / "out", *small)[1]["equal"]


def test_a_dcp_whose_last_piece_is_not_as_predicted(saved, tmp_path):
    state = {str(n): torch.rand(16, 16) for n in range(70)} | {"t": torch.rand(16, 16).t()}
    source = samples.write("dcp", tmp_path / "in", state)
    (tmp_path / "small.yaml").write_text("stream_bytes: 16KiB")
    small = ["--config", tmp_path / "small.yaml"]
    assert run("export", source, tmp_path / "out", *small).exit_code == 0
    assert_same(with_safetensors(tmp_path / "out"), by_name(state), layout=False)
    state["t"][1, 2] = state["9"][3, 4] = 7
    found = as_json("diff", source, saved("x.pt", state), *small)[1]["different"]
    assert {c["name"]: c["values"]["first_at"] for c in found} == {"9": [3, 4], "t": [1, 2]}


def test_transformers_opens_the_export_of_a_zero_run(tmp_path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    config.save_pretrained(samples.write("zero3", tmp_path / "run", model.state_dict()))
    shown = run("export", tmp_path / "run", tmp_path / "out", "--max-shard-size", "3KB").stdout
    assert "config.json was copied" in shown
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(dict(opened.state_dict()), dict(model.state_dict()), layout=False)


@pytest.mark.parametrize("name", ["sparse_compressed", "quant_per_channel", "meta"])
def test_what_safetensors_cannot_hold_is_refused_before_writing(name, tmp_path):
    (source := tmp_path / "x.pt").write_bytes(CASES[name].data)
    done = run("export", source, tmp_path / "out")
    assert (done.exit_code, "cannot hold" in done.stderr) == (1, True)
    assert not (tmp_path / "out").exists()
    assert run("diff", source, source).exit_code == 0


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "x.pt"])
def test_it_never_overwrites_or_joins_another_checkpoint(name, saved, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("mine")
    done = run("export", saved("x.pt", weights()), out)
    assert (done.exit_code, "never overwrites" in done.stderr) == (1, True)
    with pytest.raises(shardload.ShardloadError, match="FileExistsError"):
        Destination(Location.of(out)).create(name, [b"theirs"])
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [(name, "mine")]


def test_a_failed_export_leaves_nothing(saved, tmp_path, monkeypatch):
    state = {str(n): torch.full((1000,), n + 0.5) for n in range(20)}
    source = saved("x.pt", state)
    source.write_bytes(source.read_bytes().replace(state["19"].numpy().tobytes(), bytes(4000)))
    (tmp_path / "small.yaml").write_text("stream_bytes: 16KiB")
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("{}")
    flags = ["--max-shard-size", "10KB", "--config", tmp_path / "small.yaml"]
    code, error = as_json("export", source, out, *flags)
    assert (code, error["damaged_tensors"], os.listdir(out)) == (1, ["19"], ["config.json"])

    monkeypatch.setattr(Destination, "remove_created", lambda self: None)  # as if it were killed
    run("export", source, out, *flags)
    with pytest.raises(shardload.UnsupportedFormatError, match="no index"):
        shardload.load(out)


def test_diff_names_each_kind_of_difference(saved):
    a = weights() | {"gone": torch.ones(1), "cast": torch.rand(3), "nan": torch.tensor(torch.nan)}
    b = weights() | {"\x1b[2Jnew": torch.ones(1), "cast": a["cast"].bfloat16(), "nan": a["nan"]}
    b["a.weight"], b["b.count"] = b["a.weight"].t(), b["b.count"].float()
    b["b.weight"][100:102, 1] += torch.tensor([0.25, 2.0])
    paths = saved("a.pt", a | {"args": argparse.Namespace()}), saved("b.pt", b)
    done = run("diff", *paths)
    assert done.exit_code == 1
    assert done.stdout.splitlines() == [
        "only in A: 'gone'",
        r"only in B: '\x1b[2Jnew'",
        "'a.weight': shape [7, 9] in A, [9, 7] in B",
        "'b.count': dtype int64 in A, float32 in B",
        "'b.weight': 2 of 900 values differ, by up to 2, first at [100, 1]",
        "'cast': dtype float32 in A, bfloat16 in B; values equal as bfloat16",
        "2 tensors equal, 4 different, 1 only in A, 1 only in B",
    ]
    code, found = as_json("diff", *paths)
    assert (code, found["equal"], found["only_in_a"]) == (1, False, ["gone"])
    assert found["different"][0] == {"name": "a.weight", "shape": [[7, 9], [9, 7]]}


@pytest.mark.parametrize("kind", ["deflated", "safetensors", "zero3", "ranks"])
def test_diff_finds_one_changed_bit(kind, saved, tmp_path):
    changed = weights()
    changed["b.weight"].view(torch.int32)[299, 2] ^= 1
    code, found = as_json("diff", saved("x.pt", changed), samples.write(kind, tmp_path / "in"))
    [change] = found["different"]
    assert (code, change["name"]) == (1, "b.weight")
    assert (change["values"]["differing"], change["values"]["first_at"]) == (1, [299, 2])
    assert 0 < change["values"]["max_abs_diff"] < 1e-6


def test_diff_looks_inside_sparse_and_quantized_tensors(saved):
    def state(value, scale):
        dense = torch.tensor([0.0, value])
        quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
        scaled = torch.quantize_per_tensor(torch.zeros(2), scale, 0, torch.qint8)
        return {"sparse": dense.to_sparse(), "quantized": quantized, "scaled": scaled}

    found = as_json("diff", saved("a.pt", state(1, 0.5)), saved("b.pt", state(2, 0.25)))[1]
    kinds = {change["name"]: list(change)[1] for change in found["different"]}
    assert kinds == {"sparse": "values", "quantized": "values", "scaled": "structure"}


def test_diff_exits_with_2_on_trouble(saved, tmp_path):
    path = saved("a.pt", state := {"w": torch.full((9,), 0.5)})
    damaged = path.read_bytes().replace(state["w"].numpy().tobytes(), bytes(36))
    (tmp_path / "b.pt").write_bytes(damaged)
    assert run("diff", path, tmp_path / "absent.pt").exit_code == 2
    code, error = as_json("diff", path, tmp_path / "b.pt")
    assert (code, error["error"]) == (2, "CorruptCheckpointError")

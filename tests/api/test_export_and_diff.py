"""`export` and `diff`, as commands and as functions."""

import argparse
import errno
import io
import json
import os
import signal
import threading
import warnings
import weakref

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from shardload._formats.hugging_face import hf_shards
from shardload._read import bare_values
from shardload._storage import sink
from shardload._storage.uploads.disk import DiskUploader
from tests.support import samples
from tests.support.cases import CASES
from tests.support.compare import assert_same
from tests.support.folders import contents_of
from tests.support.samples import by_name, weights
from tests.support.sinks import mount_bucket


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
    monkeypatch.setattr(bare_values, "_BLOCK_ELEMENTS", 50)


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
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [(name, "mine")]


def test_a_failed_export_leaves_nothing(saved, tmp_path):
    state = {str(n): torch.full((1000,), n + 0.5) for n in range(20)}
    source = saved("x.pt", state)
    source.write_bytes(source.read_bytes().replace(state["19"].numpy().tobytes(), bytes(4000)))
    (tmp_path / "small.yaml").write_text("stream_bytes: 16KiB")
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("{}")
    flags = ["--max-shard-size", "10KB", "--config", tmp_path / "small.yaml"]
    code, error = as_json("export", source, out, *flags)
    assert (code, error["damaged_tensors"], os.listdir(out)) == (1, ["19"], ["config.json"])


def test_an_export_is_verified_on_a_disk_and_is_the_same_each_time(saved, tmp_path):
    source = saved("x.pt", weights())
    for name in "ab":
        shardload.export(source, tmp_path / name, max_shard_size="1KB")
    assert contents_of(tmp_path / "a") == contents_of(tmp_path / "b")
    assert shardload.verify(tmp_path / "a", checksum="required").checksum == "verified"


@pytest.mark.parametrize("scheme", ["s3", "gs", "memory"])
def test_an_export_into_a_store_warns_once_and_at_its_caller(scheme, saved, bucket, tmp_path):
    at = {"uri": f"memory:/{tmp_path}/out"} if scheme == "memory" else bucket.at("out", scheme)
    state = {"large": torch.tensor([7e4, 1]).bfloat16(), "count": torch.arange(99)}
    options = {"storage_options": at.get("storage_options"), "max_shard_size": 9}
    with pytest.warns(UserWarning, match="too large") as said:
        done = shardload.export(saved("x.pt", state), at["uri"], dtype=torch.float16, **options)
    assert ([w.filename for w in said], done.overflowed) == ([__file__], {"large": 1})
    assert_same(by_name(shardload.load(**at)), by_name(state | {"large": state["large"].half()}))


def test_a_failure_to_write_is_a_shardload_error(saved, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = saved("x.pt", weights())
    with pytest.raises(shardload.ShardloadError, match=r"cannot be written.*is a file"):
        shardload.export(source, source)
    with pytest.raises(FileNotFoundError):
        shardload.export(tmp_path / "absent.pt", tmp_path / "out")
    monkeypatch.setattr(DiskUploader, "write", full)
    with pytest.raises(shardload.ShardloadError, match=r"cannot be written.*No space"):
        shardload.export(source, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_ctrl_c_ends_an_export_whose_source_has_stalled(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(bare_values, "_BLOCK_ELEMENTS", 1 << 20)
    bucket.put("x.pt", {str(n): torch.rand(1 << 18) for n in range(8)})
    over, first = threading.Event(), threading.Lock()

    def stall(request):
        start = int((request.headers["Range"] or "=0-").partition("=")[2].partition("-")[0] or 0)
        if 4 << 20 < start < 6 << 20:
            if first.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            over.wait()

    bucket.intercept, at = stall, bucket.at("x.pt")
    config = shardload.Config(stream_bytes=1 << 20, stall_s=600)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            shardload.export(at.pop("uri"), tmp_path / "out", config=config, **at)
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.glob("out/*"))


def test_the_writer_holds_a_few_parts_whatever_the_tuning(saved, tmp_path, monkeypatch):
    held, most, frombuffer = weakref.WeakValueDictionary(), [], torch.frombuffer

    def counted(data, **options):
        held[len(most)] = data
        most.append(len(held))
        return frombuffer(data, **options)

    monkeypatch.setattr(sink, "_PART_BYTES", 200)  # as large as a block
    source = saved("x.pt", {"w": torch.rand(10_000)})
    monkeypatch.setattr(torch, "frombuffer", counted)
    shardload.export(source, tmp_path / "out", config=shardload.Config(chunk_bytes=1 << 20))
    assert len(most) >= 200
    assert max(most) < 16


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


def test_the_functions_give_what_the_commands_print(saved, tmp_path):
    a, b = saved("a.pt", weights() | {"step": 1}), saved("b.pt", {"a.bias": torch.ones(7)})
    done = shardload.export(a, tmp_path / "out", max_shard_size=1000).to_dict()
    printed = as_json("export", a, tmp_path / "again", "--max-shard-size", "1KB")[1]
    assert printed == done | {"folder": str(tmp_path / "again")}
    found = shardload.diff(a, b)
    assert found.to_dict() == as_json("diff", a, b)[1]
    [change] = found.different
    assert (change.dtype, change.values.first_at) == ((torch.float16, torch.float32), (0,))


def test_the_functions_take_open_files_and_act_alone_in_a_process_group(saved, tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    data = saved("x.pt", weights()).read_bytes()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        shardload.export(io.BytesIO(data), tmp_path / "out")
        assert shardload.diff(io.BytesIO(data), tmp_path / "out").same == 4
    finally:
        torch.distributed.destroy_process_group()
    assert_same(with_safetensors(tmp_path / "out"), weights())


@pytest.mark.parametrize("state", [{"epoch": 3}, {"weight": torch.empty(0)}])
def test_neither_succeeds_without_values(state, saved, tmp_path):
    path = saved("x.pt", state)
    assert (run("diff", path, path).exit_code, run("export", path, tmp_path / "o").exit_code) == (
        2,
        1,
    )
    assert not (tmp_path / "o").exists()


def test_both_say_when_they_get_one_part_of_a_checkpoint(tmp_path):
    part = samples.write("safetensors-shards", tmp_path / "in") / "model-00001-of-00002.safetensors"
    said = shardload.inspect(part).part_of
    assert said in run("export", part, tmp_path / "out").stderr
    assert as_json("diff", tmp_path / "out", part)[1]["part_of"] == [None, said]
    with pytest.warns(UserWarning, match="one file of"):
        shardload.diff(part, tmp_path / "out")


def test_a_folder_is_never_taken_in_part(tmp_path):
    """Accelerate saves a second model so."""
    samples.write("safetensors", folder := tmp_path / "in")
    safetensors.torch.save_file(weights(), folder / "model_1.safetensors")
    for done in (run("diff", folder, folder), run("export", folder, tmp_path / "out")):
        assert (done.exit_code > 0, "model_1.safetensors" in done.stderr) == (True, True)
    assert not (tmp_path / "out").exists()


def test_a_cast_export_leaves_codes_and_scales_as_saved(saved, tmp_path):
    kept = {"0.weight": torch.rand(4, 4).to(torch.float8_e4m3fn), "0.weight_scale": torch.rand(1)}
    source = saved("x.pt", {"model": kept | {"0.bias": (bias := torch.rand(4).half())}})
    done = shardload.export(source, tmp_path / "out", strip_prefix="model.", dtype=torch.bfloat16)
    assert done.not_cast == list(kept)
    assert_same(with_safetensors(tmp_path / "out"), by_name(kept | {"0.bias": bias.bfloat16()}))


def test_what_was_set_on_a_tensor_is_not_dropped_in_silence(saved, tmp_path):
    weight, codes = torch.ones(2), torch.ones(2, dtype=torch.int8)
    weight.gain, codes.scale = 0.5, torch.ones(1)
    source = saved("x.pt", {"weight": weight, "codes": codes})
    with pytest.raises(shardload.UnsupportedFormatError, match="quantized codes"):
        shardload.export(source, tmp_path / "out")
    assert shardload.export(source, tmp_path / "out", exclude="codes").left_out == ["weight.gain"]


def test_a_cast_keeps_what_transformers_keeps(tmp_path):
    import transformers

    config = transformers.DeepseekV3Config(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, n_group=1,
        num_attention_heads=2, num_key_value_heads=2, q_lora_rank=4, kv_lora_rank=4, topk_group=1,
        moe_intermediate_size=4, n_routed_experts=2, num_experts_per_tok=1, first_k_dense_replace=0,
    )  # fmt: skip
    model, bias = transformers.DeepseekV3ForCausalLM(config), "gate.e_score_correction_bias"
    model.state_dict()[f"model.layers.0.mlp.{bias}"].fill_(5.001)
    model.save_pretrained(tmp_path / "in")
    seed = torch.get_rng_state()
    done = shardload.export(tmp_path / "in", tmp_path / "out", dtype=torch.bfloat16)
    assert (done.may_need_float32, torch.equal(seed, torch.get_rng_state())) == ([], True)
    want, got = (
        type(model).from_pretrained(tmp_path / name, dtype=torch.bfloat16).state_dict()
        for name in ("in", "out")
    )
    assert_same(got, want, layout=False)
    assert set(done.not_cast) == {n for n, t in want.items() if t.dtype == torch.float32}

    (tmp_path / "in/config.json").write_text('{"model_type": "ours"}')
    said = run("export", tmp_path / "in", tmp_path / "blind", "--dtype", "bfloat16").stderr
    assert bias in said
    assert "no model of type 'ours'" in said


def test_a_cast_names_what_overflows(saved, tmp_path):
    state = {"large": torch.tensor([7e4, -7e4, 1, torch.nan]), "mask": torch.tensor([-torch.inf])}
    source = saved("x.pt", {name: tensor.bfloat16() for name, tensor in state.items()})
    with pytest.warns(UserWarning, match="2 values of 'large' are too large for float16"):
        done = shardload.export(source, tmp_path / "out", dtype=torch.float16)
    assert done.overflowed == {"large": 2}
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        shardload.export(source, tmp_path / "strict", dtype=torch.float16)
    assert not os.listdir(tmp_path / "strict")


@pytest.mark.parametrize("below", ["", "huggingface"])
def test_the_models_other_files_are_copied_or_listed(below, tmp_path):
    samples.write("safetensors-shards", tmp_path / "in")
    (files := tmp_path / "in" / below).mkdir(exist_ok=True)
    copied = ["config.json", "generation_config.json", "modeling_ours.py", "tokenizer.json"]
    for name in [*copied, "vocab.txt", "README.md", "optimizer.pt"]:
        (files / name).write_text(json.dumps({"auto_map": name}))
    (out := tmp_path / "out").mkdir()
    (out / "vocab.txt").write_text("mine")
    done = shardload.export(tmp_path / "in", out)
    assert done.files_copied == copied
    assert done.files_left == ["vocab.txt", "README.md", "optimizer.pt"]
    assert all((out / name).read_bytes() == (files / name).read_bytes() for name in copied)
    assert (out / "vocab.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["a\udc80", "__metadata__"])
def test_a_name_that_safetensors_cannot_read_is_refused(name, saved, tmp_path):
    with pytest.raises(shardload.UnsupportedFormatError, match="a name that it cannot read"):
        shardload.export(saved("x.pt", {name: torch.ones(2)}), tmp_path / "out")


def test_long_names_do_not_make_a_header_too_large(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_shards, "_LARGEST_HEADER", 2000)  # before padding
    state = {f"{n}{'é' * 100}": torch.ones(1) for n in range(9)}
    for shard in shardload.export(saved("x.pt", state), tmp_path / "out").shards:
        assert int.from_bytes((tmp_path / "out" / shard).read_bytes()[:8], "little") < 4096
    assert_same(with_safetensors(tmp_path / "out"), state)


def tagged(**attributes):
    tensor = torch.ones(2)
    vars(tensor).update(attributes)
    return tensor


def as_bits(number, dtype):
    return torch.full((2, 2 * dtype.itemsize), number, dtype=torch.uint8).view(dtype).t()


ONE, TWO = torch.ones(2), torch.full((2,), 2.0)
OTHER_VALUES = {
    "a step": (3, 4),
    "a type": (1, True),
    "text": ("1.0", 1.0),
    "a zero's sign": (0.0, -0.0),
    "a nested rate": ([{"lr": 0.1}], [{"lr": 0.2}]),
    "a missing value": ({"a": 1}, {}),
    "one of two with the same name": ({"a.b": 1, "a": {"b": 1}}, {"a.b": 2, "a": {"b": 1}}),
    "a key": ({(1,): 0}, {(2,): 0}),
    "an object": (argparse.Namespace(lr=1), argparse.Namespace(lr=2)),
}
UNEQUAL = {
    "an object's text": (argparse.Namespace(t=ONE, x=None), argparse.Namespace(t=ONE, x="None")),
    "an object's ties": tuple(argparse.Namespace(a=ONE, b=TWO, c=c) for c in (ONE, TWO)),
    "an attribute": (tagged(scale=0.5), tagged(scale=0.25)),
    "an attribute's elements": (tagged(scale=ONE), tagged(scale=TWO)),
    "an element's sign": (torch.zeros(1), -torch.zeros(1)),
    "a NaN": (torch.tensor(torch.nan), torch.tensor(1.0)),
}


@pytest.mark.parametrize("what", OTHER_VALUES)
def test_other_values_that_differ_are_named_but_only_tensors_decide(what, saved):
    a, b = (
        saved(f"{at}.pt", {"weight": ONE, "epoch": 1, "x": value})
        for at, value in enumerate(OTHER_VALUES[what])
    )
    done, found = run("diff", a, b), shardload.diff(b, a)
    assert (done.exit_code, found.equal, len(found.extra_different)) == (0, True, 1)
    assert "values that are not tensors differ: 'x" in done.stderr
    assert shardload.diff(a, a).extra_different == []


@pytest.mark.parametrize("what", UNEQUAL)
def test_diff_never_calls_two_runs_equal(what, saved):
    a, b = (
        saved(f"{at}.pt", {"weight": ONE, "epoch": 1, "x": value})
        for at, value in enumerate(UNEQUAL[what])
    )
    assert (run("diff", a, b).exit_code, shardload.diff(b, a).equal) == (1, False)
    assert shardload.diff(a, a).equal
    assert shardload.diff(a, b, exclude="x").equal


@pytest.mark.parametrize("dtype", [torch.bits8, torch.bits16, torch.float4_e2m1fn_x2], ids=str)
def test_diff_counts_in_a_dtype_without_arithmetic(dtype, saved):
    found = shardload.diff(*(saved(f"{n}.pt", {"w": as_bits(n, dtype)}) for n in (1, 2)))
    assert found.different[0].values == shardload.ValueDiff(dtype, 4, 4, (0, 0), None)


def test_other_values_are_equal_whatever_their_order_or_format(saved, tmp_path):
    groups = [{"betas": (0.9, 0.99), "lr": torch.nan}]
    state = {"w": ONE, "state": {0: {"m": TWO}}, "groups": groups, "args": {"a": 1, "b": {1, 9}}}
    dcp = samples.write("dcp", tmp_path / "dcp", state)
    found = shardload.diff(dcp, saved("x.pt", state | {"args": {"b": {9, 1}, "a": 1}}))
    assert (found.equal, found.extra_different, found.extra_not_compared) == (True, [], [])
    state["itself"] = state
    assert shardload.diff(saved("a.pt", state), saved("b.pt", state)).equal


def training_file(saved, name, head=ONE, step=1):
    """As in Transformers, the model's own names begin with the prefix too."""
    model = {"model.0.weight": TWO, "model.0.bias": TWO + 1, "head.weight": head}
    return saved(name, {"model": model, "head": {"weight": TWO * step}, "step": step})


@pytest.mark.parametrize(
    "filters",
    [{"include": "model"}, {"exclude": ["head", "*.bias"]}, {"include": "model.head"}],
    ids=str,
)
def test_diff_takes_the_options_that_made_an_export(filters, saved, tmp_path):
    source, options = training_file(saved, "a.pt"), {"strip_prefix": "model.", **filters}
    count = shardload.export(source, out := tmp_path / "out", **options).tensors
    for pair, renamed in (((source, out), ["a"]), ((out, source), ["b"])):
        found = shardload.diff(*pair, **options)
        assert (found.equal, found.same, found.renamed) == (True, count, renamed)
    found = shardload.diff(training_file(saved, "b.pt", head=TWO), out, **options)
    assert [change.name for change in found.different] == ["head.weight"]


def test_filters_narrow_both_sides_and_hide_nothing_else(saved, tmp_path):
    a, b = training_file(saved, "a.pt"), training_file(saved, "b.pt", step=2)
    assert shardload.diff(a, b).extra_different == ["step"]
    flags = ["--include", "model", "--strip-prefix", "model."]
    assert run("diff", a, b, *flags).exit_code == 0
    other = saved("c.pt", {"net.head.weight": ONE, "net.head.more": ONE, "net.model.0.bias": ONE})
    found = shardload.diff(a, other, include="model.head", strip_prefix="model.", add_prefix="net.")
    assert (found.same, found.only_in_a, found.only_in_b) == (1, [], ["net.head.more"])
    with pytest.raises(shardload.MismatchError, match="'modle' matches nothing"):
        shardload.diff(a, b, exclude="modle")
    with pytest.raises(shardload.MismatchError, match="collide"):
        shardload.diff(a, b, strip_prefix="model.")
    with pytest.raises(shardload.MismatchError, match="no tensors"):
        shardload.diff(a, b, include="step")


@pytest.mark.parametrize(("scheme", "left"), [("s3", ["README.md"]), ("http", None)])
def test_the_models_other_files_come_from_a_store_too(scheme, left, bucket, tmp_path):
    samples.write("safetensors", bucket.folder / "model")
    for name in ("config.json", "tokenizer.json", "README.md"):
        bucket.put(f"model/{name}", b"{}")
    ranges = []
    bucket.intercept = lambda request: ranges.append(request.headers["Range"])
    at = bucket.at("model", scheme)
    done = shardload.export(at["uri"], tmp_path / "out", storage_options=at["storage_options"])
    assert (done.files_copied, done.files_left) == (["config.json", "tokenizer.json"], left)
    assert "bytes=0--1" not in ranges


def test_a_mounted_bucket_is_exported_to_in_order(tmp_path, monkeypatch):
    state = {"a": torch.arange(3000.0), "b": torch.ones(3000)}
    torch.save(state, tmp_path / "a.pt")
    (mount := tmp_path / "mount").mkdir()
    mount_bucket(mount, monkeypatch)
    shardload.export(tmp_path / "a.pt", mount / "whole", max_shard_size=12000)
    assert_same(dict(shardload.load(mount / "whole", checksum="required")), state)

    def fill_up(fd):
        if len(os.listdir(mount / "full")) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    (mount / "full").mkdir()
    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(shardload.ShardloadError, match="No space"):
        shardload.export(tmp_path / "a.pt", mount / "full", max_shard_size=12000)
    assert not os.listdir(mount / "full")

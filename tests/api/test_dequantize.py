"""`dequantize=True`, through every call."""

import json
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import shardload
from shardload import CorruptCheckpointError, MismatchError, UnsupportedFormatError
from shardload._cli.app import app
from shardload._memory import allocator
from shardload._memory.scaling import _factors
from shardload._model.hugging_face.tiling import Tiling
from shardload._types.geometry import Region
from shardload._types.tree import Scaling, View
from tests.support import fp8, pretrained
from tests.support.bucket import patient
from tests.support.compare import raw
from tests.support.simulated import outcomes_of_ranks, run_ranks

BLOCK, BF16 = (16, 32), torch.bfloat16


def write(folder, saved, name="model.safetensors", block=BLOCK, **settings):
    folder.mkdir(exist_ok=True)
    (save_file if name.endswith("safetensors") else torch.save)(saved, folder / name)
    fp8.write_config(folder, block, **settings)
    return folder / name


def assert_equal(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(got[name]) == raw(tensor), name


def by_load(dtype, **keywords):
    reports = []
    return shardload.load(dtype=dtype, on_report=reports.append, **keywords), reports[0]


def by_stream(dtype, **keywords):
    stream = shardload.stream(dtype=dtype, config=patient(stream_bytes=1 << 16), **keywords)
    return dict(stream), stream.report


def by_load_into(dtype, **keywords):
    tensors = {name: torch.zeros_like(value) for name, value in fp8.sample(dtype)[1].items()}
    tensors["ragged.weight"] = tensors["ragged.weight"].T.contiguous().T
    return tensors, shardload.load_into(tensors, **keywords).report


def by_rows(dtype, **keywords):
    shards = run_ranks(
        3, lambda group: shardload.load_shard(group=group, split="rows", dtype=dtype, **keywords)
    )
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}, shards[
        0
    ].report


def by_records(dtype, **keywords):
    shards = run_ranks(2, lambda group: shardload.load_shard(group=group, dtype=dtype, **keywords))
    return {**shards[0], **shards[1]}, shards[0].report


CALLS = [by_load, by_stream, by_load_into, by_rows, by_records]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("model.safetensors", BF16), ("x.pt", torch.float16), ("x.pt", torch.float32)],
)
def test_each_call_gives_the_products_and_checks_every_byte(call, name, dtype, bucket):
    saved, values = fp8.sample(dtype)
    path = write(bucket.folder, saved, name)
    bucket.keep_checksums()
    loaded, report = call(dtype, dequantize=True, **bucket.at(name))
    assert_equal(loaded, values)
    assert report.checksum == "verified"
    assert report.bytes_read < 1.2 * path.stat().st_size  # a request takes in small gaps


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["model.safetensors", "x.pt"])
def test_a_damaged_scale_is_an_error(call, name, bucket):
    saved, _ = fp8.sample(BF16)
    path = write(bucket.folder, saved, name)
    bucket.keep_checksums()
    bucket.flip_at_rest(name, path.read_bytes().index(raw(saved["ragged.weight_scale_inv"])) + 9)
    with pytest.raises(CorruptCheckpointError):
        call(BF16, dequantize=True, **bucket.at(name))


@pytest.mark.parametrize("damaged", ["ragged.weight", "ragged.weight_scale_inv"])
def test_bytes_that_are_read_again_are_scaled_once(damaged, bucket):
    saved, values = fp8.sample(BF16)
    offset = write(bucket.folder, saved, "x.pt").read_bytes().index(raw(saved[damaged])) + 9
    left = [offset]

    def flip_once(request):
        first, _, last = (request.headers["Range"] or "").removeprefix("bytes=").partition("-")
        if left and first and 0 < int(first) <= offset <= int(last) < offset + 300_000:
            request.flip_at = left.pop()

    bucket.intercept = flip_once
    config = patient(chunk_bytes=1 << 16)
    assert_equal(
        shardload.load(**bucket.at("x.pt"), dtype=BF16, dequantize=True, config=config), values
    )
    assert not left


def test_no_memory_is_set_aside_for_codes(tmp_path, monkeypatch):
    asked, allocate = [], allocator.allocate

    def watched(name, targets, *others, **keywords):
        asked.extend(targets)
        return allocate(name, targets, *others, **keywords)

    monkeypatch.setattr(allocator, "allocate", watched)
    path = write(tmp_path, fp8.sample(BF16)[0])
    by_load_into(BF16, uri=path, dequantize=True)
    assert 0 < sum(target.nbytes for target in asked) < path.stat().st_size / 50


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({"dtype": "bfloat16"}, BF16), ({"torch_dtype": "float16"}, torch.half), ({}, torch.float32)],
)
def test_without_a_dtype_the_config_says_which(settings, dtype, tmp_path):
    saved, values = fp8.sample(dtype)
    assert_equal(shardload.load(write(tmp_path, saved, **settings), dequantize=True), values)


@pytest.mark.parametrize(
    "kind", [fp8.E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
)
@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float64])
def test_every_code_is_rounded_once(kind, dtype, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(kind).view(16, 16)
    scale = torch.tensor(0.3137, dtype=BF16)
    path = write(tmp_path, {"weight": codes, "weight_scale": scale}, "x.pt")
    loaded = shardload.load(path, dtype=dtype, dequantize=True)["weight"]
    wanted = (codes.float() * scale.float()).to(dtype)
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0, equal_nan=True)


def test_the_size_of_a_block_comes_from_the_config_alone(tmp_path):
    codes, scales = fp8.codes_of(200, 200), torch.rand(2, 2)
    saved = {"a.weight": codes, "a.weight_scale_inv": scales}
    for block in (128, 128), (100, 150):
        loaded = shardload.load(write(tmp_path, saved, block=block), dequantize=True)
        assert_equal(loaded, {"a.weight": fp8.product(codes, scales, block, torch.float32)})
    groups = {"group_0": {"weights": {"block_structure": [100, 150], "group_size": None}}}
    said = {"quant_method": "compressed-tensors", "config_groups": groups}
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": {"quantization_config": said}})
    )
    assert_equal(shardload.load(tmp_path, dequantize=True), loaded)
    with pytest.raises(UnsupportedFormatError, match=r"0 of the block sizes.*\(64, 64\)"):
        shardload.load(write(tmp_path, saved, block=(64, 64)), dequantize=True)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CorruptCheckpointError, match=r"config\.json"):
        shardload.load(tmp_path, dequantize=True)
    (tmp_path / "config.json").unlink()
    with pytest.raises(UnsupportedFormatError, match="size of its blocks is unknown"):
        shardload.load(tmp_path, dequantize=True)


CODES, ONE, BYTES = fp8.codes_of(4, 4), torch.ones(()), torch.ones(4, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("saved", "method", "cause"),
    [
        ({"a.qweight": BYTES.int(), "a.scales": ONE}, "gptq", "'gptq'"),
        ({"a.weight": BYTES.char(), "a.weight_scale": ONE}, None, "torch.int8"),
        ({"a.weight_scale": CODES, "a.weight": BYTES}, "modelopt", "torch.uint8"),
        ({"a.weight": CODES, "a.weight_scale": ONE}, "other", "'other'"),
        ({"a.weight": CODES, "a.weight_scale": ONE, "a.weight_zero_point": ONE}, None, "zero_p"),
        ({"a.weight": CODES, "a.weight_scale": BYTES}, None, "itself in a code"),
        ({"a.weight": CODES, "a.input_scale": ONE}, "fp8", "no scale"),
        ({"a.weight": CODES}, "fp8", "no scale"),
        ({"a.weight": CODES[:1].expand(4, 4), "a.weight_scale": ONE}, None, "share their bytes"),
    ],
)
def test_other_schemes_are_refused_by_name(saved, method, cause, tmp_path):
    said = {"quant_method": method}
    path = write(tmp_path, {**saved, "b": ONE}, "x.pt", quantization_config=said)
    with pytest.raises(UnsupportedFormatError, match=rf"x.pt: 'a.q?weight' cannot be.*{cause}"):
        shardload.load(path, dequantize=True)
    assert list(shardload.load(path, dequantize=True, exclude="a.*")) == ["b"]


@pytest.mark.parametrize(
    ("scale", "unused"),
    [
        ("weight_scale_inv", "activation_scale"),
        ("weight_scale", "input_scale_ub"),
        ("scale_weight", "scale_input"),
        ("qscale_weight", "qscale_act"),
    ],
)
def test_each_writers_names_for_scales(scale, unused, tmp_path):
    path = write(tmp_path, {"a.weight": CODES, f"a.{scale}": ONE / 2, f"a.{unused}": ONE * 3})
    assert_equal(shardload.load(path, dequantize=True), {"a.weight": CODES.float() / 2})


def test_what_cannot_hold_the_values_is_refused(tmp_path):
    path = write(tmp_path, {"a.weight": CODES, "a.weight_scale": ONE})
    with pytest.raises(ValueError, match="16 bits or more"):
        shardload.load(path, dequantize=True, dtype=fp8.E4M3)
    with pytest.raises(MismatchError, match=r"'a.weight' is torch.float8_e4m3fn.*unchanged"):
        shardload.load_into({"a.weight": CODES.clone()}, path, dequantize=True)
    with pytest.raises(MismatchError, match="pass dequantize=True"):
        shardload.load_into({"a.weight": torch.ones(4, 4)}, path)


def test_scales_follow_their_codes_through_filters_and_prefixes(tmp_path):
    saved, values = fp8.sample(torch.float32)
    path = write(tmp_path, {"model": saved, "step": 3}, "x.pt")
    loaded = shardload.load(path, dequantize=True, include="*.even.weight", strip_prefix="model.")
    assert loaded.pop("step") == 3
    assert_equal(loaded, {"even.weight": values.pop("even.weight")})
    assert_equal(shardload.load(path, dequantize=True, exclude="*.even.weight")["model"], values)


def test_ties_views_and_pieces(tmp_path):
    codes, scales = fp8.codes_of(90, 50).T[3:], fp8.scales_for((47, 90), BLOCK)
    saved = {"a.weight": codes, "a.weight_scale_inv": scales, "b.weight": codes.detach()}
    wanted = fp8.product(codes, scales, BLOCK, torch.float32)
    path = write(tmp_path, {**saved, "b.weight_scale_inv": scales.detach()}, "x.pt")
    loaded = shardload.load(path, dequantize=True, mmap=True)
    assert loaded["a.weight"] is loaded["b.weight"]
    assert torch.equal(loaded["a.weight"], wanted)

    saved["b.weight_scale_inv"], tied = scales * 2, torch.zeros(47, 90)
    with pytest.raises(MismatchError, match="different values"):
        path = write(tmp_path, saved, "x.pt")
        shardload.load_into({"a.weight": tied, "b.weight": tied}, path, dequantize=True)

    dcp.save(saved, checkpoint_id=tmp_path / "dcp", no_dist=True)
    fp8.write_config(tmp_path / "dcp", BLOCK)
    loaded = shardload.load(tmp_path / "dcp", dequantize=True)
    assert_equal(loaded, {"a.weight": wanted, "b.weight": wanted * 2})


def test_a_tensor_cache_tells_values_from_codes_and_is_not_scaled_twice(tmp_path):
    (saved, values), cache = fp8.sample(BF16), shardload.TensorCache()
    path = write(tmp_path, saved)
    for _ in range(2):
        assert_equal(shardload.load(path, dtype=BF16, dequantize=True, cache=cache), values)
    name, block = "ragged.weight", (16, 33)
    fp8.write_config(tmp_path, block)
    loaded = shardload.load(path, dtype=BF16, dequantize=True, cache=cache, include=name)
    assert_equal(loaded, {name: fp8.product(saved[name], saved[f"{name}_scale_inv"], block, BF16)})


def test_ranks_must_agree(tmp_path):
    path = write(tmp_path, fp8.sample(BF16)[0])
    for error in outcomes_of_ranks(
        2, lambda group: shardload.load_shard(path, group=group, dequantize=group.rank() == 1)
    ):
        assert "dequantize=True" in str(error)


@pytest.mark.parametrize("seed", range(40))
def test_each_code_finds_its_scale_however_a_conversion_moves_it(seed):
    rng, shape, block = random.Random(seed), (12, 20), (5, 6)
    scales, saved = fp8.scales_for(shape, block), Region(7, shape, rng.choice([(20, 1), (1, 13)]))
    view = View(0, fp8.E4M3, *saved, scaling=Scaling(None, shape, block, (0, 0), saved, ()))
    moved = (
        Tiling.of(view, torch.float32),
        fp8.product(torch.ones(shape), scales, block, torch.float32),
    )
    for _ in range(3):
        count = rng.choice([n for n in (2, 3, 4, 5, 1) if moved[1].numel() % n == 0])
        moves = [torch.t, lambda t, n=count: t.reshape(n, -1), lambda t: t[:, t.shape[1] // 3 :]]
        moved = tuple(map(rng.choice(moves), moved))
    for box, part in moved[0].pieces:
        assert torch.equal(_factors(part.scaling, scales, part.region), moved[1][box.slices])


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def model_folder(request, tmp_path_factory):
    model = pretrained.built(request.param, vocab_size=200, num_hidden_layers=1).to(BF16)
    folder = pretrained.save(model, tmp_path_factory.mktemp("fp8"))
    fp8.quantize_folder(folder, (32, 16))
    return request.param, folder, fp8.by_transformers(folder, BF16).state_dict()


def test_load_into_equals_transformers(model_folder):
    name, folder, wanted = model_folder
    model = pretrained.built(name, 1, vocab_size=200, num_hidden_layers=1).to(BF16)
    shardload.load_into(model, folder, dequantize=True)
    assert_equal(model.state_dict(), wanted)


def test_an_export_is_a_plain_model(model_folder, tmp_path):
    import transformers

    _, folder, wanted = model_folder
    done = CliRunner().invoke(app, ["export", str(folder), str(tmp_path), "--dequantize"])
    assert done.exit_code == 0, done.output
    assert "quant" not in (tmp_path / "config.json").read_text()
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), wanted)


def test_an_export_takes_a_dtype(tmp_path):
    saved, values = fp8.sample(torch.float16)
    path = write(tmp_path, saved, dtype="bfloat16")
    done = shardload.export(path, tmp_path / "out", dtype=torch.float16, dequantize=True)
    assert_equal(load_file(tmp_path / "out" / done.shards[0]), values)


def test_an_export_warns_of_products_that_overflow(tmp_path):
    path = write(
        tmp_path, {"a.weight": torch.full((2, 2), 400).to(fp8.E4M3), "a.weight_scale": ONE * 999}
    )
    with pytest.warns(UserWarning, match="4 values of 'a.weight' are too large for float16"):
        shardload.export(path, tmp_path / "out", dtype=torch.float16, dequantize=True)


def test_a_plan_counts_the_values(tmp_path):
    saved, values = fp8.sample(torch.float32)
    command = ["plan", str(write(tmp_path, saved)), "--world", "2", "--split", "rows", "--json"]
    described = json.loads(CliRunner().invoke(app, [*command, "--dequantize"]).stdout)
    assert sum(described["memory_per_rank"]) == sum(value.nbytes for value in values.values())
    assert sum(described["bytes_per_rank"]) == sum(tensor.nbytes for tensor in saved.values())

"""Quantized codes and their scales."""

import pytest
import torch

import shardload
from shardload._planning.quantization import scales_by_codes
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.samples import by_name

F8, F32, BF16 = torch.float8_e4m3fn, torch.float32, torch.bfloat16
I8, U8, I32, I64 = torch.int8, torch.uint8, torch.int32, torch.int64
NF4 = {"weight.absmax": U8, "weight.quant_map": F32, "weight.nested_absmax": F32}
NF4 |= {"weight.nested_quant_map": F32, "weight.quant_state.bitsandbytes__nf4": U8}

# The codes, then all that belongs to them.
QUANTIZED = {
    "fp8 blocks": {"weight": F8, "weight_scale_inv": F32, "activation_scale": F32},
    "fp8 rows": {"weight": F8, "weight_scale": F32, "input_scale": F32, "input_scale_ub": F32},
    "fp8 of DeepSeek": {"weight": F8, "scale": F32},
    "fp8 of ComfyUI": {"weight": F8, "scale_weight": F32, "scale_input": F32},
    "fp8 experts": {"down_proj": F8, "down_proj_scale_inv": F32, "down_proj_activation_scale": F32},
    "fp8 of vLLM": {"w2_weight": F8, "w2_weight_scale": F32, "w2_input_scale": F32},
    "mxfp8": {"weight": F8, "weight_scale": torch.float8_e8m0fnu},
    "mxfp4": {"down_proj_blocks": U8, "down_proj_scales": U8},
    "nvfp4": {"weight": U8, "weight_scale": F8, "weight_scale_2": F32, "input_scale": F32},
    "gptq": {"qweight": I32, "qzeros": I32, "scales": torch.float16, "g_idx": I32},
    "compressed": {"weight_packed": I32, "weight_scale": F32, "weight_zero_point": I32}
    | {"weight_shape": I64, "weight_global_scale": F32, "input_global_scale": F32},
    "bitsandbytes 4": {"weight": U8, **NF4},
    "bitsandbytes 4 for FSDP": {"weight": F32, **NF4},
    "bitsandbytes 8": {"weight": I8, "SCB": F32, "weight_format": U8},
    "bitsandbytes Adam": {"state1": U8, "absmax1": F32, "qmap1": F32},
    "int8": {"weight": I8, "scales": F32},
    "quanto": {"weight._data": I8, "weight._scale": F32, "weight._shift": F32},
    "torchao": {"_weight_qdata": F8, "_weight_scale": F32},
    "hqq": {"W_q": U8, "scale": F32, "zero": F32},
    "aqlm": {"codes": torch.int16, "codebooks": F32, "scales": F32},
    "mlx": {"weight": torch.uint32, "scales": F32, "biases": F32},
}
PLAIN = {
    "a norm": {"weight": F32, "scale": F32},
    "a norm with a mask": {"weight": F32, "scale": F32, "mask": U8},
    "CLIP": {"logit_scale": F32, "position_ids": I64, "mask": U8},
    "Swin": {"scale": F32, "relative_position_index": I64},
    "a trainer": {"rng_state": U8, "loss_scale": F32},
    "fp8 with no scale": {"weight": F8, "bias": F8, "offset": F32},
    "fake quantization": {"weight": F32, "weight_scale": F32, "weight_zero_point": I8},
    "a scale of something else": {"weight": F8, "gate": F32, "gate_scale": F32},
}


def tensors_of(dtypes, prefix=""):
    return {prefix + name: (torch.rand(4, 2) * 9).to(dtype) for name, dtype in dtypes.items()}


def found_in(state, tmp_path):
    torch.save(state, tmp_path / "x.pt")
    return scales_by_codes(shardload.inspect(tmp_path / "x.pt").tensors)


@pytest.mark.parametrize("prefix", ["", "layers.0.scale.proj."])
@pytest.mark.parametrize("scheme", QUANTIZED)
def test_codes_are_found_with_all_their_scales(scheme, prefix, tmp_path):
    codes, *scales = state = tensors_of(QUANTIZED[scheme], prefix)
    state |= tensors_of({"bias": F32, "down_proj_bias": F32, "norm.scale": F32}, prefix)
    assert found_in(state, tmp_path) == {codes: tuple(scales)}


@pytest.mark.parametrize("what", PLAIN)
def test_a_name_alone_does_not_make_a_scale(what, tmp_path):
    assert found_in(tensors_of(PLAIN[what], "block."), tmp_path) == {}


def test_each_of_a_modules_codes_has_its_own_scale(tmp_path):
    state = tensors_of({"up": F8, "up_gate": F8, "up_scale": F32, "up_gate_scale": F32})
    assert found_in(state, tmp_path) == {"up": ("up_scale",), "up_gate": ("up_gate_scale",)}


CALLS = {
    "load": shardload.load,
    "mmap": lambda uri, **options: shardload.load(uri, mmap=True, **options),
    "stream": lambda uri, **options: dict(shardload.stream(uri, **options)),
    "records": lambda uri, **options: dict(shardload.load_shard(uri, **options)),
    "rows": lambda uri, **options: dict(shardload.load_shard(uri, split="rows", **options)),
}


def every_scheme():
    """What is saved, and what a cast to bfloat16 should give."""
    kept = {}
    for at, dtypes in enumerate(QUANTIZED.values()):
        kept |= tensors_of(dtypes, f"m.{at}.")
    cast = tensors_of({"0.bias": F32, "norm.scale": F32, "unscaled.weight": F8}, "m.")
    return by_name(kept | cast), by_name(kept | {n: t.to(BF16) for n, t in cast.items()})


@pytest.mark.parametrize("call", CALLS)
def test_a_cast_leaves_codes_and_scales_as_saved(call, tmp_path):
    state, want = every_scheme()
    torch.save(state, path := tmp_path / "x.pt")
    assert_same(by_name(CALLS[call](path, dtype=BF16)), want)
    for name in ("0.weight", "0.weight_scale_inv"):
        options = {"include": f"m.{name}", "strip_prefix": "m.0", "add_prefix": "x"}
        got = CALLS[call](path, dtype=BF16, **options)
        assert_same(dict(got), {f"x{name[1:]}": state[f"m.{name}"]})


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
def test_a_plan_and_a_load_of_other_formats_agree(kind, tmp_path):
    state, want = every_scheme()
    path = samples.write(kind, tmp_path / "in", state)
    assert_same(by_name(shardload.load(path, dtype=BF16)), want)
    for split in ("records", "rows"):
        plan = shardload.plan(shardload.inspect(path), 2, split=split, dtype=BF16)
        assert sum(plan.memory_per_rank) == sum(tensor.nbytes for tensor in want.values())


@pytest.mark.parametrize("call", CALLS)
def test_a_scale_that_shares_its_bytes_with_another_tensor(call, tmp_path):
    state = tensors_of(QUANTIZED["fp8 of DeepSeek"])
    torch.save({"first": state["scale"].detach(), **state}, tmp_path / "x.pt")
    got = CALLS[call](tmp_path / "x.pt", dtype=BF16)
    assert (got["first"].dtype, got["scale"].dtype) == (BF16, F32)


def test_a_shard_that_holds_only_one_of_the_pair(tmp_path):
    state = tensors_of({"a.weight": F8, "b.weight_scale_inv": F32, "norm.scale": F32})
    torch.save(state, path := tmp_path / "pytorch_model-00001-of-00002.bin")
    assert [t.dtype for t in shardload.load(path, dtype=BF16).values()] == [F8, F32, BF16]


def test_codes_inside_a_pickled_module(tmp_path):
    module = torch.nn.Module()
    for name, tensor in tensors_of(QUANTIZED["fp8 of DeepSeek"]).items():
        module.register_buffer(name, tensor)
    torch.save(module, tmp_path / "x.pt")
    got = shardload.load(tmp_path / "x.pt", dtype=BF16, weights_only=False)
    assert_same(got.state_dict(), module.state_dict())

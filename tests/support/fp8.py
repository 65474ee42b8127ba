"""FP8 checkpoints, and the values that they stand for. It needs only torch."""

import json

import torch

E4M3 = torch.float8_e4m3fn


def codes_of(*shape, dtype=E4M3):
    return (torch.randn(shape) * 60).clamp(-200, 200).to(dtype)


def scales_for(shape, block):
    return torch.rand([-(-size // n) for size, n in zip(shape, block, strict=True)]) / 99 + 1e-4


def product(codes, scales, block, dtype):
    for dim, n in enumerate(block):
        scales = scales.float().repeat_interleave(n, dim).narrow(dim, 0, codes.shape[dim])
    return (codes.float() * scales).to(dtype)


def write_config(folder, block=None, **settings):
    quantization = {"quant_method": "fp8", "weight_block_size": block and list(block)}
    config = {"quantization_config": quantization, **settings}
    (folder / "config.json").write_text(json.dumps(config))


def sample(dtype, block=(16, 32), seed=0):
    """What is saved, and what it stands for: each kind of scale, and ragged last blocks."""
    torch.manual_seed(seed)
    saved, values = {}, {}
    for name, suffix, shape, shared, scale_shape in [
        ("even.weight", "_scale_inv", (64, 96), block, None),
        ("ragged.weight", "_scale_inv", (601, 470), block, None),
        ("experts.up_proj", "_scale_inv", (3, 40, 70), (1, *block), None),
        ("each_expert.up_proj", "_scale", (3, 4, 5), (1, 4, 5), (3,)),
        ("rows.weight", "_scale", (37, 50), (1, 50), None),
        ("flat_rows.weight", "_scale", (37, 50), (1, 50), (37,)),
        ("one.weight", "_scale", (2, 9), (2, 9), ()),
    ]:
        codes, scales = codes_of(*shape), scales_for(shape, shared)
        saved[name] = codes
        saved[name + suffix] = scales if scale_shape is None else scales.view(scale_shape)
        values[name] = product(codes, scales, shared, dtype)
    saved["one.input_scale"] = torch.tensor(0.5)
    saved["norm.weight"] = values["norm.weight"] = torch.randn(9).to(dtype)
    return saved, values


def quantize_folder(folder, block):
    """Turns the projections that `save_pretrained` wrote into block FP8."""
    from safetensors.torch import load_file, save_file

    state = load_file(folder / "model.safetensors")
    for name in [
        n for n in state if n.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        shape = state[name].shape
        state[name], state[f"{name}_scale_inv"] = codes_of(*shape), scales_for(shape, block) / 9
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    write_config(folder, block, **json.loads((folder / "config.json").read_text()))


def by_transformers(folder, dtype):
    import transformers

    settings = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=settings
    )

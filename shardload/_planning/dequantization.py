"""`dequantize=True`: a checkpoint in which each tensor of FP8 codes stands for its values."""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed, quoted
from shardload._planning import pruning
from shardload._planning.quantization import may_be_codes, may_hide_codes, scales_by_codes
from shardload._types.geometry import Region, Shape
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import Dense, Piece, Scaling, Tiled, pieces_of

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Each holds every code exactly, so a tensor's own memory can keep its codes until they are scaled.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# In all of these, a value is its code times its scale.
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_OF_WEIGHT = ("scale", "scale_weight", "qscale_weight")
_OF_ACTIVATIONS = re.compile(
    r"(^|_)(input|output|act|activation)_scale(_ub)?$|^scale_input$|^qscale_act$"
)
_CONFIG_KEYS = ("quantization_config", "compression_config")
_OTHERWISE = "Load it as it is, without dequantize, or leave it out with exclude=."


class Quantization(NamedTuple):
    """What a model's config.json says. The default is for a checkpoint that has none."""

    method: str | None = None
    blocks: tuple[Shape, ...] = ()  # the rows and columns that share a scale
    dtype: torch.dtype = torch.float32  # the model's

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Quantization":
        levels = [config, _section(config, "text_config")]
        said = next(filter(None, (_section(c, key) for c in levels for key in _CONFIG_KEYS)), {})
        method = said.get("quant_method") and str(said["quant_method"])
        if said.get("transform_config"):  # its weights are rotated too
            method = f"{method} with a transform_config"
        blocks = (tuple(block) for block in _blocks_in(said) if _is_block(block))
        named = [c.get(key) for c in levels for key in ("dtype", "torch_dtype")]
        dtypes = (dtype for name in named for dtype in DTYPES if str(dtype) == f"torch.{name}")
        return cls(method, tuple(dict.fromkeys(blocks)), next(dtypes, torch.float32))


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the same model, once it is dequantized."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _CONFIG_KEYS
    }


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    found = settings.get(key)
    return found if isinstance(found, dict) else {}


def _blocks_in(said: Mapping[str, Any]) -> Iterator[Any]:
    yield said.get("weight_block_size")
    for name in (groups := _section(said, "config_groups")):
        weights = _section(_section(groups, name), "weights")
        yield weights.get("block_structure")
        yield [1, weights.get("group_size")]


def _is_block(block: Any) -> bool:
    return type(block) is list and len(block) == 2 and all(type(n) is int and n > 0 for n in block)


def dequantized(
    manifest: Manifest, left_out: Collection[str], said: Quantization, dtype: torch.dtype
) -> tuple[Manifest, set[str]]:
    """Also returns what is left out now: scales go with their codes, whatever the filters say."""
    tensors, beside = manifest.tensors, scales_by_codes(manifest.tensors)
    all_scales = {scale for scales in beside.values() for scale in scales}  # some are FP8 too
    made: dict[Hashable, Tiled] = {}  # so that ties hold
    values: dict[str, TensorInfo] = {}
    for name, info in tensors.items():
        is_quantized = name in beside or info.kind == "quantized" or may_hide_codes(info)
        if name in left_out or not (is_quantized or info.dtype in FP8) or name in all_scales:
            continue
        try:
            node = _values_of(info, [tensors[n] for n in beside.get(name, ())], said, dtype)
        except _Refused as cause:
            part = f" The file is {manifest.part_of}." if manifest.part_of else ""
            raise UnsupportedFormatError(
                f"{manifest.uri}: {quoted(name)} cannot be dequantized: {cause}.{part} {_OTHERWISE}"
            ) from None
        node = made.setdefault(tuple(map(_identity, node.pieces)), node) if node.pieces else node
        values[name] = replace(info, node=node, dtype=dtype, parts=(node,))
    used = {scale for name in values for scale in beside[name]}
    nodes = {info.path: info.node for info in values.values()}
    root = pruning.without(manifest.root, (tensors[name].path for name in used), nodes)
    left = {name: values.get(name, info) for name, info in tensors.items() if name not in used}
    return replace(manifest, root=root, tensors=left), {*left_out, *all_scales} - used


def is_dequantized(node: Any) -> bool:
    return type(node) is Tiled and any(piece.view.scaling for piece in node.pieces)


class _Refused(Exception):
    pass


def _values_of(
    codes: TensorInfo, beside: list[TensorInfo], said: Quantization, dtype: torch.dtype
) -> Tiled:
    if said.method not in (None, *_METHODS):
        raise _Refused(f"it is quantized with {quoted(said.method)}, and only FP8 is supported")
    if codes.kind != "dense":
        raise _Refused(f"it is a tensor of the kind {quoted(codes.kind)}, and not plain FP8 codes")
    if codes.dtype not in FP8:
        scales = listed([info.name for info in beside], 3)
        raise _Refused(f"its codes, beside {scales}, are {codes.dtype}, and only FP8 is supported")
    unused = [info for info in beside if _OF_ACTIVATIONS.search(info.name.rpartition(".")[2])]
    needed = [info for info in beside if info not in unused]
    if not needed:
        raise _Refused("it has no scale beside it. If it needs none, dtype= alone casts it")
    [scale, *others] = needed
    if others or scale.kind != "dense" or scale.name not in _scale_names(codes.name):
        raise _Refused(f"it needs {listed([info.name for info in needed], 3)}, not a plain scale")
    if may_be_codes(scale.dtype) and scale.dtype != torch.float8_e8m0fnu:
        raise _Refused(f"{quoted(scale.name)} is {scale.dtype}, and so is itself in a code")
    block = _block_of(codes.shape, scale, said.blocks)
    skipped = tuple(part for info in unused for part in info.parts)
    pieces = []
    for box, view in pieces_of(codes.parts[0]):
        if _has_ambiguous_places(view.region):
            raise _Refused("some of its codes share their bytes")
        scaling = Scaling(scale.parts[0], codes.shape, block, box.origin, view.region, skipped)
        pieces.append(Piece(box, replace(view, scaling=scaling)))
    return Tiled(dtype, codes.shape, tuple(pieces))


def _scale_names(codes: str) -> list[str]:
    module, dot, leaf = codes.rpartition(".")
    others = [module + dot + name for name in _OF_WEIGHT if leaf == "weight"]
    return [f"{codes}_scale_inv", f"{codes}_scale", *others]


def _block_of(shape: Shape, scale: TensorInfo, blocks: Sequence[Shape]) -> Shape:
    """How many codes share a scale, along each dimension. Ragged blocks hide it from the shapes."""
    grid = (*scale.shape, *(1,) * len(shape))[: len(shape)]
    has_no_more = all(count == 1 for count in scale.shape[len(shape) :])
    if has_no_more and all(count in (1, size) for count, size in zip(grid, shape, strict=True)):
        return tuple(max(size, 1) if n == 1 else 1 for n, size in zip(grid, shape, strict=True))
    fits = [
        block
        for block in ((*(1,) * (len(shape) - 2), *last) for last in blocks if len(shape) > 1)
        if scale.shape == tuple(-(-size // n) for size, n in zip(shape, block, strict=True))
    ]
    if len(fits) == 1:
        return fits[0]
    shapes = f"its shape is {shape} and that of {quoted(scale.name)} is {scale.shape}"
    if not blocks:
        raise _Refused(
            f"{shapes}, and the size of its blocks is unknown. Put the model's config.json, with "
            "weight_block_size in its quantization_config, beside the weights"
        )
    sizes = ", ".join(map(str, blocks[:4]))
    raise _Refused(f"{shapes}, which {len(fits)} of the block sizes in config.json fit ({sizes})")


def _has_ambiguous_places(region: Region) -> bool:
    """Whether a place in the record may fail to tell which element it holds."""
    reach = 1
    for step, size in sorted(zip(region.stride, region.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += max(size - 1, 0) * step
    return False


def _identity(piece: Piece) -> Hashable:
    def place(dense: Dense) -> Hashable:
        views = (piece.view for piece in pieces_of(dense))
        return tuple((v.record, v.dtype, v.region, frozenset(v.bits or ())) for v in views)

    assert piece.view.scaling is not None
    return piece.box, place(piece.view), place(piece.view.scaling.scales)

"""Finds quantized codes, and the tensors without which they mean nothing.

No format marks them. Codes are told by their dtype, and their scales by standing beside them.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import Dense

# Not int64 or bool, which hold positions, counters and masks.
_PACKED = (torch.int16, torch.uint16, torch.int32, torch.uint32)

_SCALES = r"[qw]?scale[sr]?|absmax|SCB|codebooks?"
# These belong to codes that also have a scale.
_OTHERS = r"[qw]?zeros?|zero_points?|biases|offset|shift|g_idx|shape|format|quant_map|qmap"
_HAS_SCALE = re.compile(rf"(?:^|[._])(?:{_SCALES})\d?(?:$|[._])")
_HAS_EITHER = re.compile(rf"(?:^|_)(?:{_SCALES}|{_OTHERS})\d?(?:$|_)")
# A name that says of no one tensor that it is its scale, unlike CLIP's `logit_scale`.
_OF_A_MODULE = re.compile(
    r"_?(?:(?:w|weight|input|output|act|activation|(?:in|out)put_activation|pre_quant)_)?"
    rf"(?:global_)?(?:{_SCALES}|{_OTHERS})(?:_?[12]|_inv|_ub|_weight|_input|_act)?"
)
# `weight_packed` goes with `weight_scale`, and `w2_weight` with `w2_input_scale`.
_CODES_SUFFIX = re.compile(r"_(?:packed|blocks|codes|q?data|q|int[48]|fp[48]|q?weight)$")

# A plan or a stream asks many times about one manifest.
_known = WeakKeyDictionary[Manifest, frozenset[Dense]]()


class _Leaf(NamedTuple):
    """What the last part of a name says. A model repeats a few of them."""

    is_scale: bool
    describes_codes: bool
    of_a_module: bool
    subjects: tuple[str, ...]  # of which it may be the scale, the longest first
    stem: str  # how its scales' names begin, if it holds codes

    @staticmethod
    @functools.lru_cache(1024)
    def of(leaf: str) -> "_Leaf":
        heads = dict.fromkeys(leaf.rsplit("_", words)[0] for words in range(1, 5))
        return _Leaf(
            bool(_HAS_SCALE.search(leaf)),
            bool(_HAS_EITHER.search(leaf)),
            bool(_OF_A_MODULE.fullmatch(leaf)),
            tuple(head for head in heads if not _HAS_EITHER.search(head)),
            _CODES_SUFFIX.sub("", leaf),
        )


def scales_by_codes(tensors: Mapping[str, TensorInfo]) -> dict[str, tuple[str, ...]]:
    """For each tensor of codes, its scales, zero points and the like. Codes with none are left out.

    Pass all of a checkpoint's tensors, before any filter.
    """
    codes: set[str] = set()
    by_stem, by_module = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    candidates: list[tuple[str, str, _Leaf]] = []
    for name, info in tensors.items():
        at = name.rfind(".") + 1
        module, leaf = name[:at], _Leaf.of(name[at:])
        if leaf.describes_codes or module.endswith(".quant_state."):
            candidates.append((name, module, leaf))
        elif info.shape and may_be_codes(info.dtype) and info.kind != "quantized":
            codes.add(name)
            by_stem[module + leaf.stem].append(name)
            by_module[module].append(name)

    def owners(module: str, leaf: _Leaf) -> Sequence[str]:
        # bitsandbytes names its state under the codes, which it may store in any dtype.
        parent = module[:-1].removesuffix(".quant_state")
        if parent in tensors and (parent in codes or f"{parent}.absmax" in tensors):
            return (parent,)
        for subject in leaf.subjects:
            if (name := module + subject) in tensors:
                return (name,) * (name in codes)
            if name in by_stem:
                return by_stem[name]
        if not leaf.of_a_module:
            return ()
        if (name := f"{module}weight") in tensors:
            return (name,) * (name in codes)
        return by_module.get(module, ())

    found, scaled = defaultdict[str, list[str]](list), set[str]()
    for name, module, leaf in candidates:
        for owner in owners(module, leaf):
            found[owner].append(name)
            if leaf.is_scale:
                scaled.add(owner)
    return {name: tuple(scales) for name, scales in found.items() if name in scaled}


def never_cast(manifest: Manifest) -> frozenset[Dense]:
    """The codes and scales in a checkpoint. Filters and prefixes change names, but not these."""
    if (parts := _known.get(manifest)) is None:
        tensors = manifest.tensors
        names = {n for codes, scales in scales_by_codes(tensors).items() for n in (codes, *scales)}
        names.update(n for n, info in tensors.items() if may_hide_codes(info))
        if manifest.part_of:  # codes and their scales may be in different files
            names.update(n for n, info in tensors.items() if _may_have_lost_its_pair(info, tensors))
        parts = _known[manifest] = frozenset(p for name in names for p in tensors[name].parts)
    return parts


def may_hide_codes(info: TensorInfo) -> bool:
    """The tensors inside a pickled object, or set as a tensor's attributes, have no names."""
    return (
        len(info.parts) > 1
        and info.kind in ("object", "subclass")
        and any(len(part.shape) > 1 and may_be_codes(part.dtype) for part in info.parts)
    )


def _may_have_lost_its_pair(info: TensorInfo, tensors: Mapping[str, TensorInfo]) -> bool:
    at = info.name.rfind(".") + 1
    leaf, has_weight = _Leaf.of(info.name[at:]), f"{info.name[:at]}weight" in tensors
    is_scale = leaf.is_scale and leaf.of_a_module and info.name[at:] != "scale"
    return may_be_codes(info.dtype) or (is_scale and not has_weight)


def may_be_codes(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype in _PACKED or (dtype.itemsize == 1 and dtype != torch.bool))

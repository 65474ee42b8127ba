"""Quantized codes and their scales are loaded together, or not at all."""

from collections.abc import Collection, Mapping
from functools import cached_property

import torch
from torch.nn.parameter import is_lazy

from shardload._base.text import listed, quoted
from shardload._model.names import canonical
from shardload._planning.dequantization import DTYPES, FP8, is_dequantized
from shardload._planning.quantization import scales_by_codes
from shardload._planning.selection import records_under
from shardload._types.manifest import Manifest, TensorInfo


class Scales:
    """`own` has the model's tensors, by key."""

    def __init__(self, manifest: Manifest, own: Mapping[str, torch.Tensor]) -> None:
        self._saved, self._own = manifest.tensors, own
        self._by_codes = scales_by_codes(manifest.tensors)

    def separation(self, loaded: Mapping[str, TensorInfo], missing: Collection[str]) -> str | None:
        """Why it would be wrong to load just these, by key. It can follow the checkpoint's name."""
        for key, info in loaded.items():
            own = self._own.get(key)
            if own is not None and own.dtype not in DTYPES and is_dequantized(info.node):
                return (
                    f"would be dequantized, but the model's {quoted(canonical(key))} is "
                    f"{own.dtype}. Build it in 16 bits or more, or leave dequantize out."
                )
        taken = self._saved_names(loaded.values()) if self._by_codes else set()
        for codes, scales in self._by_codes.items():
            if codes in taken and (left := [name for name in scales if name not in taken]):
                is_fp8 = self._saved[codes].dtype in FP8
                otherwise = (
                    "pass dequantize=True" if is_fp8 else "use a checkpoint that is not quantized"
                )
                return (
                    f"is quantized: {quoted(codes)} means nothing without {listed(left, 3)}, which "
                    "would not be loaded. Load both into a model that is quantized in the same "
                    f"way, or {otherwise}."
                )
        absent = set(missing)
        for key, scales in scales_by_codes(self._described()).items() if absent else ():
            left = [canonical(name) for name in scales if name in absent]
            if left and key in loaded and not self._has_scales(loaded[key]):
                return (
                    f"has no {listed(left, 3)}, without which the model's quantized "
                    f"{quoted(canonical(key))} means nothing. Load the model before you quantize "
                    "it, or use a checkpoint that is quantized in the same way."
                )
        return None

    def _has_scales(self, info: TensorInfo) -> bool:
        return not self._records_of_codes.isdisjoint(records_under([info]))

    @cached_property
    def _records_of_codes(self) -> frozenset[int]:
        return records_under(self._saved[name] for name in self._by_codes)

    def _saved_names(self, loaded: Collection[TensorInfo]) -> set[str]:
        """Prefixes change names but keep nodes. A fusion makes new nodes over the same records."""
        nodes, saved = {id(info.node) for info in loaded}, self._saved
        original = {id(info.node) for info in saved.values()}
        fused = records_under(info for info in loaded if id(info.node) not in original)
        return {
            name
            for name, info in saved.items()
            if id(info.node) in nodes or (fused and not fused.isdisjoint(records_under([info])))
        }

    def _described(self) -> dict[str, TensorInfo]:
        return {
            key: TensorInfo(key, (key,), None, "dense", tuple(tensor.shape), tensor.dtype, ())
            for key, tensor in self._own.items()
            if not is_lazy(tensor)
        }

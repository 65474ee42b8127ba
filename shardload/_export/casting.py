"""What `export(dtype=...)` casts, what it leaves as saved, and what it has to warn of."""

import re
from collections import Counter
from collections.abc import Iterator

import torch

from shardload._base.text import listed
from shardload._model.hugging_face.precision import UnknownModel, needs_float32
from shardload._planning.dequantization import is_dequantized
from shardload._planning.quantization import never_cast
from shardload._planning.selection import Selected, can_cast
from shardload._read import bare_values

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Casts:
    def __init__(self, selected: Selected, dtype: torch.dtype | None, config: bytes | None) -> None:
        """`selected` holds dense tensors only. `config` is the model's config.json."""
        saved = {n: d for n, t in selected.tensors.items() if (d := bare_values.dense_value(t))}
        self.dtypes = {name: bare_values.bare(name, d).node.dtype for name, d in saved.items()}
        self._dequantized = {name for name, dense in saved.items() if is_dequantized(dense)}
        self.kept: list[str] = []
        self.may_need_float32: list[str] = []
        self.overflowed = Counter[str]()
        self._dtype, self._doubt = dtype, "the model in config.json has no such names"
        if dtype is None:
            return
        quantized = never_cast(selected.manifest)
        floats = [name for name, was in self.dtypes.items() if was != dtype and can_cast(was)]
        needs: dict[str, bool] = {}
        if floats and dtype.itemsize < 4:
            try:
                needs = needs_float32(config, floats, dtype)
            except UnknownModel as error:
                self._doubt = str(error)
        for name in floats:
            if saved[name] in quantized or needs.get(name):
                self.kept.append(name)
                continue
            self.dtypes[name] = dtype
            if name not in needs and dtype.itemsize < 4 <= saved[name].dtype.itemsize:
                self.may_need_float32.append(name)
        # What models keep wide is mostly a vector, so those are named first.
        self.may_need_float32.sort(key=lambda name: len(saved[name].shape) > 1)

    def apply(self, name: str, block: torch.Tensor) -> torch.Tensor:
        """Cast a part of a tensor, and count the values that become infinite."""
        if (dtype := self.dtypes[name]) == block.dtype:
            if (
                name in self._dequantized
                and dtype == torch.float16
                and (found := block.isinf()).any()
            ):
                self.overflowed[name] += int(found.sum())
            return block
        cast = block.to(dtype)
        is_finite = all(bound.isfinite() for bound in cast.aminmax())  # far quicker than counting
        if not is_finite and (count := int((cast.isinf() & block.double().isfinite()).sum())):
            self.overflowed[name] += count
        return cast

    def warnings(self) -> Iterator[str]:
        dtype = bare_values.dtype_name(self._dtype or torch.float16)  # only that overflows unasked
        if self.overflowed:
            yield (
                f"{self.overflowed.total()} values of {listed(self.overflowed)} are too large for "
                f"{dtype}, and were written as infinities. Export with another dtype, or with none."
            )
        if self.may_need_float32:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in self.may_need_float32)
            yield (
                f"{listed(kinds, 16)} were rounded to {dtype} without knowing if the model needs "
                f"them in float32, as a router needs its bias: {self._doubt}. If it does, export "
                "without a dtype."
            )

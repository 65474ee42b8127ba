"""Refuses a checkpoint that does not fit the model, with advice that is true and safe."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.parameter import is_lazy

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, printable, quoted
from shardload._model import placing
from shardload._model.matching import Copy
from shardload._model.names import ModelNames, canonical
from shardload._types.manifest import Record, TensorInfo
from shardload._types.tree import pieces_of

_USE_PREFIXES = "If it is this model's checkpoint, use key=, strip_prefix= or add_prefix=."
_USE_PEFT = (
    "It is a PEFT adapter: load the base model's checkpoint first, wrap the model, and then pass "
    "peft.get_peft_model_state_dict(model) in place of the model."
)


@dataclass(frozen=True)
class Verdict:
    uri: str
    names: ModelNames
    saved: Sequence[str]
    state: str = "The model is unchanged."

    def after_writing(self) -> "Verdict":
        state = "Only its own load_state_dict could tell, so the model may be partly overwritten."
        return replace(self, state=state)

    def nothing_matched(self, saved: Sequence[str]) -> MismatchError:
        if list(saved) == [""]:
            return MismatchError(
                f"{self.uri} holds one object, such as a tensor or a pickled module, not a state "
                "dict. Open it with shardload.load."
            )
        own = self.names.known
        hint = f"The model has {quoted(own[0])}" if own else "The model has no tensors"
        closest = listed(nearest(own[0] if own else "", saved)) or "none"
        return MismatchError(
            f"{self.uri}: no saved name matches the model. {hint}; the nearest saved names are "
            f"{closest}. {self.state} {_USE_PEFT if self._is_adapter() else _USE_PREFIXES}"
        )

    def require_no_errors(self, errors: Sequence[str], keys: Collection[str]) -> None:
        """`keys` names the tensors that the errors are about, if that is known."""
        if not errors:
            return
        shown = " ".join(printable(" ".join(error.split())[:400]) for error in errors[:4])
        more = f" ({len(errors) - 4} more.)" if len(errors) > 4 else ""
        advice = "Build it as it was saved."
        if keys and (share := self._share(keys)) < 0.5:
            advice += f" Or pass exclude= and strict=False, {self._leaving(keys, share)}."
        raise MismatchError(
            f"{self.uri} does not fit the model: {shown}{more} {self.state} {advice}"
        )

    def require_same_names(self, missing: Sequence[str], unexpected: Sequence[str]) -> None:
        problems, advice = [], "Pass strict=False to load the rest."
        if missing:
            closest = listed(nearest(missing[0], unexpected or self.saved))
            problems.append(f"it lacks {listed(missing)} (the nearest saved names are {closest})")
            if (share := self._share(missing)) < 0.5:
                advice = f"Pass strict=False to load the rest, {self._leaving(missing, share)}."
            else:
                advice = f"That is {share:.0%} of its values. "
                advice += _USE_PEFT if self._is_adapter() else _USE_PREFIXES
        if unexpected:
            problems.append(f"the model has no place for {listed(unexpected)}")
        if problems:
            raise MismatchError(
                f"{self.uri} does not fit the model: {'; '.join(problems)}. {self.state} {advice}"
            )

    def require_all_real(self, tensors: Mapping[str, torch.Tensor], written: set[Hashable]) -> None:
        left = {id(t): canonical(name) for name, t in reversed(list(tensors.items())) if t.is_meta}
        if names := [name for own, name in reversed(left.items()) if own not in written]:
            raise MismatchError(
                f"{self.uri} has no values for {listed(names)}, which would stay uninitialised on "
                f"'meta'. {self.state} Build those, or the modules that hold them, on a real "
                "device before loading; to_empty() would leave garbage in them."
            )

    def require_values(self, copies: Iterable[Copy], records: Sequence[Record]) -> None:
        """A tied tensor is named twice. If the saved values provably differ, one would be lost."""
        last: dict[Hashable, Copy] = {}
        for copy in copies:
            name, own = quoted(canonical(copy.key)), placing.identity(copy.destination)
            if copy.source.kind == "meta":
                raise MismatchError(
                    f"{self.uri}: {name} was saved from 'meta', so it has no values. {self.state} "
                    "Use a checkpoint that was saved with the weights on a real device."
                )
            if (other := last.get(own)) and _differ(other.source, copy.source, records):
                raise MismatchError(
                    f"{self.uri} has different values for {quoted(canonical(other.key))} and "
                    f"{name}, which the model ties. {self.state} Untie them, or leave one out "
                    "with exclude=."
                )
            last[own] = copy

    def _is_adapter(self) -> bool:
        return bool(self.saved) and all(n.startswith("base_model.model.") for n in self.saved) and (
            any(".lora_" in name or ".ia3_" in name for name in self.saved)
        )  # fmt: skip

    def _share(self, names: Iterable[str]) -> float:
        """How much of the model's values these tensors hold."""

        def count(tensors: Iterable[object]) -> int:
            distinct = {id(t): t for t in tensors if isinstance(t, torch.Tensor)}
            return sum(1 if is_lazy(t) else t.numel() for t in distinct.values())

        return count(map(self._own, names)) / max(1, count(self.names.tensors.values()))

    def _own(self, name: str) -> object:
        return self.names.tensors.get(name, self.names.find(name))

    def _leaving(self, names: Iterable[str], share: float) -> str:
        if any(getattr(self._own(name), "is_meta", False) for name in names):
            return "once you have given those values on a real device"
        return f"which leaves those, {share:.1%} of its values, as they are now"


def _differ(left: TensorInfo, right: TensorInfo, records: Sequence[Record]) -> bool:
    if left.kind != "dense" or right.kind != "dense":
        return False
    ours, theirs = ([piece.view for piece in pieces_of(info.parts[0])] for info in (left, right))
    return any(
        (a.dtype, a.region, a.bits) == (b.dtype, b.region, b.bits)
        and a.offset == 0
        and a.region.is_contiguous
        and {records[a.record].nbytes, records[b.record].nbytes}
        == {a.region.reach * a.dtype.itemsize}
        and records[a.record].crc != records[b.record].crc
        for a, b in zip(ours, theirs, strict=False)
    )

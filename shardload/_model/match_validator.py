"""Refuses a checkpoint that does not fit the model, with advice that is true and safe."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, printable, quoted
from shardload._model.matching import Assignment
from shardload._model.names import ModelNames, canonical
from shardload._planning.selection import Selected

# An adapter's file lacks the adapter's name, which the model's own state dict has before "weight".
_ADAPTER_NAME = re.compile(r"\.(lora_[AB]\.weight|lora_embedding_[AB]|ia3_l)$")
_USE_PREFIXES = "If it is this model's checkpoint, use key=, strip_prefix= or add_prefix=."
_USE_PEFT = (
    "It is a PEFT adapter: wrap the model with peft.get_peft_model, of PEFT 0.22 or later, and "
    "load the adapter into what that returns."
)


@dataclass(frozen=True)
class MatchValidator:
    uri: str
    names: ModelNames
    saved: Sequence[str]  # the model's entries
    selected: Selected

    def nothing_matched(self) -> MismatchError:
        saved = list(self.selected.tensors)
        if saved == [""]:
            return MismatchError(
                f"{self.uri} holds one object, such as a tensor or a pickled module, not a state "
                "dict. Open it with shardload.load."
            )
        own = self.names.known
        hint = f"The model has {quoted(own[0])}" if own else "The model has no tensors"
        closest = listed(nearest(own[0] if own else "", saved)) or "none"
        return MismatchError(
            f"{self.uri}: no saved name matches the model. {hint}; the nearest saved names are "
            f"{closest}. {_USE_PEFT if self._is_adapter() else _USE_PREFIXES}"
        )

    def require_no_errors(self, errors: Sequence[str], keys: Collection[str]) -> None:
        """`keys` names the tensors that the errors are about, if it is safe to leave them out."""
        if not errors:
            return
        shown = " ".join(printable(" ".join(error.split())[:400]) for error in errors[:4])
        more = f" ({len(errors) - 4} more.)" if len(errors) > 4 else ""
        advice = "Build it as it was saved."
        if keys and (share := self._share(keys)) < 0.5:
            advice += f" Or pass exclude= and strict=False, {self._leaving(keys, share)}."
        raise MismatchError(f"{self.uri} does not fit the model: {shown}{more} {advice}")

    def require_same_names(self, missing: Sequence[str], unexpected: Sequence[str]) -> None:
        problems, advice = [], "Pass strict=False to load the rest."
        if missing:
            closest = listed(nearest(missing[0], unexpected or self.saved))
            problems.append(f"it lacks {listed(missing)} (the nearest saved names are {closest})")
            if (share := self._share(missing)) < 0.5 or self._is_filtered_out(missing[0]):
                advice = f"Pass strict=False to load the rest, {self._leaving(missing, share)}."
            elif self._is_adapter():
                advice = _USE_PEFT
            else:
                advice = f"That is {share:.0%} of its values. "
                advice += _USE_PREFIXES if unexpected else "Use a checkpoint of the whole model."
        if unexpected:
            problems.append(f"the model has no place for {listed(unexpected)}")
        if problems:
            raise MismatchError(
                f"{self.uri} does not fit the model: {'; '.join(problems)}. {advice}"
            )

    def require_all_real(
        self, tensors: Mapping[str, torch.Tensor], written: set[Hashable], needs_base: bool
    ) -> None:
        left = {id(t): canonical(name) for name, t in reversed(list(tensors.items())) if t.is_meta}
        if names := [name for own, name in reversed(left.items()) if own not in written]:
            first = "Load the base model's checkpoint before an adapter's. " * needs_base
            raise MismatchError(
                f"{self.uri} has no values for {listed(names)}, which would stay uninitialised on "
                f"'meta'. {first}Build those, or the modules that hold them, on a real "
                "device before loading; to_empty() would leave garbage in them."
            )

    def require_values(self, copies: Iterable[Assignment]) -> None:
        for copy in copies:
            if copy.source.kind == "meta":
                raise MismatchError(
                    f"{self.uri}: {quoted(canonical(copy.key))} was saved from 'meta', so it has "
                    "no values. Use a checkpoint that was saved with the weights on a real device."
                )

    def _is_filtered_out(self, name: str) -> bool:
        kept = {id(info.node) for info in self.selected.tensors.values()}
        dropped = (n for n, t in self.selected.manifest.tensors.items() if id(t.node) not in kept)
        return any(f".{canonical(saved)}".endswith(f".{name}") for saved in dropped)

    def _is_adapter(self) -> bool:
        is_wrapped = all(name.startswith("base_model.model.") for name in self.saved)
        return is_wrapped and any(map(_ADAPTER_NAME.search, self.saved))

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

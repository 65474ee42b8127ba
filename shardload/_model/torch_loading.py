"""Runs a model's own `load_state_dict` on real tensors, even if it is sharded or on `meta`."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardload._model import placing
from shardload._model.custom_code import overrides_load_state_dict
from shardload._model.layout import Layouts, is_dtensor, local_of

_FAILURE = "Error(s) in loading state_dict for "
_ABOUT_NAMES = ("Missing key(s) in state_dict", "Unexpected key(s) in state_dict")


@dataclass
class Outcome:
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def load_state_dict(
    model: torch.nn.Module,
    state: dict[str, Any],
    layouts: Layouts,
    *,
    strict: bool,
    spare: set[int],
    excuse: Callable[[list[str], list[str], set[Hashable]], None],
) -> Outcome:
    """`spare` has the ids of values that nothing else holds, which the model may keep.

    `excuse` takes names off the missing and the unexpected, given the identities of the tensors
    that were written.
    """
    outcome, copying = Outcome(), _Copying(layouts, spare)

    def note(_: object, keys: Any) -> None:
        excuse(keys.missing_keys, keys.unexpected_keys, copying.written)
        outcome.missing, outcome.unexpected = list(keys.missing_keys), list(keys.unexpected_keys)

    try:
        with _quiet_about_meta(), copying:
            if not overrides_load_state_dict(model):
                note(model, model.load_state_dict(state, strict=False))
                return outcome
            # An override may act on `strict`, have no such argument, or return nothing.
            with model.register_load_state_dict_post_hook(note):
                keys = model.load_state_dict(state, **({} if strict else {"strict": False}))
    except RuntimeError as error:
        if not str(error).startswith(_FAILURE):
            raise
        outcome.errors = str(error).split("\n\t")[1:]
        if outcome.missing or outcome.unexpected:
            outcome.errors = [line for line in outcome.errors if not line.startswith(_ABOUT_NAMES)]
        return outcome
    if hasattr(keys, "missing_keys") and hasattr(keys, "unexpected_keys"):
        note(model, keys)
    return outcome


class _Copying(TorchFunctionMode):
    """Torch's `copy_` ignores a destination on `meta`, and refuses to shard a whole tensor."""

    def __init__(self, layouts: Layouts, spare: set[int]) -> None:
        super().__init__()
        self._layouts, self._spare = layouts, spare
        self.written: set[Hashable] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # `module_load` stands in for `copy_` when torch is set to swap parameters.
        swaps = func is torch.Tensor.module_load and not kwargs.get("assign")
        if not (swaps or func is torch.Tensor.copy_) or not torch.is_tensor([*args, None][1]):
            return func(*args, **kwargs)
        destination, source = args[:2]
        if source is destination:  # it was read in place
            pass
        elif source.is_meta or not (destination.is_meta or is_dtensor(destination)):
            with placing.writing_to(destination):
                result = func(*args, **kwargs)
            self.written.add(placing.identity(destination))
            return result
        else:
            self._place(destination, source)
        self.written.add(placing.identity(destination))
        return destination.detach() if swaps else destination

    def _place(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        layout = self._layouts.of("a tensor", destination)
        if id(source) in self._spare and placing.can_adopt(destination):
            self._spare.remove(id(source))
            local = local_of(source)
            if local.shape == layout.local_shape and is_dtensor(source) == is_dtensor(destination):
                placing.adopt(destination, local.to(layout.device, destination.dtype), layout)
                return
        placing.copy_into(destination, source, layout)


@contextmanager
def _quiet_about_meta() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        yield

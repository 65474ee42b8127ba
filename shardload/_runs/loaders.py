"""What decides a data loader's order, and is not in its own state dict."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader

GENERATOR, _EPOCHS = "shardload.generator", "shardload.epochs"


def missing_state(loader: DataLoader[Any]) -> dict[str, Any]:
    """Entries to add to its state dict."""
    state: dict[str, Any] = {}
    if epochs := {name: int(part.epoch) for name, part in _parts_with_epochs(loader).items()}:
        state[_EPOCHS] = epochs
    if loader.generator is not None:  # the sampler's copy lacks the draw of the workers' seed
        state[GENERATOR] = loader.generator.get_state()
    return state


@contextmanager
def restoring(loader: DataLoader[Any], state: Any) -> Iterator[None]:
    """Takes those entries out of `state`. The loader begins in the block."""
    entries = state if type(state) is dict else {}
    epochs, generator = entries.pop(_EPOCHS, {}), entries.pop(GENERATOR, None)
    for name, part in _parts_with_epochs(loader).items():
        if name in epochs:  # the caller's own `set_epoch` would come too late
            part.set_epoch(epochs[name])
    yield
    if generator is not None and loader.generator is not None:
        loader.generator.set_state(generator.clone())  # torch ignores a view's offset


def _parts_with_epochs(loader: DataLoader[Any]) -> dict[str, Any]:
    parts: dict[str, Any] = {
        "dataset": loader.dataset,
        "sampler": getattr(loader.batch_sampler, "sampler", loader.sampler),
        "batch_sampler": loader.batch_sampler,
    }
    return {
        name: part
        for name, part in parts.items()
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), Integral)
    }

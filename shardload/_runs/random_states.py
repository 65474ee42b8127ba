"""A process's global random generators, as values that load with `weights_only`."""

import random
from collections.abc import Callable
from typing import Any

import numpy
import torch


def capture(device: torch.device | None) -> dict[str, Any]:
    """`device` is the model's accelerator, if it has one."""
    version, words, gauss = random.getstate()
    states = {
        "torch": torch.get_rng_state(),
        "numpy": _converted(numpy.random.get_state(legacy=False), numpy.ndarray, torch.from_numpy),
        "python": (version, torch.tensor(words, dtype=torch.int64, device="cpu"), gauss),
    }
    if torch.cuda.is_initialized():
        each = torch.stack(torch.cuda.get_rng_state_all())
        states["cuda"] = {"device": _own_gpu(device), "states": each}
    return states


def restore(states: dict[str, Any], device: torch.device | None) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    numpy.random.set_state(_converted(states["numpy"], torch.Tensor, torch.Tensor.numpy))
    torch.set_rng_state(states["torch"].clone())  # torch ignores a view's offset
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.init()  # or a seed that is waiting for it would come after these
        saved, own = states["cuda"]["states"], _own_gpu(device)
        for index, state in enumerate(saved[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state.clone(), index)
        # The rank may have been given another of its node's GPUs.
        torch.cuda.set_rng_state(saved[states["cuda"]["device"]].clone(), own)


def _own_gpu(device: torch.device | None) -> int:
    is_named = device is not None and device.type == "cuda"
    return device.index if device and is_named else torch.cuda.current_device()


def _converted(state: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        return {key: _converted(value, kind, convert) for key, value in state.items()}
    return convert(state) if isinstance(state, kind) else state

"""The steps in a run's folder, oldest first."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardload._runs import step_names
from shardload._storage.source import Source


@dataclass(frozen=True)
class Step:
    number: int
    name: str  # its path within the run's folder
    is_folder: bool


def names_in(source: Source) -> list[str]:
    """Those of subfolders end in "/". Empty if the run's folder does not exist."""
    try:
        return source.names_in(source.location.path) or []
    except FileNotFoundError:
        return []


def own_steps(names: Iterable[str]) -> list[Step]:
    """Those that are named as a `CheckpointManager` names them."""
    numbers = {name: step_names.own_number(name) for name in names}
    steps = [
        Step(n, name.rstrip("/"), name[-1] == "/") for name, n in numbers.items() if n is not None
    ]
    return sorted(steps, key=lambda step: (step.number, step.name))

"""This rank's part of a step, as an object for the writer. It refers to the live tensors."""

from typing import Any

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._model.layout import is_dtensor
from shardload._runs import random_states
from shardload._runs.loadable import require_loadable
from shardload._runs.model_state import ModelState
from shardload._runs.step_file import MODEL, OPTIMIZERS, RANDOM, RANKS, STATE
from shardload._runs.training_state import TrainingState, state_of
from shardload._write import tree


def capture(uri: str, held: TrainingState, channel: Channel) -> dict[str, Any]:
    """Every rank calls it."""
    model = ModelState(uri, held.model)
    optimizers = [model.state_of(optimizer) for optimizer in held.optimizers]
    state = {name: state_of(each) for name, each in held.state.items()}
    own_state = {name: state_of(each) for name, each in held.rank_state.items()}
    # Last, since a loader that has not begun does so in `state_dict`, and draws its seed.
    randoms = random_states.capture(held.device)
    _require_unsharded(uri, own_state)
    own = {STATE: own_state, RANDOM: randoms, MODEL: _own_entries(uri, held, model, channel)}
    step = {MODEL: model.entries, OPTIMIZERS: optimizers, STATE: state, RANKS: {channel.rank: own}}
    require_loadable(uri, step)
    return step


def _require_unsharded(uri: str, own_state: dict[str, Any]) -> None:
    for path, value, _ in tree.walk(own_state):
        if is_dtensor(value):
            raise MismatchError(
                f"{uri}: {quoted(tree.name_of(path))} in rank_state is a DTensor, which belongs "
                "to all ranks. Pass its object in state=."
            )


def _own_entries(uri: str, held: TrainingState, model: ModelState, channel: Channel) -> Any:
    """Takes out of the model what this rank has for itself, as a BatchNorm's statistics."""
    if channel.size == 1:
        return {}
    names, groups = set(model.entries), [model.names_in(each) for each in held.optimizers]
    own = model.fingerprints()
    first_names, first_groups, rank_0s = channel.broadcast((names, groups, own))
    if unlike := sorted(names ^ first_names):
        raise MismatchError(
            f"{uri}: only one of the ranks 0 and {channel.rank} has {quoted(unlike[0])} in its "
            "model. Give each pipeline stage a manager of its own, with its group= and a folder."
        )
    if groups != first_groups:
        raise MismatchError(
            f"{uri}: the optimizers of the ranks 0 and {channel.rank} have different parameters. "
            "Pass an optimizer that each rank has for itself in rank_state=."
        )
    return model.split_off(own, rank_0s) if channel.rank else {}

"""`shardload plan`: a plan as data, and as bars."""

from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from shardload._api.options import options_for_values
from shardload._base.config import Config
from shardload._base.errors import LimitError
from shardload._base.pausing import gc_paused
from shardload._base.text import format_size
from shardload._distributed.channel import Channel
from shardload._planning.plan import make_plan, smallest_world
from shardload._planning.selection import Selected
from shardload._read.checkpoint import run

_MOST_RANKS = 4096


@gc_paused()  # across the search for a world, not only within each plan
def selected_of(uri: str, **keywords: Any) -> Selected:
    options = options_for_values(uri, **keywords)
    return run(options, Channel(), lambda checkpoint: checkpoint.selected, head_start=None)


def describe(
    selected: Selected, split: Any, world: int | None, memory: int | None, config: Config
) -> dict[str, Any]:
    smallest = None if memory is None else smallest_world(selected, split, memory, _MOST_RANKS)
    if memory is not None and smallest is None:
        advice = "Try --dtype" if split == "rows" else "Try --split rows, which cuts tensors"
        raise LimitError(
            f"{selected.manifest.uri}: with --split {split}, no world of up to {_MOST_RANKS} ranks "
            f"fits {format_size(memory)} a device. {advice}, or leave some out with --exclude."
        )
    plan = make_plan(selected, split, world or smallest or 1, config)
    return {
        "uri": selected.manifest.uri,
        "split": split,
        "world_size": plan.world_size,
        "bytes_per_rank": plan.bytes_per_rank,
        "requests_per_rank": plan.requests_per_rank,
        "memory_per_rank": plan.memory_per_rank,
        "tensors_per_rank": list(map(len, plan.names_per_rank)),
        "device_memory": memory,
        "smallest_world": smallest,
    }


def show(described: dict[str, Any]) -> None:
    loads = described["bytes_per_rank"]
    table = Table(box=None, pad_edge=False)
    for heading in ("rank", "tensors", "holds", "reads", "requests", ""):
        table.add_column(heading, justify="right")
    for rank, nbytes in enumerate(loads):
        table.add_row(
            str(rank),
            str(described["tensors_per_rank"][rank]),
            format_size(described["memory_per_rank"][rank]),
            format_size(nbytes),
            str(described["requests_per_rank"][rank]),
            Bar(max(*loads, 1), 0, nbytes, width=30, color="cyan"),
        )
    print(f"{described['uri']} on {len(loads)} ranks, split by {described['split']}")
    Console(highlight=False).print(table)
    if described["smallest_world"]:
        memory = format_size(described["device_memory"])
        print(f"The smallest world that fits {memory} a device is {described['smallest_world']}.")

"""Ray Train's list of the checkpoints that all workers have uploaded and reported."""

from dataclasses import replace

from shardload._base.errors import UnsupportedFormatError
from shardload._formats import json_text
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._runs import descriptions, step_names
from shardload._runs.step import Step
from shardload._storage.source import Source

SNAPSHOT = "checkpoint_manager_snapshot.json"
# There from the run's start, while the list comes with the first report.
MARKER = ".validate_storage_marker"


def reported(source: Source, folder: str) -> list[str]:
    """The folders' names, in the order of their reports."""

    def read(builder: ManifestBuilder) -> list[str]:
        cached = builder.peek(builder.inside(folder, SNAPSHOT))
        builder.allow_bytes(cached.name, "it", cached.size, "max_pickle_bytes")
        state = json_text.parse_object(cached.name, "it", cached.read(0, cached.size))
        try:
            # They are sorted by their score, if the run has one. Older versions give no indices.
            names = [each["checkpoint_dir_name"] + "/" for each in state["checkpoint_results"]]
            indices = state.get("checkpoint_report_indices", range(len(names)))
            names = [name for _, name in sorted(zip(indices, names, strict=True))]
            if newest := state["latest_checkpoint_result"]:
                names.append(newest["checkpoint_dir_name"] + "/")
        except (KeyError, TypeError, ValueError):
            names = ["/"]
        if any({"", ".", ".."} & set(name[:-1].split("/")) for name in names):
            raise UnsupportedFormatError(
                f"{cached.name} is not a list of folders beside it, in a form of Ray Train's that "
                "shardload knows. Use ray.train.Result.from_path."
            )
        return list(reversed(dict.fromkeys(reversed(names))))

    return descriptions.read(source, read)


def in_order(reported: list[str], names: list[str]) -> list[Step]:
    """The reported steps, and each other step among `names` where its name puts it."""
    parsed = {name: found for name in (*reported, *names) if (found := step_names.parse(name))}
    # A place between two reports, and then the name's own order.
    places = {name: (2 * at, (0, "", 0)) for at, name in enumerate(reported)}
    for name in parsed.keys() - places.keys():
        own = parsed[name]
        later = (
            at
            for at, other in enumerate(map(parsed.get, reported))
            if other and other.family == own.family and other.order > own.order
        )
        places[name] = 2 * next(later, len(reported)) - 1, own.order
    steps = []
    for name in sorted(places, key=lambda name: (places[name], name)):
        step = Step.of(name, parsed[name].number if name in parsed else None)
        if places[name][0] % 2 == 0:
            step = replace(step, is_recorded=True)
        elif not step_names.is_own(name):  # ours are one file, which appears whole or not at all
            step = replace(
                step, fault="Ray Train has no report of it, so its upload may not have ended"
            )
        steps.append(step)
    return steps

"""Whether a step's save ended, and left whole files. Reads no tensor data."""

import contextlib
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import replace

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed, quoted
from shardload._formats import json_text, single_file
from shardload._formats.discovery import contents, trainer_state, whole_folder
from shardload._formats.discovery import folder as discovery
from shardload._formats.listing import LATEST, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import membership
from shardload._runs import descriptions, end_marks
from shardload._runs.end_marks import PICKLE, TRAINER_STATE, TRAINING_ARGS
from shardload._runs.step import Step
from shardload._storage.source import Source
from shardload._types.tree import mapping_of, nodes_in

_NO_WEIGHTS = re.compile(r"(?s)\..*|.*\.(json|jinja|txt|md|py|yaml|tmp)")
_MERGED = re.compile(r"(^|/)(pytorch_)?model[^/]*\.(bin|safetensors)$")
_RANDOM_STATE = re.compile(r"rng_state_[0-9]+\.pth")


def why_incomplete(source: Source, step: Step) -> str | None:
    """None if it is complete. Whatever is not the step's own fault is raised."""
    if step.fault:
        return step.fault
    path = source.store.join(source.location.path, step.name)
    try:
        if step.is_folder:
            return _fault_of_folder(source, step, path)
        descriptions.read(source, lambda builder: contents.of_file(builder, builder.open(path)))
    except descriptions.FAULTS as error:
        return str(error)
    return None


def _fault_of_folder(source: Source, step: Step, path: str) -> str | None:
    """Goes by the names first, since those cost no further request."""
    # Not the empty objects that mark folders in a bucket.
    if not (paths := [each for each in source.files_under(path) if posixpath.basename(each)]):
        return "it holds no files"
    folders = _folders(source, path, paths)
    if fault := end_marks.fault_of(step.name, folders):
        return fault
    is_trainers = TRAINING_ARGS in folders[""].files
    is_known_whole = step.is_recorded or (is_trainers and len(folders) == 1)
    if not is_known_whole and (fault := _lacks(source, step, paths)):
        return fault
    if not step.is_recorded and not any(map(discovery.has_checkpoint, folders.values())):
        names = map(posixpath.basename, paths)
        others = [n for n in names if not (_NO_WEIGHTS.fullmatch(n) or trainer_state.is_named(n))]
        if others and not is_trainers:
            raise UnsupportedFormatError(
                f"{folders[''].name} holds {listed(others)}, but no checkpoint that shardload "
                "reads, so it cannot tell whether the step is complete. Use its trainer's own call."
            )
        return "it holds no weights"
    has_tensors = descriptions.read(source, lambda builder: _read_folders(builder, folders))
    return None if has_tensors or step.is_recorded else "it holds no tensors"


def _folders(source: Source, top: str, paths: list[str]) -> dict[str, Listing]:
    """By their paths within `top`, leaving out hidden ones."""
    names: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        *parents, name = path.split("/")
        for at, part in enumerate((*(f"{parent}/" for parent in parents), name)):
            names["/".join(parents[:at])].add(part)
            if part.startswith((".", "/")):
                break
    whole = {below: source.store.join(top, below) if below else top for below in sorted(names)}
    return {b: Listing.of_names(p, source.store.name(p), names[b]) for b, p in whole.items()}


def _lacks(source: Source, step: Step, paths: list[str]) -> str | None:
    """Where no file marks the end of a save, the steps before show what else was to come."""

    def kinds_of(name: str) -> Counter[str]:
        with contextlib.suppress(FileNotFoundError):
            path = source.store.join(source.location.path, name)
            return end_marks.saved_kinds(source.files_under(path))
        return Counter()

    own, earlier = end_marks.saved_kinds(paths), step.earlier
    before = kinds_of(earlier[0]) if earlier else own
    if before < own and len(earlier) > 1:  # that one may be unfinished too
        before, earlier = kinds_of(earlier[1]), earlier[1:]
    # New names show a new way of saving. But under ZeRO-3, Trainer writes a file and removes it.
    if not own < before and before[TRAINER_STATE] <= own[TRAINER_STATE]:
        return None
    ranks = end_marks.ranks_of(paths)  # the run may have gone on with fewer
    lacked = Counter({k: n for k, n in (before - own).items() if not ranks or own[k] != ranks})
    if ranks and own[TRAINER_STATE]:  # Trainer resumes from the shards, which users merge later
        lacked = Counter({k: n for k, n in lacked.items() if not _MERGED.search(k)})
    if lacked and len(earlier) > 1 and not any(map(end_marks.is_needed_to_resume, lacked)):
        lacked &= kinds_of(earlier[1]) - own
    if not lacked:
        return None
    return f"it lacks files that {quoted(earlier[0])} has: {listed(sorted(lacked), 4)}"


def _read_folders(builder: ManifestBuilder, folders: dict[str, Listing]) -> bool:
    """Raises if a file or a set of files is not whole. Returns whether any holds a tensor."""
    if TRAINER_STATE in folders[""].files:
        _read_trainers_state(builder, folders[""])
    for below, found in folders.items():
        if discovery.has_latest(builder, found):
            named = discovery.name_in(builder.peek(builder.inside(found.path, LATEST)))
            if posixpath.join(below, named) not in folders:
                raise membership.missing(found.name, [named])
        # Trainer does not read its arguments back.
        found = replace(found, files=[name for name in found.files if name != TRAINING_ARGS])
        names = discovery.checkpoint_files(found)
        pickles = [name for name in found.files if name.endswith(PICKLE)]
        files = builder.peek_all([builder.inside(found.path, name) for name in names + pickles])
        single_file.prefetch(builder, files)
        # Those that a `latest` above them has led to are read already.
        is_read = names and all(cached.index >= 0 for cached in files[: len(names)])
        if not is_read and (names or any(discovery.claims(builder, found))):
            whole_folder.read(builder, found)
        for cached in files[len(names) :]:
            if single_file.matches(head := cached.head()) or not head:
                contents.of_file(builder, cached)
    return bool(builder.records)


def _read_trainers_state(builder: ManifestBuilder, found: Listing) -> None:
    cached = builder.peek(builder.inside(found.path, TRAINER_STATE))
    builder.allow_bytes(cached.name, "it", cached.size, "max_pickle_bytes")
    json_text.parse_object(cached.name, "it", cached.read(0, cached.size))
    # Rank 0 writes that file without waiting for the other ranks' random states.
    if TRAINING_ARGS in found.files and any(map(_RANDOM_STATE.fullmatch, found.files)):
        arguments = contents.of_file(
            builder, builder.open(builder.inside(found.path, TRAINING_ARGS))
        )
        values = {
            key: items[key]
            for items in filter(None, map(mapping_of, nodes_in(arguments.root)))
            for key in ("num_processes", "save_on_each_node")
            if type(items.get(key)) in (int, bool)
        }
        if not values.get("save_on_each_node"):
            world = values.get("num_processes", 1)
            membership.require_ranks(builder, found, world, "rng_state_{}.pth".format)

"""What the names of a step's files show of how far its save came."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

from shardload._base.text import listed, quoted
from shardload._formats.dcp import folder as dcp
from shardload._formats.discovery import folder as discovery
from shardload._formats.discovery import part_of, trainer_state
from shardload._formats.listing import LATEST, METADATA, SUFFIXES, Listing
from shardload._formats.zero import folder as zero
from shardload._runs import lightning, step_names

TRAINING_ARGS, TRAINER_STATE = "training_args.bin", "trainer_state.json"
PICKLE = ".pkl"  # Accelerate's name for some of its torch files
_ACCELERATE_STATE = "random_states_0.pkl"
_NUMBER = re.compile(r"[0-9]+")
_HIDDEN = re.compile(r"(^|/)\.(?!metadata$)")


def fault_of(name: str, folders: dict[str, Listing]) -> str | None:
    """`folders` are those of the step `name`, by their paths within it."""
    files = folders[""].files
    if step_names.DAMAGED in files:
        return f"it is marked with a file {quoted(step_names.DAMAGED)}"
    for path, found in folders.items():
        has_metadata = METADATA in found.files or any(map(dcp.RANK_METADATA.fullmatch, found.files))
        if discovery.has_dcp_data(found) and not has_metadata:
            return _lacks(posixpath.join(path, METADATA), "Distributed Checkpoint")
        if shards := discovery.lone_shards(found):
            return f"it has shards ({listed(shards, 2)}) but no index, which is written after them"
    if TRAINING_ARGS in files or TRAINER_STATE in files:
        return _fault_of_trainers(folders[""])
    if "optimizer.bin" in files and _ACCELERATE_STATE not in files:
        return _lacks(_ACCELERATE_STATE, "Accelerate")
    if name.endswith(".ckpt") and METADATA in files and lightning.META not in files:
        return _lacks(lightning.META, "Lightning")
    return None


def _fault_of_trainers(step: Listing) -> str | None:
    if TRAINER_STATE not in step.files:
        return _lacks(TRAINER_STATE, "Trainer")
    # It saves all three or none, but a copy to a bucket brings them in any order.
    names = " ".join((*step.files, *step.folders))
    absent = [part for part in ("optimizer", "scheduler", "rng_state") if part not in names]
    if LATEST in step.files:  # DeepSpeed's folder has the first two
        return "it lacks Trainer's 'rng_state'" if "rng_state" in absent else None
    return f"it lacks Trainer's {listed(absent)}" if 0 < len(absent) < 3 else None


def _lacks(name: str, writer: str) -> str:
    return f"it lacks {quoted(name)}, with which {writer} ends a save"


def saved_kinds(paths: Iterable[str]) -> Counter[str]:
    """How many files of saved state there are under each name, with * for its numbers."""
    kinds: Counter[str] = Counter()
    for path in (each for each in paths if not _HIDDEN.search(each)):
        name = posixpath.basename(path)
        if name.endswith((*SUFFIXES, PICKLE)) or name in (METADATA, LATEST, TRAINER_STATE):
            kind = _NUMBER.sub("*", path)
            # The files of a set say themselves how many they are, which may change in a run.
            kinds[kind] = 1 if part_of.describe(name) else kinds[kind] + 1
    return kinds


def ranks_of(paths: Iterable[str]) -> int:
    """How many ranks wrote shards, as far as their names say."""
    names = list(map(posixpath.basename, paths))
    ranks = {int(match[1]) for match in map(dcp.DATA_FILE.fullmatch, names) if match}
    return len(ranks | {int(match[2]) for match in map(zero.RANK_FILE.fullmatch, names) if match})


def is_needed_to_resume(kind: str) -> bool:
    """Unlike weights, which are often converted later and put beside the first."""
    parts = kind.split("/")
    return parts[-1] in (LATEST, TRAINER_STATE) or any(map(trainer_state.is_named, parts))

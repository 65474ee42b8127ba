"""Finds a ZeRO step's files, and refuses the layouts that are more than data parallel."""

import re
from typing import Any

from shardload._base.text import quoted
from shardload._formats.listing import Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import parsing
from shardload._formats.ranks import membership
from shardload._formats.ranks.membership import Saved
from shardload._formats.torch import torch_pickle
from shardload._formats.zero import states, weights
from shardload._formats.zero.states import ModelStates, OptimizerStates
from shardload._types.tree import mapping_of

RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_([0-9]{1,7})_mp_rank_\d+_(optim|model)_states\.pt")
MODEL_FILE = re.compile(r"mp_rank_\d+_model_states\.pt")
LAYER_FILE = re.compile(r"(layer|expert|expp_rank)_\d+[-_].*_states\.pt")
_DEFAULT_TAG = re.compile(r"global_step([0-9]{1,18})")
_REFUSED_NAMES = (
    (re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_\d+_.*"), "expert parallelism"),
    (re.compile(r"layer_\d+-model.*_states\.pt"), "pipeline parallelism"),
    (re.compile(r".*mp_rank_0*[1-9]\d*_\w+_states\.pt"), "tensor or pipeline parallelism"),
    (re.compile(r"offloaded_tensors"), "NVMe offload"),
)


def read(builder: ManifestBuilder, folder: Listing) -> dict[str, Any]:
    for pattern, layout in _REFUSED_NAMES:
        for name in filter(pattern.fullmatch, (*folder.files, *folder.folders)):
            raise states.refusal(folder.name, layout, f"it holds {quoted(name)}")
    optimizers = _read_optimizer_files(builder, folder)
    world = len(optimizers)
    if optimizers[0].stage == 3:
        name_of = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
        names = membership.require_ranks(builder, folder, world, name_of)
    else:
        names = membership.require_ranks(builder, folder, 1, lambda _: "mp_rank_00_model_states.pt")
    models = [states.of_model(saved) for saved in membership.read_each(builder, folder, names)]
    _require_one_model(models)
    _require_one_step(builder, folder, models[0], optimizers[0])
    is_checked = all(each.saved.is_checked for each in models)
    with parsing(models[0].saved.name, "its description of the model", is_checked=is_checked):
        root = weights.assemble(builder, models, optimizers)
    torch_pickle.admit_tree(builder, models[0].saved.name, root)
    builder.format = f"deepspeed-zero{optimizers[0].stage}"
    return root


def is_whole_model(root: Any) -> bool:
    """Whether a model file is all there is, as it is without ZeRO or any model parallelism."""
    top = mapping_of(root) or {}
    is_split = top.get("mp_world_size") != 1 or any(map(top.get, states.EXPERT_KEYS))
    return top.get("module") is not None and top.get("param_shapes") is None and not is_split


def _read_optimizer_files(builder: ManifestBuilder, folder: Listing) -> list[OptimizerStates]:
    found = [m for m in map(RANK_FILE.fullmatch, folder.files) if m and m[3] == "optim"]
    if not found:
        raise membership.missing(folder.name, ["[bf16_]zero_pp_rank_*_mp_rank_00_optim_states.pt"])
    if len({match[1] for match in found}) > 1:
        odd, usual = membership.odd_one_out([match[1] for match in found]) or (0, 0)
        shown = builder.source.store.name(builder.inside(folder.path, found[odd][0]))
        raise membership.foreign(shown, f"its precision is not that of {quoted(found[usual][0])}")
    name_of = f"{found[0][1] or ''}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt".format

    def read_files(names: list[str]) -> list[OptimizerStates]:
        each = membership.read_each(builder, folder, names)
        return [states.of_optimizer(saved, builder.records) for saved in each]

    optimizers = read_files([match[0] for match in found])
    files: list[Saved] = [each.saved for each in optimizers]
    membership.require_same(files, [each.world for each in optimizers], "its number of ranks")
    world = optimizers[0].world
    for match, saved in zip(found, files, strict=True):
        if int(match[2]) >= world or match[0] != name_of(int(match[2])):
            raise membership.foreign(saved.name, f"a world of {world} has no rank {match[2]}")
    names = membership.require_ranks(builder, folder, world, name_of)
    optimizers += read_files(names[len(optimizers) :])  # those that no listing showed
    files = [each.saved for each in optimizers]
    for what, values in (
        ("its number of ranks", [each.world for each in optimizers]),
        ("its ZeRO stage", [each.stage for each in optimizers]),
        ("its number of parameter groups", [len(each.partitions) for each in optimizers]),
        ("its optimizer's step", [each.step for each in optimizers]),
    ):
        membership.require_same(files, values, what)
    return optimizers


def _require_one_step(
    builder: ManifestBuilder, folder: Listing, model: ModelStates, optimizer: OptimizerStates
) -> None:
    """A resumed optimizer may count from 0 and a folder may have any name, so neither is proof."""
    if model.step is None:
        return

    def has_counted(step: int) -> bool | None:
        return states.has_counted(optimizer, step - model.skipped_steps, builder.records)

    tag = _DEFAULT_TAG.fullmatch(builder.source.store.split(folder.path)[1])
    named = int(tag[1]) if tag else model.step
    agrees = has_counted(model.step)
    if agrees or (agrees is None and named == model.step):
        return
    cause = f"its global_steps is {model.step}"
    if has_counted(named):
        others = f"the folder's name and {quoted(optimizer.saved.file)} say {named}"
        raise membership.foreign(model.saved.name, f"{cause}, but {others}")
    other = "the folder's name" if agrees is None else quoted(optimizer.saved.file)
    builder.unchecked.append(
        f"{model.saved.name} may be from another save: {cause}, but {other} has another step. "
        "Buffers and frozen parameters come from that file."
    )


def _require_one_model(models: list[ModelStates]) -> None:
    files = [model.saved for model in models]
    membership.require_same(files, [model.step for model in models], "its global_steps")
    shapes = [tuple(tuple(group.items()) for group in (*m.groups, m.frozen_shapes)) for m in models]
    membership.require_same(files, shapes, "its list of parameters")

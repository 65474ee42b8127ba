"""What a ZeRO folder's two kinds of file say, taken out of their inert trees."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from zlib_ng import zlib_ng

from shardload._base.errors import UnsupportedFormatError
from shardload._formats.naming import plain_shape, plain_view
from shardload._formats.pickles.tensors import is_shape, parsing
from shardload._formats.ranks import fingerprint
from shardload._formats.ranks.membership import Saved
from shardload._types.geometry import Shape
from shardload._types.manifest import Record
from shardload._types.tree import Call, View, mapping_of

EXPERT_KEYS = ("num_experts", "ds_autoep_layers", "autoep_layers")
_COUNTER_CODES = {torch.float32: "<f", torch.float64: "<d", torch.int32: "<i", torch.int64: "<q"}
_DEGREES = {"tp_degree": "tensor parallelism", "pp_degree": "pipeline parallelism"}


class OptimizerStates(NamedTuple):
    saved: Saved
    stage: int
    world: int
    # The rank's flat master weights: by parameter group or, in stage 3, by sub-group.
    partitions: list[View]
    paddings: list[list[int]] | None  # by group, after each parameter
    # By group and parameter: its start and length in the partition. Empty if it is not known.
    fragments: list[dict[str, tuple[int, int]]]
    step: Hashable
    counters: list[Any]  # the nodes that `step` was taken from


class ModelStates(NamedTuple):
    saved: Saved
    module: dict[Any, Any]
    buffer_names: set[str]
    groups: list[dict[str, Shape]]  # the trained parameters, in their flat order
    frozen_shapes: dict[str, Shape]
    frozen: dict[str, Any]
    aliases: dict[str, str]
    step: int | None
    skipped_steps: int  # after an overflow, so the optimizer did not count them


def refusal(name: str, layout: str, evidence: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{name} was saved by DeepSpeed with {layout} ({evidence}), and only data-parallel ZeRO "
        "can be put together here. Convert it with DeepSpeed's own tools."
    )


def of_optimizer(saved: Saved, records: Sequence[Record]) -> OptimizerStates:
    with parsing(saved.name, "its optimizer state", is_checked=saved.is_checked):
        state = _section(saved.root, "optimizer_state_dict")
        config = _section(saved.root, "ds_config", "zero_optimization")
        flats = state.get("fp32_flat_groups", state.get("single_partition_of_fp32_groups"))
        if flats is None or "partition_count" not in state:
            raise UnsupportedFormatError(
                f"{saved.name} holds no fp32 master weights, so it is not a ZeRO optimizer's file "
                "that is known here. Convert the folder with the zero_to_fp32.py beside it."
            )
        if (shard_size := config.get("mics_shard_size", 0)) not in (0, -1):
            raise refusal(saved.name, "MiCS", f"its mics_shard_size is {int(shard_size)}")
        if _section(config, "offload_optimizer").get("device") == "nvme":
            raise refusal(saved.name, "NVMe offload", "its ds_config says so")
        counts = state["partition_count"]
        counts = sorted(set(_numbers(counts if type(counts) is list else [counts])))
        if len(counts) > 1:
            raise refusal(saved.name, "expert parallelism", f"its groups span {counts} ranks")
        # The BF16 optimizer partitions as stage 1 does, and does not say so.
        stage = state.get("zero_stage", 1)
        stage = stage.args[0] if type(stage) is Call else stage
        if stage not in ((3,) if "fp32_flat_groups" in state else (1, 2)) or not counts[0]:
            raise ValueError("it has an unknown stage or no ranks")
        paddings = state.get("param_alignment_paddings")
        return OptimizerStates(
            saved,
            int(stage),
            counts[0],
            [flat_view(flat) for flat in flats],
            None if paddings is None else [_numbers(group) for group in paddings],
            # With round robin, some versions list the fragments of the order before it.
            [] if config.get("round_robin_gradients") else _fragments(state),
            fingerprint.of(_step(state), records),
            _step(state),
        )


def of_model(saved: Saved) -> ModelStates:
    with parsing(saved.name, "its model state", is_checked=saved.is_checked):
        top = _section(saved.root)
        for key, layout in _DEGREES.items():
            if (degree := _section(top, "checkpoint_parallel_dimensions").get(key, 1)) != 1:
                raise refusal(saved.name, layout, f"its {key} is {int(degree)}")
        if (size := top.get("mp_world_size", 1)) != 1:
            raise refusal(saved.name, "tensor parallelism", f"its mp_world_size is {int(size)}")
        for key in filter(top.get, EXPERT_KEYS):
            raise refusal(saved.name, "expert parallelism", f"it has {key}")
        if "module" in top and top["module"] is None:
            raise refusal(saved.name, "pipeline parallelism", "its layers are in other files")
        if type(top.get("param_shapes")) is not list or "buffer_names" not in top:
            raise UnsupportedFormatError(
                f"{saved.name} does not list the model's parameters by group, as DeepSpeed has "
                "since 0.5. Convert the folder with the zero_to_fp32.py beside it."
            )
        aliases = top.get("shared_params") or {}
        pairs = aliases.items() if type(aliases) is dict else aliases
        return ModelStates(
            saved,
            _section(top, "module"),
            set(map(_text, top["buffer_names"])),
            [_shapes(group) for group in top["param_shapes"]],
            _shapes(top.get("frozen_param_shapes") or {}),
            _section(top, "frozen_param_fragments"),
            {_text(alias): _text(source) for alias, source in pairs},
            top["global_steps"] if type(top.get("global_steps")) is int else None,
            top["skipped_steps"] if type(top.get("skipped_steps")) is int else 0,
        )


def has_counted(optimizer: OptimizerStates, steps: int, records: Sequence[Record]) -> bool | None:
    """None if it keeps no count. A tensor's value is told by its CRC, without a request."""
    answers = []
    for node in optimizer.counters:
        if type(node) in (int, float):
            answers.append(node == steps)
        elif type(node) is View and (code := _COUNTER_CODES.get(node.dtype)):
            record = records[node.record]
            if record.crc is not None and record.nbytes == node.dtype.itemsize:
                answers.append(
                    0 <= steps < 2**31 and record.crc == zlib_ng.crc32(struct.pack(code, steps))
                )
    return any(answers) if answers else None


def flat_view(node: Any) -> View:
    view = plain_view(node)
    if view is None or len(view.shape) != 1 or view.bits or not view.region.is_contiguous:
        raise ValueError("a partition is not a flat tensor")
    return view


def _section(node: Any, *keys: str) -> dict[Any, Any]:
    found = mapping_of(node) or {}
    for key in keys:
        found = mapping_of(found.get(key)) or {}
    return found


def _text(node: Any) -> str:
    if type(node) is not str:
        raise ValueError("a name is not text")
    return node


def _numbers(nodes: Any) -> list[int]:
    if not all(is_shape((node,)) for node in nodes):
        raise ValueError("it has a bad count")
    return list(nodes)


def _shapes(group: Any) -> dict[str, Shape]:
    if (shapes := mapping_of(group)) is None:
        raise ValueError("a group of parameters is not a dict")
    return {_text(name): plain_shape(shape) for name, shape in shapes.items()}


def _fragments(state: dict[Any, Any]) -> list[dict[str, tuple[int, int]]]:
    return [
        {name: (at.states[0]["start"], at.states[0]["numel"]) for name, at in _section(g).items()}
        for g in state.get("param_slice_mappings") or ()
    ]


def _step(state: dict[Any, Any]) -> list[Any]:
    """The step count, wherever this optimizer keeps it."""
    inner = _section(state, "optimizer_state_dict") or _section(state, "base_optimizer_state")
    places = [*list(_section(inner, "state").values())[:1], *inner.get("param_groups", ())[:1]]
    return [state.get("base_optimizer_state_step"), *(_section(p).get("step") for p in places)]

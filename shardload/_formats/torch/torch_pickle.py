"""The steps that torch's zip and legacy formats share."""

import sys
from typing import Any

from shardload._formats import byte_order
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles import allowlist
from shardload._formats.pickles.tensors import TensorMachine, parsing
from shardload._types.tree import View


def new_machine(builder: ManifestBuilder) -> TensorMachine:
    return TensorMachine(builder.reading.encoding, builder.reading.errors, len(builder.records))


def admit(builder: ManifestBuilder, name: str, machine: TensorMachine) -> None:
    """Check what a parsed pickle asks for, before any of its records are looked up."""
    builder.allow_tensors(name, len(builder.records) + len(machine.storages))
    if builder.reading.weights_only:
        with parsing(name, "its pickle"):
            allowlist.require_protocol(name, machine)
            builder.all_is_allowed &= allowlist.screen(name, machine.globals, machine.calls)
    builder.globals |= machine.globals


def admit_tree(builder: ManifestBuilder, name: str, root: Any) -> None:
    """`admit`, for what was kept of pickles that were read without the allow-list."""
    used, calls = allowlist.uses_in(root)
    if builder.reading.weights_only:
        with parsing(name, "its pickle"):
            builder.all_is_allowed &= allowlist.screen(name, used, calls)
    builder.globals |= used


def mark_swaps(builder: ManifestBuilder, name: str, machine: TensorMachine, byteorder: str) -> None:
    if byteorder == "big":
        builder.byteorder = byteorder
    if byteorder != sys.byteorder:
        viewed = {view.record for view in machine.views if 0 not in view.shape}
        bare = (s for s in machine.storages.values() if s.record not in viewed)
        views = [*machine.views, *(View(s.record, s.dtype, 0, (), ()) for s in bare)]
        byte_order.mark_swaps(builder, name, byteorder, views)

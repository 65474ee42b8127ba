"""Which tensors the caller wants, under which names, and in which dtype."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardload._base.config import Config
from shardload._base.errors import CorruptCheckpointError, MismatchError
from shardload._base.text import listed, nearest, quoted
from shardload._formats.naming import name_tensors
from shardload._formats.pickles.allowlist import refusal_of
from shardload._planning import dequantization, pruning, renaming
from shardload._planning.dequantization import Quantization
from shardload._planning.name_filter import NameFilter
from shardload._types.manifest import Manifest, Path, TensorInfo
from shardload._types.tree import BRANCHES, Global, mapping_of, nodes_in, pieces_of

Globs = str | Iterable[str] | None


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    strip_prefix: str = ""
    add_prefix: str = ""
    dtype: torch.dtype | None = None
    dequantize: bool = False
    dequantize_to: torch.dtype | None = None  # None is the model's dtype

    @classmethod
    def of(
        cls,
        include: Globs,
        exclude: Globs,
        strip_prefix: str,
        add_prefix: str,
        dtype: torch.dtype | None,
        dequantize: bool = False,
    ) -> "Selection":
        if dtype is not None and not (isinstance(dtype, torch.dtype) and can_cast(dtype)):
            raise ValueError(f"dtype must be a floating torch.dtype, not {dtype!r}")
        if dequantize and dtype not in (None, *dequantization.DTYPES):
            raise ValueError(f"dequantize needs a dtype of 16 bits or more, not {dtype}")
        included = None if include is None else _globs(include)
        if included == ():
            raise ValueError("include is empty; pass None to load everything")
        scaled = (True, dtype) if dequantize else (False, None)
        return cls(included, _globs(exclude or ()), strip_prefix, add_prefix, dtype, *scaled)

    @property
    def is_filtered(self) -> bool:
        return self.include is not None or bool(self.exclude)


@dataclass(frozen=True)
class Selected:
    """A checkpoint as the caller asked to see it."""

    manifest: Manifest
    root: Any
    tensors: Mapping[str, TensorInfo]
    # Records under a tensor that was left out. Only their wanted parts are read.
    skipped: frozenset[int]
    dtype: torch.dtype | None

    def extra(self) -> Any:
        """The tree without its tensors."""
        return pruning.without(self.root, (info.path for info in self.tensors.values()))


def can_cast(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2  # it packs two values


def select(
    manifest: Manifest, selection: Selection, config: Config, said: Quantization | None = None
) -> Selected:
    dropped = _left_out(manifest, selection)
    needed: Iterable[str] = ()
    if selection.dequantize:
        said, saved = said or Quantization(), manifest.tensors
        manifest, names = dequantization.dequantized(
            manifest, {info.name for info in dropped}, said, selection.dequantize_to or said.dtype
        )
        dropped = [info for name, info in manifest.tensors.items() if name in names]
        needed = saved.keys() - manifest.tensors.keys()
    root, tensors = manifest.root, manifest.tensors
    if dropped:
        root = pruning.without(root, (info.path for info in dropped))
        names = {info.name for info in dropped}
        tensors = {name: info for name, info in tensors.items() if name not in names}
    if not manifest.all_is_allowed and selection.is_filtered:
        root = pruning.without(root, _refused_and_left_out(root, tensors, selection))
    if disputed := [name for name in manifest.disputed if name in tensors or name in needed]:
        error = CorruptCheckpointError(
            f"{manifest.disputed[disputed[0]]}. If that file is from another checkpoint, restore "
            f"the right one. If each rank has its own {listed(disputed, 3)}, pass exclude=."
        )
        error.tensors = tuple(disputed)
        raise error
    if selection.strip_prefix or selection.add_prefix:
        prefixes = selection.strip_prefix, selection.add_prefix
        root = renaming.renamed(manifest.uri, root, tensors, *prefixes)
        tensors = name_tensors(manifest.uri, root, config)
    return Selected(manifest, root, tensors, records_under(dropped), selection.dtype)


def records_under(tensors: Iterable[TensorInfo]) -> frozenset[int]:
    """With those of the scales of dequantized tensors."""
    views = [piece.view for info in tensors for part in info.parts for piece in pieces_of(part)]
    views += [piece.view for v in views if v.scaling for piece in pieces_of(v.scaling.scales)]
    return frozenset(view.record for view in views)


def _globs(globs: str | Iterable[str]) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


def _left_out(manifest: Manifest, selection: Selection) -> list[TensorInfo]:
    if not selection.is_filtered:
        return []
    names = manifest.tensors.keys()
    dropped: set[str] = set()
    if selection.include is not None:
        dropped |= names - _matching(manifest, "include", selection.include)
    if selection.exclude:
        dropped |= _matching(manifest, "exclude", selection.exclude)
    return [info for name, info in manifest.tensors.items() if name in dropped]


def _refused_and_left_out(
    root: Any, tensors: Mapping[str, TensorInfo], selection: Selection
) -> Iterator[Path]:
    """Filters keep values that are no tensors, but not at the price of refusing the load."""
    include, exclude = NameFilter(selection.include or ()), NameFilter(selection.exclude)
    kept, seen = {id(info.node) for info in tensors.values()}, set()
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if type(node) not in (*BRANCHES, Global) or id(node) in kept or not refusal_of("", node):
            continue
        name = ".".join(map(str, path))
        is_wanted = (selection.include is None or include.matches(name)) and not exclude.matches(
            name
        )
        if path and not is_wanted and kept.isdisjoint(map(id, nodes_in(node))):
            yield path
        elif id(node) not in seen:
            seen.add(id(node))
            members = (
                enumerate(node) if type(node) in (list, tuple) else (mapping_of(node) or {}).items()
            )
            pending += (((*path, key), child) for key, child in members)


def _matching(manifest: Manifest, role: str, globs: Iterable[str]) -> set[str]:
    name_filter = NameFilter(globs)
    found = set(filter(name_filter.matches, manifest.tensors))
    for name in _outer_names(manifest.root) if name_filter.unused() else ():
        name_filter.matches(name)
    for glob in name_filter.unused():
        raise MismatchError(
            f"{manifest.uri}: {role}={quoted(glob)} matches nothing. Filters apply to the "
            f"saved names; the nearest are {listed(nearest(glob, manifest.tensors))}."
        )
    return found


def _outer_names(root: Any, prefix: str = "", depth: int = 3) -> Iterator[str]:
    """Lets a filter name a value that holds no tensor, such as "step"."""
    for key, value in (mapping_of(root) or {}).items():
        if type(key) in (str, int):
            yield f"{prefix}{key}"
            if depth > 1:
                yield from _outer_names(value, f"{prefix}{key}.", depth - 1)

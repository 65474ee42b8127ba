"""Which tensors the caller wants, under which names, and in which dtype."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardload._base.config import Config
from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, quoted
from shardload._formats.naming import name_tensors
from shardload._planning import pruning, renaming
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import mapping_of, pieces_of

Globs = str | Iterable[str] | None


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    strip_prefix: str = ""
    add_prefix: str = ""
    dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        include: Globs,
        exclude: Globs,
        strip_prefix: str,
        add_prefix: str,
        dtype: torch.dtype | None,
    ) -> "Selection":
        if dtype is not None and not (isinstance(dtype, torch.dtype) and can_cast(dtype)):
            raise ValueError(f"dtype must be a floating torch.dtype, not {dtype!r}")
        included = None if include is None else _globs(include)
        if included == ():
            raise ValueError("include is empty; pass None to load everything")
        return cls(included, _globs(exclude or ()), strip_prefix, add_prefix, dtype)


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


def select(manifest: Manifest, selection: Selection, config: Config) -> Selected:
    root, tensors = manifest.root, manifest.tensors
    dropped = _left_out(manifest, selection)
    if dropped:
        root = pruning.without(root, (info.path for info in dropped))
        names = {info.name for info in dropped}
        tensors = {name: info for name, info in tensors.items() if name not in names}
    if selection.strip_prefix or selection.add_prefix:
        prefixes = selection.strip_prefix, selection.add_prefix
        root = renaming.renamed(manifest.uri, root, tensors, *prefixes)
        tensors = name_tensors(manifest.uri, root, config)
    return Selected(manifest, root, tensors, records_under(dropped), selection.dtype)


def records_under(tensors: Iterable[TensorInfo]) -> frozenset[int]:
    return frozenset(
        piece.view.record for info in tensors for part in info.parts for piece in pieces_of(part)
    )


def _globs(globs: str | Iterable[str]) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


def _left_out(manifest: Manifest, selection: Selection) -> list[TensorInfo]:
    if selection.include is None and not selection.exclude:
        return []
    for role, globs in (("include", selection.include or ()), ("exclude", selection.exclude)):
        for glob in globs:
            matches = _matcher([glob])
            if not any(map(matches, manifest.tensors)) and not any(
                map(matches, _outer_names(manifest.root))
            ):
                raise MismatchError(
                    f"{manifest.uri}: {role}={quoted(glob)} matches nothing. Filters apply to the "
                    f"saved names; the nearest are {listed(nearest(glob, manifest.tensors))}."
                )
    included = _matcher(selection.include or ["*"])
    excluded = _matcher(selection.exclude)
    return [t for name, t in manifest.tensors.items() if not included(name) or excluded(name)]


def _matcher(globs: Iterable[str]) -> Callable[[str], object]:
    """A glob matches a name, or a container that the name is in. So does the literal text."""
    forms = [
        form
        for glob in globs
        for text in (glob, re.sub(r"([*?[])", r"[\1]", glob))
        for form in (fnmatch.translate(text), fnmatch.translate(text.removesuffix(".") + ".*"))
    ]
    return re.compile("|".join(dict.fromkeys(forms)) or "(?!)").match


def _outer_names(root: Any, prefix: str = "", depth: int = 3) -> Iterator[str]:
    """Lets a filter name a value that holds no tensor, such as "step"."""
    for key, value in (mapping_of(root) or {}).items():
        if type(key) in (str, int):
            yield f"{prefix}{key}"
            if depth > 1:
                yield from _outer_names(value, f"{prefix}{key}.", depth - 1)

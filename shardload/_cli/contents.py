"""`shardload inspect`: a manifest as data, and as a tree."""

from collections.abc import Hashable
from itertools import islice
from typing import Any

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from shardload._base import torch_internals
from shardload._base.text import format_size, listed, printable
from shardload._types.manifest import Manifest
from shardload._types.tree import Tiled, View

_MOST_CHILDREN = 24
_DEEPEST = 16
_Branch = dict[str, Any]
_TENSOR = "."  # no part of a dotted name can be this


def describe(manifest: Manifest) -> dict[str, Any]:
    first_with: dict[Hashable, str] = {}
    tensors = []
    for name, info in manifest.tensors.items():
        tied_to = shares = None
        if len(info.parts) == 1 and isinstance(view := info.parts[0], View) and info.nbytes:
            tied_to = first_with.setdefault((view.record, view.dtype, view.region), name)
            shares = first_with.setdefault(view.record, name)
        elif isinstance(info.node, Tiled) and info.nbytes:
            tied_to = shares = first_with.setdefault(info.node, name)
        tensors.append(
            {
                "name": name,
                "kind": info.kind,
                "dtype": info.dtype and str(info.dtype).removeprefix("torch."),
                "shape": list(info.shape),
                "nbytes": info.nbytes,
                "tied_to": None if tied_to == name else tied_to,
                "shares_storage_with": None if shares == name else shares,
            }
        )
    return {
        "uri": manifest.uri,
        "format": manifest.format,
        "part_of": manifest.part_of,
        "byteorder": manifest.byteorder,
        "nbytes": manifest.nbytes,
        "files": len(manifest.files),
        "has_checksums": all(record.has_crc for record in manifest.records),
        "checksums": list(manifest.checksums),
        "needs_globals": sorted(
            {found.path for found in manifest.globals} - torch_internals.default_globals().keys()
        ),
        "tensors": tensors,
    }


def show(described: dict[str, Any], *, everything: bool) -> None:
    tensors = described["tensors"]
    root: _Branch = {}
    for tensor in tensors:
        branch = root
        for part in tensor["name"].split(".", _DEEPEST):
            branch = branch.setdefault(part, {})
        branch[_TENSOR] = tensor
    tree = Tree(
        Text(
            f"{described['uri']}\n{described['format']}, {described['byteorder']}-endian, "
            f"{len(tensors)} tensors, {format_size(described['nbytes'])}"
        )
    )
    _grow(tree, root, None if everything else _MOST_CHILDREN)
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 10_000  # a log does not wrap
    console.print(tree)
    for sentence in described["checksums"]:
        console.print(Text(sentence))
    if part_of := described["part_of"]:
        console.print(Text(f"This is {part_of}."))
    if needed := described["needs_globals"]:
        console.print(Text(f"To load it, allow {listed(needed, 20)} with add_safe_globals."))


def _grow(tree: Tree, branch: _Branch, most: int | None) -> None:
    children = {part: child for part, child in branch.items() if part != _TENSOR}
    for label, child in islice(children.items(), most):
        while len(child) == 1 and _TENSOR not in child:
            [(part, child)] = child.items()
            label = f"{label}.{part}"
        # Text, never a string, which rich would read as markup.
        line = Text(printable(label) or "(unnamed)", style="" if _TENSOR in child else "bold")
        line.append(f"  {_details(child)}", style="not bold dim")
        _grow(tree.add(line), child, most)
    if most is not None and len(children) > most:
        tree.add(Text(f"... {len(children) - most} more (--all lists them)", style="dim"))


def _details(branch: _Branch) -> str:
    if (tensor := branch.get(_TENSOR)) is None:
        return format_size(_nbytes(branch))
    kind = "" if tensor["kind"] == "dense" else f"{tensor['kind']} "
    text = f"{kind}{tensor['dtype'] or ''} {tensor['shape']}  {format_size(tensor['nbytes'])}"
    if tensor["tied_to"] is not None:
        return f"{text}  tied to {printable(tensor['tied_to'])}"
    if tensor["shares_storage_with"] is not None:
        return f"{text}  shares storage with {printable(tensor['shares_storage_with'])}"
    return text


def _nbytes(branch: _Branch) -> int:
    return sum(c["nbytes"] if part == _TENSOR else _nbytes(c) for part, c in branch.items())

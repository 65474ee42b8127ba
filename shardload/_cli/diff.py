"""`shardload diff`: its result as lines."""

import sys
from collections.abc import Iterator
from typing import Any

from shardload._base.text import listed, printable, quoted


def show(found: dict[str, Any]) -> None:
    lines = [f"only in A: {quoted(name)}" for name in found["only_in_a"]]
    lines += (f"only in B: {quoted(name)}" for name in found["only_in_b"])
    lines += (f"{quoted(c['name'])}: {'; '.join(_phrases(c))}" for c in found["different"])
    if found["renamed"]:
        lines.append(f"the prefixes were applied to {' and '.join(found['renamed']).upper()}")
    counts = [f"{found['same']} tensors equal", f"{len(found['different'])} different"]
    counts += f"{len(found['only_in_a'])} only in A", f"{len(found['only_in_b'])} only in B"
    lines.append(f"all {counts[0]}" if found["equal"] else ", ".join(counts))
    print(*map(printable, lines), sep="\n")
    if others := found["extra_different"]:
        print(f"note: values that are not tensors differ: {listed(others)}", file=sys.stderr)
    if skipped := found["extra_not_compared"]:
        note = f"note: only one has values besides tensors, so {listed(skipped)} were not compared"
        print(note, file=sys.stderr)


def _phrases(change: dict[str, Any]) -> Iterator[str]:
    for what in ("shape", "dtype"):
        if what in change:
            yield f"{what} {change[what][0]} in A, {change[what][1]} in B"
    if kinds := change.get("structure"):
        yield f"{kinds[0]} in A and {kinds[1]} in B, of another structure"
    if found := change.get("values"):
        cast = f" as {found['compared_as']}" * ("dtype" in change)
        if found["first_at"] is None:
            yield f"values equal{cast}" if cast else "values differ"
            return
        size = "" if found["max_abs_diff"] is None else f", by up to {found['max_abs_diff']:.3g}"
        counted = f"{found['differing']} of {found['elements']} values differ"
        yield f"{counted}{cast}{size}, first at {found['first_at']}"

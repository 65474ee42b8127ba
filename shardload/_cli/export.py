"""`shardload export`: its result as lines."""

from typing import Any

from shardload._base.text import format_size, listed, printable, quoted


def show(done: dict[str, Any]) -> None:
    shards = f"{len(done['shards'])} shard{'s' * (len(done['shards']) > 1)}"
    size = format_size(done["nbytes"])
    lines = [f"{done['folder']}: {done['tensors']} tensors, {size}, in {shards}"]
    lines.append(f"read from {done['source']}, checksum {done['checksum']}")
    if tied := done["tied_copies"]:
        pairs = [f"{quoted(name)} (of {quoted(first)})" for name, first in list(tied.items())[:8]]
        more = f" and {len(tied) - 8} more" * (len(tied) > 8)
        lines.append(f"tied tensors were written as copies: {', '.join(pairs)}{more}")
    if done["left_out"]:
        lines.append(f"values that are not tensors were left out: {listed(done['left_out'])}")
    if done["not_cast"]:
        lines.append(f"left in their saved dtype, as the model needs: {listed(done['not_cast'])}")
    lines += (f"{name} was copied unchanged" for name in done["files_copied"])
    if done["files_left"] is None:
        lines.append("the source's folder cannot be listed, so it may hold files that were left")
    elif done["files_left"]:
        lines.append(f"files that were not copied: {listed(done['files_left'], 20)}")
    print(*map(printable, lines + [f"unchecked: {s}" for s in done["unchecked"]]), sep="\n")

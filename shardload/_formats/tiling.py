"""Whether pieces cover a tensor, each element once."""

import itertools
from collections import Counter

from shardload._types.geometry import Box, Shape, add

_MOST_CUT_DIMS = 8


def tiles(shape: Shape, boxes: list[Box]) -> bool:
    """Boxes tile a shape exactly when their corners, with alternating signs, add up to its own."""
    if 0 in shape:
        return not boxes
    dims = range(len(shape))
    cut = [d for d in dims if any((b.origin[d], b.shape[d]) != (0, shape[d]) for b in boxes)]
    if len(cut) > _MOST_CUT_DIMS:
        return False
    corners: Counter[Shape] = Counter()
    for sign, box in [(-1, Box.whole(shape)), *((1, box) for box in boxes)]:
        ends = box.origin, add(box.origin, box.shape)
        for sides in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(ends[side][d] for side, d in zip(sides, cut, strict=True))
            corners[corner] += sign * (-1) ** sum(sides)
    return not any(corners.values())

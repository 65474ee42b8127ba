"""The parts of the benchmark. To add one, list it in `SECTIONS` in any module of this folder."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Section(NamedTuple):
    """`run(stage, repeats)` returns trials by contender, or the rows of a table of its own.

    A trial is a dict of `seconds` and `size`, and may hold what `measure` and
    `Stage.take_counts` return. A row is a dict of text by column heading.
    """

    name: str
    title: str
    run: Callable
    repeats: int = 3
    needs: tuple[str, ...] = ()  # "nginx" or "minio"; without them it is not run
    place: int = 50  # sections run, and are published, in this order


def find():
    found = []
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if "\nSECTIONS = " in path.read_text():
            found += importlib.import_module(f"benchmarks.{path.stem}").SECTIONS
    return {section.name: section for section in sorted(found, key=lambda s: s.place)}


def _scale_model(stage, repeats):
    from benchmarks import replicas, scale_model

    return list(scale_model.rows(*replicas.exchange_rates(stage, repeats)))


SECTIONS = [
    Section("model", "1 TB on many ranks: a model, not a measurement", _scale_model, place=99)
]

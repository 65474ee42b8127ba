"""Takes the records that no tensor uses, such as an optimizer's, out of a manifest."""

from collections.abc import Iterable

from shardload._formats.manifest_builder import ManifestBuilder
from shardload._types.manifest import TensorInfo
from shardload._types.tree import pieces_of


def drop(builder: ManifestBuilder, tensors: Iterable[TensorInfo]) -> None:
    """Renumbers the tensors' views in place. The trees that were set aside are then useless."""
    views = {piece.view for info in tensors for part in info.parts for piece in pieces_of(part)}
    numbers = {old: new for new, old in enumerate(sorted({view.record for view in views}))}
    for view in views:
        view.record = numbers[view.record]
    builder.records = [builder.records[old] for old in numbers]
    builder.aside.clear()

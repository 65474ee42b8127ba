"""Whether a step's save finished. Reads no tensor data."""

from shardload._base.errors import CorruptCheckpointError
from shardload._formats import listing
from shardload._formats.discovery import contents
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._read.restarts import Restarts, doubting
from shardload._runs.listing import Step
from shardload._storage.source import Source


def why_incomplete(source: Source, step: Step) -> str | None:
    """None if it is complete. Whatever is not the step's own fault is raised."""
    path = source.store.join(source.location.path, step.name)
    restarts = Restarts(source.config.retries)

    def attempt() -> list[str | None]:
        reading = restarts.reading(ParseOptions(weights_only=False, names_only=True))
        builder = ManifestBuilder(source, reading)
        with doubting(source):
            if not step.is_folder:
                contents.of_file(builder, builder.open(path))
            elif (found := listing.of(builder, path)) and found.files:
                contents.of_folder(builder, found)
            else:
                return ["it is empty"]
        return [None]

    try:
        [why] = restarts.repeat(attempt)
    except (CorruptCheckpointError, FileNotFoundError) as error:
        return str(error)
    return why

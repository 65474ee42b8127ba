"""Lightning's `last.ckpt`, whose name does not say how far the run had come."""

from shardload._base.errors import UnsupportedFormatError
from shardload._formats import single_file
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import parsing
from shardload._runs import descriptions
from shardload._runs.step import Step
from shardload._storage.source import Source
from shardload._types.tree import mapping_of

# In a sharded checkpoint, all but the weights and the optimizers. It is written last.
META = "meta.pt"
_DEEPSPEED = "mp_rank_00_model_states.pt"


def count_in(source: Source, path: str, step: Step, key: str) -> int:
    """Its "epoch" or its "global_step"."""

    def read(builder: ManifestBuilder) -> int:
        file = path
        if step.is_folder:
            names = sorted(source.files_under(path))
            file = builder.inside(path, next((n for n in names if n.endswith(_DEEPSPEED)), META))
        cached = builder.open(file)
        with parsing(cached.name, "it"):
            count = (mapping_of(single_file.read(builder, cached)) or {}).get(key)
        if type(count) is not int or count < 0:
            raise UnsupportedFormatError(
                f"{cached.name} holds no {key}, so nothing says whether it is newer than the "
                "steps beside it. Move it out of the folder, or load it by its name."
            )
        return count

    return descriptions.read(source, read)

"""The files that Transformers or PEFT chose, for the ranks to write and commit as one."""

import json
import posixpath
import secrets

from shardload._base.errors import MismatchError
from shardload._base.text import listed
from shardload._distributed.channel import Channel
from shardload._formats.hugging_face import hf_shards
from shardload._formats.hugging_face.hf_shards import INDEX, LONE_FILE, ShardEntry
from shardload._storage.sink import Sink
from shardload._types.file_layout import FileLayout, Key
from shardload._write.catalog import Catalog
from shardload._write.shares import Share
from shardload._write.tensor_files import TensorFolder, small_file


class SavedFolder(TensorFolder):
    """A share's key is its name, after its file's subfolder: adapters have the same names."""

    def __init__(
        self,
        uri: str,
        shares: dict[Key, Share],
        files: dict[str, list[ShardEntry]],
        small_files: dict[str, bytes],
        overwrite: bool,
    ) -> None:
        super().__init__(uri, shares, 0, overwrite=overwrite, small_files=small_files)
        self._tensor_files = files
        self._has_model = any(name.startswith("model") and "/" not in name for name in files)

    def lay_out(self, catalog: Catalog, channel: Channel) -> list[FileLayout]:
        if absent := [str(key) for key in catalog.records if key not in self.shares]:
            raise MismatchError(
                f"{self._uri}: rank {channel.rank} lacks {listed(absent, 3)}, but save_pretrained "
                "needs the same model on all ranks. shardload.save joins pipeline stages, with "
                "format='safetensors'."
            )
        return channel.from_leader(self._layouts)

    def _layouts(self) -> list[FileLayout]:
        """What a loader looks for first comes last."""
        tensor_files, small = self._tensor_files, self._small_files
        save = secrets.token_hex(8) if INDEX in small else None
        if self._has_model and self._has_shards():
            save = secrets.token_hex(8)
            tensor_files = {hf_shards.with_id(n, save): each for n, each in tensor_files.items()}
            small = small | {INDEX: _index_of(tensor_files, small.get(INDEX))}
        files = [small_file(name, data) for name, data in small.items()]
        for name, entries in tensor_files.items():
            file, folder = (
                hf_shards.layout(name, hf_shards.aligned(entries), save),
                posixpath.dirname(name),
            )
            records = [r._replace(key=posixpath.join(folder, str(r.key))) for r in file.records]
            files.append(file._replace(records=records))
        return sorted(files, key=lambda file: file.name in (INDEX, LONE_FILE))

    def _check_weights(self, sink: Sink, present: set[str]) -> None:
        if self._has_model:  # an adapter may lie beside its base
            super()._check_weights(sink, present)


def _index_of(shards: dict[str, list[ShardEntry]], theirs: bytes | None) -> bytes:
    """Transformers' index with these shards' names. For a lone file, it has written none."""
    ours = hf_shards.index([entry for shard in shards.values() for entry in shard], shards)
    index = json.loads(theirs or ours) | {"weight_map": json.loads(ours)["weight_map"]}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()

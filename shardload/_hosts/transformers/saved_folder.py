"""The files that Transformers or PEFT chose, for the ranks to write and commit as one."""

import posixpath
import secrets
from collections.abc import Sequence

from shardload._base.errors import MismatchError
from shardload._base.text import listed
from shardload._distributed.channel import Channel
from shardload._formats.hugging_face import hf_shards
from shardload._formats.hugging_face.hf_shards import INDEX, LONE_FILE, ShardEntry
from shardload._storage.sink import Sink
from shardload._types.file_layout import FileLayout, Gap, Key
from shardload._write.catalog import Catalog
from shardload._write.shares import Share
from shardload._write.tensor_files import TensorFolder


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

    def lay_out(self, catalog: Catalog, channel: Channel) -> list[FileLayout]:
        if absent := [str(key) for key in catalog.records if key not in self.shares]:
            raise MismatchError(
                f"{self._uri}: rank {channel.rank} lacks {listed(absent, 3)}, but save_pretrained "
                "needs the same model on all ranks. shardload.save joins pipeline stages, with "
                "format='safetensors'."
            )
        return channel.from_leader(self._layouts)

    def _layouts(self) -> list[FileLayout]:
        """What a loader looks for first is committed last."""
        files = [FileLayout(name, [], [Gap(0, data)]) for name, data in self._small_files.items()]
        save = secrets.token_hex(8) if INDEX in self._small_files else None
        for name, entries in self._tensor_files.items():
            file, folder = (
                hf_shards.layout(name, hf_shards.aligned(entries), save),
                posixpath.dirname(name),
            )
            records = [r._replace(key=posixpath.join(folder, str(r.key))) for r in file.records]
            files.append(file._replace(records=records))
        return sorted(files, key=lambda file: file.name in (INDEX, LONE_FILE))

    def replaced(self, sink: Sink, files: Sequence[FileLayout]) -> list[str]:
        """An adapter may lie beside its base."""
        has_model = any(name.startswith("model") and "/" not in name for name in self._tensor_files)
        return super().replaced(sink, files) if has_model else []

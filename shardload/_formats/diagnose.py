"""Says what a file is, when it is no checkpoint."""

import re

from shardload._base.errors import ShardloadError, UnsupportedFormatError, damaged

_DOWNLOAD = "The download failed; check the link and your access, and fetch it again."
_UNPACK = "Unpack it, and load the checkpoint inside."
_IN_PLACE_OF_THE_FILE = (
    (rb"version https://git-lfs", "a git-LFS pointer", "Run 'git lfs pull' to fetch the file."),
    (rb"(?i)<!doctype html|<html|<head", "an HTML page", _DOWNLOAD),
    (rb"<\?xml|<Error", "an XML document, such as a store's error page", _DOWNLOAD),
)
_KINDS = (
    *_IN_PLACE_OF_THE_FILE,
    (rb"\x1f\x8b", "gzip-compressed", _UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "a compressed archive", _UNPACK),
    (
        rb"(?s).{257}ustar",
        "a tar archive",
        f"{_UNPACK} If torch 0.1 wrote it, open it with torch.load and save it again.",
    ),
    (
        rb'(?s)[`/#].*"weight_map"',
        "an index with a comment or a code fence before its JSON",
        "Remove everything before the first '{' and after the last '}'.",
    ),
    (rb"GGUF", "a GGUF file", "Open it with the gguf package."),
    (rb"\x93NUMPY", "a NumPy array", "Open it with numpy.load."),
    (rb"\x89HDF", "an HDF5 file", "Open it with h5py or Keras."),
    (
        rb"\x80[\x02-\x05]",
        "a plain pickle, as pickle.dump or paddle.save(state_dict) writes",
        "Open it with the library that wrote it, and save it with torch.save.",
    ),
)


def what_it_is(name: str, head: bytes) -> ShardloadError:
    if not head:
        return damaged(name, "it is empty (0 bytes)")
    if not head.strip(b"\0"):
        return damaged(name, "it starts with zeros only, like a download that never finished")
    if b"PK\3\4".startswith(head):
        return damaged(name, f"it is truncated to {len(head)} bytes")
    if found := _kind_of(head):
        return UnsupportedFormatError(f"{name} is {found[1]}, not a checkpoint. {found[2]}")
    named = int.from_bytes(head[26:28], "little")  # where a zip's first header has that length
    if head[30 : 30 + named].endswith(b"/data.pkl"):
        return damaged(name, f"it is a torch.save zip, but starts with {head[:4]!r}")
    return UnsupportedFormatError(
        f"{name} is not a checkpoint: it starts with {head[:16]!r}. Pass a torch.save, "
        "safetensors or Paddle file, or the folder of a sharded checkpoint."
    )


def should_be_a_checkpoint(name: str, head: bytes) -> bool:
    """Whether a file that was refused is a checkpoint gone wrong, and not one of another kind."""
    if found := _kind_of(head):
        return found in _IN_PLACE_OF_THE_FILE
    # A zip or JSON that was refused is intact, and ".bin" is used for anything.
    return not (head.lstrip().startswith((b"PK\3\4", b"{")) or name.endswith(".bin"))


def _kind_of(head: bytes) -> tuple[bytes, str, str] | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((k for k in _KINDS if re.match(k[0], head) or re.match(k[0], text)), None)

"""Makes sure that all ranks of a group ask for the same load."""

from collections.abc import Mapping

from zlib_ng import zlib_ng

from shardload._base.errors import MismatchError
from shardload._base.text import printable, quoted
from shardload._distributed.channel import Channel
from shardload._read.options import LoadOptions

_LONGEST_SHOWN = 80


def require_agreement(channel: Channel, options: LoadOptions, same: Mapping[str, object]) -> None:
    """`same` holds further keywords of the call that must be the same on all ranks."""
    reading = options.reading
    own = {**same, "checksum": reading.checksum_keyword, "byteorder": reading.byteorder}
    own |= {"weights_only": reading.weights_only, "dequantize": options.selection.dequantize}
    calls = channel.gather((options.location.name, {k: _brief(v) for k, v in own.items()}))
    for rank, (name, keywords) in enumerate(calls):
        first_name, first = calls[0]
        if name != first_name:
            raise MismatchError(
                f"rank 0 loads {quoted(first_name)}, but rank {rank} loads {quoted(name)}. All "
                "ranks of a group load one checkpoint; for one each, pass each its own group."
            )
        for key in first | keywords:
            if (ours := first.get(key, "nothing")) != (theirs := keywords.get(key, "nothing")):
                difference = f"rank 0 passes {key}={ours}, but rank {rank} passes {key}={theirs}"
                raise MismatchError(
                    f"{name}: {printable(difference)}. Pass the same on all ranks of a group."
                )


def _brief(value: object) -> str:
    text = repr(value)
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[:_LONGEST_SHOWN]}... (CRC-32 {zlib_ng.crc32(text.encode()):08x})"

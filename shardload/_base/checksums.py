"""The checksum algorithms that files and stores use. Each releases the interpreter lock."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from awscrt import checksums as crt
from zlib_ng import zlib_ng


class Crc(NamedTuple):
    update: Callable[[Any, int], int]  # (bytes, the CRC so far)
    join: Callable[[int, int, int], int]  # (of the first run, of the second, the second's length)
    nbytes: int

    def extend(self, crc: int, data: memoryview, known: int | None) -> int:
        """`update`, with no pass over `data` if its own CRC is `known`."""
        return self.update(data, crc) if known is None else self.join(crc, known, len(data))


# A CRC can be taken of ranges in any order, and joined.
CRCS = {
    # The AWS library's CRC-32 is four times slower on x86, and libdeflate's binding keeps the lock.
    "CRC-32": Crc(zlib_ng.crc32, zlib_ng.crc32_combine, 4),
    "CRC-32C": Crc(crt.crc32c, crt.combine_crc32c, 4),
    "CRC-64/NVME": Crc(crt.crc64nvme, crt.combine_crc64nvme, 8),
}
# A hash needs its bytes in order.
HASHES = {"SHA-1": hashlib.sha1, "SHA-256": hashlib.sha256, "SHA-512": hashlib.sha512}


def digest(algorithm: str, data: bytes | memoryview) -> bytes:
    if crc := CRCS.get(algorithm):
        return crc.update(data, 0).to_bytes(crc.nbytes, "big")
    return HASHES[algorithm](data).digest()

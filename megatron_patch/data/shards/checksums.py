"""The checksums of a shard's samples. They lie beside the tar, which stays as any WebDataset reader expects it."""

import struct
import zlib
from collections.abc import Mapping

SUFFIX = ".crc"
#: One for each sample, in order. Records are read without their media, so each has a checksum of its own.
ENTRY = struct.Struct("<II")


def of_media(members: Mapping[str, int]) -> int:
    """One checksum from each member's name and CRC-32."""
    return zlib.crc32("".join(f"{name} {crc:08x}\n" for name, crc in sorted(members.items())).encode())

"""The small encodings that a bundle's files share."""

from typing import Any

import google_crc32c

from fnmesh_protos.errors import Error, data_loss


class Malformed(Exception):
    """Bytes that break the format. Whoever knows the file's name turns this into `corrupt`."""


def corrupt(label: str, cause: object) -> Error:
    return data_loss(f"{label} is corrupt: {cause}; copy it again, or save the checkpoint anew")


def extend_crc(crc: int, data: Any) -> int:
    return int(google_crc32c.extend(crc, data))


def mask(crc: int) -> int:
    """Returns the form in which a CRC32C is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Reads `count` numbers, and returns them and the position after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if position >= len(data) or shift >= 64:
            raise Malformed("a number has no end")
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers, position
